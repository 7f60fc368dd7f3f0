"""Conversations simulated from monologues, and the diarization error rate."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage, optimize

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.results import Turn

Mask = NDArray[np.bool_]
Seconds = NDArray[np.float64]

_FRAMES_PER_SECOND = 100
_FRAME_SAMPLES = RATE // _FRAMES_PER_SECOND

# A frame is speech if its level is within `_SPEECH_RANGE_DB` of this quantile, or if it lies in a short pause.
_PEAK_QUANTILE = 0.95
_SPEECH_RANGE_DB = 27
_MAX_PAUSE_FRAMES = 50

# Turn durations are log-normal, and clipped.
_MEDIAN_TURN_SECONDS = 2.5
_TURN_LOG_STD = 0.7
_TURN_SECONDS_RANGE = (0.7, 10)
_CUT_RADIUS_FRAMES = 25  # a turn ends at the frame of minimum level within this distance of its drawn end
_MIN_REMAINING_FRAMES = 80  # no turn starts this close to the end of a monologue

_MEAN_GAP_SECONDS = 0.35
_OVERLAP_FRAMES_RANGE = (30, 150)
_MAX_OVERLAP_FRACTION = 0.5  # of either turn
_MARGIN_FRAMES = 50  # of silence at both ends of a conversation
_MAX_GAIN_DB = 4.0  # each speaker's level is offset by up to this much, in either direction
_MIN_STD = 1e-12  # keeps the gain of a silent monologue finite


class SimulatedConversation(NamedTuple):
    """A conversation before mixing."""

    tracks: dict[str, Samples]  # (sample,) by speaker name
    turns: list[Turn]


class DiarizationErrors(NamedTuple):
    """Durations in seconds. Overlapped speech counts once per speaker."""

    missed: float
    false_alarm: float
    confused: float
    speech: float

    @property
    def rate(self) -> float:
        """The diarization error rate, or NaN if the reference has no speech."""
        return (self.missed + self.false_alarm + self.confused) / self.speech if self.speech else float("nan")


def simulate_conversation(
    monologues: Mapping[str, Samples], random: Generator, seconds: float, overlap: float
) -> SimulatedConversation:
    """Interleave segments of monologues. Every speaker gets one turn, and then the order is random.

    Args:
        monologues: Speech (sample,) at 16 kHz, by speaker name.
        random: Draws the levels, the order, the durations and the gaps.
        seconds: The maximum duration. The conversation is shorter if the monologues are exhausted.
        overlap: The probability that a turn starts before the previous one ends.
    """
    max_frames = int(seconds * RATE) // _FRAME_SAMPLES
    segment_iterators = {name: _split_monologue(speech, random) for name, speech in monologues.items()}
    tracks = {name: np.zeros(max_frames * _FRAME_SAMPLES, np.float32) for name in monologues}
    gains = {
        name: 10 ** (random.uniform(-_MAX_GAIN_DB, _MAX_GAIN_DB) / 20) / max(speech.std(), _MIN_STD)
        for name, speech in monologues.items()
    }
    turns: list[Turn] = []
    unused_speakers = list(monologues)
    previous_speaker = None
    previous_end = _MARGIN_FRAMES
    previous_length = 0
    while candidates := [name for name in segment_iterators if name != previous_speaker]:
        speaker = unused_speakers.pop() if unused_speakers else candidates[random.integers(len(candidates))]
        segment = next(segment_iterators[speaker], None)
        if segment is None:
            del segment_iterators[speaker]
            continue
        waveform, activity = segment
        start = previous_end + _sample_gap(random, overlap, min(previous_length, len(activity)))
        if start + len(activity) > max_frames:
            if turns:
                break
            activity = activity[: max_frames - start]  # truncates the first turn, so that the conversation is not empty
            waveform = waveform[: len(activity) * _FRAME_SAMPLES]
        tracks[speaker][start * _FRAME_SAMPLES :][: len(waveform)] += gains[speaker] * waveform
        turns += _extract_turns(activity, start, speaker)
        previous_speaker = speaker
        previous_end = start + len(activity)
        previous_length = len(activity)
    sample_count = (previous_end + _MARGIN_FRAMES) * _FRAME_SAMPLES
    nonsilent_tracks = {name: track[:sample_count] for name, track in tracks.items() if track.any()}
    return SimulatedConversation(nonsilent_tracks, sorted(turns))


def _sample_gap(random: Generator, overlap_probability: float, shorter_turn_frames: int) -> int:
    """Draw the number of frames between two turns, which is negative if they overlap."""
    overlap_frames = min(random.uniform(*_OVERLAP_FRAMES_RANGE), _MAX_OVERLAP_FRACTION * shorter_turn_frames)
    if random.random() < overlap_probability:
        return int(-overlap_frames)
    return int(random.exponential(_FRAMES_PER_SECOND * _MEAN_GAP_SECONDS))


def _extract_turns(activity: Mask, start_frame: int, speaker: str) -> list[Turn]:
    """Return a turn for each run of active frames in `activity` (frame,), which begins at `start_frame`."""
    boundaries = start_frame + np.flatnonzero(np.diff(activity, prepend=False, append=False)).reshape(-1, 2)
    return [
        Turn(onset / _FRAMES_PER_SECOND, offset / _FRAMES_PER_SECOND, speaker) for onset, offset in boundaries.tolist()
    ]


def _split_monologue(speech: Samples, random: Generator) -> Iterator[tuple[Samples, Mask]]:
    """Yield segments (sample,) that end at minima of the level, each with its speech activity (frame,)."""
    frames = speech[: len(speech) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    if not frames.any():
        return
    level_db = 10 * np.log10(frames.var(1) + 1e-12)
    above_threshold = level_db > np.quantile(level_db, _PEAK_QUANTILE) - _SPEECH_RANGE_DB
    padded_activity = ndimage.binary_closing(np.pad(above_threshold, _MAX_PAUSE_FRAMES), np.ones(_MAX_PAUSE_FRAMES))
    activity = padded_activity[_MAX_PAUSE_FRAMES:-_MAX_PAUSE_FRAMES]
    cut = 0
    while len(speech_offsets := np.flatnonzero(above_threshold[cut:-_MIN_REMAINING_FRAMES])):
        start = cut + speech_offsets[0]
        duration = np.clip(_MEDIAN_TURN_SECONDS * np.exp(random.normal(0, _TURN_LOG_STD)), *_TURN_SECONDS_RANGE)
        target_end = min(start + int(_FRAMES_PER_SECOND * duration), len(frames) - _CUT_RADIUS_FRAMES)
        cut_candidates = np.arange(target_end - _CUT_RADIUS_FRAMES, target_end + _CUT_RADIUS_FRAMES)
        cut = cut_candidates[level_db[cut_candidates].argmin()]
        end = start + np.flatnonzero(above_threshold[start:cut])[-1] + 1
        ramp = np.arange((end - start) * _FRAME_SAMPLES, dtype=np.float32) / _FRAME_SAMPLES
        fade = np.minimum(1, np.minimum(ramp, ramp[::-1]))  # over one frame at each end
        yield frames[start:end].ravel() * fade, activity[start:end]


def compute_diarization_errors(
    *, estimate: Sequence[Turn], reference: Sequence[Turn], enrolled: Sequence[str] = (), collar: float = 0.0
) -> tuple[DiarizationErrors, dict[str, str]]:
    """Score a diarization.

    Args:
        estimate: The hypothesis.
        reference: The ground truth.
        enrolled: Speakers who are correct only under their own name. The others get the optimal label assignment.
        collar: Seconds on each side of every reference boundary that are not scored.

    Returns:
        The errors, and the label in `estimate` of each matched speaker of `reference`.
    """
    reference_times = np.array([time for turn in reference for time in (turn.start, turn.end)])
    estimate_times = [time for turn in estimate for time in (turn.start, turn.end)]
    # No label changes inside a segment between two consecutive boundaries.
    boundaries = np.unique(np.r_[reference_times - collar, reference_times + collar, reference_times, estimate_times])
    in_collar = _make_segment_mask([(time - collar, time + collar) for time in reference_times], boundaries)
    durations = np.where(in_collar, 0.0, np.diff(boundaries))  # (segment,)

    reference_activity = _compute_speaker_activity(reference, boundaries)
    estimate_activity = _compute_speaker_activity(estimate, boundaries)
    mapping = _match_speakers(reference_activity, estimate_activity, durations, enrolled)
    correct = sum(durations @ (reference_activity[name] & estimate_activity[label]) for name, label in mapping.items())
    reference_count = sum(reference_activity.values(), np.zeros(len(durations)))
    estimate_count = sum(estimate_activity.values(), np.zeros(len(durations)))
    errors = DiarizationErrors(
        missed=float(durations @ (reference_count - estimate_count).clip(0)),
        false_alarm=float(durations @ (estimate_count - reference_count).clip(0)),
        confused=float(durations @ np.minimum(reference_count, estimate_count) - correct),
        speech=float(durations @ reference_count),
    )
    return errors, mapping


def _make_segment_mask(intervals: Sequence[tuple[float, float]], boundaries: Seconds) -> Mask:
    """Return (segment,): whether any of `intervals` covers the segment between two consecutive `boundaries`."""
    count_changes = np.zeros(len(boundaries) + 1, int)
    np.add.at(count_changes, np.searchsorted(boundaries, [start for start, _ in intervals]), 1)
    np.add.at(count_changes, np.searchsorted(boundaries, [end for _, end in intervals]), -1)
    return count_changes.cumsum()[:-2] > 0


def _compute_speaker_activity(turns: Sequence[Turn], boundaries: Seconds) -> dict[str, Mask]:
    """Return a mask (segment,) for each speaker, in order of first appearance."""
    intervals: dict[str, list[tuple[float, float]]] = {}
    for turn in turns:
        intervals.setdefault(turn.speaker, []).append((turn.start, turn.end))
    return {speaker: _make_segment_mask(intervals[speaker], boundaries) for speaker in intervals}


def _match_speakers(
    reference: Mapping[str, Mask], estimate: Mapping[str, Mask], durations: Seconds, enrolled: Sequence[str]
) -> dict[str, str]:
    """Map `enrolled` speakers to their own name, and the others to the labels that maximize the shared duration."""
    unknown_speakers = [name for name in reference if name not in enrolled]
    labels = [label for label in estimate if label not in enrolled]
    shared_seconds = np.array(
        [durations @ (reference[name] & estimate[label]) for name in unknown_speakers for label in labels]
    ).reshape(len(unknown_speakers), len(labels))
    rows, columns = optimize.linear_sum_assignment(shared_seconds, maximize=True)
    mapping = {unknown_speakers[row]: labels[column] for row, column in zip(rows, columns)}
    return mapping | {name: name for name in reference if name in enrolled and name in estimate}
