"""The likelihood p(X | a, tau_epsilon, tau_eta) of a frame with the source integrated out, and its derivatives.

Under the flat prior on the source's first P samples, it is the density of the last N - P samples of X given the first
P. The derivatives are with respect to a, then log(tau_epsilon).
"""

import torch
from torch import Tensor

from speechmc.gibbs.autoregressive.source import FourierBasis, SourcePosterior, make_toeplitz
from speechmc.inference.randomness import LOG_2PI


def compute_log_marginal(basis: FourierBasis, posterior: SourcePosterior) -> Tensor:
    """Return the exact log-likelihood (...), or -inf where `posterior` could not be factorized."""
    precision = posterior.residual_precision
    real, imag = posterior.compute_residual(basis)
    power = real.square_().addcmul_(imag, imag)
    terms = precision.log().mul_(basis.frame_length).addcmul_(power, precision, value=-1)
    diagonal = posterior.cholesky_factor.diagonal(0, -2, -1).to(terms.dtype)
    log_normalizer = (basis.frame_length - diagonal.shape[-1]) * LOG_2PI
    log_marginal = (terms @ basis.bin_weights - log_normalizer) / 2 - diagonal.log().sum(-1)
    return torch.where(posterior.is_solved, log_marginal, -torch.inf)


def compute_gradient(basis: FourierBasis, posterior: SourcePosterior) -> Tensor:
    """Return the exact gradient (..., order + 1) of `compute_log_marginal`."""
    precision = posterior.residual_precision
    weighted_precision = precision * basis.bin_weights
    real, imag = posterior.compute_residual(basis)
    expected_power = _compute_free_mean_power(basis, posterior).addcmul_(real, real).addcmul_(imag, imag)
    # Twice the derivative with respect to the residual's variance, 1 / tau_epsilon + |A|^2 / tau_eta.
    variance_slope = expected_power.mul_(precision).sub_(basis.frame_length).mul_(weighted_precision)
    log_precision_gradient = -variance_slope.sum(-1, keepdim=True) / (2 * posterior.innovation_precision)

    # The response A enters through that variance, and through the residual A X.
    response_slope = variance_slope.div_(posterior.noise_precision)
    x_real, x_imag = posterior.observed.unbind(-2)
    real_slope = (real * x_real).addcmul_(imag, x_imag).mul_(weighted_precision)
    imag_slope = (imag * x_real).addcmul_(real, x_imag, value=-1).mul_(weighted_precision)
    real_slope.addcmul_(response_slope, posterior.response_real, value=-1)
    imag_slope.addcmul_(response_slope, posterior.response_imag, value=-1)
    return torch.cat([torch.cat([real_slope, imag_slope], -1) @ basis.forward[1:].T, log_precision_gradient], -1)


def compute_information(basis: FourierBasis, posterior: SourcePosterior) -> Tensor:
    """Return Whittle's approximation (..., order + 1, order + 1) of the Fisher information."""
    order = posterior.whitened_shift.shape[-1]
    real = posterior.response_real
    imag = posterior.response_imag
    # The Jacobian of the log spectrum of X, with the square roots of the frequencies' weights.
    speech_fraction = posterior.residual_precision / posterior.innovation_precision
    gain_row = speech_fraction.mul_((basis.bin_weights * (basis.frame_length - order) / 2).sqrt())
    scale = 2 * gain_row / real.square().addcmul_(imag, imag)
    delay_real, delay_imag = basis.forward.roll(-1, 0).chunk(2, -1)  # the last row is replaced below
    jacobian = ((real * scale)[..., None, :] * delay_real).addcmul_((imag * scale)[..., None, :], delay_imag)
    jacobian[..., -1, :] = -gain_row
    return jacobian @ jacobian.mT


def _compute_free_mean_power(basis: FourierBasis, posterior: SourcePosterior) -> Tensor:
    """Return the posterior variance (..., frequency) of the spectrum of the wrap-around innovations' free mean."""
    factor = posterior.cholesky_factor
    order = factor.shape[-1]
    identity = torch.eye(order, dtype=factor.dtype, device=factor.device)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    covariance = inverse_factor.mT @ inverse_factor
    diagonal_sums = covariance.flatten(-2) @ make_toeplitz(identity).flatten(1).T
    return (diagonal_sums @ basis.cosine[:, :order].T).to(basis.bin_weights.dtype).div_(basis.bin_weights)
