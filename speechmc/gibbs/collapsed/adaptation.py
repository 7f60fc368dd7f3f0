"""Adapting the proposal tables to the posterior before a long run. It leaves the target density unchanged.

The tables of `build_proposal` hold at an EM estimate on small codebooks. In faint noise the posterior can lie many
standard deviations away, and a frame then stays for hundreds of sweeps in a state that the tables seldom propose.
"""

import torch
from torch import Tensor

from speechmc.gibbs.collapsed import state_scores
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.model import Acoustics
from speechmc.gibbs.collapsed.proposal import DEFENSIVE_MASS, Proposal, make_group_cdf
from speechmc.gibbs.collapsed.updates import compute_channel_offset
from speechmc.gibbs.collapsed.weak_noise import detect_weak_noise
from speechmc.inference.acceleration import bind_step
from speechmc.inference.memory import index_fields, map_fields, split_into_tiles
from speechmc.inference.randomness import Randomness

_PILOT_CHAIN_COUNT = 4
# Each round's numbers of discarded and of recorded steps. Two rounds locate the posterior, and the last covers it.
_PILOT_ROUNDS = ((3, 1), (3, 1), (4, 4))
_SPREAD_FACTOR = 1.5  # scales the pilot draws about their mean, since a short pilot run misses the tails


def adapt_proposal(kernel: Kernel, randomness: Randomness) -> Kernel:
    """Return `kernel` with tables that average each frame's posterior over the draws of short pilot runs.

    After each run, the updates of `weak_noise` are enabled for the recordings that need them at the new reference.
    """
    for warmup_count, draw_count in _PILOT_ROUNDS:
        pilot_draws = _run_pilot(kernel._replace(chain_count=_PILOT_CHAIN_COUNT), warmup_count, draw_count, randomness)
        kernel = kernel._replace(proposal=average_tables(kernel, pilot_draws))
        curvature = kernel._replace(chain_count=_PILOT_CHAIN_COUNT).init(randomness).curvature
        row_mask = detect_weak_noise(kernel.frames, kernel.prior, curvature.noise_information)
        kernel = kernel.enable_weak_noise_updates(row_mask)
    return kernel


def average_tables(kernel: Kernel, pilot_draws: Acoustics) -> Proposal:
    """Return tables for `pilot_draws` (batch, draw, ...), whose channels are offsets from the EM estimates."""
    proposal = kernel.proposal
    batch_size, frame_count, candidate_count = proposal.log_evidence.shape
    mean = map_fields(lambda field: field.mean(1, keepdim=True), pilot_draws)
    references = map_fields(lambda centre, field: centre.lerp(field, _SPREAD_FACTOR), mean, pilot_draws)

    member_weights = torch.empty_like(proposal.member_weights)
    group_weights = torch.empty_like(proposal.group_cdf)
    log_evidence = torch.empty_like(proposal.log_evidence)
    for tile in split_into_tiles(batch_size, candidate_count * proposal.codebooks.variance_size, log_evidence.device):
        weights = _sum_state_posteriors(kernel, tile, index_fields(references, tile))
        log_evidence[tile] = weights.sum(3).log_()
        weights.div_(weights.amax(3, keepdim=True)).clamp_min_(DEFENSIVE_MASS / weights.shape[3])
        grouped_weights = weights.view_as(member_weights[tile])
        member_weights[tile] = grouped_weights
        group_weights[tile] = grouped_weights.sum(3)

    group_cdf, _ = make_group_cdf(group_weights.view(batch_size, frame_count, candidate_count, -1))
    return proposal._replace(
        reference=mean,
        log_evidence=log_evidence * kernel.frames.weight[..., None],
        group_cdf=group_cdf,
        member_weights=member_weights,
    )


def _run_pilot(kernel: Kernel, warmup_count: int, draw_count: int, randomness: Randomness) -> Acoustics:
    """Return the draws (batch, draw * chain, ...) of new chains. Their channels are offsets from the EM estimates."""
    state = kernel.init(randomness)
    step = bind_step(Kernel.step, kernel, call_count=warmup_count + draw_count)
    draws = []
    for _ in range(warmup_count + draw_count):
        state, _ = step(randomness, state)
        channel_offset = compute_channel_offset(kernel.proposal.channel_coefficients, state.position)
        draws.append(state.position.acoustics._replace(channel_coefficients=channel_offset))
    return map_fields(lambda *fields: torch.cat(fields, 1), *draws[warmup_count:])


def _sum_state_posteriors(kernel: Kernel, tile: slice, references: Acoustics) -> Tensor:
    """Sum each frame's posterior (row, frame, candidate, state) over `references`, for the recordings in `tile`."""
    frames = index_fields(kernel.frames, tile)
    proposal = kernel.proposal.select_rows(tile)
    codebooks = proposal.codebooks
    gain_log_prior = proposal.gain_log_prior.repeat_interleave(codebooks.codewords.shape[1], 2)
    em_response = proposal.scales[:, :: len(codebooks.gains)] / codebooks.gains[0]
    responses = kernel.prior.compute_response(references.channel_coefficients).split(1, 1)
    noises = references.log_noise.exp().split(1, 1)

    total = frames.power.new_zeros(*frames.weight.shape, gain_log_prior[0].numel())
    for response, noise in zip(responses, noises):
        variance, log_prior = state_scores.compute_state_variances(
            codebooks, proposal.speaker_index, em_response * response, noise
        )
        table = state_scores.score_states(frames, variance, log_prior + gain_log_prior).flatten(2)
        row_sum, _ = state_scores.marginalize_rows_(table)
        total.addcdiv_(table, row_sum[..., None])
    return total.unflatten(2, gain_log_prior.shape[1:])
