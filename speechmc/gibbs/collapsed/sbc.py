"""Simulation-based calibration (Talts and others, 2018) of the collapsed kernel.

Each replication draws every variable from the prior, and frames from the likelihood. If the kernel samples the
posterior, the rank of a true value among the draws is uniform. The parts of the prior that `CollapsedSampler` estimates
from a recording are fixed here: the gains are equiprobable, the level is centred on zero, and the noise has no ceiling.
"""

import math

import torch
from torch import Tensor

from speechmc.config.samplers import Collapsed
from speechmc.dsp.bands import get_speech_filterbank
from speechmc.dsp.floors import compute_soft_minimum
from speechmc.gibbs.collapsed import search
from speechmc.gibbs.collapsed.adaptation import adapt_proposal
from speechmc.gibbs.collapsed.draws import Units
from speechmc.gibbs.collapsed.frames import compute_gamma_shape
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.likelihood import Likelihood
from speechmc.gibbs.collapsed.model import (
    LOG_POWER_PER_DB,
    ROUGHNESS_DOF,
    Acoustics,
    Codebooks,
    Frames,
    Prior,
    make_prior,
)
from speechmc.gibbs.collapsed.proposal import build_proposal
from speechmc.gibbs.collapsed.speaker_models import load_speaker_models
from speechmc.gibbs.collapsed.spectra import FrameStates
from speechmc.gibbs.collapsed.state import Position
from speechmc.inference.randomness import Randomness
from speechmc.library import Library

_FRAME_COUNT = 16
_SPEAKER_COUNT = 2  # each has every second codeword of the generic speaker's coarse codebook
# The default prior of the noise spans 100 dB, to admit any recording. This one covers noisy recordings.
_TREND_OFFSET_MEAN_DB = -10.0
_TREND_OFFSET_STD_DB = 5.0
_TREND_STD_FACTOR = 0.5  # of the cosines, relative to the default prior
_INACTIVE_LOG_CEILING = 80.0
_INITIAL_CEILING_FACTOR = 10.0  # times the soft minimum of the power: the ceiling of the EM that starts the chains
_EM_ITERATIONS = 4
_WARMUP_STEPS = 16
_STEPS_PER_DRAW = 3  # ranks are uniform only for nearly independent draws
_RANKED_BAND = 20  # at about 400 Hz, where speech often exceeds the noise


def compute_sbc_ranks(replication_count: int, draw_count: int, randomness: Randomness) -> dict[str, Tensor]:
    """Return the ranks (replication,) of each monitored quantity's true value, as integers from 0 to `draw_count`.

    Args:
        replication_count: The number of simulated recordings, which form one batch.
        draw_count: The number of thinned draws from each recording's chain.
        randomness: The source of random numbers, on the device to compute on.
    """
    kernel, truth = simulate_replications(replication_count, randomness)
    return rank_true_values(kernel, truth, draw_count, randomness)


def simulate_replications(replication_count: int, randomness: Randomness) -> tuple[Kernel, Position]:
    """Return the one-chain kernel of simulated recordings, and the position from which they were simulated."""
    device = randomness.device
    settings = Collapsed()
    prior = _narrow_noise_prior(make_prior(settings, get_speech_filterbank(device).centre_frequencies))
    codebooks = _split_codebook(load_speaker_models(Library(), settings.codewords, device).coarse)
    truth = _sample_position(prior, codebooks, replication_count, randomness)

    gains = codebooks.gains[truth.frame_states.scale_index % len(codebooks.gains)]
    speech_power = gains[..., None] * codebooks.codewords.flatten(0, 1)[truth.frame_states.codeword_index]
    response = prior.compute_response(truth.acoustics.channel_coefficients)
    variance = speech_power[:, 0] * response + truth.acoustics.log_noise.exp()
    shape = compute_gamma_shape(settings.temperature, device)
    frames = Frames(
        power=variance * randomness.gamma(shape.expand_as(variance).contiguous()) / shape,
        weight=torch.ones_like(variance[..., 0]),
        shape=shape.expand(replication_count, -1),
        log_noise_ceiling=torch.full_like(variance[:, 0], _INACTIVE_LOG_CEILING),
    )
    return adapt_proposal(_build_kernel(frames, prior, codebooks), randomness), truth


def rank_true_values(kernel: Kernel, truth: Position, draw_count: int, randomness: Randomness) -> dict[str, Tensor]:
    """Run `kernel`, and rank `truth` among its draws. Ties break at random. A vector is ranked by one component."""
    state = kernel.init(randomness)
    draws = []
    for step_count in range(1, _WARMUP_STEPS + draw_count * _STEPS_PER_DRAW + 1):
        state, info = kernel.step(randomness, state)
        if step_count > _WARMUP_STEPS and (step_count - _WARMUP_STEPS) % _STEPS_PER_DRAW == 0:
            draws.append(kernel.extract_draws(state, info))

    response = kernel.prior.compute_response(truth.acoustics.channel_coefficients)
    variance = kernel.proposal.spectra.compute_variance(truth.frame_states, response, truth.acoustics.log_noise.exp())
    truth = truth._replace(log_likelihood=Likelihood.from_frames(kernel.frames).evaluate_variance(variance).sum(2))
    true_values = kernel.extract_draws(state._replace(position=truth, precision=1 / variance), info)

    ranks = {}
    for name in kernel.monitored:
        values = torch.cat([true_values[name], *(draw[name] for draw in draws)], 1)
        if values.dim() > 2:
            values = values[..., _RANKED_BAND if name == "noise_spectrum_db" else 0]
        tie_count = (values == values[:, :1]).sum(1)  # including the true value itself
        ranks[name] = (values < values[:, :1]).sum(1) + (randomness.uniform(len(values)) * tie_count).long()
    return ranks


