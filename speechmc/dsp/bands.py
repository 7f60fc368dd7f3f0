"""Filterbanks over the STFT bins, and passband detection."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import stft
from speechmc.dsp.stft import RATE, get_bin_frequencies
from speechmc.inference.memory import split_into_tiles

BAND_COUNT = 96
MEL_CORNER_HZ = 700  # the mel scale is linear below this frequency and logarithmic above
_MIN_CENTRE_HZ = 47.0
_MAX_CENTRE_HZ = 7800.0
_KNEE_HZ = 900.0  # with this knee the lowest bands are one bin wide
_WARPING_GRID_SIZE = 2048  # points at which the density of bands is integrated
_MAX_RUMBLE_HZ = _MIN_CENTRE_HZ - 5

# Passband detection. Levels are relative to the mean level of the reference range, after tilt compensation.
_TILT_CORNER_HZ = 700  # above this frequency speech falls by about 6 dB per octave
_MIN_REFERENCE_HZ = 500
_MAX_REFERENCE_HZ = 3000
_LOW_EDGE_DB = -30
_HIGH_EDGE_DB = -25
_MIN_HIGHPASS_HZ = 120  # a lower edge is not attributed to a filter
_MAX_LOWPASS_HZ = 7000  # nor is a higher one
_STOPBAND_BAND_COUNT = 4  # a high-pass filter must attenuate this many of the lowest bands to _STOPBAND_DB
_STOPBAND_DB = -38
_LOW_EDGE_FACTOR = 1.6  # these two move the edges inward, past the filter's transition band
_HIGH_EDGE_FACTOR = 0.83
_MAX_NARROWBAND_HZ = 4500.0


class Filterbank(NamedTuple):
    """Linear maps between STFT bins and frequency bands."""

    centre_frequencies: Tensor  # (band,) in Hz
    bin_to_band: Tensor  # (bin, band): power per bin to mean power per band
    band_to_bin: Tensor  # (band, bin): linear interpolation

    @property
    def bandwidth_fraction(self) -> Tensor:
        """The fraction (band,) of the spectrum that each band covers."""
        return self.band_to_bin.mean(1)


def make_triangular_weights(centres: Tensor, points: Tensor) -> Tensor:
    """Return weights (centre, point) that interpolate linearly from ascending `centres` to `points`.

    Points outside the range of `centres` take the value of the nearest centre.
    """
    left_index = (torch.searchsorted(centres, points, right=True) - 1).clamp(0, len(centres) - 2)
    spacing = centres[left_index + 1] - centres[left_index]
    fraction = ((points - centres[left_index]) / spacing).clamp(0, 1)
    centre_index = torch.arange(len(centres), device=points.device)[:, None]
    left_weight = torch.where(centre_index == left_index, 1 - fraction, 0)
    right_weight = torch.where(centre_index == left_index + 1, fraction, 0)
    return left_weight + right_weight


def make_gaussian_weights(points: Tensor, width: Tensor | float, centres: Tensor | None = None) -> Tensor:
    """Return a Gaussian smoothing matrix (point, centre) whose columns sum to one.

    Args:
        points: (point,): the positions of the input values.
        width: The standard deviation of the kernel; broadcasts to (point, centre).
        centres: (centre,): the positions of the output values. Defaults to `points`.
    """
    if centres is None:
        centres = points
    distance = (points[:, None] - centres) / width
    return (-0.5 * distance.square()).clamp_min(-30).softmax(0)  # the clamp avoids denormals


def compute_mel_centres(count: int) -> Tensor:
    """Return `count` frequencies in Hz, evenly spaced in mel from zero to the Nyquist frequency."""
    return MEL_CORNER_HZ * torch.linspace(0, math.log1p(RATE / 2 / MEL_CORNER_HZ), count).expm1()


def make_filterbank(centres: Tensor) -> Filterbank:
    """Return triangular filters with the ascending centre frequencies `centres` (band,), in Hz."""
    band_to_bin = make_triangular_weights(centres, get_bin_frequencies(centres.device))
    bin_to_band = (band_to_bin / band_to_bin.sum(1, keepdim=True)).T.contiguous()
    return Filterbank(centres, bin_to_band, band_to_bin)


@lru_cache(maxsize=8)
def get_speech_filterbank(device: torch.device) -> Filterbank:
    """Return `BAND_COUNT` mel-like bands that resolve speech harmonics up to 1 or 2 kHz, and exclude DC and rumble."""
    frequencies = torch.linspace(_MIN_CENTRE_HZ, _MAX_CENTRE_HZ, _WARPING_GRID_SIZE)
    band_density = 1 / (1 + (frequencies / _KNEE_HZ) ** 1.5)
    warped = torch.cumulative_trapezoid(band_density)
    warped = F.pad(warped / warped[-1], (1, 0))
    centres = frequencies @ make_triangular_weights(warped, torch.linspace(0, 1, BAND_COUNT))
    filterbank = make_filterbank(centres.to(device))
    is_above_rumble = get_bin_frequencies(device) > _MAX_RUMBLE_HZ
    bin_to_band = torch.where(is_above_rumble[:, None], filterbank.bin_to_band, 0)
    return filterbank._replace(bin_to_band=bin_to_band / bin_to_band.sum(0))


@lru_cache(maxsize=8)
def get_mask_filterbank(device: torch.device) -> Filterbank:
    """Return the speech filterbank preceded by a band for DC and rumble, which has no speech but needs a mask value."""
    speech_filterbank = get_speech_filterbank(device)
    rumble_weight = (get_bin_frequencies(device) <= _MAX_RUMBLE_HZ).float()
    rumble_average = rumble_weight / rumble_weight.sum()
    return Filterbank(
        centre_frequencies=F.pad(speech_filterbank.centre_frequencies, (1, 0), value=_MIN_CENTRE_HZ / 2),
        bin_to_band=torch.cat([rumble_average[:, None], speech_filterbank.bin_to_band], 1),
        band_to_bin=torch.cat([rumble_weight[None], speech_filterbank.band_to_bin * (1 - rumble_weight)]),
    )


def compute_band_power(audio: Tensor) -> Tensor:
    """Return the power (batch, frame, 1 + band) of `audio` (batch, sample) in the mask filterbank."""
    bin_to_band = get_mask_filterbank(audio.device).bin_to_band
    return torch.cat([stft.power(stft.stft(audio[tile])) @ bin_to_band for tile in _split_for_stft(audio)])


def apply_mask(audio: Tensor, mask: Tensor) -> Tensor:
    """Return `audio` (batch, sample) scaled by the amplitude `mask` (batch, frame, 1 + band) of the mask filterbank."""
    band_to_bin = get_mask_filterbank(audio.device).band_to_bin
    masked_audio = torch.empty_like(audio)
    for tile in _split_for_stft(audio):
        spectrum = stft.stft(audio[tile]).mul_(mask[tile] @ band_to_bin)
        masked_audio[tile] = stft.istft(spectrum, audio.shape[1])
    return masked_audio


def _split_for_stft(audio: Tensor) -> Iterator[slice]:
    return split_into_tiles(len(audio), stft.OVERLAP * audio.shape[1], audio.device)


def detect_passband(spectrum: Tensor) -> Tensor:
    """Return a boolean mask (..., band) of the speech bands that the recording's channel passes.

    A filter appears as consecutive bands, at one end of the spectrum, whose level is far below that of any speech.
    Each detected edge is moved inward to exclude the filter's transition band too.

    Args:
        spectrum: (..., band): the long-term power in the speech filterbank.
    """
    frequencies = get_speech_filterbank(spectrum.device).centre_frequencies
    tilt_compensation = 1 + (frequencies / _TILT_CORNER_HZ) ** 2
    level_db = 10 * (spectrum * tilt_compensation + 1e-30).log10()
    is_reference = (frequencies > _MIN_REFERENCE_HZ) & (frequencies < _MAX_REFERENCE_HZ)
    level_db = level_db - (level_db * is_reference).sum(-1, keepdim=True) / is_reference.sum()

    low_edge = torch.where(level_db > _LOW_EDGE_DB, frequencies, math.inf).amin(-1, keepdim=True)
    high_edge = torch.where(level_db > _HIGH_EDGE_DB, frequencies, 0).amax(-1, keepdim=True)
    stopband_db = level_db[..., :_STOPBAND_BAND_COUNT].mean(-1, keepdim=True)
    is_highpassed = (low_edge > _MIN_HIGHPASS_HZ) & (stopband_db < _STOPBAND_DB)
    low_edge = torch.where(is_highpassed, _LOW_EDGE_FACTOR * low_edge, 0)
    high_edge = torch.where(high_edge < _MAX_LOWPASS_HZ, _HIGH_EDGE_FACTOR * high_edge, math.inf)
    return (frequencies > low_edge) & (frequencies < high_edge)


def is_narrowband(passband: Tensor) -> Tensor:
    """Return whether (...) the mask `passband` (..., band) from `detect_passband` is limited to the telephone band."""
    is_wideband = get_speech_filterbank(passband.device).centre_frequencies > _MAX_NARROWBAND_HZ
    return ~(passband & is_wideband).any(-1)
