"""The assignment of each part of a recording to the tracks of its speakers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from speechmc.dsp.steps import SUBSTEP_SECONDS
from speechmc.library import Speaker
from speechmc.results import Turn
from speechmc.separation.microphones import MicrophoneLayout, find_microphones
from speechmc.separation.turn_extension import extend_turns

_MAX_SIMULTANEOUS_SPEAKERS = 2  # the filters have two chains
_MAX_GAP_SUBSTEPS = 6  # overlaps of one pair of speakers that are this close are filtered as one


class OverlapRegion(NamedTuple):
    """An interval, in substeps, in which two tracks are active."""

    start: int
    end: int
    pair: tuple[int, int]  # indices into `SeparationPlan.speakers`


class SeparationPlan(NamedTuple):
    """The tracks of one recording. Where two are active at once, the filter divides the audio between them."""

    speakers: tuple[str, ...]
    turns: list[Turn]  # empty if `is_fully_overlapped`
    track_activity: NDArray[np.bool_]  # (speaker, substep): `speech_activity`, extended into the gaps
    speech_activity: NDArray[np.bool_]  # (speaker, substep): the turns
    is_detected_speech: NDArray[np.bool_]  # (substep,): outside the turns, such speech belongs to no track
    filter_speakers: Mapping[int, Speaker]  # by track: the speech from which the filter models that speaker
    microphones: MicrophoneLayout | None = None
    # Only for two speakers who overlap throughout: the probability that each label is right.
    pair_probabilities: tuple[float, ...] = ()

    @property
    def is_fully_overlapped(self) -> bool:
        """Whether both tracks are always active, so that the turns are derived from the separated tracks."""
        return bool(self.pair_probabilities)

    def refine_with_power(self, power: NDArray[np.floating]) -> "SeparationPlan":
        """Return the plan with its gaps and microphones set from the enhanced audio's `power` (channel, substep)."""
        return self._replace(
            track_activity=extend_turns(self.speech_activity, self.is_detected_speech, power.sum(0)),
            microphones=find_microphones(self.speech_activity, power) if len(power) > 1 else None,
        )

    def find_filtered_substeps(self, start: int = 0, end: int | None = None) -> NDArray[np.bool_]:
        """Return (substep,) from `start` to `end`: where two tracks are active, and no microphones separate them."""
        activity = self.track_activity[:, start:end]
        is_overlap = activity.sum(0) > 1
        return is_overlap & ~self.microphones.can_separate(activity) if self.microphones else is_overlap

    def find_overlaps(self, start: int, end: int) -> list[OverlapRegion]:
        """Return the filtered overlaps between the substeps `start` and `end`, with positions relative to `start`."""
        activity = self.track_activity[:, start:end]
        substeps = np.flatnonzero(self.find_filtered_substeps(start, end))
        if not len(substeps):
            return []
        pairs = activity[:, substeps].T.nonzero()[1].reshape(-1, 2)
        is_boundary = (np.diff(substeps) > _MAX_GAP_SUBSTEPS) | np.diff(pairs, axis=0).any(1)
        boundaries = np.flatnonzero(is_boundary) + 1
        regions = []
        for run, run_pairs in zip(np.split(substeps, boundaries), np.split(pairs, boundaries)):
            first_track, second_track = run_pairs[0].tolist()
            regions.append(OverlapRegion(int(run[0]), int(run[-1]) + 1, (first_track, second_track)))
        return regions

    def find_overlapping_tracks(self) -> list[int]:
        """Return the indices of the tracks that the filter has to separate from another."""
        return np.flatnonzero((self.track_activity & self.find_filtered_substeps()).any(1)).tolist()

    def find_single_speaker_activity(self, track: int) -> NDArray[np.bool_]:
        """Return (substep,): where the speaker of `track` is the only one who speaks."""
        return self.speech_activity[track] & (self.speech_activity.sum(0) == 1)


def plan_from_turns(
    speakers: Sequence[str], turns: list[Turn], detected_turns: Iterable[Turn], duration_seconds: float
) -> SeparationPlan:
    """Plan a track for each of `speakers`.

    Args:
        speakers: The labels of the tracks, which include all speakers of `turns`.
        turns: When each track is active. Of more than two simultaneous turns, the two shortest are used.
        detected_turns: The diarization. Speech that it has and `turns` omit is left to the residual.
        duration_seconds: The length of the recording.
    """
    speech_activity = np.zeros((len(speakers), _count_substeps(duration_seconds)), bool)
    speaker_count = np.zeros(speech_activity.shape[1], np.int8)
    for turn in sorted(turns, key=lambda turn: turn.end - turn.start):
        substeps = _get_substeps(turn)
        activity = speech_activity[speakers.index(turn.speaker), substeps]
        is_added = ~activity & (speaker_count[substeps] < _MAX_SIMULTANEOUS_SPEAKERS)
        activity |= is_added
        speaker_count[substeps] += is_added
    is_detected_speech = np.zeros(speech_activity.shape[1], bool)
    for turn in detected_turns:
        is_detected_speech[_get_substeps(turn)] = True
    return SeparationPlan(
        speakers=tuple(speakers),
        turns=turns,
        track_activity=extend_turns(speech_activity, is_detected_speech),
        speech_activity=speech_activity,
        is_detected_speech=is_detected_speech,
        filter_speakers={},
    )


def plan_full_overlap(
    probabilities: Mapping[str, float], filter_speakers: Sequence[Speaker], duration_seconds: float
) -> SeparationPlan:
    """Plan tracks for two speakers who overlap throughout.

    Args:
        probabilities: The two labels, each with the probability that it is right.
        filter_speakers: The speech that models each of them.
        duration_seconds: The length of the recording.
    """
    track_activity = np.ones((2, _count_substeps(duration_seconds)), bool)
    return SeparationPlan(
        speakers=tuple(probabilities),
        turns=[],
        track_activity=track_activity,
        speech_activity=~track_activity,
        is_detected_speech=track_activity[0],
        filter_speakers=dict(enumerate(filter_speakers)),
        pair_probabilities=tuple(probabilities.values()),
    )


def _get_substeps(turn: Turn) -> slice:
    """Return the substeps nearest to `turn`, at least one."""
    start = round(turn.start / SUBSTEP_SECONDS)
    return slice(start, max(start + 1, round(turn.end / SUBSTEP_SECONDS)))


def _count_substeps(duration_seconds: float) -> int:
    return int(duration_seconds / SUBSTEP_SECONDS) + 2  # one for the remainder, and one for the last gain ramp