def _narrow_noise_prior(prior: Prior) -> Prior:
    is_offset = torch.arange(len(prior.trend_mean), device=prior.trend_mean.device) == 0
    offset_precision = (_TREND_OFFSET_STD_DB * LOG_POWER_PER_DB) ** -2
    return prior._replace(
        trend_mean=prior.trend_mean.masked_fill(is_offset, _TREND_OFFSET_MEAN_DB * LOG_POWER_PER_DB),
        trend_precision=(prior.trend_precision / _TREND_STD_FACTOR**2).masked_fill(is_offset, offset_precision),
    )


def _split_codebook(generic: Codebooks) -> Codebooks:
    """Distribute the codewords of one speaker over `_SPEAKER_COUNT` speakers."""
    codewords = generic.codewords[0].unflatten(0, (-1, _SPEAKER_COUNT)).transpose(0, 1).contiguous()
    log_weight = generic.log_weight[0].view(-1, _SPEAKER_COUNT).T.log_softmax(1).contiguous()
    return Codebooks(codewords, log_weight, generic.gains)


def _sample_position(prior: Prior, codebooks: Codebooks, batch_size: int, randomness: Randomness) -> Position:
    """Draw one hypothesis per row from the prior. Its log-likelihood and importance weights are left at zero."""
    gain_count = len(codebooks.gains)
    candidate_index = (_SPEAKER_COUNT * randomness.uniform(batch_size, 1)).long()
    source_log_prior = prior.compute_source_prior(_SPEAKER_COUNT)[candidate_index].log()
    source_index = randomness.categorical(source_log_prior[:, :, None].expand(-1, -1, _FRAME_COUNT, -1))
    codeword_index = randomness.categorical(codebooks.log_weight[source_index])
    codeword_index += source_index * codebooks.log_weight.shape[1]
    gain_index = (gain_count * randomness.uniform(*source_index.shape)).long()
    log_prior = codebooks.log_weight.take(codeword_index)
    log_leakage = prior.log_leakage_mean + prior.log_leakage_std * randomness.normal(batch_size, 1)
    return Position(
        candidate_index=candidate_index,
        acoustics=_sample_acoustics(prior, batch_size, randomness),
        log_leakage=log_leakage,
        frame_states=FrameStates(
            source_index=source_index,
            codeword_index=codeword_index,
            scale_index=source_index * gain_count + gain_index,
            log_prior=log_prior,
            log_importance_weight=torch.zeros_like(log_prior),
        ),
        log_likelihood=torch.zeros_like(log_leakage),
    )


def _sample_acoustics(prior: Prior, batch_size: int, randomness: Randomness) -> Acoustics:
    def sample_student_scale(dof: float, count: int) -> Tensor:
        concentration = prior.trend_mean.new_full((batch_size, 1, count), dof / 2)
        return (concentration / randomness.gamma(concentration)).sqrt()

    trend_term_count, band_count = prior.trend_basis.shape
    trend = prior.trend_mean + prior.trend_precision.rsqrt() * randomness.normal(batch_size, 1, trend_term_count)
    residual = sample_student_scale(ROUGHNESS_DOF, band_count) * randomness.normal(batch_size, 1, band_count)
    level = prior.level_std * randomness.normal(batch_size, 1, 1)
    channel_normal = randomness.normal(batch_size, 1, len(prior.channel_basis) - 1)
    channel = prior.channel_scale * sample_student_scale(prior.channel_dof, 1) * channel_normal
    return Acoustics(trend @ prior.trend_basis + prior.roughness * residual, trend, torch.cat([level, channel], 2))


def _build_kernel(frames: Frames, prior: Prior, codebooks: Codebooks) -> Kernel:
    """Build the kernel from `frames` alone, with no knowledge of the true position."""
    batch_size = len(frames.power)
    device = frames.power.device
    speaker_index = torch.arange(_SPEAKER_COUNT, device=device).repeat(batch_size, 1)
    initial_ceiling = _INITIAL_CEILING_FACTOR * compute_soft_minimum(frames.power, frames.weight, 1.0)
    em_frames = frames._replace(log_noise_ceiling=initial_ceiling.log())
    initial = search.initialize_acoustics(em_frames, prior)
    em_estimate = search.run_em(frames, prior, codebooks, speaker_index[:, :1], initial, _EM_ITERATIONS)
    zero_channel = frames.power.new_zeros(batch_size, _SPEAKER_COUNT, len(prior.channel_basis))
    proposal = build_proposal(frames, prior, codebooks, speaker_index, zero_channel, em_estimate)
    proposal = proposal._replace(gain_log_prior=torch.zeros_like(proposal.gain_log_prior))
    units = Units(
        speaker_index=speaker_index,
        log_level=zero_channel[..., 0],
        noise_scale=torch.ones_like(frames.shape),
        stopband_noise=torch.zeros_like(frames.shape),
        bandwidth_fraction=get_speech_filterbank(device).bandwidth_fraction.expand_as(frames.shape),
        rumble_power=frames.power.new_zeros(batch_size),
    )
    candidate_log_prior = torch.full_like(units.log_level, -math.log(_SPEAKER_COUNT))
    return Kernel(frames, prior, candidate_log_prior, proposal, units, chain_count=1)
