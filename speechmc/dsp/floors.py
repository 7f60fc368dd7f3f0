"""Noise floor estimation. Speech only adds power, so the low-power frames bound the stationary noise from above."""

from torch import Tensor

_PRIOR_WEIGHT = 1e-3  # of a pseudo-frame with unit power, which keeps the mean finite when all weights are zero


def compute_soft_minimum(power: Tensor, weight: Tensor, exponent: float) -> Tensor:
    """Return the weighted power mean (..., band) of order `-exponent` over frames.

    Args:
        power: (..., frame, band), positive.
        weight: (..., frame).
        exponent: 1 gives the harmonic mean, which for Gamma noise of shape k is (k - 1) / k times the mean.
    """
    weighted_sum = (weight[..., None, :] @ power**-exponent)[..., 0, :]
    total_weight = weight.sum(-1, keepdim=True)
    return ((weighted_sum + _PRIOR_WEIGHT) / (total_weight + _PRIOR_WEIGHT)) ** (-1 / exponent)
