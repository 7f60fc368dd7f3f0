"""Gradients and curvatures of the target density, for the EM search and the Newton proposals."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.model import CEILING_PRECISION, Frames, Prior


class Derivatives(NamedTuple):
    """Gradient and Fisher information (..., band) of the log-likelihood in the log noise and log speech power."""

    noise_gradient: Tensor
    noise_information: Tensor
    speech_gradient: Tensor
    speech_information: Tensor


def compute_derivatives(power: Tensor, weight: Tensor, shape: Tensor, variance: Tensor, noise: Tensor) -> Derivatives:
    """Sum the derivatives of the log-likelihood over rows, each of which represents a set of frames.

    Args:
        power: (..., row, band): the mean power of each row's frames.
        weight: (..., row): the number of frames in each row.
        shape: (..., band): the Gamma shape parameter.
        variance: (..., row, band): V.
        noise: (..., band): the noise power in V.
    """
    precision = weight[..., None] / variance
    ratio = precision * power
    frame_count = weight.sum(-1, keepdim=True)
    total_gradient = ratio.sum(-2) - frame_count
    noise_fraction_sum = noise * precision.sum(-2)
    noise_gradient = noise * ratio.div_(variance).sum(-2) - noise_fraction_sum
    noise_information = noise.square() * precision.div_(variance).sum(-2)
    speech_information = noise_information.sub(noise_fraction_sum, alpha=2).add_(frame_count).relu_()
    return Derivatives(
        noise_gradient=shape * noise_gradient,
        noise_information=shape * noise_information,
        speech_gradient=shape * (total_gradient - noise_gradient),
        speech_information=shape * speech_information,
    )


def build_channel_system(prior: Prior, channel_coefficients: Tensor, derivatives: Derivatives) -> tuple[Tensor, Tensor]:
    """Return the log density's gradient (..., term) and expected curvature (..., term, term) in the channel.

    Args:
        prior: The prior.
        channel_coefficients: (..., term): the point of evaluation.
        derivatives: Those of the log-likelihood at that point.
    """
    basis = prior.channel_basis
    precision = prior.compute_channel_precision(channel_coefficients)
    curvature = (derivatives.speech_information[..., None, :] * basis) @ basis.T + precision.diag_embed()
    gradient = derivatives.speech_gradient @ basis.T - precision * channel_coefficients
    return gradient, curvature


def build_trend_system(prior: Prior, log_noise: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Build the normal equations of the regression of `log_noise` (..., band), with `precision`, on the trend basis.

    Returns:
        The right-hand side (..., term) and the normal matrix (..., term, term).
    """
    basis = prior.trend_basis
    normal_matrix = (precision[..., None, :] * basis) @ basis.T + prior.trend_precision.diag()
    right_hand_side = (precision * log_noise) @ basis.T + prior.trend_precision * prior.trend_mean
    return right_hand_side, normal_matrix


def compute_whitening(curvature: Tensor) -> Tensor:
    """Return the inverse Cholesky factor of `curvature` (..., term, term), by routines that CUDA can capture."""
    cholesky_factor, _ = torch.linalg.cholesky_ex(curvature)
    identity = torch.eye(curvature.shape[-1], dtype=curvature.dtype, device=curvature.device)
    return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)


def apply_noise_ceiling(frames: Frames, mean: Tensor, precision: Tensor) -> Tensor:
    """Return the mode of a Gaussian in the log noise times the ceiling penalty. All are (batch, hypothesis, band)."""
    excess = (mean - frames.log_noise_ceiling[:, None]).relu_()
    return mean.addcdiv(excess, precision + CEILING_PRECISION, value=-CEILING_PRECISION)
