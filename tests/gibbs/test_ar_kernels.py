"""The public kernels and the plain functions of the two AR Gibbs samplers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import gamma, multivariate_normal
from torch.utils._pytree import tree_leaves

from speechmc import Autoregressive, PaperGibbs
from speechmc.gibbs.autoregressive import sbc
from speechmc.gibbs.autoregressive.conditionals import GammaPrior
from speechmc.gibbs.autoregressive.exact import run_exact_sampler
from speechmc.gibbs.autoregressive.exact_kernel import ExactKernel
from speechmc.gibbs.autoregressive.paper import PaperKernel, run_paper_sampler
from speechmc.gibbs.autoregressive.speakers import fit_speaker_mixtures
from speechmc.inference.memory import index_fields, map_fields
from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness
from tests.helpers import SPEAKER_NAMES, add_noise, compute_si_sdr_gain, load_enrollment, load_speech

SETTINGS = Autoregressive(order=4, components=3, chains=2)


def build_jump_kernel(audio, mixtures, settings):
    return ExactKernel.from_audio(audio, mixtures, settings).add_jumps(candidate_count=6)


KERNEL_BUILDERS = {"gibbs": ExactKernel.from_audio, "jumps": build_jump_kernel, "paper": PaperKernel.from_audio}
for_each_kernel = pytest.mark.parametrize("build_kernel", KERNEL_BUILDERS.values(), ids=KERNEL_BUILDERS)


def fit_mixtures(settings):
    return fit_speaker_mixtures(
        [torch.tensor(np.concatenate(load_enrollment(name))) for name in SPEAKER_NAMES], settings
    )


@pytest.fixture(scope="module")
def mixtures():
    return fit_mixtures(SETTINGS)


@pytest.fixture(scope="module")
def audio():
    """Two clips of mean power one. The second is padded from 3200 samples."""
    clips = [torch.tensor(add_noise(load_speech(name)[8000:14400])) for name in SPEAKER_NAMES[:2]]
    clips[1][3200:] = 0
    return torch.stack([clip / clip[clip != 0].std() for clip in clips])


def run_steps(kernel, randomness, step_count):
    state = kernel.init(randomness)
    for _ in range(step_count):
        state, info = kernel.step(randomness, state)
    return state, kernel.extract_draws(state, info)


@for_each_kernel
def test_every_recorded_quantity_is_monitored(build_kernel, audio, mixtures):
    kernel = build_kernel(audio, mixtures, SETTINGS)
    state, draws = run_steps(kernel, Randomness(0), 2)
    assert {name for name in draws if not name.startswith("acceptance_")} == set(kernel.monitored)
    assert all(values.shape[:2] == (2, SETTINGS.chains) and values.isfinite().all() for values in draws.values())
    assert kernel.log_density(state).shape == (2, SETTINGS.chains)
    torch.testing.assert_close(draws["log_density"], kernel.log_density(state))
    torch.testing.assert_close(draws["speaker_posterior"].sum(-1), torch.ones(2, SETTINGS.chains))


@for_each_kernel
def test_step_does_not_modify_state(build_kernel, audio, mixtures):
    kernel = build_kernel(audio, mixtures, SETTINGS)
    state = kernel.init(Randomness(0))
    expected = [field.clone() for field in tree_leaves(state)]
    kernel.extract_draws(state, kernel.step(Randomness(1), state)[1])
    torch.testing.assert_close(tree_leaves(state), expected, rtol=0, atol=0)


@for_each_kernel
def test_draws_do_not_depend_on_batch_or_padding(build_kernel, audio, mixtures):
    """In float64, because the Newton steps of the jumps' set-up amplify rounding errors."""
    audio = audio.double()
    mixtures = map_fields(torch.Tensor.double, mixtures)
    keys = torch.tensor([5, 6], dtype=torch.int32)
    batch_kernel = build_kernel(audio, mixtures, SETTINGS)
    _, batch_draws = run_steps(batch_kernel, RowRandomness(0, keys, torch.float64), 3)
    for kernel in (build_kernel(audio[1:, :3200], mixtures, SETTINGS), batch_kernel.select_rows(torch.tensor([1]))):
        _, draws = run_steps(kernel, RowRandomness(0, keys[1:], torch.float64), 3)
        torch.testing.assert_close(draws, {name: values[1:] for name, values in batch_draws.items()}, rtol=0, atol=1e-4)


