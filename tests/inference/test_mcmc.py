"""The driver that runs chains until they converge, on autoregressive chains with a standard normal target."""

import math
from typing import NamedTuple

import arviz
import numpy as np
import pytest
import torch

from speechmc.inference.acceleration import Accelerator, use_accelerator
from speechmc.inference.diagnostics import compute_nested_rhat, diagnose_quantity
from speechmc.inference.launches import count_launches
from speechmc.inference.mcmc import StoppingRule, run_chains, run_recorded_step
from speechmc.inference.streams import RowRandomness


class State(NamedTuple):
    position: torch.Tensor  # (batch, chain, 2)


class GaussianKernel(NamedTuple):
    """The first component is drawn independently, and the second has the autocorrelation `correlation` (batch,)."""

    correlation: torch.Tensor
    chain_count: int = 4
    monitored: tuple = ("first", "position")

    def init(self, randomness):
        return State(5 * randomness.normal(len(self.correlation), self.chain_count, 2))

    def step(self, randomness, state):
        correlation = self.correlation[:, None, None] * torch.arange(2)
        innovation = randomness.normal(*state.position.shape) * (1 - correlation**2).sqrt()
        return State(correlation * state.position + innovation), None

    def extract_draws(self, state, info):
        return {"first": state.position[..., 0], "position": state.position}

    def select_rows(self, indices):
        return self._replace(correlation=self.correlation[indices])


def run_kernel(correlations, rule, keys=None, chain_count=4, on_progress=None):
    randomness = RowRandomness(0, torch.tensor(keys or range(len(correlations)), dtype=torch.int32))
    return run_chains(GaussianKernel(torch.tensor(correlations), chain_count), randomness, rule, on_progress)


def test_each_target_runs_until_its_slowest_component_converges():
    fast, slow = run_kernel([0.0, 0.9], StoppingRule(0, 4096, target_rhat=1.05, target_ess=100))
    assert slow.draws["first"].shape[1] > 2 * fast.draws["first"].shape[1]
    for run in (fast, slow):
        dataset = arviz.convert_to_dataset(run.draws["position"].double().numpy())
        rhat, ess = run.diagnostics["position"]
        assert run.converged
        assert rhat == pytest.approx(float(arviz.rhat(dataset).x.max()), rel=1e-4)
        assert ess == pytest.approx(float(arviz.ess(dataset).x.min()), rel=1e-4)
        assert rhat <= 1.05
        assert ess >= 100
        assert abs(run.draws["position"][..., 1].mean()) < 5 / math.sqrt(ess)
        assert run.warmup_draws["first"].shape[1] == math.ceil(run.draws["first"].shape[1] / 4)


def test_run_is_unchanged_when_other_targets_leave_the_batch():
    rule = StoppingRule(0, 4096, target_ess=100)
    (alone,) = run_kernel([0.9], rule, keys=[5])
    batched = run_kernel([0.0, 0.9, 0.7], rule, keys=[1, 5, 2])[1]
    torch.testing.assert_close(batched.draws, alone.draws)


def test_shrinking_batch_is_padded_to_few_sizes_without_changing_its_draws():
    correlations = [0.0, 0.55, 0.7] + [0.999] * 29
    rule = StoppingRule(0, 216, target_ess=100)
    expected_runs = run_kernel(correlations, rule)
    accelerator = Accelerator(torch.device("cpu"), compile=False, cuda_graph=True)
    with count_launches(), use_accelerator(accelerator), torch.inference_mode():
        actual_runs = run_kernel(correlations, rule)
    assert len({run.draws["first"].shape[1] for run in expected_runs}) >= 3
    assert accelerator.setup_counts["cuda_graph"][run_recorded_step] <= 2  # 29 to 32 rows share a bucket
    torch.testing.assert_close([run.draws for run in actual_runs], [run.draws for run in expected_runs])


def test_run_that_reaches_max_sweeps_is_unconverged_and_reports_progress():
    reports = []
    rule = StoppingRule(0, 150, target_ess=100, burn_in=7)
    fast, stuck = run_kernel([0.0, 0.9999], rule, on_progress=lambda index, run: reports.append((index, run)))
    assert (fast.converged, stuck.converged) == (True, False)
    assert (stuck.warmup_draws["first"].shape, stuck.draws["first"].shape) == ((4, 7), (4, 150))
    assert [run.draws["first"].shape[1] for index, run in reports if index == 1] == [64, 96, 144]
    assert torch.equal(reports[-1][1].draws["first"], stuck.draws["first"][:, :144])


def test_run_of_fixed_length_reports_progress_without_changing_its_draws():
    lengths = []
    rule = StoppingRule(150, 150, burn_in=5)
    (run,) = run_kernel([0.5], rule, on_progress=lambda _, run: lengths.append(run.draws["first"].shape[1]))
    assert lengths == [64, 96, 144]
    torch.testing.assert_close(run.draws, run_kernel([0.5], rule)[0].draws)


def test_run_without_targets_has_its_exact_length():
    (run,) = run_kernel([0.5], StoppingRule(10, 10, burn_in=0))
    assert run.converged is None
    assert run.draws["first"].shape == (4, 10)
    assert set(run.diagnostics) == {"first", "position"}


def test_nested_rhat_accepts_many_short_chains_only_after_their_warmup():
    rule = StoppingRule(4, 4, superchain_count=8)
    (warm,) = run_kernel([0.9], rule._replace(burn_in=100), chain_count=512)
    (cold,) = run_kernel([0.9], rule._replace(burn_in=0), chain_count=512)
    (split,) = run_kernel([0.9], StoppingRule(4, 4, burn_in=100), chain_count=512)
    assert warm.diagnostics["position"][0] < 1.05
    assert cold.diagnostics["position"][0] > 1.5
    assert split.diagnostics["position"][0] > 1.5  # split R-hat rejects these stationary chains


def test_nested_rhat_matches_its_definition():
    draws = np.random.default_rng(0).standard_normal((3, 5, 7))  # (superchain, chain, draw)
    between = draws.mean((1, 2)).var(ddof=1)
    within = np.mean([group.mean(1).var(ddof=1) + group.var(1, ddof=1).mean() for group in draws])
    assert compute_nested_rhat(torch.tensor(draws).flatten(0, 1), 3) == pytest.approx(math.sqrt(1 + between / within))


def test_discrete_quantity_converges_only_if_its_constant_chains_agree():
    draws = torch.zeros(2, 4, 50, dtype=torch.long)
    draws[1, 0] = 1
    agreeing, disagreeing = diagnose_quantity(draws).tolist()
    assert agreeing == [1, 200]
    assert disagreeing[0] > 10
