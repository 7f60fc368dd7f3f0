"""The bootstrap filter and priority sampling, against exact enumeration."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from speechmc.inference.alias import build_alias_tables
from speechmc.inference.bootstrap import Propagation, run_filter, systematic_resample, trace_best_path
from speechmc.inference.distinct import evaluate_distinct, group_keys
from speechmc.inference.priority import sample_by_priority
from speechmc.inference.randomness import Randomness, invert_cdf
from tests.helpers import compute_z_scores

STATE_COUNT = 3
FRAME_COUNT = 4
INITIAL_ROW = STATE_COUNT  # the last row of each transition table is the initial distribution
RNG = np.random.default_rng(0)
TRANSITION = RNG.dirichlet(np.ones(STATE_COUNT), (2, STATE_COUNT + 1))
LOG_LIKELIHOOD = 1.5 * RNG.standard_normal((FRAME_COUNT, STATE_COUNT, STATE_COUNT))
WEIGHTS = st.lists(st.sampled_from([0.0, 0.0, 1e-30, 1e-7, 0.1, 1 / 3, 1.0]), min_size=1, max_size=200).filter(any)


class ToyModel:
    def __init__(self, run_count, particle_count):
        self.shape = (run_count, particle_count, 2)
        self.alias_tables = build_alias_tables(torch.tensor(TRANSITION))

    def propagate_particles(self, randomness, previous, observation):
        if previous is None:
            previous = torch.full(self.shape, INITIAL_ROW)
        row = previous + torch.tensor([0, STATE_COUNT + 1])
        state, log_transition = self.alias_tables.sample_transition(randomness, row)
        return Propagation(state, log_transition.sum(-1), observation[state[..., 0], state[..., 1]])


def compute_path_score(path):
    previous = (INITIAL_ROW, INITIAL_ROW)
    score = 0.0
    for frame, state in enumerate(path):
        transition = TRANSITION[0, previous[0], state[0]] * TRANSITION[1, previous[1], state[1]]
        score += np.log(transition) + LOG_LIKELIHOOD[frame, state[0], state[1]]
        previous = state
    return score


def enumerate_paths(frame_count):
    """Return every path (path, frame, chain) and its joint probability (path,) with the observations."""
    joint_states = product(range(STATE_COUNT), repeat=2)
    paths = np.array(list(product(joint_states, repeat=frame_count)))
    return paths, np.exp([compute_path_score(path) for path in paths])


def run_toy_filter(run_count, particle_count):
    return run_filter(ToyModel(run_count, particle_count), Randomness(1), torch.tensor(LOG_LIKELIHOOD))


def trace_ancestry(history, run_index, particle_index):
    path = []
    for filter_state in reversed(history):
        path.insert(0, filter_state.state[run_index, particle_index].tolist())
        particle_index = filter_state.ancestor_indices[run_index, particle_index]
    return path


def test_marginals_and_evidence_converge_to_exact_values():
    run_count = 100
    rms_error = {}
    for particle_count in (64, 4096):
        for frame, filter_state in enumerate(run_toy_filter(run_count, particle_count)):
            paths, joint_probability = enumerate_paths(frame + 1)
            evidence = joint_probability.sum()
            expected = np.bincount(paths[:, -1] @ [STATE_COUNT, 1], joint_probability) / evidence
            joint_state = filter_state.state[..., 0] * STATE_COUNT + filter_state.state[..., 1]
            estimate = filter_state.weight.new_zeros(run_count, STATE_COUNT**2)
            estimate = estimate.scatter_add_(1, joint_state, filter_state.weight).numpy()
            assert compute_z_scores(filter_state.log_evidence.exp(), evidence) < 4  # unbiased at any particle count
            if particle_count == 4096:  # the marginals are only asymptotically unbiased
                assert compute_z_scores(estimate, expected).max() < 4
        rms_error[particle_count] = np.sqrt(np.mean((estimate - expected) ** 2))
    assert rms_error[4096] < rms_error[64] / 5  # the expected ratio is sqrt(4096 / 64) = 8


@pytest.mark.parametrize("last_frame", [1, FRAME_COUNT - 1])
def test_trace_best_path_returns_highest_scoring_ancestral_path(last_frame):
    particle_count = 12
    history = run_toy_filter(20, particle_count)
    best_paths = trace_best_path(history, torch.full((20, 1), last_frame))[:, : last_frame + 1]
    unpadded = history[: last_frame + 1]
    for run_index, best_path in enumerate(best_paths.tolist()):
        paths = [trace_ancestry(unpadded, run_index, particle_index) for particle_index in range(particle_count)]
        assert best_path in paths
        assert compute_path_score(best_path) == pytest.approx(max(map(compute_path_score, paths)))


def test_best_path_converges_to_map_path():
    paths, joint_probability = enumerate_paths(FRAME_COUNT)
    best_path = trace_best_path(run_toy_filter(1, 4096), torch.tensor([[FRAME_COUNT - 1]]))[0]
    assert best_path.tolist() == paths[joint_probability.argmax()].tolist()


@given(WEIGHTS, st.sampled_from([0.0, 2.0**-24, 0.5, 1 - 2.0**-24]))
def test_systematic_resampling_is_proportional_and_excludes_zero_weights(weights, offset):
    weight = torch.tensor(weights)
    offspring_counts = systematic_resample(weight[None], torch.tensor([[offset]]))[0].bincount(minlength=len(weights))
    expected_counts = weight.double() / weight.double().sum() * len(weights)
    assert offspring_counts[weight == 0].sum() == 0
    assert (offspring_counts - expected_counts).abs().max() < 1 + 1e-6


@given(WEIGHTS, st.sampled_from([2.0**-24, 0.5, 1.0]))
def test_invert_cdf_excludes_zero_weights(weights, quantile):
    assert weights[invert_cdf(torch.tensor(weights).cumsum(0), torch.tensor([quantile]))] > 0


def test_alias_samples_match_transition_probabilities_and_exclude_zeros():
    transition = torch.rand(2, 5, 7, generator=torch.Generator().manual_seed(0)).sub(0.3).clamp_min(0)
    transition /= transition.sum(-1, keepdim=True)
    row = torch.arange(10).expand(20_000, -1)
    state, log_probability = build_alias_tables(transition).sample_transition(Randomness(0), row)
    assert log_probability.isfinite().all()
    assert compute_z_scores(F.one_hot(state, 7), transition.flatten(0, 1)).max() < 4


@given(WEIGHTS)
def test_alias_tables_encode_their_probabilities_exactly(weights):
    probability = F.normalize(torch.tensor([weights], dtype=torch.float64), p=1, eps=0)
    tables = build_alias_tables(probability / probability.amax())
    threshold = tables.threshold.double().numpy()
    alias = np.arange(len(weights)) + tables.alias_offset.numpy()
    encoded = threshold.copy()
    np.add.at(encoded, alias[threshold < 1], 1 - threshold[threshold < 1])
    np.testing.assert_allclose(encoded / len(weights), probability[0], atol=1e-7)
    assert not encoded[np.array(weights) == 0].any()


@pytest.mark.parametrize("capacity", [4, 7])
def test_evaluate_distinct_evaluates_each_key_of_each_row_once(capacity):
    keys = torch.tensor([[5, 9, 5, -2, 9, 5], [9, 9, 9, 9, 9, 9]])
    values = (keys + torch.tensor([[0], [100]])).flatten()
    evaluated_values = []

    def get_values(index):
        evaluated_values.extend(values[index].tolist())
        return values[index, None]

    groups = group_keys(keys)
    assert evaluate_distinct(get_values, groups, capacity)[:, 0].tolist() == values.tolist()
    assert groups.group_count == 4
    assert evaluated_values == [-2, 5, 9] + [109] * (capacity - 3)


def test_capacities_hold_all_groups_and_are_few():
    item_count = 300
    groups = [group_keys(torch.arange(item_count)[None] % group_count) for group_count in range(1, item_count + 1)]
    capacities = np.array([group.read_capacity() for group in groups])
    group_counts = np.arange(1, item_count + 1)
    assert len(set(capacities)) <= 10
    assert (capacities >= group_counts).all()
    assert (capacities <= np.maximum(1.6 * group_counts, item_count / 32)).all()


def test_priority_sample_is_distinct_and_unbiased_only_with_weights():
    run_count = 20_000
    log_weight = torch.tensor([0.1, 5.0, 0.5, 1.0, 0.2, 2.0]).log().expand(run_count, -1)

    indices, log_inclusion = sample_by_priority(log_weight, Randomness(0).uniform(*log_weight.shape).log(), 3)

    selection_counts = F.one_hot(indices, log_weight.shape[1]).sum(1)
    weighted_counts = torch.zeros(log_weight.shape).scatter_(1, indices, (-log_inclusion).exp())
    assert selection_counts.max() == 1
    assert compute_z_scores(weighted_counts, 1).max() < 4.5
    assert compute_z_scores(selection_counts, 1).max() > 100


def test_priority_sample_without_noise_is_unweighted_top_k():
    indices, log_inclusion = sample_by_priority(torch.tensor([0.0, 3.0, -1.0, 2.0]), torch.zeros(4), 2)
    assert indices.tolist() == [1, 3]
    assert log_inclusion.tolist() == [0, 0]
