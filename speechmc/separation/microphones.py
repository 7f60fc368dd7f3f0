"""Recordings with a close microphone per speaker: finding the microphones, and cancelling the bleed between them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.fft
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from speechmc.dsp import stft

NO_MICROPHONE = -1

_MIN_LEVEL_SUBSTEPS = 6  # about 0.3 s; channel levels are not estimated from less speech
_MAX_MUTUAL_BLEED = 10 ** (-16 / 10)  # the product of two microphones' bleed into each other, in which gains cancel
# A speaker shares a microphone if their bleed is below `_LOW_BLEED`, or within this factor of its nearest speaker's.
_MAX_BLEED_FACTOR = 4.0
_LOW_BLEED = 0.1

_DECAY_PER_FRAME = 0.8  # of the power of reverberation: 60 dB in 1 s, longer than in most rooms
# A frame has sound of its own from the first of these ratios to the predicted bleed, and certainly from the second.
_MIN_DIRECT_RATIO = 3.0
_MAX_DIRECT_RATIO = 8.0
_EPSILON = 1e-12  # a power, relative to a peak amplitude of one


class MicrophoneLayout(NamedTuple):
    """The close microphones of one recording. A microphone is identified by its channel."""

    track_channels: NDArray[np.intp]  # (track,): the speaker's microphone, or `NO_MICROPHONE`
    bleed: NDArray[np.floating]  # (microphone, channel): power relative to the microphone's; zero for other rows
    nearest_tracks: dict[int, NDArray[np.int8]]  # by microphone: (substep,), its speaker with the nearest turn

    def can_separate(self, activity: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return (substep,): whether `activity` (track, substep) has speakers, each on a different microphone."""
        active_microphone_count = sum(
            activity[self.track_channels == channel].any(0) for channel in self.nearest_tracks
        )
        return activity.any(0) & (active_microphone_count == activity.sum(0))


def find_microphones(speech_activity: NDArray[np.bool_], power: NDArray[np.floating]) -> MicrophoneLayout | None:
    """Find the close microphones from each speaker's channel levels, or return None if there are fewer than two.

    Args:
        speech_activity: (track, substep): the turns.
        power: (channel, substep): of the enhanced audio.
    """
    levels = _estimate_track_levels(speech_activity, power)
    loudest_channels = {track: int(track_levels.argmax()) for track, track_levels in levels.items()}

    min_bleed: dict[int, NDArray[np.floating]] = {}  # by microphone: the levels of its nearest speaker
    for channel in dict.fromkeys(loudest_channels.values()):
        bleed = min((levels[track] for track in levels if loudest_channels[track] == channel), key=np.sum)
        if all(bleed[other] * min_bleed[other][channel] < _MAX_MUTUAL_BLEED for other in min_bleed):
            min_bleed[channel] = bleed

    track_channels = np.full(len(speech_activity), NO_MICROPHONE)
    bleed_matrix = np.zeros((len(power), len(power)), np.float32)
    microphones = list(min_bleed)
    for track, channel in loudest_channels.items():
        if channel not in min_bleed:
            continue
        max_levels = np.maximum(_MAX_BLEED_FACTOR * min_bleed[channel], _LOW_BLEED)
        if (levels[track] <= max_levels)[microphones].all():
            track_channels[track] = channel
            bleed_matrix[channel] = np.maximum(bleed_matrix[channel], levels[track])
    if len(microphones) < 2:
        return None
    nearest_tracks = {
        channel: _find_nearest_tracks(speech_activity & (track_channels == channel)[:, None]) for channel in microphones
    }
    return MicrophoneLayout(track_channels, bleed_matrix, nearest_tracks)


