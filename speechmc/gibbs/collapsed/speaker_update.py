"""The speaker update: a Gibbs step on the product space of Carlin and Chib (1995), among a subset of the candidates.

Each frame retains its state, and draws a new one from the table of each other member of the subset. Importance
weighting marginalizes over these states. A frame whose source is not a member is equally probable under all members,
and is left as it is. The level and the channel retain their offset from the speaker's EM estimate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.model import Prior
from speechmc.gibbs.collapsed.proposal import UNIFORMS_PER_STATE_DRAW, Proposal, invert_short_cdf
from speechmc.gibbs.collapsed.spectra import FrameStates
from speechmc.gibbs.collapsed.state import ChainState
from speechmc.gibbs.collapsed.updates import SweepConstants, compute_channel_offset
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness, invert_cdf, sample_categorical

# The tables overstate the differences between speakers, so the partner's distribution is tempered and mixed with a
# uniform one.
_PARTNER_INVERSE_TEMPERATURE = 0.25
_PARTNER_UNIFORM_WEIGHT = 0.2


class Subset(NamedTuple):
    """Distinct candidates, which include the current speaker. Both fields are (batch, chain, member)."""

    candidate_index: Tensor
    log_prior: Tensor  # of the member, plus the log probability of selecting this subset if it were the speaker


def select_all_candidates(candidate_log_prior: Tensor, chain_count: int) -> Subset:
    """Return the subset of all candidates, given their `candidate_log_prior` (batch, candidate)."""
    log_prior = candidate_log_prior[:, None].expand(-1, chain_count, -1)
    return Subset(torch.arange(log_prior.shape[2], device=log_prior.device).expand_as(log_prior), log_prior)


def sample_pair(candidate_log_prior: Tensor, logits: Tensor, speaker: Tensor, uniform: Tensor) -> Subset:
    """Return the subset of each chain's speaker and one other candidate, which is more often a probable one.

    Args:
        candidate_log_prior: (batch, candidate), with at least two candidates.
        logits: (batch, 1, candidate): approximate logits of the speaker, which must not depend on the state.
        speaker: (batch, chain): the current candidate.
        uniform: (batch, chain, 1).
    """
    candidate_count = logits.shape[2]
    is_same = torch.eye(candidate_count, dtype=torch.bool, device=logits.device)
    tempered = (_PARTNER_INVERSE_TEMPERATURE * logits).masked_fill(is_same, -torch.inf).softmax(2)
    uniform_probability = torch.full_like(tempered, 1 / (candidate_count - 1)).masked_fill_(is_same, 0)
    partner_probability = tempered.lerp_(uniform_probability, _PARTNER_UNIFORM_WEIGHT)  # (batch, speaker, partner)

    rows = torch.arange(len(speaker), device=speaker.device)[:, None]
    partner = invert_cdf(partner_probability.cumsum(2)[rows, speaker], uniform)
    pair = torch.cat([speaker[..., None], partner], 2)
    log_prior = partner_probability.log_().add_(candidate_log_prior[..., None])
    return Subset(pair, log_prior[rows[..., None], pair, pair.flip(2)])


def update_speaker(
    constants: SweepConstants, proposal: Proposal, subset: Subset, state: ChainState, randomness: Randomness
) -> tuple[ChainState, Tensor]:
    """Draw the speaker from `subset`, and then each frame's source.

    The new precision and log-likelihood are computed in full, so the rounding errors of the sweeps do not accumulate.

    Returns:
        The new state, and each frame's log-likelihood (batch, chain, member, frame) under each member.
    """
    position = state.position
    prior = constants.prior
    batch_size, chain_count, frame_count = position.frame_states.source_index.shape
    member_count = subset.candidate_index.shape[2]
    uniform_count = 2 + (member_count - 1) * UNIFORMS_PER_STATE_DRAW
    uniform = randomness.uniform(batch_size, chain_count, uniform_count, frame_count)
    options, option_index = _sample_options(proposal, subset.candidate_index, position.frame_states, uniform[:, :, 2:])

    channel_offset = compute_channel_offset(constants.em_channel, position)
    response = prior.compute_response(channel_offset)
    noise = position.acoustics.log_noise.exp()
    option_log_likelihood = _evaluate_options(constants, state.precision, options, response, noise)
    log_evidence = proposal.log_evidence.mT.gather(1, options.source_index.flatten(1, 2)).view_as(option_index)
    log_weight = log_evidence.add_(options.log_importance_weight).add_(option_log_likelihood)
    source_likelihood = log_weight.gather(2, option_index).softmax(2)

    # The source's prior is symmetric in the candidates, so any subset has the same submatrix.
    source_prior = prior.compute_source_prior(proposal.speaker_index.shape[1])[:member_count, :member_count]
    frame_log_likelihood = marginalize_sources(source_prior, source_likelihood, constants.likelihood.weight.mT)
    rows = torch.arange(batch_size, device=uniform.device)[:, None, None]
    channels = channel_offset[:, :, None] + constants.em_channel[rows, subset.candidate_index]
    logits = compute_speaker_logits(prior, subset.log_prior, frame_log_likelihood, channels)
    member_index = sample_categorical(logits, uniform[:, :, 0, 0])[..., None]

    source_cdf = (source_likelihood * source_prior[member_index].mT).cumsum(2)
    selected_option = option_index.gather(2, invert_short_cdf(source_cdf, uniform[:, :, 1:2]).unsqueeze(2))
    frame_states = map_fields(lambda field: field.gather(2, selected_option).squeeze(2), options)
    channel_coefficients = channels.take_along_dim(member_index[..., None], 2).squeeze(2)
    new_position = position._replace(
        candidate_index=subset.candidate_index.gather(2, member_index).squeeze(2),
        acoustics=position.acoustics._replace(channel_coefficients=channel_coefficients),
        frame_states=frame_states,
        log_likelihood=option_log_likelihood.gather(2, selected_option).sum((2, 3)),
    )
    variance = constants.spectra.compute_variance(frame_states, response, noise)
    precision = torch.div(constants.likelihood.weight, variance, out=variance)
    return ChainState(new_position, precision, state.curvature), frame_log_likelihood


def marginalize_sources(source_prior: Tensor, source_likelihood: Tensor, frame_weight: Tensor) -> Tensor:
    """Return each frame's log-likelihood (batch, hypothesis, speaker, frame), up to a constant per frame.

    Args:
        source_prior: (speaker, source): see `Prior.compute_source_prior`.
        source_likelihood: (batch, hypothesis, source, frame), normalized over sources.
        frame_weight: (batch, 1, 1, frame).
    """
    return (source_prior @ source_likelihood).log_().mul_(frame_weight)


def compute_speaker_logits(prior: Prior, log_prior: Tensor, frame_log_likelihood: Tensor, channels: Tensor) -> Tensor:
    """Return the logits (batch, hypothesis, speaker).

    Args:
        prior: The prior.
        log_prior: (batch, hypothesis, speaker).
        frame_log_likelihood: (batch, hypothesis, speaker, frame): the result of `marginalize_sources`.
        channels: (batch, hypothesis, speaker, term): the channel coefficients under each speaker.
    """
    return frame_log_likelihood.sum(3) + prior.compute_channel_log_prior(channels) + log_prior


def _sample_options(
    proposal: Proposal, members: Tensor, current: FrameStates, uniform: Tensor
) -> tuple[FrameStates, Tensor]:
    """Draw a state for each frame from each of `members` (batch, chain, member) that is not its source.

    Returns:
        The options (batch, chain, option, frame), of which the first is `current` and the others continue through the
        members in cyclic order; and the index (batch, chain, member, frame) of each member's option.
    """
    batch_size, chain_count, member_count = members.shape
    frame_count = current.source_index.shape[2]
    current = map_fields(lambda field: field.unsqueeze(2), current)
    is_member, source_member = (members.unsqueeze(3) == current.source_index).max(2, keepdim=True)
    offsets = torch.arange(member_count, device=members.device)[:, None]
    option_index = (offsets - source_member).remainder_(member_count).masked_fill_(~is_member, 0)
    if member_count == 1:
        return current, option_index

    other_members = (source_member + offsets[1:]).remainder_(member_count)
    source_index = members.gather(2, other_members.flatten(2)).view(batch_size, -1, frame_count)
    sampled = proposal.sample_states(
        source_index, uniform.reshape(batch_size, -1, UNIFORMS_PER_STATE_DRAW, frame_count)
    )
    options = map_fields(lambda old, new: torch.cat([old, new.unflatten(1, (chain_count, -1))], 2), current, sampled)
    return options, option_index


def _evaluate_options(
    constants: SweepConstants, precision: Tensor, options: FrameStates, response: Tensor, noise: Tensor
) -> Tensor:
    """Return the log-likelihood (batch, chain, option, frame) of `options`. The first has the given `precision`."""
    likelihood = constants.likelihood
    log_likelihoods = [likelihood.evaluate_variance((precision + likelihood.missing_weight).reciprocal_())]
    for fields in list(zip(*[field.unbind(2) for field in options]))[1:]:
        variance = constants.spectra.compute_variance(FrameStates(*fields), response, noise)
        log_likelihoods.append(likelihood.evaluate_variance(variance))
    return torch.stack(log_likelihoods, 2)
