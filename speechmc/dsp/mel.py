"""Short-window mel spectra, which resolve the spectral envelope of speech but few of its harmonics."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.bands import MEL_CORNER_HZ, make_triangular_weights
from speechmc.dsp.stft import RATE, power
from speechmc.inference.memory import split_into_tiles

HOP = 160  # 10 ms
WINDOW = 400  # 25 ms
FFT_SIZE = 512  # the next power of two
MEL_COUNT = 64
_MIN_HZ = 60.0
_MAX_HZ = 6900.0  # the response above this frequency varies between codecs and resamplers


def hertz_to_mel(hertz: Tensor) -> Tensor:
    """Convert frequencies of any shape to the HTK mel scale."""
    return 1127 * (hertz / MEL_CORNER_HZ).log1p()


def make_mel_filters(mel_count: int, min_hertz: float, max_hertz: float) -> Tensor:
    """Return `mel_count` triangular filters (bin, mel) of unit height, evenly spaced in mel between the two limits."""
    min_mel, max_mel = hertz_to_mel(torch.tensor([min_hertz, max_hertz])).tolist()
    edges = torch.linspace(min_mel, max_mel, mel_count + 2)
    weights = make_triangular_weights(edges, hertz_to_mel(_get_fft_frequencies()))
    return weights[1:-1].T.contiguous()


def get_mel_frequencies() -> Tensor:
    """Return the centre frequency (mel,) of each band of `compute_mel_power`, in Hz."""
    return _get_fft_frequencies() @ _get_normalized_filters(torch.device("cpu"))


def compute_mel_power(audio: Tensor) -> Tensor:
    """Return the power (batch, frame, mel) of `audio` (batch, sample), with one frame per complete hop.

    White noise of unit variance has unit power.
    """
    window = _get_window(audio.device)
    filters = _get_normalized_filters(audio.device)
    left_padding = (WINDOW - HOP) // 2
    frames = F.pad(audio, (left_padding, FFT_SIZE - HOP - left_padding)).unfold(1, FFT_SIZE, HOP)
    tiles = split_into_tiles(len(audio), frames[0].numel(), audio.device)
    return torch.cat([power(torch.fft.rfft(frames[tile] * window)) @ filters for tile in tiles])


def _get_fft_frequencies() -> Tensor:
    return torch.linspace(0, RATE / 2, FFT_SIZE // 2 + 1)


@lru_cache(maxsize=8)
def _get_window(device: torch.device) -> Tensor:
    window = F.pad(torch.hann_window(WINDOW), (0, FFT_SIZE - WINDOW))
    return (window / window.norm()).to(device)


@lru_cache(maxsize=8)
def _get_normalized_filters(device: torch.device) -> Tensor:
    return F.normalize(make_mel_filters(MEL_COUNT, _MIN_HZ, _MAX_HZ), p=1, dim=0).to(device)
