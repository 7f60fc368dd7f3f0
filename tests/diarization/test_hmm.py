"""The HMM path sampler, compared with the posterior from enumerating every path."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from speechmc.diarization import hmm
from speechmc.inference.randomness import Randomness
from tests.helpers import compute_z_scores

CPU = torch.device("cpu")
STEP_COUNT = 6
CHAIN_COUNT = 6000
STATE_SPACE = hmm.get_state_space(2, CPU)
STATE_COUNT = len(STATE_SPACE.active_count)
MIXTURE_WEIGHTS = torch.tensor([0.7, 0.3])
CHAIN_WEIGHTS = MIXTURE_WEIGHTS.expand(1, CHAIN_COUNT, -1)
EMISSION = torch.randn(STEP_COUNT, STATE_COUNT, generator=torch.Generator().manual_seed(0))
VALID = torch.ones(1, STEP_COUNT, dtype=torch.bool)


def compute_statistics(paths):
    """Return indicators of each step's state, and of its equality with the states one and two steps earlier."""
    one_hot = (paths[..., None] == np.arange(STATE_COUNT)).reshape(len(paths), -1)
    repeats = [paths[:, lag:] == paths[:, :-lag] for lag in (1, 2)]
    return np.concatenate([one_hot, *repeats], 1)


def get_previous_states(paths):
    return np.pad(paths, ((0, 0), (1, 0)))[:, :-1]


def enumerate_posterior(emission):
    """Return every path (path, step) and its posterior probability."""
    paths = np.array(list(product(range(STATE_COUNT), repeat=STEP_COUNT)))
    transition = STATE_SPACE.compute_transition(MIXTURE_WEIGHTS).double().numpy()
    prior = transition[get_previous_states(paths), paths].prod(1)
    likelihood = np.exp(emission.double().numpy()[np.arange(STEP_COUNT), paths].sum(1))
    joint = prior * likelihood
    return paths, joint / joint.sum()


def resample_paths(paths, offset, seed=0):
    transition = STATE_SPACE.compute_transition(CHAIN_WEIGHTS)
    emission = EMISSION.expand(1, CHAIN_COUNT, -1, -1)
    uniform = Randomness(seed).uniform(CHAIN_COUNT, STEP_COUNT + hmm.SEGMENT_STEPS)
    return hmm.sample_path(transition, lambda steps: emission[:, :, steps], paths, VALID, offset, uniform)


def sample_unconditional_paths():
    """Sample with an offset beyond the last step, so that no step is fixed."""
    return resample_paths(torch.full((1, CHAIN_COUNT, STEP_COUNT), 3), offset=STEP_COUNT + 1)


def compute_max_z_score(sampled_paths, emission=EMISSION):
    paths, posterior = enumerate_posterior(emission)
    expected = posterior @ compute_statistics(paths)
    is_testable = (expected > 0.005) & (expected < 0.995)
    statistics = compute_statistics(sampled_paths[0].numpy())
    return compute_z_scores(statistics[:, is_testable], expected[is_testable]).max()


def test_unconditional_sample_matches_exact_posterior():
    assert compute_max_z_score(sample_unconditional_paths()) < 4


def test_segment_updates_leave_posterior_invariant(monkeypatch):
    initial_paths = sample_unconditional_paths()
    monkeypatch.setattr(hmm, "SEGMENT_STEPS", 3)
    paths = initial_paths
    for seed, offset in enumerate((0, 1, 2) * 3, 2):
        previous_paths = paths
        paths = resample_paths(previous_paths, offset, seed)
        assert torch.equal(paths[..., offset::3], previous_paths[..., offset::3])
    assert compute_max_z_score(paths) < 4
    assert (paths != initial_paths).float().mean(1).min() > 0.1


def test_posterior_comparison_rejects_different_emissions():
    assert compute_max_z_score(sample_unconditional_paths(), 0.7 * EMISSION) > 8


def test_cluster_counts_match_exact_expectation():
    uniform = Randomness(1).uniform(CHAIN_COUNT, STEP_COUNT)
    counts = hmm.sample_cluster_counts(STATE_SPACE, CHAIN_WEIGHTS, sample_unconditional_paths(), VALID, uniform)

    paths, posterior = enumerate_posterior(EMISSION)
    transition = STATE_SPACE.compute_transition(MIXTURE_WEIGHTS)
    draw_probability = (STATE_SPACE.weighted_transition * MIXTURE_WEIGHTS / (transition[..., None] + 1e-30)).numpy()
    expected = posterior @ draw_probability[get_previous_states(paths), paths].sum(1)
    assert compute_z_scores(counts[0], expected).max() < 4


@given(st.integers(1, 8), st.integers(0, 99))
def test_transition_matrix_is_row_stochastic(cluster_count, seed):
    weights = Randomness(seed).uniform(cluster_count)
    transition = hmm.get_state_space(cluster_count, CPU).compute_transition(weights / weights.sum())
    assert transition.min() >= 0
    assert transition.sum(1).tolist() == pytest.approx([1] * len(transition), abs=1e-5)
