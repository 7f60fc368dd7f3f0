"""R-hat and effective sample size, against ArviZ."""

import arviz
import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from speechmc.inference.diagnostics import compute_rhat_and_ess


@pytest.mark.parametrize(("chain_count", "draw_count"), [(4, 10), (2, 13), (4, 64), (3, 301)])
@pytest.mark.parametrize("correlation", [-0.6, 0.0, 0.9])
def test_diagnostics_match_arviz(chain_count, draw_count, correlation):
    rng = np.random.default_rng(draw_count)
    quantities = lfilter([1], [1, -correlation], rng.standard_normal((6, chain_count, draw_count)))
    chain_index = np.arange(chain_count)[:, None]
    quantities[1] += chain_index  # different means
    quantities[2] *= 1 + 3 * chain_index  # different scales, which only the folded R-hat detects
    quantities[3] = quantities[3].round(1)  # ties
    rhat, ess = compute_rhat_and_ess(torch.from_numpy(quantities))
    np.testing.assert_allclose(rhat, [arviz.rhat(draws) for draws in quantities], rtol=1e-6)
    np.testing.assert_allclose(ess, [arviz.ess(draws) for draws in quantities], rtol=1e-6)


@pytest.mark.parametrize("constant_chains", [slice(None), slice(1)])
def test_constant_chain_is_reported_as_unconverged(constant_chains):
    draws = torch.randn(4, 100, generator=torch.Generator().manual_seed(0))
    draws[constant_chains] = 0.0
    assert compute_rhat_and_ess(draws) == (torch.inf, 0)


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.99])
def test_ess_of_short_chains_follows_their_autocorrelation(correlation):
    chain_count, draw_count = 2000, 8
    innovations = np.random.default_rng(0).standard_normal((chain_count, 1000))
    draws = lfilter([1], [1, -correlation], innovations)[:, -draw_count:].copy()
    rhat, ess = compute_rhat_and_ess(torch.from_numpy(draws))
    lags = np.arange(draw_count // 2)
    half_chain_time = (correlation ** np.abs(lags[:, None] - lags)).sum() / len(lags)
    relative_standard_error = np.sqrt(2 / chain_count)
    assert ess == pytest.approx(chain_count * draw_count / half_chain_time, rel=5 * relative_standard_error)
    assert rhat == pytest.approx(arviz.rhat(draws))