@for_each_kernel
def test_replaced_prior_determines_noise_precision(build_kernel, audio, mixtures):
    kernel = build_kernel(audio, mixtures, SETTINGS)
    run_steps(kernel, Randomness(0), 1)  # fills the caches, which the new kernel must not inherit
    _, draws = run_steps(replace(kernel, noise_prior=GammaPrior(shape=1e6, rate=1e6)), Randomness(0), 2)
    assert draws["noise_precision_db"].abs().max() < 0.1


def test_log_density_matches_dense_gaussian_algebra():
    randomness = Randomness(0, dtype=torch.float64)
    states = sbc.sample_prior(3, randomness)
    kernel = sbc.build_simulation_kernel(sbc.simulate_frames(states, 12, randomness))
    log_joint = kernel.mixtures.compute_log_joint(states.coefficients)
    for row, actual in enumerate(kernel.log_density(states)[:, 0]):
        state = index_fields(states, (row, 0))
        noise_precision = state.noise_precision.item()
        expected = gamma(kernel.noise_prior.shape, scale=1 / kernel.noise_prior.rate).logpdf(noise_precision)
        for index, frame in enumerate(kernel.framing.frames[row].numpy()):
            # The whitening filter removes the first samples' flat prior, and leaves a moving average of the noise.
            first_row = np.concatenate([-state.coefficients[index].flip(0).numpy(), [1], np.zeros(9)])
            whitening = np.stack([np.roll(first_row, shift) for shift in range(10)])
            precision = state.innovation_precision[index].item()
            covariance = np.eye(10) / precision + whitening @ whitening.T / noise_precision
            expected += multivariate_normal(cov=covariance).logpdf(whitening @ frame)
            expected += gamma(kernel.innovation_prior.shape, scale=1 / kernel.innovation_prior.rate).logpdf(precision)
            expected += log_joint[row, 0, index, state.speaker[index], state.component[index]].item()
        assert actual.item() == pytest.approx(expected)


def test_exact_sampler_identifies_and_enhances_without_library():
    settings = Autoregressive(sweeps=12, burn_in=6)
    clean = [load_speech(name) for name in SPEAKER_NAMES]
    noisy = np.stack([add_noise(waveform, 25) for waveform in clean] + [add_noise(clean[0], 0)])
    estimate = run_exact_sampler(torch.tensor(noisy), fit_mixtures(settings), settings, Randomness(0))
    assert estimate.speaker[:3].tolist() == [0, 1, 2]
    assert compute_si_sdr_gain(estimate.source[3].numpy(), noisy[3], clean[0]) > 5
    assert estimate.draws["ar_coefficients"].shape == (4, 1, 12, 16)


def test_paper_sampler_enhances_at_input_level_without_library():
    clean = 1e-3 * load_speech("john")
    noisy = add_noise(clean, 0)
    estimate = run_paper_sampler(torch.tensor(noisy)[None], fit_mixtures(PaperGibbs()), PaperGibbs(), Randomness(0))
    assert np.var(estimate.source[0].numpy() - clean) < 0.7 * np.var(noisy - clean)
    assert estimate.speaker_posterior.shape == (1, 3)
    assert estimate.draws["speaker"].shape == (1, 1, 80)


def test_plain_functions_reject_invalid_arguments(mixtures, audio):
    with pytest.raises(ValueError, match=r"sample >= 640, got \[\(100,\)\]"):
        fit_speaker_mixtures([torch.ones(100)], SETTINGS)
    with pytest.raises(ValueError, match=r"shape \(batch, sample\)"):
        run_exact_sampler(audio[0], mixtures, SETTINGS, Randomness(0))
    with pytest.raises(ValueError, match="got 4 and 2"):
        run_paper_sampler(audio, mixtures, PaperGibbs(), Randomness(0))
