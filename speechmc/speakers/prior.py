"""The prior over the identities and the number of the speakers in a recording."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from speechmc.errors import SettingsError
from speechmc.library import Library

MAX_SPEAKER_COUNT = 16  # distinct speakers in one recording


class SpeakerPrior(NamedTuple):
    """The prior for one recording."""

    log_prior: NDArray[np.float32]  # (speaker + 1,): the identity of any one speaker; the last entry is "unknown"
    min_speakers: int = 1
    max_speakers: int = MAX_SPEAKER_COUNT
    named_speakers: tuple[int, ...] = ()  # the library indices of the speakers that the user listed

    @property
    def closed_set(self) -> bool:
        """Whether unknown speakers are excluded."""
        return len(self.log_prior) > 1 and self.log_prior[-1] == -np.inf


def make_speaker_prior(
    library: Library,
    stranger_prior: float,
    *,
    closed_set: bool = False,
    prior: Mapping[str, float] | None = None,
    speakers: Sequence[str] = (),
    count: int | None = None,
) -> SpeakerPrior:
    """Validate the user's constraints on the speakers, and combine them into a prior.

    Args:
        library: The enrolled speakers.
        stranger_prior: The probability that a speaker is not enrolled.
        closed_set: Exclude unknown speakers.
        prior: Probabilities by name, given that the speaker is enrolled. Omitted names share the remainder equally.
        speakers: The names of all speakers in the recording, unless `count` is larger.
        count: The exact number of speakers, if it is known.
    """
    if isinstance(speakers, str):
        raise SettingsError(f"speakers must be a list of different speakers' names, got the string {speakers!r}")
    if count is not None:
        _check_count(count, min_count=max(1, len(speakers)))
    min_speakers = 1 if count is None else count
    max_speakers = MAX_SPEAKER_COUNT if count is None else count
    if not library:
        if closed_set or prior or speakers:
            raise SettingsError("speakers, prior and closed_set need a library")
        return SpeakerPrior(np.zeros(1, np.float32), min_speakers, max_speakers)

    named_speakers = tuple(library.index(name) for name in speakers)
    if len(set(named_speakers)) < len(named_speakers) or len(named_speakers) > MAX_SPEAKER_COUNT:
        raise SettingsError(f"speakers must list up to {MAX_SPEAKER_COUNT} different speakers, got {tuple(speakers)!r}")
    if named_speakers and prior:
        raise SettingsError("pass either speakers or prior, not both")
    weights = _compute_enrolled_weights(library, named_speakers, prior or {})

    are_all_named = len(named_speakers) >= min_speakers
    unknown_probability = 0.0 if closed_set or are_all_named else stranger_prior
    if not unknown_probability:
        candidate_count = int(np.count_nonzero(weights))
        if min_speakers > candidate_count:
            raise SettingsError(f"count={count} exceeds the {candidate_count} enrolled speakers in the closed set")
        max_speakers = min(max_speakers, candidate_count)
    probabilities = np.append(weights * (1 - unknown_probability) / weights.sum(), unknown_probability)
    with np.errstate(divide="ignore"):
        log_prior = np.log(probabilities).astype(np.float32)
    return SpeakerPrior(
        log_prior=log_prior, min_speakers=min_speakers, max_speakers=max_speakers, named_speakers=named_speakers
    )


def _check_count(count: object, min_count: int) -> None:
    if not isinstance(count, int) or not min_count <= count <= MAX_SPEAKER_COUNT:
        raise SettingsError(f"count must be an integer from {min_count} to {MAX_SPEAKER_COUNT}, got {count!r}")


def _compute_enrolled_weights(
    library: Library, named_speakers: Sequence[int], prior: Mapping[str, float]
) -> NDArray[np.float64]:
    """Return the unnormalized prior (speaker,) of the enrolled speakers."""
    explicit_weights = dict.fromkeys(named_speakers, 1.0)
    for name, probability in prior.items():
        index = library.index(name)
        weight = float(probability)
        if not math.isfinite(weight) or not 0 <= weight <= 1:
            raise SettingsError(f"prior probabilities must be from 0 to 1, got {probability!r} for {name!r}")
        explicit_weights[index] = weight
    remainder = max(0.0, 1 - sum(explicit_weights.values()))
    omitted_count = max(1, len(library) - len(explicit_weights))
    weights = np.full(len(library), remainder / omitted_count)
    weights[list(explicit_weights)] = list(explicit_weights.values())
    if not weights.any():
        raise SettingsError("prior gives probability 0 to every enrolled speaker")
    return weights
