"""Full-covariance Gaussian mixture models, with any leading batch axes."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.inference.randomness import LOG_2PI


class GaussianMixture(NamedTuple):
    """The parameters of a batch of mixtures."""

    weight: Tensor  # (..., component)
    mean: Tensor  # (..., component, dimension)
    covariance: Tensor  # (..., component, dimension, dimension)


def compute_quadratic_features(points: Tensor) -> Tensor:
    """Return the sufficient statistics [1, x, upper triangle of x x'] (..., feature) of `points` (..., dimension)."""
    products = (points[..., row : row + 1] * points[..., row:] for row in range(points.shape[-1]))
    return torch.cat([torch.ones_like(points[..., :1]), points, *products], -1)


def compute_natural_parameters(mixture: GaussianMixture) -> Tensor:
    """Return rows (..., component, feature) whose product with the quadratic features is log(weight * density).

    Scoring any number of mixtures and components is then one matrix product.
    """
    cholesky_factor, _ = torch.linalg.cholesky_ex(mixture.covariance)
    precision = torch.cholesky_inverse(cholesky_factor)
    linear_term = (precision @ mixture.mean[..., None])[..., 0]
    half_log_determinant = cholesky_factor.diagonal(0, -2, -1).log().sum(-1)
    squared_mean_norm = (linear_term * mixture.mean).sum(-1)
    dimension_count = mixture.mean.shape[-1]
    constant_term = mixture.weight.log() - half_log_determinant - 0.5 * (squared_mean_norm + dimension_count * LOG_2PI)
    row, column = torch.triu_indices(dimension_count, dimension_count, device=precision.device)
    quadratic_term = precision[..., row, column] * torch.where(row == column, -0.5, -1.0)
    return torch.cat([constant_term[..., None], linear_term, quadratic_term], -1)


def run_m_step(features: Tensor, responsibility: Tensor, dimension_count: int, ridge: float) -> GaussianMixture:
    """Return the maximum-likelihood mixture for fixed responsibilities.

    Args:
        features: (..., point, feature), from `compute_quadratic_features`.
        responsibility: (..., point, component).
        dimension_count: The dimension of a point.
        ridge: Added to the diagonal of each covariance.
    """
    statistics = responsibility.mT @ features
    occupancy = statistics[..., :1] + 1e-12
    mean = statistics[..., 1 : 1 + dimension_count] / occupancy
    upper_triangle = statistics[..., 1 + dimension_count :] / occupancy
    row, column = torch.triu_indices(dimension_count, dimension_count, device=mean.device)
    second_moment = mean.new_empty(*mean.shape, dimension_count)
    second_moment[..., row, column] = upper_triangle
    second_moment[..., column, row] = upper_triangle
    identity = torch.eye(dimension_count, dtype=mean.dtype, device=mean.device)
    covariance = second_moment - mean[..., :, None] * mean[..., None, :] + ridge * identity
    return GaussianMixture(weight=occupancy[..., 0] / occupancy.sum(-2), mean=mean, covariance=covariance)


def fit_mixture(points: Tensor, responsibility: Tensor, iteration_count: int, ridge: float) -> GaussianMixture:
    """Fit mixtures by expectation-maximization.

    Args:
        points: (..., point, dimension). Use float64, because the covariances are computed from raw moments.
        responsibility: (..., point, component): initial values. A row's sum is the point's weight, so zero rows pad.
        iteration_count: The number of EM iterations after the initial M step.
        ridge: Added to the diagonal of each covariance.
    """
    features = compute_quadratic_features(points)
    point_weight = responsibility.sum(-1, keepdim=True)
    mixture = run_m_step(features, responsibility, points.shape[-1], ridge)
    for _ in range(iteration_count):
        responsibility = (features @ compute_natural_parameters(mixture).mT).softmax(-1) * point_weight
        mixture = run_m_step(features, responsibility, points.shape[-1], ridge)
    return mixture
