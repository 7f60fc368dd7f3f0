"""The short run of the chains that gives the point estimate."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.draws import Draws
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.model import Prior, compute_leakage_ratio, compute_quiet_variance, gather_hypotheses
from speechmc.gibbs.collapsed.proposal import Proposal
from speechmc.gibbs.collapsed.speaker_update import Subset, select_all_candidates, update_speaker
from speechmc.gibbs.collapsed.state import AcceptanceRates, ChainState, Position
from speechmc.gibbs.collapsed.updates import SweepConstants, make_sweep_constants, run_sweep
from speechmc.gibbs.collapsed.variates import FrameVariates, Variates, sample_frame_variates, sample_variates
from speechmc.inference.acceleration import bind_step
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness

_SWEEPS_PER_SPEAKER_UPDATE = 8  # an update among four candidates costs more than a sweep


class _SweepRecord(NamedTuple):
    position: Position
    quiet_variance: Tensor
    acceptance_rates: AcceptanceRates


def run_short_chains(
    kernel: Kernel, warmup_count: int, draw_count: int, randomness: Randomness
) -> tuple[Draws, Tensor]:
    """Run the updates of `Kernel.step` on a cheaper schedule, which records every sweep and seldom updates the speaker.

    Args:
        kernel: The kernel of the batch.
        warmup_count: The number of sweeps to discard.
        draw_count: The number of sweeps to record; at least two.
        randomness: The source of random numbers.

    Returns:
        The draws (batch, chain, draw, ...), and each frame's mean log-likelihood (batch, frame, candidate) under each
        speaker.
    """
    sweep_count = warmup_count + draw_count
    first_speaker_update = warmup_count + min(draw_count, _SWEEPS_PER_SPEAKER_UPDATE) // 2
    boundaries = [0, *range(first_speaker_update, sweep_count, _SWEEPS_PER_SPEAKER_UPDATE), sweep_count]
    update_count = len(boundaries) - 2
    constants = make_sweep_constants(kernel.frames, kernel.prior, kernel.proposal)
    subset = select_all_candidates(kernel.candidate_log_prior, kernel.chain_count)
    sweep = bind_step(run_recorded_sweep, constants, call_count=sweep_count)
    sample_block = bind_step(sample_block_variates, kernel.prior, kernel.proposal, call_count=1)
    score_speakers = bind_step(update_and_score_speakers, constants, kernel.proposal, subset, call_count=update_count)

    state = kernel.init(randomness)
    draws = []
    records = []
    frame_log_likelihoods = []
    for start, stop in pairwise(boundaries):
        block_variates = sample_block(state.position.candidate_index, stop - start, randomness)
        for sweep_index, variates in enumerate(block_variates, start):
            state, quiet_variance, acceptance_rates = sweep(state, *variates)
            if sweep_index >= warmup_count:
                records.append(_SweepRecord(state.position, quiet_variance, acceptance_rates))
        if len(records) >= _SWEEPS_PER_SPEAKER_UPDATE or stop == sweep_count:
            draws.append(_stack_draws(kernel, records))
            records = []
        if stop < sweep_count:
            state, frame_log_likelihood = score_speakers(state, randomness)
            frame_log_likelihoods.append(frame_log_likelihood)
    all_draws = draws[0] if len(draws) == 1 else map_fields(lambda *fields: torch.cat(fields, 2), *draws)
    return all_draws, torch.stack(frame_log_likelihoods).mean(0).mT


def sample_block_variates(
    prior: Prior, proposal: Proposal, candidate_index: Tensor, sweep_count: int, randomness: Randomness
) -> list[tuple[FrameVariates, Variates]]:
    """Draw the random numbers of each of `sweep_count` sweeps with the speakers `candidate_index` (batch, chain)."""
    batch_size, chain_count = candidate_index.shape
    source_prior = prior.compute_source_prior(proposal.speaker_index.shape[1])[candidate_index]
    frame_variates = sample_frame_variates(proposal, source_prior, sweep_count, randomness)
    return list(zip(frame_variates, sample_variates(prior, batch_size, chain_count, sweep_count, randomness)))


def run_recorded_sweep(
    constants: SweepConstants, state: ChainState, frame_variates: FrameVariates, variates: Variates
) -> tuple[ChainState, Tensor, AcceptanceRates]:
    """Apply `run_sweep`. Also returns `compute_quiet_variance`, which is all that a draw needs of the precision."""
    state, acceptance_rates = run_sweep(constants, state, frame_variates, variates)
    return state, compute_quiet_variance(state.precision), acceptance_rates


def update_and_score_speakers(
    constants: SweepConstants, proposal: Proposal, subset: Subset, state: ChainState, randomness: Randomness
) -> tuple[ChainState, Tensor]:
    """Apply `update_speaker`, and average its log-likelihoods over the chains, to (batch, candidate, frame)."""
    state, frame_log_likelihood = update_speaker(constants, proposal, subset, state, randomness)
    return state, frame_log_likelihood.mean(1)


def make_em_draws(kernel: Kernel) -> tuple[Draws, Tensor]:
    """Return the results of `run_short_chains` without sampling: the best candidate's EM estimate is the only draw."""
    proposal = kernel.proposal
    frame_log_likelihood = kernel.compute_reference_log_likelihood()[:, 0].mT
    candidate_index = (frame_log_likelihood.sum(1) + kernel.candidate_log_prior).argmax(1)[:, None, None]
    channel_coefficients = gather_hypotheses(proposal.channel_coefficients, candidate_index[:, 0])
    em_estimate = proposal.reference._replace(channel_coefficients=channel_coefficients)
    zeros = torch.zeros_like(candidate_index, dtype=frame_log_likelihood.dtype)
    draws = Draws(
        candidate_index=candidate_index,
        acoustics=map_fields(lambda field: field[:, None], em_estimate),
        leakage_ratio=zeros[..., None],
        log_density=zeros,
        acceptance_rates=AcceptanceRates(zeros, zeros, zeros),
    )
    return draws, frame_log_likelihood


def _stack_draws(kernel: Kernel, records: list[_SweepRecord]) -> Draws:
    """Stack consecutive sweeps on the draw axis, and evaluate their log densities in one call."""
    stacked, quiet_variance, acceptance_rates = map_fields(lambda *fields: torch.stack(fields, 2), *records)
    log_density = kernel.evaluate_position(map_fields(lambda field: field.flatten(1, 2), stacked))
    return Draws(
        candidate_index=stacked.candidate_index,
        acoustics=stacked.acoustics,
        leakage_ratio=compute_leakage_ratio(stacked.log_leakage, stacked.acoustics.log_noise, quiet_variance),
        log_density=log_density.view_as(stacked.candidate_index),
        acceptance_rates=acceptance_rates,
    )
