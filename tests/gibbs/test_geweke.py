"""Geweke's test of the `ar` sampler: alternating a transition with resampling the data must preserve the prior."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from speechmc.gibbs.autoregressive import jumps
from speechmc.gibbs.autoregressive.conditionals import Conditionals
from speechmc.gibbs.autoregressive.laplace import LaplaceFits, compute_position_density
from speechmc.gibbs.autoregressive.sbc import build_simulation_kernel, sample_prior, simulate_frames
from speechmc.inference.randomness import Randomness
from tests.helpers import compute_z_scores

RUN_COUNT = 3000
SWEEP_COUNT = 20
JUMP_SWEEP_COUNT = 6  # a jump is nearly an independent draw, so a bias shows at once
FRAME_LENGTH = 8


def compute_statistics(kernel, state):
    """Return test functions (run, statistic) of the first frame's parameters and data."""
    coefficients, innovation_precision, noise_precision, speaker, component = (field[:, 0, 0] for field in state)
    coefficient_statistics = [*coefficients.T, *coefficients.T**2, coefficients.prod(1)]
    precision_statistics = [innovation_precision, innovation_precision.log(), noise_precision, noise_precision.log()]
    label_statistics = [speaker, component, speaker * component, speaker * coefficients[:, 0]]
    samples = kernel.framing.frames[:, 0].tanh()
    joint_statistics = [samples[:, 3] * samples[:, 4] * coefficients[:, 0], kernel.log_density(state)[:, 0]]
    return np.stack(coefficient_statistics + precision_statistics + label_statistics + joint_statistics, 1)


def measure_drift(transition, sweep_count=SWEEP_COUNT):
    """Return the largest z-score of a statistic's change from the prior after `sweep_count` transitions."""
    randomness = Randomness(0, dtype=torch.float64)
    state = sample_prior(RUN_COUNT, randomness)
    kernel = build_simulation_kernel(simulate_frames(state, FRAME_LENGTH, randomness))
    prior_statistics = compute_statistics(kernel, state)
    for _ in range(sweep_count):
        kernel = build_simulation_kernel(simulate_frames(state, FRAME_LENGTH, randomness))
        state = transition(kernel, randomness, state)
    return compute_z_scores(compute_statistics(kernel, state) - prior_statistics, 0).max()


def run_step(kernel, randomness, state):
    return kernel.step(randomness, state)[0]


def add_rough_jumps(kernel, randomness):
    """Return `kernel` with jumps among three random labels of the four, from proposals that ignore the data."""
    shape = (RUN_COUNT, kernel.framing.frames.shape[1], 3)
    label = randomness.uniform(*shape[:2], 4).argsort(-1)[..., :3]
    mode = F.pad(kernel.mixtures.mean[label], (0, 1)) + 0.05 * randomness.normal(*shape, 3)
    scale = torch.tensor([[0.2, 0, 0], [-0.08, 0.15, 0], [0.05, 0, 0.5]]) * (0.6 + randomness.uniform(*shape, 1, 1))
    fits = LaplaceFits(label=label, log_weight=randomness.normal(*shape), mode=mode, scale=scale)
    return replace(kernel, fits=fits, jump_count=3)


def run_step_with_jumps(kernel, randomness, state):
    return run_step(add_rough_jumps(kernel, randomness), randomness, state)


def run_jumps_alone(kernel, randomness, state):
    kernel = add_rough_jumps(kernel, randomness)
    variates = jumps.sample_jump_variates(randomness, state, kernel.jump_count)
    state, info = jumps.run_jumps(kernel.conditionals, kernel.fits, variates, state)
    assert info.has_jumped.double().mean() > 0.3
    return state


def test_gibbs_sweep_preserves_joint_distribution():
    assert measure_drift(run_step) < 4


@pytest.mark.parametrize("transition", [run_jumps_alone, run_step_with_jumps])
def test_jumps_preserve_joint_distribution(transition):
    assert measure_drift(transition, JUMP_SWEEP_COUNT) < 4


def test_jumps_without_jacobian_do_not_preserve_joint_distribution(monkeypatch):
    def compute_density_without_jacobian(model, position, *arguments):
        log_density, posterior = compute_position_density(model, position, *arguments)
        return log_density - position[..., -1], posterior

    monkeypatch.setattr(jumps, "compute_position_density", compute_density_without_jacobian)
    assert measure_drift(run_jumps_alone, JUMP_SWEEP_COUNT) > 10


def test_smoother_mean_does_not_preserve_joint_distribution(monkeypatch):
    sample_source = Conditionals.sample_source
    monkeypatch.setattr(Conditionals, "sample_source", lambda model, _, state: sample_source(model, None, state))
    assert measure_drift(run_step) > 10
