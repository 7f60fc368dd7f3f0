"""The collapsed sampler's steps compile whole, see few distinct shapes, and take few launches."""

import pytest
import torch

import speechmc
from speechmc import Collapsed, Settings
from speechmc.audio.stream import Chunk
from speechmc.batching.blocks import Recording
from speechmc.engine.engine import Engine
from speechmc.gibbs.collapsed import chains
from speechmc.gibbs.collapsed.mask import compute_posterior_mask
from speechmc.gibbs.collapsed.proposal import compute_tables
from speechmc.gibbs.collapsed.speaker_update import select_all_candidates
from speechmc.gibbs.collapsed.updates import make_sweep_constants
from speechmc.inference.launches import count_launches
from speechmc.inference.mcmc import run_recorded_step
from speechmc.inference.streams import RowRandomness
from speechmc.speakers.prior import make_speaker_prior
from tests.compilation import assert_step_compiles
from tests.gibbs.test_collapsed_exact import make_kernel
from tests.helpers import RATE, add_noise, load_speech

MAX_LAUNCHES = 10_600  # for 64 chains of 64 sweeps: a tenth of the operator calls of version 0.2.0


def make_randomness():
    return RowRandomness(0, torch.tensor([7], dtype=torch.int32))


@pytest.fixture(scope="module")
def kernel():
    return make_kernel(3, copy_fractions=(0.5, 0.5))


@pytest.fixture(scope="module")
def steps(kernel):
    """Each step of the short run, with its arguments."""
    frames = kernel.frames
    prior = kernel.prior
    proposal = kernel.proposal
    state = kernel.init(make_randomness())
    constants = make_sweep_constants(frames, prior, proposal)
    subset = select_all_candidates(kernel.candidate_log_prior, kernel.chain_count)
    block_arguments = (prior, proposal, state.position.candidate_index, 2)
    variates = chains.sample_block_variates(*block_arguments, make_randomness())[0]
    response = prior.compute_response(proposal.channel_coefficients)
    log_noise = proposal.reference.log_noise
    stft_power = frames.power.repeat_interleave(3, 1)
    return {
        "tables": (compute_tables, proposal.codebooks, frames, proposal.speaker_index, response, log_noise),
        "variates": (chains.sample_block_variates, *block_arguments, make_randomness()),
        "sweep": (chains.run_recorded_sweep, constants, state, *variates),
        "speaker": (chains.update_and_score_speakers, constants, proposal, subset, state, make_randomness()),
        "mask": (
            compute_posterior_mask,
            kernel,
            proposal.log_evidence,
            stft_power,
            frames.shape,
            log_noise[:, 0].exp(),
        ),
    }


@pytest.mark.parametrize("name", ["tables", "variates", "sweep", "speaker", "mask"])
def test_step_of_the_short_run_compiles(steps, name):
    assert_step_compiles(*steps[name])


def test_kernel_step_compiles(kernel, monkeypatch):
    monkeypatch.setattr("speechmc.gibbs.collapsed.kernel._SWEEPS_PER_STEP", 1)  # further sweeps repeat the same trace
    monkeypatch.setattr("speechmc.gibbs.collapsed.weak_noise._LEAPFROG_COUNT", 1)
    kernel = kernel.enable_weak_noise_updates(torch.tensor([True]))
    assert_step_compiles(run_recorded_step, kernel, kernel.init(make_randomness()), make_randomness())


def test_mixed_lengths_share_a_bounded_number_of_signatures(library):
    """A compilation and a capture are each made once per signature. These lengths span two buckets, of two sizes."""
    speech = torch.from_numpy(add_noise(load_speech("john", seconds=1), 10))[None]
    settings = Settings(sampler=Collapsed(sweeps=4), device="cpu", cuda_graph=True)
    prior = make_speaker_prior(library, settings.stranger_prior)
    with count_launches():
        engine = Engine(library, settings)
        for length in range(8300, 12_288, 560):
            list(engine.identify([Recording([Chunk(speech[:, :length], RATE)].copy, prior, None)]))
    capture_counts = engine.processor.accelerator.setup_counts["cuda_graph"]
    for step in (compute_tables, chains.run_recorded_sweep, chains.update_and_score_speakers, compute_posterior_mask):
        assert 1 <= capture_counts[step] <= 4


def test_many_chains_take_few_launches(library):
    noisy = add_noise(load_speech("john", seconds=0.4), 10)
    with count_launches() as counts:
        speechmc.enhance(noisy, RATE, library, settings=Settings(sampler=Collapsed(chains=64, sweeps=64), device="cpu"))
    assert counts.replay_count >= 64
    assert counts.launch_count <= MAX_LAUNCHES
