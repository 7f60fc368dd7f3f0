"""Mel-frequency cepstral coefficients (MFCCs), and their inversion to a spectral envelope."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from speechmc.dsp.bands import compute_mel_centres, make_triangular_weights


def make_mel_basis(mel_count: int, frequencies: Tensor) -> Tensor:
    """Return weights (mel, frequency) that interpolate from `mel_count` mel bands to `frequencies`, in Hz."""
    return make_triangular_weights(compute_mel_centres(mel_count).to(frequencies.device), frequencies)


@lru_cache(maxsize=32)
def make_dct_matrix(mel_count: int, coefficient_count: int, device: torch.device) -> Tensor:
    """Return the orthonormal DCT-II matrix (mel, coefficient)."""
    phase = math.pi / mel_count * (torch.arange(mel_count)[:, None] + 0.5) * torch.arange(coefficient_count)
    cosines = phase.cos()
    return (cosines / cosines.square().sum(0).sqrt()).to(device)


def compute_mfcc(mel_spectrum: Tensor, coefficient_count: int) -> Tensor:
    """Return the first `coefficient_count` MFCCs (..., coefficient) of a positive `mel_spectrum` (..., mel)."""
    dct_matrix = make_dct_matrix(mel_spectrum.shape[-1], coefficient_count, mel_spectrum.device)
    return mel_spectrum.log() @ dct_matrix.to(mel_spectrum)


def invert_mfcc(cepstra: Tensor, basis: Tensor) -> Tensor:
    """Return the envelope (..., frequency) of `cepstra` (..., coefficient); `basis` is from `make_mel_basis`."""
    dct_matrix = make_dct_matrix(len(basis), cepstra.shape[-1], basis.device)
    mel_spectrum = (cepstra @ dct_matrix.to(cepstra).T).exp()
    return mel_spectrum @ basis
