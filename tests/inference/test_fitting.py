"""Mixture fitting, vector quantization and non-negative least squares, against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.mixture import GaussianMixture

from speechmc.inference.clustering import compute_cluster_means, find_nearest_centroid, run_lbg
from speechmc.inference.gmm import compute_natural_parameters, compute_quadratic_features, fit_mixture
from speechmc.inference.least_squares import fit_three_gains, fit_two_gains


@pytest.mark.filterwarnings("ignore:Best performing")
def test_batched_em_matches_scikit_learn():
    iteration_count = 12
    ridge = 1e-4
    lengths = (400, 250)
    rng = np.random.default_rng(0)
    points = rng.standard_normal((2, 400, 3)) @ rng.standard_normal((3, 3))
    points += 3 * rng.integers(2, size=(2, 400, 3))
    responsibility = np.eye(4)[rng.integers(4, size=(2, 400))]
    responsibility[1, lengths[1] :] = 0  # padding
    initial = fit_mixture(torch.tensor(points), torch.tensor(responsibility), 0, ridge)
    fitted = fit_mixture(torch.tensor(points), torch.tensor(responsibility), iteration_count, ridge)
    for index, length in enumerate(lengths):
        unpadded = points[index, :length]
        oracle = GaussianMixture(
            4,
            max_iter=iteration_count,
            tol=0,
            reg_covar=ridge,
            weights_init=initial.weight[index].numpy(),
            means_init=initial.mean[index].numpy(),
            precisions_init=np.linalg.inv(initial.covariance[index].numpy()),
        ).fit(unpadded)
        for actual, expected in zip(fitted, (oracle.weights_, oracle.means_, oracle.covariances_)):
            np.testing.assert_allclose(actual[index], expected, atol=1e-8)
        log_joint = compute_quadratic_features(torch.tensor(unpadded)) @ compute_natural_parameters(fitted)[index].T
        np.testing.assert_allclose(log_joint.logsumexp(1), oracle.score_samples(unpadded), atol=1e-7)


@pytest.mark.parametrize("cluster_count", [5, 64, 96, 100, 768])
def test_nearest_centroid_minimizes_the_distance(cluster_count):
    rng = np.random.default_rng(0)
    points = torch.tensor(rng.standard_normal((2100, 6)))
    centroids = torch.tensor(rng.standard_normal((cluster_count, 6)))
    assert torch.equal(find_nearest_centroid(points, centroids), torch.cdist(points, centroids).argmin(1))


def test_cluster_means_match_numpy_and_are_zero_for_empty_clusters():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((50, 3))
    weight = rng.random(50)
    labels = rng.choice([1, 3], 50)
    means, cluster_weight = compute_cluster_means(torch.tensor(values), torch.tensor(labels), torch.tensor(weight), 5)
    np.testing.assert_allclose(cluster_weight, np.bincount(labels, weight, 5))
    for label in (1, 3):
        np.testing.assert_allclose(means[label], np.average(values[labels == label], 0, weight[labels == label]))
    assert not means[::2].any()


def test_lbg_recovers_well_separated_centroids():
    generator = torch.Generator().manual_seed(0)
    expected = torch.tensor([[0.0, 0], [10, 1], [1, 12], [15, 14], [30, -8]])
    points = expected.repeat(200, 1) + 0.3 * torch.randn(1000, 2, generator=generator)
    centroids, labels = run_lbg(points, torch.ones(1000), 5)
    assert torch.cdist(expected, centroids).amin(1).max() < 0.1
    assert torch.equal(labels, find_nearest_centroid(points, centroids))


@given(st.integers(0, 1000))
def test_fit_three_gains_matches_scipy_nnls(seed):
    rng = np.random.default_rng(seed)
    regressors = rng.random((30, 12, 3)) ** 3 * 10.0 ** rng.integers(-2, 3, 3)
    target = rng.normal(0.3, 1, (30, 12))
    gram = np.einsum("nfi,nfj->ijn", regressors, regressors)
    projected_target = np.einsum("nfi,nf->in", regressors, target)
    gains = fit_three_gains(torch.tensor(gram), torch.tensor(projected_target)).numpy()
    expected = np.array([nnls(*problem)[0] for problem in zip(regressors, target)]).T
    scale = np.linalg.norm(regressors, axis=1).T
    np.testing.assert_allclose(gains * scale, expected * scale, atol=1e-3)


@given(st.integers(0, 1000))
def test_fit_two_gains_matches_scipy_nnls(seed):
    for a, b, y in np.random.default_rng(seed).random((30, 3, 12)) ** 4:
        gain, error_reduction = fit_two_gains(*map(torch.tensor, (a @ a, a @ b, b @ b, a @ y, b @ y)))
        (expected_gain, b_gain), residual_norm = nnls(np.stack([a, b], 1), y)
        _, residual_norm_without_a = nnls(b[:, None], y)
        expected_reduction = residual_norm_without_a**2 - residual_norm**2
        assert float(gain) == pytest.approx(expected_gain, rel=0.03, abs=1e-9)
        if b_gain > 0:
            assert float(error_reduction) == pytest.approx(expected_reduction, rel=0.03, abs=1e-9)
        else:  # only an upper bound
            assert error_reduction > 0.97 * expected_reduction
