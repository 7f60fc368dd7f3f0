"""The sweeps of the AR samplers as steps that are compiled and replayed."""

import numpy as np
import pytest
import torch

from speechmc import Autoregressive, PaperGibbs
from speechmc.gibbs.autoregressive import exact, paper, sbc
from speechmc.gibbs.autoregressive.exact_kernel import run_exact_sweep, run_fixed_speaker_sweep
from speechmc.gibbs.autoregressive.source import transform_to_frames
from speechmc.gibbs.autoregressive.speakers import fit_speaker_mixtures
from speechmc.inference.acceleration import Accelerator, use_accelerator
from speechmc.inference.launches import count_launches
from speechmc.inference.streams import RowRandomness
from tests.compilation import assert_step_compiles
from tests.helpers import SPEAKER_NAMES, add_noise, load_enrollment, load_speech

CPU = torch.device("cpu")


def make_randomness(dtype=torch.float64):
    return RowRandomness(0, torch.arange(2, dtype=torch.int32), dtype)


@pytest.fixture(scope="module")
def simulation():
    """A kernel of two recordings with jumps, and a state."""
    randomness = make_randomness()
    state = sbc.sample_prior(2, randomness)
    return sbc.build_simulation_kernel(sbc.simulate_frames(state, 16, randomness)).add_jumps(), state


def test_exact_sweep_with_jumps_compiles(simulation):
    kernel, state = simulation
    assert_step_compiles(run_exact_sweep, kernel.conditionals, kernel.fits, 2, make_randomness(), state)


def test_fixed_speaker_sweep_compiles(simulation):
    kernel, state = simulation
    assert_step_compiles(run_fixed_speaker_sweep, kernel.conditionals, torch.tensor([1, 0]), make_randomness(), state)


def test_paper_sweep_compiles(simulation):
    kernel, _ = simulation
    state = paper.make_initial_state(torch.zeros(2, 1, 3, dtype=torch.long), 2, torch.float64)
    assert_step_compiles(paper._run_kernel_step, kernel.conditionals, make_randomness(), state)


def test_moments_match_sums_over_time(simulation):
    model = simulation[0].conditionals
    windows = transform_to_frames(model.observed).unfold(-1, 3, 1).flip(-1)
    torch.testing.assert_close(model.compute_moments(model.observed), windows.mT @ windows)


def test_component_log_joint_is_a_row_of_the_log_joint(simulation):
    kernel, state = simulation
    log_joint = kernel.mixtures.compute_log_joint(state.coefficients)
    actual = kernel.mixtures.compute_component_log_joint(state.coefficients, torch.tensor([1, 0]))
    torch.testing.assert_close(actual, torch.stack([log_joint[0, :, :, 1], log_joint[1, :, :, 0]]))


@pytest.mark.parametrize(
    ("run_sampler", "settings"),
    [
        (exact.run_exact_sampler, Autoregressive(order=2, components=4, sweeps=12, burn_in=2)),
        (paper.run_paper_sampler, PaperGibbs(sweeps=30, burn_in=10)),
    ],
    ids=["ar", "paper"],
)
def test_replay_gives_the_eager_estimate_in_fewer_launches(run_sampler, settings):
    mixtures = fit_speaker_mixtures([torch.tensor(load_enrollment(name)[0]) for name in SPEAKER_NAMES], settings)
    noisy = torch.tensor(np.stack([add_noise(load_speech(name)[8000:9600]) for name in SPEAKER_NAMES[:2]]))
    with count_launches() as eager_counts:
        expected = run_sampler(noisy, mixtures, settings, make_randomness(torch.float32))
    with count_launches() as counts, use_accelerator(Accelerator(CPU, cuda_graph=True)):
        actual = run_sampler(noisy, mixtures, settings, make_randomness(torch.float32))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert counts.capture_count == 2
    assert counts.launch_count < eager_counts.launch_count / 5
