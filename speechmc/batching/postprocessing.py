"""Conversion of 16 kHz mono estimates to the sample rate and channels of the recordings."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.preprocessing import PreprocessedBatch
from speechmc.dsp import stft
from speechmc.dsp.floors import compute_soft_minimum
from speechmc.dsp.resample import resample
from speechmc.inference.memory import split_into_tiles

_REFERENCE_BAND_HZ = (5000, 7500)  # its mean gain is extended to the high band above it, which inference does not model
_OVERSUBTRACTION = 2.0  # stationary noise fluctuates above its floor, so the floor underestimates its mean
_MIN_NOISE_FLOOR = 1e-4  # relative to the block's power; a lower floor is inaudible and is not subtracted
_TILE_SCALE = 4  # larger tiles: the dispatch of many small operations costs more here than cache misses
_FULL_SCALE = 0.999
_HOP_TOLERANCE = 0.1  # the relative range in which a hop length is searched
_FAST_FFT_MULTIPLE = (2 * 3 * 5 * 7 * 11) ** 16  # its divisors have no prime factor over 11


def postprocess_estimate(
    batch: PreprocessedBatch, speech: Tensor, usable: Tensor, min_gain: float, *, denoise_high_band: bool
) -> Tensor:
    """Convert a speech estimate to one peak-limited output track per block.

    Args:
        batch: The input.
        speech: The estimate (row, sample) of the speech in `batch.audio`.
        usable: A mask (row,). Rows where it is false pass through unchanged.
        min_gain: The fraction of the original that is mixed back in, which bounds the attenuation.
        denoise_high_band: As in `restore_format`.

    Returns:
        The tracks (block, 1, channel, sample).
    """
    original = batch.original[:, None]
    tracks = restore_format(batch, speech[:, None], denoise_high_band=denoise_high_band)
    tracks.lerp_(original, min_gain)
    tracks = limit_peaks(tracks, batch.peak, batch.sample_rate)
    is_usable = usable[batch.row_index]  # (block, channel)
    return tracks.where(is_usable[:, None, :, None], original)


def restore_format(batch: PreprocessedBatch, estimates: Tensor, *, denoise_high_band: bool = False) -> Tensor:
    """Convert estimates to the level, sample rate and channels of the original.

    The time-frequency gain of each estimate is applied to the original. Nothing is resampled back, so the stereo image
    and the content above 8 kHz are preserved.

    Args:
        batch: The input.
        estimates: Sources (row, track, sample) estimated from `batch.audio`.
        denoise_high_band: Also suppress stationary noise above the band that inference models.

    Returns:
        The tracks (block, track, channel, sample).
    """
    original = batch.original
    block_count, channel_count, length = original.shape
    if batch.is_native_format:
        return (estimates[..., :length] * batch.scale[:, None])[:, :, None]
    hop = _choose_hop(batch.sample_rate)
    hop_ratio = hop / batch.sample_rate * stft.RATE / stft.HOP  # the duration of `hop` over that of `stft.HOP`
    reference_bins = _get_reference_bins(batch.sample_rate)
    high_band_start = round(reference_bins.stop * hop_ratio)  # a bin of the original's STFT
    denoise_high_band = denoise_high_band and batch.sample_rate > stft.RATE
    has_single_rows = len(estimates) == block_count  # all channels of each block share one row

    restored = original.new_empty(block_count, estimates.shape[1], channel_count, length)
    for tile in split_into_tiles(block_count, restored[0].numel() // _TILE_SCALE + 1, original.device):
        row_index = batch.row_index[tile, :1] if has_single_rows else batch.row_index[tile]
        gain = _compute_gain(batch.audio[row_index], estimates[row_index].transpose(1, 2), reference_bins)
        spectrum = stft.stft(original[tile], hop)  # (block, channel, frame, bin)
        frame_count, bin_count = spectrum.shape[-2:]
        gain = _interpolate_axis(gain, -2, frame_count, hop_ratio)
        gain = _interpolate_axis(gain, -1, bin_count, 1 / hop_ratio)
        if denoise_high_band and high_band_start < bin_count:
            power = stft.power(spectrum[..., high_band_start:] / batch.scale[batch.row_index[tile], None])
            if has_single_rows:
                power = power.mean(1, keepdim=True)
            nonsilent_mask = stft.find_nonsilent_frames(original[tile], hop).any(1, keepdim=True)
            gain[..., high_band_start:] *= _compute_wiener_gain(power, nonsilent_mask)[:, None]
        restored[tile] = stft.istft(spectrum[:, None] * gain, length, hop)
    return restored


def upsample_deviations(batch: PreprocessedBatch, deviations: Tensor) -> Tensor:
    """Convert `deviations` (row, track, sample) from an estimate to (block, track, channel, sample) of the original."""
    resampled = resample(deviations * batch.scale[:, None], stft.RATE, batch.sample_rate)
    padding = batch.original.shape[2] - resampled.shape[2]
    return F.pad(resampled, (0, padding))[batch.row_index].transpose(1, 2)


def limit_peaks(tracks: Tensor, peak: Tensor, sample_rate: int) -> Tensor:
    """Smoothly attenuate the samples that exceed both full scale and the input's peak.

    Args:
        tracks: The output (block, track, channel, sample). All channels of a track get the same gain.
        peak: The peak (block,) of the input.
        sample_rate: In Hz.
    """
    ceiling = peak.nan_to_num(0).clamp_min(_FULL_SCALE)[:, None, None]
    level = tracks.abs().amax(2) / ceiling  # (block, track, sample)
    if level.max() <= 1:
        return tracks
    radius = sample_rate // 1000  # 1 ms
    kernel_size = 2 * radius + 1
    attenuation = F.max_pool1d(level.clamp_min_(1), kernel_size, stride=1, padding=radius)
    attenuation = F.avg_pool1d(attenuation, kernel_size, stride=1, padding=radius, count_include_pad=False)
    limited = tracks / attenuation[:, :, None]
    return limited.clamp_(-ceiling[..., None], ceiling[..., None])


def _get_reference_bins(sample_rate: int) -> slice:
    """Return the 16 kHz STFT bins of the reference band, which is scaled down for a `sample_rate` below 16 kHz."""
    bandwidth_fraction = min(1, sample_rate / stft.RATE)
    start, stop = (round(hertz * bandwidth_fraction * stft.WINDOW / stft.RATE) for hertz in _REFERENCE_BAND_HZ)
    return slice(start, stop)


def _compute_gain(noisy: Tensor, estimates: Tensor, reference_bins: slice) -> Tensor:
    """Return the phase-sensitive mask (block, track, channel, frame, bin) that maps `noisy` to `estimates`.

    Args:
        noisy: The 16 kHz input (block, channel, sample).
        estimates: The 16 kHz sources (block, track, channel, sample).
        reference_bins: The bins above these get their power-weighted mean gain.
    """
    noisy_spectrum = stft.stft(noisy)[:, None]
    power = stft.power(noisy_spectrum) + 1e-12
    gain = ((stft.stft(estimates) * noisy_spectrum.conj()).real / power).clamp_(0, 1)
    weights = power[..., reference_bins]
    weighted_gain = (gain[..., reference_bins] * weights).sum(-1, keepdim=True)
    gain[..., reference_bins.stop :] = weighted_gain / weights.sum(-1, keepdim=True)
    return gain


def _compute_wiener_gain(power: Tensor, nonsilent_mask: Tensor) -> Tensor:
    """Return a gain against stationary noise, for the `power` (block, channel, frame, bin) of unit-level audio."""
    smoothed = F.avg_pool2d(power, kernel_size=3, stride=1, padding=1, count_include_pad=False) + 1e-12
    noise_floor = compute_soft_minimum(smoothed, nonsilent_mask.to(smoothed.dtype), 1.0)[..., None, :]
    is_audible = noise_floor.mean(-1, keepdim=True) > _MIN_NOISE_FLOOR
    noise_floor = noise_floor * is_audible
    return (1 - _OVERSUBTRACTION * noise_floor / smoothed).clamp_min_(0)


def _interpolate_axis(values: Tensor, axis: int, point_count: int, spacing: float) -> Tensor:
    """Linearly interpolate `values` at `point_count` positions, `spacing` apart, along the negative `axis`."""
    positions = (torch.arange(point_count, device=values.device) * spacing).clamp_max(values.shape[axis] - 1)
    lower = values.index_select(axis, positions.long())
    if spacing == 1:
        return lower
    upper = values.index_select(axis, positions.ceil().long())
    trailing_shape = [1] * (-axis - 1)
    return lower.lerp_(upper, positions.frac().view(-1, *trailing_shape))


@cache
def _choose_hop(sample_rate: int) -> int:
    """Return the fast FFT length that is closest in duration, at `sample_rate`, to the hop at 16 kHz."""
    target = sample_rate * stft.HOP / stft.RATE
    candidates = range(math.floor((1 - _HOP_TOLERANCE) * target), math.ceil((1 + _HOP_TOLERANCE) * target))
    fast_lengths = [length for length in candidates if _FAST_FFT_MULTIPLE % length == 0]
    return min(fast_lengths, key=lambda length: abs(length - target))
