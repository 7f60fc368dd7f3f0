"""The Kalman smoother and the source draw, against dense Gaussian algebra and statsmodels."""

import numpy as np
import pytest
import torch
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from speechmc.gibbs.autoregressive.source import draw_source, state_space
from speechmc.inference.kalman import rts_smoother
from speechmc.inference.randomness import Randomness
from tests.helpers import compute_z_scores

FRAME_LENGTH = 24
INNOVATION_PRECISION = 20.0
NOISE_PRECISION = 5.0
OBSERVED = np.random.default_rng(0).standard_normal(FRAME_LENGTH)
AR_COEFFICIENTS = [[0.9], [1.6, -0.9], [1.2, -0.7, 0.3, -0.2, 0.1], [1.3, -0.1]]  # the last model is unstable


def compute_dense_posterior(coefficients):
    """Return the mean and covariance of the source, with a flat prior on its first samples."""
    order = len(coefficients)
    first_row = np.concatenate([-np.flip(coefficients), [1], np.zeros(FRAME_LENGTH - order - 1)])
    whitening = np.stack([np.roll(first_row, shift) for shift in range(FRAME_LENGTH - order)])
    precision = INNOVATION_PRECISION * whitening.T @ whitening + NOISE_PRECISION * np.eye(FRAME_LENGTH)
    covariance = np.linalg.inv(precision)
    return covariance @ (NOISE_PRECISION * OBSERVED), covariance


def make_batch(coefficients, batch_size, dtype=torch.float64):
    """Return the first four arguments of `draw_source`, repeated `batch_size` times."""
    values = (OBSERVED, coefficients, INNOVATION_PRECISION, NOISE_PRECISION)
    return [torch.tensor(np.array(value), dtype=dtype).expand(batch_size, *np.shape(value)) for value in values]


@pytest.mark.parametrize("coefficients", AR_COEFFICIENTS)
def test_smoother_and_fourier_mean_match_dense_posterior(coefficients):
    order = len(coefficients)
    mean, covariance = compute_dense_posterior(coefficients)
    observed, *parameters = make_batch(coefficients, 2)
    smoothed = rts_smoother(state_space(*parameters, initial_variance=1e8), observed)
    np.testing.assert_allclose(smoothed.mean[1, :, 0], mean, atol=1e-4)
    np.testing.assert_allclose(smoothed.covariance[1, order:, 0, 0], covariance.diagonal()[order:], atol=1e-5)
    np.testing.assert_allclose(draw_source(observed, *parameters)[1], mean, atol=1e-11)


def test_batched_smoother_matches_statsmodels():
    coefficients = torch.tensor([AR_COEFFICIENTS[1], AR_COEFFICIENTS[3]], dtype=torch.float64)
    precisions = torch.tensor([[20.0, 3.0], [5.0, 0.5]], dtype=torch.float64)
    model = state_space(coefficients, *precisions, initial_variance=2.0)
    actual = rts_smoother(model, torch.tensor(OBSERVED))
    for index in range(2):
        oracle = KalmanSmoother(1, 2, tolerance=0)
        oracle.bind(OBSERVED.copy())
        oracle["design"] = [[1.0, 0.0]]
        oracle["obs_cov"] = [[float(model.observation_variance[index])]]
        oracle["transition"] = model.transition[index].numpy()
        oracle["selection"] = np.eye(2)
        oracle["state_cov"] = model.process_covariance[index].numpy()
        oracle.initialize_known(np.zeros(2), 2 * np.eye(2))
        expected = oracle.smooth()
        np.testing.assert_allclose(actual.mean[index], expected.smoothed_state.T, atol=1e-9)
        np.testing.assert_allclose(actual.covariance[index], expected.smoothed_state_cov.T, atol=1e-9)
        assert float(actual.log_likelihood[index]) == pytest.approx(expected.llf)


@pytest.mark.parametrize("coefficients", AR_COEFFICIENTS)
def test_draws_match_dense_mean_and_covariance(coefficients):
    mean, covariance = compute_dense_posterior(coefficients)
    deviations = draw_source(*make_batch(coefficients, 20_000, torch.float32), Randomness(0)).numpy() - mean
    assert compute_z_scores(deviations, 0).max() < 4
    assert compute_z_scores(deviations[:, :, None] * deviations[:, None], covariance).max() < 4.5
