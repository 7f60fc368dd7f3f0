"""The gains that route a batch of enhanced blocks, and the filter's outputs, to the speakers' tracks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.preprocessing import PreprocessedBatch
from speechmc.batching.transfers import move_to_device
from speechmc.dsp.steps import SUBSTEP_SAMPLES, SUBSTEP_SECONDS
from speechmc.separation.microphones import MicrophoneLayout, split_by_microphone
from speechmc.separation.plan import SeparationPlan

_CONTEXT_SUBSTEPS = 1  # on each side of an overlap, for the gain ramp


class Mixture(NamedTuple):
    """An overlap that the filter has to separate."""

    block_index: int
    start: int  # in substeps of the block, including the context
    pair: tuple[int, int]  # track indices
    audio: Tensor  # (sample,): enhanced, at 16 kHz


class Routing(NamedTuple):
    """The gains of a batch of blocks, per substep."""

    direct_gain: NDArray[np.float32]  # (block, track, microphone, substep): on each part of the enhanced audio
    filter_gain: NDArray[np.float32]  # (block, track, 2, substep): on each of the filter's two outputs
    mixtures: list[Mixture]
    bleed: NDArray[np.float32] | None  # (block, microphone, channel); if None, the microphone axis has length one


def compute_routing(
    plans: Sequence[SeparationPlan], first_substeps: Sequence[int], batch: PreprocessedBatch
) -> Routing:
    """Decide for each substep of each block whether it goes to a track directly, by microphone, or through the filter.

    Args:
        plans: The plan of each block's recording.
        first_substeps: The position of each block in its recording.
        batch: The enhanced blocks, one row each.
    """
    track_count = max(1, *(len(plan.speakers) for plan in plans))
    substep_count = batch.audio.shape[1] // SUBSTEP_SAMPLES + 2
    bleed = _collate_bleed(plans, batch.row_index.shape[1])
    microphone_count = 1 if bleed is None else bleed.shape[1]
    direct_gain = np.zeros((len(plans), track_count, microphone_count, substep_count), np.float32)
    filter_gain = np.zeros((len(plans), track_count, 2, substep_count), np.float32)
    mixtures = []
    for index, (plan, first_substep, length) in enumerate(zip(plans, first_substeps, batch.resampled_lengths)):
        activity = plan.track_activity[:, first_substep : first_substep + substep_count]
        block_gain = direct_gain[index, : len(activity), :, : activity.shape[1]]
        block_gain[:] = (activity / activity.sum(0).clip(1))[:, None]
        if plan.microphones:
            _route_microphones(block_gain, plan.microphones, activity, first_substep)
        for start, end, pair in plan.find_overlaps(first_substep, first_substep + length // SUBSTEP_SAMPLES + 2):
            if all(track in plan.filter_speakers for track in pair):
                direct_gain[index, ..., start:end] = 0
                filter_gain[index, list(pair), [0, 1], start:end] = 1
                context_start = max(0, start - _CONTEXT_SUBSTEPS)
                samples = slice(
                    context_start * SUBSTEP_SAMPLES, min(length, (end + _CONTEXT_SUBSTEPS) * SUBSTEP_SAMPLES)
                )
                mixtures.append(Mixture(index, context_start, pair, batch.audio[index, samples]))
    return Routing(direct_gain, filter_gain, mixtures, bleed)


def apply_direct_gain(routing: Routing, batch: PreprocessedBatch) -> Tensor:
    """Return the tracks (block, track, channel, sample) of `batch`, without the overlaps that are filtered."""
    if routing.bleed is None:
        return interpolate_gain(routing.direct_gain, batch) * batch.original[:, None]
    bleed = move_to_device(torch.from_numpy(routing.bleed), batch.original.device)
    tracks = batch.original.new_zeros(*routing.direct_gain.shape[:2], *batch.original.shape[1:])
    for microphone, part in enumerate(split_by_microphone(batch.original, batch.sample_rate, bleed)):
        tracks.addcmul_(interpolate_gain(routing.direct_gain[:, :, microphone, None], batch), part[:, None])
    return tracks


def interpolate_gain(gain: NDArray[np.float32], batch: PreprocessedBatch) -> Tensor:
    """Upsample `gain` (block, track, input, substep) to the samples of `batch.original`, on its device.

    The ramps are linear and one substep long, so they preserve the sum of the gains.
    """
    flat_gain = move_to_device(torch.from_numpy(gain), batch.original.device).flatten(1, 2)
    upsampled = F.interpolate(flat_gain, scale_factor=batch.sample_rate * SUBSTEP_SECONDS, mode="linear")
    return upsampled[..., : batch.original.shape[2]].unflatten(1, gain.shape[1:3])


def _collate_bleed(plans: Sequence[SeparationPlan], channel_count: int) -> NDArray[np.float32] | None:
    if not any(plan.microphones for plan in plans):
        return None
    no_bleed = np.zeros((channel_count, channel_count))
    return np.array([plan.microphones.bleed if plan.microphones else no_bleed for plan in plans], np.float32)


def _route_microphones(
    gain: NDArray[np.float32], microphones: MicrophoneLayout, activity: NDArray[np.bool_], first_substep: int
) -> None:
    """Where the microphones separate the active speakers, send each one's sound to its speaker, active or not.

    Args:
        gain: (track, microphone, substep): one block's part of `Routing.direct_gain`, which is modified in place.
        microphones: Of the block's recording.
        activity: (track, substep): the block's part of `SeparationPlan.track_activity`.
        first_substep: The position of the block in its recording.
    """
    is_separable = microphones.can_separate(activity)
    track_index = np.arange(len(activity))[:, None]
    for channel, nearest_tracks in microphones.nearest_tracks.items():
        is_active = activity & (microphones.track_channels == channel)[:, None]
        is_nearest = track_index == nearest_tracks[first_substep : first_substep + activity.shape[1]]
        np.copyto(gain[:, channel], np.where(is_active.any(0), is_active, is_nearest), where=is_separable)
