"""The collapsed sampler's public kernel and its short run, on recordings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from speechmc.config.samplers import Collapsed
from speechmc.gibbs.collapsed.adaptation import adapt_proposal, average_tables
from speechmc.gibbs.collapsed.model import LOG_POWER_PER_DB
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.protocol import Request
from speechmc.inference.memory import index_fields
from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, load_speech

KEYS = torch.tensor([11, 22, 33], dtype=torch.int32)


def make_request(snr_db):
    audio = torch.tensor(np.stack([add_noise(load_speech(name, seconds=1), snr_db) for name in SPEAKER_NAMES]))
    return Request(audio / audio.std(1, keepdim=True), torch.zeros(3, 4), enhance=False)


def run_steps(kernel, randomness, step_count):
    state = kernel.init(randomness)
    draws = []
    for _ in range(step_count):
        state, info = kernel.step(randomness, state)
        draws.append(kernel.extract_draws(state, info))
    return state, {name: torch.stack([step[name] for step in draws], 2) for name in draws[0]}


@pytest.fixture(scope="module")
def sampler(library):
    return CollapsedSampler(Collapsed(chains=4), library, torch.device("cpu"))


@pytest.fixture(scope="module")
def kernel(sampler):
    return sampler.build_kernel(make_request(-25))


def test_steps_change_every_monitored_quantity(kernel):
    _, draws = run_steps(kernel, Randomness(0), 8)
    for name in kernel.monitored:
        assert draws[name].shape[:3] == (3, 4, 8)
        assert (draws[name].diff(dim=2) != 0).any(), name


def test_short_run_samples_the_speaker(sampler):
    draws = sampler.infer(make_request(-25), Randomness(0)).draws
    assert (draws["speaker"].diff(dim=2) != 0).any()


def test_adaptation_moves_stale_tables_to_the_posterior(kernel):
    reference = kernel.proposal.reference
    stale_tables = average_tables(kernel, reference._replace(log_noise=reference.log_noise - 10 * LOG_POWER_PER_DB))
    adapted = adapt_proposal(kernel._replace(proposal=stale_tables), Randomness(0)).proposal
    error_db = (adapted.reference.log_noise - reference.log_noise) / LOG_POWER_PER_DB
    assert error_db.abs().mean() < 1


def test_only_a_clean_recording_gets_weak_noise_updates(sampler):
    audio = torch.cat([make_request(snr_db).audio[1:2] for snr_db in (0, 90)])
    kernel = sampler.build_kernel(Request(audio, torch.zeros(2, 4), enhance=False))
    assert kernel.weak_noise_rows.tolist() == [1]
    assert kernel.select_rows(torch.tensor([1])).weak_noise_rows.tolist() == [0]
    assert kernel.select_rows(torch.tensor([0])).weak_noise_rows is None


@pytest.mark.parametrize("weak_noise_mask", [[False, False, False], [True, False, False], [True, True, True]])
def test_selected_rows_continue_their_chains(kernel, weak_noise_mask):
    kernel = kernel.enable_weak_noise_updates(torch.tensor(weak_noise_mask))
    randomness = RowRandomness(0, KEYS)
    state, _ = run_steps(kernel, randomness, 1)
    indices = torch.tensor([2, 1])
    selected_kernel = kernel.select_rows(indices)
    actual = selected_kernel.extract_draws(
        *selected_kernel.step(randomness.select_rows(indices), index_fields(state, indices))
    )
    expected = kernel.extract_draws(*kernel.step(randomness, state))
    for name in ("noise_power_db", "speech_level_db"):
        # Rounding can flip an acceptance in a few chains.
        assert (actual[name] - expected[name][indices]).abs().median() < 1e-3


def test_short_run_ignores_the_batch_and_its_padding(sampler):
    request = make_request(0)
    padded_request = Request(F.pad(request.audio, (0, RATE // 2)), request.log_prior, enhance=False)
    single_request = Request(request.audio[1:2], request.log_prior[1:2], enhance=False)
    batch_draws = sampler.infer(padded_request, RowRandomness(0, KEYS)).draws["noise_power_db"]
    single_draws = sampler.infer(single_request, RowRandomness(0, KEYS[1:2])).draws["noise_power_db"]
    assert (batch_draws[1] - single_draws[0]).abs().median() < 1e-3


@pytest.mark.parametrize("level_std_db", [0.001, 0.1])
def test_replaced_level_prior_sets_the_spread_of_the_level(kernel, level_std_db):
    """At -25 dB the frames hardly inform the level, so its posterior is its prior."""
    prior = kernel.prior._replace(level_std=level_std_db * LOG_POWER_PER_DB)
    state, _ = run_steps(kernel._replace(prior=prior, chain_count=16), Randomness(0), 8)
    level_db = state.position.acoustics.channel_coefficients[..., 0] / LOG_POWER_PER_DB
    assert level_db.square().mean().sqrt() == pytest.approx(level_std_db, rel=0.45)  # 4.4 standard errors
