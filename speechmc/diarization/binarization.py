"""Converting speaker activity probabilities to speech segments."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.steps import SUBSTEPS_PER_STEP

# Radii of the morphological filters, in substeps.
_CLOSING_RADIUS = 5  # a pause of up to twice this, about 0.5 s, does not end a turn
_OPENING_RADIUS = 2  # a turn must exceed twice this, about 0.2 s, which retains words and removes clicks
# Hysteresis: speech must exceed the lower threshold, and the upper one somewhere in the surrounding second.
_SPEECH_THRESHOLD = 0.5
_PEAK_SPEECH_THRESHOLD = 0.9
_PEAK_RADIUS = 2 * _CLOSING_RADIUS
_OVERLAP_THRESHOLD = 0.55  # above this activity, a cluster is active even if it is not the most probable one
_MIN_INTERPOLATION_WEIGHT = 1e-3
_INACTIVE = -1.0  # replaces the probability of an inactive substep, so that one tensor is copied to the host


class Segment(NamedTuple):
    """An interval of one cluster's speech."""

    cluster: int
    start: int  # in substeps
    end: int  # in substeps, exclusive
    probability: float  # the cluster's mean activity in the interval


def dilate_activity(values: Tensor, radius: int) -> Tensor:
    """Return the maximum of `values` (batch, cluster, substep) within `radius` substeps of each substep."""
    return F.max_pool1d(values, 2 * radius + 1, 1, radius)


def apply_min_durations(active: Tensor) -> Tensor:
    """Fill short pauses in the binary float tensor `active` (batch, cluster, substep), then remove short segments."""
    erosion_radius = _CLOSING_RADIUS + _OPENING_RADIUS  # one erosion ends the closing and begins the opening
    # Each step rebinds `active`, which frees the previous tensor.
    active = dilate_activity(F.pad(active, (erosion_radius, erosion_radius)), _CLOSING_RADIUS)
    active = 1 - active
    active = 1 - dilate_activity(active, erosion_radius)
    return dilate_activity(active, _OPENING_RADIUS)[..., erosion_radius:-erosion_radius]


def binarize_activity(speech_probability: Tensor, speaker_activity: Tensor) -> tuple[Tensor, Tensor]:
    """Decide which clusters are speaking in each substep.

    Args:
        speech_probability: (batch, step, substep of the step).
        speaker_activity: (batch, step, cluster): the probability that each cluster is speaking, or spoke last.

    Returns:
        The decisions as zeros and ones, and the interpolated `speaker_activity`. Both are (batch, cluster, substep).
    """
    step_weight = speech_probability.mean(2, keepdim=True).square() + _MIN_INTERPOLATION_WEIGHT
    weighted = torch.cat([speaker_activity * step_weight, step_weight], 2).mT
    activity = F.interpolate(weighted, scale_factor=SUBSTEPS_PER_STEP, mode="linear")
    activity = activity[:, :-1] / activity[:, -1:]

    cluster_index = torch.arange(speaker_activity.shape[2], device=speaker_activity.device)[:, None]
    is_top_cluster = activity.argmax(1, keepdim=True) == cluster_index
    is_selected = is_top_cluster | (activity > _OVERLAP_THRESHOLD)
    speech = speech_probability.flatten(1)[:, None]
    is_speech = (speech > _SPEECH_THRESHOLD) & (dilate_activity(speech, _PEAK_RADIUS) > _PEAK_SPEECH_THRESHOLD)
    return apply_min_durations((is_selected & is_speech).float()), activity


def extract_segments(active: Tensor, probability: Tensor, lengths: Tensor) -> list[list[Segment]]:
    """Return each recording's runs of active substeps, sorted by start.

    Args:
        active: (batch, cluster, substep): zeros and ones.
        probability: (batch, cluster, substep): the values to average over each segment.
        lengths: (batch,): the length of each recording, in substeps.
    """
    is_valid = torch.arange(active.shape[2], device=active.device) < lengths[:, None, None]
    values = F.pad(probability.where(active.bool() & is_valid, _INACTIVE), (1, 1), value=_INACTIVE).cpu().numpy()

    # In the flattened array, edges alternate between the start and the end of a segment.
    edges = np.flatnonzero(np.diff(values.ravel() != _INACTIVE)) + 1
    rows, clusters, padded_starts = np.unravel_index(edges[::2], values.shape)
    starts = padded_starts - 1
    ends = starts + edges[1::2] - edges[::2]
    probability_sums = np.add.reduceat(values.ravel(), edges)[::2]
    mean_probabilities = (probability_sums / (ends - starts)).clip(0, 1)

    order = np.lexsort((starts, rows))
    columns = [column[order].tolist() for column in (rows, clusters, starts, ends, mean_probabilities)]
    segments: list[list[Segment]] = [[] for _ in values]
    for row, cluster, start, end, mean_probability in zip(*columns):
        segments[row].append(Segment(cluster=cluster, start=start, end=end, probability=mean_probability))
    return segments
