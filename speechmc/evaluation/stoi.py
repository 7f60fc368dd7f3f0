"""Short-time objective intelligibility (Taal, Hendriks, Heusdens and Jensen, 2011), batched on any device."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.transfers import make_length_mask
from speechmc.dsp.resample import apply_polyphase, make_polyphase_filter
from speechmc.dsp.stft import overlap_add, power
from speechmc.inference.memory import split_into_tiles

# The constants of the paper.
_STOI_RATE = 10_000
_FRAME_SAMPLES = 256
_HOP_SAMPLES = 128
_FFT_SIZE = 512
_BAND_COUNT = 15  # one-third octave bands
_LOWEST_CENTRE_HZ = 150
_SEGMENT_FRAMES = 30
_DYNAMIC_RANGE_DB = 40  # frames that are further below the reference's maximum are silent
_MAX_DISTORTION_DB = 15  # relative to the reference's envelope

# The resampler from 16 kHz to `_STOI_RATE`.
_UP_FACTOR = 5
_DOWN_FACTOR = 8
_STOPBAND_REJECTION_DB = 60

_ELEMENTS_PER_SAMPLE = 8  # of working memory, which sets the tile size
_EPSILON = 1e-16


class _Filters(NamedTuple):
    resampler: tuple[Tensor, int, int]
    window: Tensor  # (frame sample,)
    band_matrix: Tensor  # (bin, band)


def stoi(*, estimate: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
    """Return the STOI (batch,), which is NaN for less than 0.4 s of speech.

    Args:
        estimate: (batch, sample) at 16 kHz, padded with zeros.
        reference: (batch, sample), likewise.
        lengths: (batch,): the sample counts without the padding.
    """
    tiles = split_into_tiles(len(estimate), _ELEMENTS_PER_SAMPLE * estimate.shape[1], estimate.device)
    return torch.cat([_score_tile(torch.stack([reference[tile], estimate[tile]]), lengths[tile]) for tile in tiles])


def _score_tile(signals: Tensor, lengths: Tensor) -> Tensor:
    """Return the STOI (batch,) of `signals` (2, batch, sample): the references, and then the estimates."""
    filters = _get_filters(signals.device)
    speech, frame_counts = _remove_silent_frames(signals, lengths, filters)
    band_power = (
        power(torch.fft.rfft(speech.unfold(2, _FRAME_SAMPLES, _HOP_SAMPLES) * filters.window, _FFT_SIZE))
        @ filters.band_matrix
    )
    reference, estimate = band_power.sqrt_().unfold(2, _SEGMENT_FRAMES, 1)  # each (batch, segment, band, frame)
    reference_norm = torch.linalg.vector_norm(reference, dim=3, keepdim=True)
    gain = reference_norm / (torch.linalg.vector_norm(estimate, dim=3, keepdim=True) + _EPSILON)
    estimate = (estimate * gain).minimum(reference * (1 + 10 ** (_MAX_DISTORTION_DB / 20)))
    correlation = torch.linalg.vecdot(_standardize_envelopes(reference), _standardize_envelopes(estimate))
    segment_mask = make_length_mask(frame_counts - _SEGMENT_FRAMES, correlation.shape[1])
    return (correlation.mean(2) * segment_mask).sum(1) / segment_mask.sum(1)


def _remove_silent_frames(signals: Tensor, lengths: Tensor, filters: _Filters) -> tuple[Tensor, Tensor]:
    """Resample `signals`, and join the frames in which the reference is speech.

    Returns:
        The signals (2, batch, sample) at `_STOI_RATE`, padded with zeros, and their frame counts (batch,).
    """
    min_length = (_SEGMENT_FRAMES + 2) * _HOP_SAMPLES
    padded_length = max(math.ceil(signals.shape[2] * _UP_FACTOR / _DOWN_FACTOR), min_length)
    frames = apply_polyphase(signals, *filters.resampler, padded_length).unfold(2, _FRAME_SAMPLES, _HOP_SAMPLES)
    frames = frames * filters.window
    resampled_lengths = (lengths * _UP_FACTOR / _DOWN_FACTOR).ceil()
    is_complete = make_length_mask((resampled_lengths - _FRAME_SAMPLES) / _HOP_SAMPLES, frames.shape[2])
    level = torch.linalg.vector_norm(frames[0], dim=2) * is_complete
    is_speech = level > level.amax(1, keepdim=True) * 10 ** (-_DYNAMIC_RANGE_DB / 20)
    speech_first = (~is_speech).to(torch.uint8).argsort(dim=1, stable=True)
    frames = (frames * is_speech[..., None]).take_along_dim(speech_first[None, :, :, None], 2)
    return overlap_add(frames, _HOP_SAMPLES), is_speech.sum(1)


def _standardize_envelopes(envelopes: Tensor) -> Tensor:
    return F.normalize(envelopes - envelopes.mean(3, keepdim=True), dim=3, eps=_EPSILON)


@lru_cache(maxsize=8)
def _get_filters(device: torch.device) -> _Filters:
    resampler = make_polyphase_filter(_design_lowpass().to(device), _UP_FACTOR, _DOWN_FACTOR)
    window = torch.hann_window(_FRAME_SAMPLES + 2, periodic=False)[1:-1]
    edges_hz = _LOWEST_CENTRE_HZ * 2 ** ((torch.arange(_BAND_COUNT + 1) - 0.5) / 3)
    edge_bins = (edges_hz * _FFT_SIZE / _STOI_RATE).round()
    bins = torch.arange(_FFT_SIZE // 2 + 1)[:, None]
    band_matrix = ((bins >= edge_bins[:-1]) & (bins < edge_bins[1:])).float()
    return _Filters(resampler, window.to(device), band_matrix.to(device))


def _design_lowpass() -> Tensor:
    """Return the resampling filter of the authors' MATLAB code, as Octave designs it with Kaiser's formulas."""
    cutoff = 1 / (2 * _DOWN_FACTOR)
    half_length = math.ceil((_STOPBAND_REJECTION_DB - 8) / (28.714 * cutoff / 10))
    window = torch.kaiser_window(2 * half_length + 1, periodic=False, beta=0.1102 * (_STOPBAND_REJECTION_DB - 8.7))
    taps = window * (2 * cutoff * torch.arange(-half_length, half_length + 1)).sinc()
    return _UP_FACTOR * taps / taps.sum()
