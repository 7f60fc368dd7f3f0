"""Simulation-based calibration of the `ar` sampler."""

from dataclasses import replace

from scipy.stats import chisquare

from speechmc.gibbs.autoregressive import sbc
from speechmc.gibbs.autoregressive.conditionals import GammaPrior
from speechmc.inference.randomness import Randomness

REPLICATION_COUNT = 400
DRAW_COUNT = 7
MIN_P_VALUE = 1e-5


def compute_p_value(ranks):
    return chisquare(ranks.bincount(minlength=DRAW_COUNT + 1)).pvalue


def test_ranks_are_uniform():
    ranks = sbc.compute_sbc_ranks(REPLICATION_COUNT, DRAW_COUNT, Randomness(0))
    assert {"speaker", "noise_precision_db", "innovation_precision_db", "ar_coefficient_2", "log_density"} < set(ranks)
    for name, values in ranks.items():
        assert values.shape == (REPLICATION_COUNT,)
        assert values.max() == DRAW_COUNT
        assert compute_p_value(values) > MIN_P_VALUE, name


def test_ranks_are_not_uniform_under_wrong_noise_prior():
    randomness = Randomness(0)
    truth = sbc.sample_prior(REPLICATION_COUNT, randomness)
    kernel = sbc.build_simulation_kernel(sbc.simulate_frames(truth, 32, randomness))
    kernel = replace(kernel, noise_prior=GammaPrior(kernel.noise_prior.shape, 2 * kernel.noise_prior.rate))
    ranks = sbc.rank_true_values(kernel, truth, DRAW_COUNT, randomness)
    assert compute_p_value(ranks["noise_precision_db"]) < MIN_P_VALUE
