"""The Kalman filter and the Rauch-Tung-Striebel smoother, for scalar observations and any leading batch axes."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.inference.randomness import LOG_2PI


class LinearGaussian(NamedTuple):
    """state[n] = transition @ state[n - 1] + process noise; x[n] = observation . state[n] + observation noise.

    The initial mean and covariance are the prior of state[0], before x[0] is observed. Batch axes broadcast.
    """

    transition: Tensor  # (..., state, state)
    process_covariance: Tensor  # (..., state, state)
    observation: Tensor  # (..., state)
    observation_variance: Tensor  # (...)
    initial_mean: Tensor  # (..., state)
    initial_covariance: Tensor  # (..., state, state)


class StatePosterior(NamedTuple):
    """The Gaussian marginal of the state at each time."""

    mean: Tensor  # (..., time, state)
    covariance: Tensor  # (..., time, state, state)
    log_likelihood: Tensor  # (...): of all the observations


def kalman_filter(model: LinearGaussian, observed: Tensor) -> StatePosterior:
    """Return the posterior of each state[n] under `model`, conditioned on `observed` (..., time) up to time n."""
    mean = model.initial_mean[..., None]
    covariance = model.initial_covariance
    observation_row = model.observation[..., None, :]
    noise_variance = model.observation_variance[..., None, None]
    identity = torch.eye(observation_row.shape[-1], dtype=observation_row.dtype, device=observation_row.device)
    matrices = (mean, covariance, observation_row, noise_variance, model.transition, model.process_covariance)
    batch_shape = torch.broadcast_shapes(observed.shape[:-1], *(matrix.shape[:-2] for matrix in matrices))
    covariance = covariance.expand(*batch_shape, -1, -1)

    means = []
    covariances = []
    log_likelihoods = []
    for observation in observed.unbind(-1):
        innovation = observation[..., None, None] - observation_row @ mean
        innovation_variance = observation_row @ covariance @ observation_row.mT + noise_variance
        gain = covariance @ observation_row.mT / innovation_variance
        mean = mean + gain * innovation
        # The Joseph form preserves positive definiteness under rounding.
        joseph_factor = identity - gain @ observation_row
        covariance = joseph_factor @ covariance @ joseph_factor.mT + noise_variance * gain @ gain.mT
        deviance = LOG_2PI + innovation_variance.log() + innovation.square() / innovation_variance
        means.append(mean[..., 0])
        covariances.append(covariance)
        log_likelihoods.append(-0.5 * deviance[..., 0, 0])
        mean, covariance = _predict_state(model, mean, covariance)
    return StatePosterior(torch.stack(means, -2), torch.stack(covariances, -3), torch.stack(log_likelihoods).sum(0))


def rts_smoother(model: LinearGaussian, observed: Tensor) -> StatePosterior:
    """Return the posterior of each state under `model`, conditioned on all of `observed` (..., time).

    Use float64 if the initial covariance is diffuse.
    """
    filtered = kalman_filter(model, observed)
    means = list(filtered.mean[..., None].unbind(-3))
    covariances = list(filtered.covariance.unbind(-3))
    for time in reversed(range(len(means) - 1)):
        predicted_mean, predicted_covariance = _predict_state(model, means[time], covariances[time])
        gain = torch.linalg.solve_ex(predicted_covariance, model.transition @ covariances[time]).result.mT
        means[time] = means[time] + gain @ (means[time + 1] - predicted_mean)
        covariances[time] = covariances[time] + gain @ (covariances[time + 1] - predicted_covariance) @ gain.mT
    return StatePosterior(torch.stack(means, -3)[..., 0], torch.stack(covariances, -3), filtered.log_likelihood)


def _predict_state(model: LinearGaussian, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    predicted_covariance = model.transition @ covariance @ model.transition.mT + model.process_covariance
    return model.transition @ mean, predicted_covariance