def split_by_microphone(audio: Tensor, sample_rate: int, bleed: Tensor) -> Iterator[Tensor]:
    """Yield, for each channel, the part (block, channel, sample) of `audio` that originates at that microphone.

    Each time-frequency bin of a channel is divided between the microphone's own sound and the bleed that the other
    microphones' powers predict, as by a Wiener filter. A frame that the bleed alone explains has no sound of its own.
    The parts sum to `audio`.

    Args:
        audio: (block, channel, sample).
        sample_rate: In Hz.
        bleed: (block, microphone, channel): `MicrophoneLayout.bleed` of each block.
    """
    hop = scipy.fft.next_fast_len(round(sample_rate * stft.HOP / stft.RATE), real=True)
    peak = audio.abs().amax((1, 2), keepdim=True).clamp_min(torch.finfo().tiny)
    spectrum = stft.stft(audio / peak, hop)  # (block, channel, frame, bin)
    power = stft.power(spectrum)
    channel_count = audio.shape[1]
    cross_bleed = bleed * (1 - torch.eye(channel_count, device=audio.device))

    reverberant_power = _add_reverberation(power)
    bleed_power = torch.einsum("bmc,bmtf->bctf", cross_bleed, reverberant_power)
    direct_ratio = power.sum(3, keepdim=True) / (bleed_power.sum(3, keepdim=True) + _EPSILON)
    gate = ((direct_ratio - _MIN_DIRECT_RATIO) / (_MAX_DIRECT_RATIO - _MIN_DIRECT_RATIO)).clamp_(0, 1)
    is_microphone = bleed.diagonal(0, 1, 2)[..., None, None]
    direct_power = (power - bleed_power).clamp_min_(0) * gate * is_microphone + _EPSILON

    spectrum = spectrum / (direct_power + bleed_power)
    for microphone in range(channel_count):
        part_power = cross_bleed[:, microphone, :, None, None] * reverberant_power[:, microphone, None]
        part_power[:, microphone] = direct_power[:, microphone]
        yield stft.istft(spectrum * part_power, audio.shape[2], hop) * peak


def _estimate_track_levels(
    speech_activity: NDArray[np.bool_], power: NDArray[np.floating]
) -> dict[int, NDArray[np.floating]]:
    """Return the channel levels by track, in descending order of single-speaker speech.

    Bleed can be mistaken for overlap, so a track without such speech is still used if one channel dominates its turns.
    """
    activity = speech_activity & power.any(0)
    is_solo = activity & (activity.sum(0) == 1)
    levels = {}
    for track in np.argsort(-is_solo.sum(1), kind="stable").tolist():
        if is_solo[track].sum() >= _MIN_LEVEL_SUBSTEPS:
            levels[track] = _estimate_channel_levels(power[:, is_solo[track]])
        elif activity[track].sum() >= _MIN_LEVEL_SUBSTEPS:
            track_levels = _estimate_channel_levels(power[:, activity[track]])
            if np.count_nonzero(track_levels > _LOW_BLEED) == 1:
                levels[track] = track_levels
    return levels


def _estimate_channel_levels(power: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return one speaker's power (channel,) relative to the loudest channel, from `power` (channel, substep).

    The median over the louder half of the substeps ignores pauses, and turns that have the wrong speaker.
    """
    total_power = power.sum(0)
    is_loud = total_power >= np.median(total_power)
    levels = np.median(power[:, is_loud] / total_power[is_loud], 1)
    return levels / max(levels.max(), _EPSILON)


def _find_nearest_tracks(activity: NDArray[np.bool_]) -> NDArray[np.int8]:
    """Return (substep,): the track of `activity` (track, substep) that is active nearest to each substep."""
    (nearest_substep,) = ndimage.distance_transform_edt(~activity.any(0), return_distances=False, return_indices=True)
    return activity.argmax(0).astype(np.int8)[nearest_substep]


def _add_reverberation(power: Tensor) -> Tensor:
    """Raise `power` (..., frame, bin) to its exponential moving average over past frames."""
    frame_index = torch.arange(power.shape[-2], device=power.device)
    lag = frame_index[:, None] - frame_index
    weights = (1 - _DECAY_PER_FRAME) * _DECAY_PER_FRAME ** lag.clamp_min(0)
    is_significant = (lag >= 0) & (weights > _EPSILON)  # also avoids denormals
    return power.maximum(weights.where(is_significant, 0) @ power)
