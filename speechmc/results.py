"""The records that the engine returns."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from speechmc.audio.stream import Samples

# The values of `DiarizationTrace.paths` that are not speakers.
NON_SPEECH = -1
DROPPED_CLUSTER = -2


class Turn(NamedTuple):
    """A segment of one speaker's speech."""

    start: float
    """In seconds."""
    end: float
    """In seconds."""
    speaker: str
    """An enrolled name or, for unknown speakers, `guest-1`, `guest-2` and so on."""
    probability: float = 1.0
    """The probability that this speaker is active in the segment."""


class Diagnostic(NamedTuple):
    """The convergence diagnostics of one monitored quantity."""

    rhat: float  # rank-normalized split R-hat
    ess: float  # bulk effective sample size


class Excerpt(NamedTuple):
    """The part of a recording that its draws or its particle history describe, as mono audio at 16 kHz."""

    start: float  # in seconds
    noisy: Samples
    tracks: dict[str, Samples]
    posterior_std: Samples | None = None  # of each sample of the enhanced track


class DiarizationTrace(NamedTuple):
    """The draws of the diarization chains."""

    paths: NDArray[Any]  # (chain, step): the last draw, as an index into `speakers`, `NON_SPEECH` or `DROPPED_CLUSTER`
    speaker_count: NDArray[Any]  # (chain, sweep), including the burn-in


@dataclass
class Result:
    """The result of `identify` or `enhance` for one recording."""

    speaker: str | None
    """`closest`, if `probability` is at least 0.5."""
    closest: str | None
    """The identified speaker with the most speech or, if there is none, the best match for the main speaker."""
    probability: float
    """The posterior probability of `closest`; zero if there is no speech."""
    posterior: dict[str, float]
    """The posterior probability of each enrolled speaker. The remainder is that of an unknown speaker."""
    snr_db: float | None
    """The estimated SNR of the input."""
    rhat: float | None
    """The largest R-hat of the monitored quantities. Without a run for draws or targets, the median over blocks."""
    turns: list[Turn]
    """The diarization, sorted by start time."""
    speakers: tuple[str, ...]
    """The labels of all speakers, including unknown ones, by descending speech duration."""
    diagnostics: dict[str, Diagnostic]
    """The R-hat and effective sample size of each monitored quantity, in the block with the most speech."""
    audio: Any = field(default=None, repr=False)
    """The enhanced audio, of the input's type and shape."""
    samples: Any = field(default=None, repr=False)
    """With `samples=N`: N posterior draws of the clean audio, on a new first axis."""
    draws: dict[str, NDArray[Any]] | None = field(default=None, repr=False)
    """With `draws=True`: the sampler's draws (chain, draw, ...), in the block with the most speech."""
    excerpt: Excerpt | None = field(default=None, repr=False)
    conversation: DiarizationTrace | None = field(default=None, repr=False)
    warmup_draws: dict[str, NDArray[Any]] | None = field(default=None, repr=False)
    """With `draws=True`: the draws of the warm-up sweeps, which precede `draws`."""
    converged: bool | None = None
    """Whether the chains met their R-hat and ESS targets within `max_sweeps`; None if they had no targets."""


@dataclass
class Separation:
    """The result of `separate`. The sources and the residual sum to the input, and have its type and shape."""

    speakers: tuple[str, ...]
    """The speakers named in the call, in that order, and then all others by descending speech duration."""
    turns: list[Turn]
    """The diarization, sorted by start time."""
    sources: dict[str, Any] = field(default_factory=dict, repr=False)
    """A track for each of `speakers`."""
    residual: Any = field(default=None, repr=False)
    """The input minus the sources, which is mostly noise."""
    history: dict[str, NDArray[Any]] | None = field(default=None, repr=False)
    """With `history=True`: the filter's weights, log evidence, ancestors and states in the first overlap."""
    excerpt: Excerpt | None = field(default=None, repr=False)
    conversation: DiarizationTrace | None = field(default=None, repr=False)


def compute_talk_time(turns: list[Turn]) -> dict[str, float]:
    """Return the seconds of speech of each speaker in `turns`, in descending order."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for turn in turns:
        seconds[turn.speaker] = seconds[turn.speaker] + turn.end - turn.start
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
