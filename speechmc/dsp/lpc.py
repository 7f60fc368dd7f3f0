"""Linear prediction, with the sign convention s[n] = sum_p a[p] s[n - p] + e[n]."""

import torch
from torch import Tensor

_FFT_SIZE_MULTIPLE = 32
# Regularization of lag 0, which keeps the normal equations solvable for a pure tone and for silence.
_RELATIVE_RIDGE = 1e-9
_ABSOLUTE_RIDGE = 1e-100


def compute_autocorrelation(frames: Tensor, lag_count: int) -> Tensor:
    """Return the unnormalized autocorrelation (..., lag) of `frames` (..., sample) at lags below `lag_count`."""
    fft_size = frames.shape[-1] + lag_count
    fft_size += -fft_size % _FFT_SIZE_MULTIPLE
    spectrum = torch.fft.rfft(frames, fft_size)
    return torch.fft.irfft(spectrum.real.square() + spectrum.imag.square(), fft_size)[..., :lag_count]


def levinson_durbin(autocorrelation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coefficients (..., order) and the prediction error (...) for `autocorrelation` (..., order + 1)."""
    coefficients = autocorrelation[..., :0]
    error = autocorrelation[..., :1]
    for order in range(1, autocorrelation.shape[-1]):
        predicted = (coefficients.flip(-1) * autocorrelation[..., 1:order]).sum(-1, keepdim=True)
        reflection = (autocorrelation[..., order : order + 1] - predicted) / error
        coefficients = torch.cat([coefficients - reflection * coefficients.flip(-1), reflection], -1)
        error = error * (1 - reflection.square())
    return coefficients, error[..., 0]


def compute_lpc(frames: Tensor, order: int) -> Tensor:
    """Return the coefficients (..., order) of `frames` (..., sample) under a Hamming window. Silence gives zeros."""
    window = torch.hamming_window(frames.shape[-1], periodic=False, dtype=torch.float64, device=frames.device)
    autocorrelation = compute_autocorrelation(frames * window, order + 1)
    autocorrelation[..., 0] = autocorrelation[..., 0] * (1 + _RELATIVE_RIDGE) + _ABSOLUTE_RIDGE
    coefficients, _ = levinson_durbin(autocorrelation)
    return coefficients.to(frames.dtype)
