"""Extending turns: into the gaps, which hold breaths, laughter and reverberation, and across speaker changes."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from speechmc.dsp.steps import SUBSTEP_SECONDS

_MAX_EXTENSION_SUBSTEPS = round(4.0 / SUBSTEP_SECONDS)  # covers a laugh; the middle of a longer gap is in no track
_MARGIN_SUBSTEPS = round(0.4 / SUBSTEP_SECONDS)  # excluded speech that ends this close to a turn is part of it
_BOUNDARY_SUBSTEPS = 3  # on each side of a speaker change: half a step, the diarizer's resolution
_SMOOTHING_SUBSTEPS = 3  # 0.14 s, which exceeds the pause between two bursts of a laugh


def extend_turns(
    speech_activity: NDArray[np.bool_], is_excluded: NDArray[np.bool_], power: NDArray[np.floating] | None = None
) -> NDArray[np.bool_]:
    """Extend each turn into the gaps beside it, and slightly into an adjacent turn of another speaker.

    A gap between two speakers is split where it is quietest. A speaker change is often misplaced or hides a short
    overlap, so it is made an overlap, and the filter decides.

    Args:
        speech_activity: (track, substep): the turns.
        is_excluded: (substep,): speech that belongs to no track. Outside the turns, it counts as another speaker's.
        power: (substep,): of the enhanced audio. Without it, gaps are split in the middle.

    Returns:
        The activity (track, substep), with at most one track in a gap and two elsewhere.
    """
    if not speech_activity.any():
        return speech_activity
    return _fill_gaps(speech_activity, is_excluded, power) | _find_boundary_overlaps(speech_activity)


def _find_boundary_overlaps(speech_activity: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return (track, substep): a second track for each single-speaker substep near another speaker's turn."""
    is_near_turn = ndimage.maximum_filter1d(speech_activity, 2 * _BOUNDARY_SUBSTEPS + 1, axis=1)
    is_candidate = is_near_turn & ~speech_activity & (speech_activity.sum(0) == 1)
    return is_candidate & (is_candidate.cumsum(0, np.int8) == 1)


def _fill_gaps(
    speech_activity: NDArray[np.bool_], is_excluded: NDArray[np.bool_], power: NDArray[np.floating] | None
) -> NDArray[np.bool_]:
    is_speech = speech_activity.any(0)
    substep_count = speech_activity.shape[1]
    is_near_turn = ndimage.maximum_filter1d(is_speech, 2 * _MARGIN_SUBSTEPS + 1)
    is_unlabelled = ndimage.binary_propagation(is_excluded & ~is_near_turn, mask=is_excluded & ~is_speech)
    activity = np.vstack([speech_activity, is_unlabelled])
    owners = activity.argmax(0)
    if power is not None:
        power = ndimage.uniform_filter1d(power, _SMOOTHING_SUBSTEPS)

    gaps = np.flatnonzero(np.diff(~activity.any(0), prepend=False, append=False)).reshape(-1, 2)
    for start, end in gaps.tolist():
        if start == 0:
            split = start
        elif end == substep_count:
            split = end
        elif power is None or owners[start - 1] == owners[end]:
            split = (start + end) // 2
        else:
            split = start + int(power[start:end].argmin())
        if start > 0:
            activity[owners[start - 1], start : min(split, start + _MAX_EXTENSION_SUBSTEPS)] = True
        if end < substep_count:
            activity[owners[end], max(split, end - _MAX_EXTENSION_SUBSTEPS) : end] = True
    return activity[:-1]
