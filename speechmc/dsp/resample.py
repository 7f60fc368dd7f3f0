"""Sample rate conversion with a polyphase Kaiser-windowed sinc filter."""

import math
from fractions import Fraction
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_PHASES = 640  # 11,025 Hz to 16 kHz needs this many, the maximum among common rates
_MIN_PHASES = 32  # a matrix product with fewer columns underuses the hardware
# The filter is flat to 90% of the lower Nyquist frequency, and attenuates by 90 dB above that Nyquist frequency.
_ZERO_CROSSINGS = 32
_ROLLOFF = 0.97
_KAISER_BETA = 9.0


def resample(audio: Tensor, source_rate: int, target_rate: int) -> Tensor:
    """Resample `audio` (..., sample) from `source_rate` to `target_rate`, in Hz, with no delay."""
    down, up = _get_rate_ratio(source_rate, target_rate)
    if up == down or audio.shape[-1] == 0:
        return audio
    matrix, stride, left_padding = _get_resampling_filter(up, down, audio.device)
    output_length = get_resampled_length(audio.shape[-1], source_rate, target_rate)
    return apply_polyphase(audio, matrix, stride, left_padding, output_length)


def get_resampled_length(length: int, source_rate: int, target_rate: int) -> int:
    """Return the number of samples that `resample` produces from `length` samples."""
    down, up = _get_rate_ratio(source_rate, target_rate)
    return -(-length * up // down)


def make_polyphase_filter(lowpass: Tensor, up: int, down: int) -> tuple[Tensor, int, int]:
    """Arrange a filter so that resampling by `up / down` is one matrix product.

    Args:
        lowpass: (tap,): an impulse response of odd length, at `up` times the input rate.
        up: The interpolation factor.
        down: The decimation factor.

    Returns:
        The matrix (tap, phase), and its stride and left padding in input samples.
    """
    period_count = math.ceil(_MIN_PHASES / up)
    stride = period_count * down
    half_length = len(lowpass) // 2
    left_padding = half_length // up
    input_index = torch.arange(-left_padding, stride + left_padding + 1, device=lowpass.device)
    output_index = torch.arange(period_count * up, device=lowpass.device)
    tap_index = half_length + down * output_index - up * input_index[:, None]
    matrix = F.pad(lowpass, (1, 1))[tap_index.clamp(-1, len(lowpass)) + 1]  # zero outside the impulse response
    return matrix, stride, left_padding


def apply_polyphase(audio: Tensor, matrix: Tensor, stride: int, left_padding: int, length: int) -> Tensor:
    """Filter `audio` (..., sample) with the three results of `make_polyphase_filter`; return (..., `length`)."""
    tap_count, phase_count = matrix.shape
    padded_length = (math.ceil(length / phase_count) - 1) * stride + tap_count
    right_padding = padded_length - left_padding - audio.shape[-1]
    frames = F.pad(audio, (left_padding, right_padding)).unfold(-1, tap_count, stride)
    return (frames @ matrix.to(audio.dtype)).flatten(-2)[..., :length]


@lru_cache(maxsize=64)
def _get_rate_ratio(source_rate: int, target_rate: int) -> tuple[int, int]:
    """Return the decimation and interpolation factors.

    The filter grows with them, so an unusual rate such as 44,101 Hz is approximated by the nearest small fraction.
    That changes the speed by under 0.1%, to which the models are insensitive.
    """
    return Fraction(source_rate, target_rate).limit_denominator(_MAX_PHASES).as_integer_ratio()


@lru_cache(maxsize=16)
def _get_resampling_filter(up: int, down: int, device: torch.device) -> tuple[Tensor, int, int]:
    cutoff = _ROLLOFF / max(up, down)
    half_length = math.ceil(_ZERO_CROSSINGS / cutoff)
    time = torch.arange(-half_length, half_length + 1, dtype=torch.float64)
    window = torch.kaiser_window(len(time), periodic=False, beta=_KAISER_BETA, dtype=torch.float64)
    lowpass = up * cutoff * (cutoff * time).sinc() * window
    return make_polyphase_filter(lowpass.float().to(device), up, down)
