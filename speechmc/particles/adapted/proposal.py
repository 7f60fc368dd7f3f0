"""The adapted proposal: selects the states of each chain to evaluate in a frame.

A state is scored with the paper's least-squares gains, jointly with each of several *contexts*: probable spectra of
the other chain. The search is coarse to fine: prototypes select the pitches, and then every codeword is scored at
those pitches. Both selections are priority samples, and each selected state's gain is sampled around its fitted value.
The importance weights undo all three, so the contexts and the scores affect only the variance of the filter.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.pitch import PITCH_COUNT
from speechmc.inference.least_squares import fit_two_gains
from speechmc.inference.priority import PrioritySample, sample_by_priority
from speechmc.inference.randomness import Randomness
from speechmc.particles.adapted.observation import Observation
from speechmc.particles.adapted.state_tables import SILENT_LOG_GAIN, StateTables, gather_rows

# The search at the default beam width. It grows in proportion to a wider beam, and stays the same for a narrower one.
_REFERENCE_BEAM_WIDTH = 40
_PROTOTYPE_CONTEXT_COUNT = 3  # contexts that are prototypes fitted to this frame alone
_PREVIOUS_CONTEXT_COUNT = 4  # contexts that are states of the previous frame
_VOICED_CANDIDATE_COUNT = 10  # pitches at which every codeword is scored, in addition to unvoiced

_CONTEXT_FIT_WEIGHT = 0.3  # on a prototype's reduction of the squared error, relative to its log prior
_PITCH_TEMPERATURE = 0.5
_SILENCE_SCORE = 1e3  # exceeds every other score, so that silence is always the first state of the beam
_GAIN_PROPOSAL_SCALE = 0.08  # of the logistic distribution of a log gain around its fitted value

# The model integrates log gains in this unit, which sets the mass of the other states relative to silence. It is the
# exponential of the gain proposal's entropy, so a sampled gain has a mean log weight of zero, like silence.
LOG_GAIN_UNIT = 0.59


class States(NamedTuple):
    """Every field is (batch, chain, state)."""

    codeword: Tensor
    pitch: Tensor  # an index into the pitch grid, or `PITCH_COUNT` if unvoiced
    log_gain: Tensor


class Proposal(NamedTuple):
    """The states of one frame, with their importance weights."""

    states: States
    log_weight: Tensor  # (batch, chain, state): minus the log of inclusion probability times gain density


class ProposalNoise(NamedTuple):
    """The random numbers of one step. Every field is (batch, chain, option). Zeros give an unweighted top-k."""

    prototype_context: Tensor  # this and the next three are logarithms of uniforms
    previous_context: Tensor
    pitch: Tensor
    state: Tensor
    gain_offset: Tensor  # added to the fitted log gain of each selected state
    gain_log_density: Tensor  # of `gain_offset`, per `LOG_GAIN_UNIT`


class _Contexts(NamedTuple):
    """The terms of the least-squares fits that involve no candidate. Every field has leading axes (batch, chain)."""

    probes: Tensor  # (context + 1, band): the contexts and then the target, times the target's band weights
    energy: Tensor  # (context, 1): <context, context>
    correlation: Tensor  # (context, 1): <context, target>


def sample_proposal_noise(randomness: Randomness | None, tables: StateTables, beam_width: int) -> ProposalNoise:
    """Draw the noise for one call of `propose_states` with `beam_width` states. It is zero without `randomness`."""
    candidate_count = (_scale_count(_VOICED_CANDIDATE_COUNT, beam_width) + 1) * tables.codeword_count
    option_counts = (tables.prototypes.shape[3], beam_width, PITCH_COUNT, candidate_count)
    batch_size = len(tables.prototypes)
    if randomness is None:
        counts = (*option_counts, beam_width, beam_width)
        return ProposalNoise(*tables.prototypes.new_zeros(batch_size, 2, sum(counts)).split(counts, 2))
    uniform = randomness.uniform(batch_size, 2, sum(option_counts) + beam_width - 1)
    option_uniform, quantile = uniform.split([sum(option_counts), beam_width - 1], 2)
    gain_offset = _GAIN_PROPOSAL_SCALE * quantile.logit()
    gain_log_density = (quantile * (1 - quantile)).log_() + math.log(LOG_GAIN_UNIT / _GAIN_PROPOSAL_SCALE)
    # The first state is silence, whose gain is fixed.
    gain_noise = (F.pad(gain_offset, (1, 0)), F.pad(gain_log_density, (1, 0)))
    return ProposalNoise._make([*option_uniform.log().split(option_counts, 2), *gain_noise])


def propose_states(
    tables: StateTables, previous: States, marginal: Tensor, observation: Observation, noise: ProposalNoise
) -> Proposal:
    """Sample as many states for the next frame as there are in `previous`.

    Args:
        tables: The states of both chains.
        previous: The previous frame's states.
        marginal: (batch, chain, state): the filtered probability of each of `previous`.
        observation: The frame.
        noise: The random numbers of this step.
    """
    beam_width = marginal.shape[2]
    # (batch, chain, previous state, pitch)
    pitch_transition = gather_rows(tables.pitch_transition, previous.pitch) * marginal[..., None]
    # (batch, chain, prototype * pitch)
    prototype_log_prior = (tables.prototype_log_prior + pitch_transition.sum(2, keepdim=True).log_()).flatten(2)

    contexts = _select_contexts(tables, previous, marginal, prototype_log_prior, observation, noise)
    pitch_score = _score_pitches(tables, contexts, prototype_log_prior, observation)
    pitch, pitch_log_inclusion = _select_pitches(pitch_score, noise.pitch, beam_width)
    log_prior = _predict_log_prior(tables, previous, pitch_transition, pitch, observation)
    score, log_gain = _score_candidates(tables, contexts, pitch, log_prior, observation)

    candidate, state_log_inclusion = sample_by_priority(score.amax(2), noise.state, beam_width)
    pitch_index = candidate // tables.codeword_count
    candidate_by_context = candidate[:, :, None].expand(-1, -1, score.shape[2], -1)
    best_context = score.gather(3, candidate_by_context).max(2, keepdim=True).indices
    fitted_log_gain = log_gain.gather(3, candidate_by_context).gather(2, best_context)[:, :, 0]
    states = States(
        codeword=candidate % tables.codeword_count,
        pitch=pitch.gather(2, pitch_index),
        log_gain=fitted_log_gain + noise.gain_offset,
    )
    log_inclusion = pitch_log_inclusion.gather(2, pitch_index).add_(state_log_inclusion)
    return Proposal(states, log_weight=log_inclusion.add_(noise.gain_log_density).neg_())


def _scale_count(reference_count: int, beam_width: int) -> int:
    """Return the size at `beam_width` of a search stage that has `reference_count` options at the default width."""
    return max(reference_count, reference_count * beam_width // _REFERENCE_BEAM_WIDTH)


def _select_contexts(
    tables: StateTables,
    previous: States,
    marginal: Tensor,
    prototype_log_prior: Tensor,
    observation: Observation,
    noise: ProposalNoise,
) -> _Contexts:
    """Sample probable spectra of each chain, and return them as the contexts of the other chain."""
    beam_width = marginal.shape[2]
    prototype_score = torch.addcdiv(
        prototype_log_prior - noise.prototype_context,
        observation.prototype_correlation.square(),
        observation.prototype_energy,
        value=_CONTEXT_FIT_WEIGHT,
    )
    prototype_index = prototype_score.topk(_scale_count(_PROTOTYPE_CONTEXT_COUNT, beam_width)).indices
    band_count = tables.prototypes.shape[2]
    prototype_spectra = tables.prototypes.gather(3, prototype_index[:, :, None].expand(-1, -1, band_count, -1)).mT

    previous_score = marginal.log() - noise.previous_context
    state_index = previous_score.topk(_scale_count(_PREVIOUS_CONTEXT_COUNT, beam_width)).indices
    previous_spectra = tables.pooled_codewords.compute_spectra(
        previous.codeword.gather(2, state_index), previous.pitch.gather(2, state_index)
    )

    context_spectra = torch.cat([prototype_spectra, previous_spectra], 2).flip(1)
    spectra = torch.cat([context_spectra, observation.target[:, None, None].expand(-1, 2, -1, -1)], 2)
    probes = spectra * observation.target_weight[:, None, None]
    gram = probes[:, :, :-1] @ spectra.mT
    return _Contexts(probes=probes, energy=gram.diagonal(0, 2, 3)[..., None], correlation=gram[..., -1:])


def _score_pitches(
    tables: StateTables, contexts: _Contexts, prototype_log_prior: Tensor, observation: Observation
) -> Tensor:
    """Return the score (batch, chain, pitch) of each voiced pitch: that of its best prototype and context."""
    _, error_reduction = fit_two_gains(
        aa=observation.prototype_energy[:, :, None],
        ab=contexts.probes[:, :, :-1] @ tables.prototypes,
        bb=contexts.energy,
        ay=observation.prototype_correlation[:, :, None],
        by=contexts.correlation,
    )
    prototype_score = error_reduction.add_(prototype_log_prior[:, :, None]).unflatten(3, (-1, PITCH_COUNT + 1))
    return _normalize_per_context(prototype_score.amax(3)[..., :PITCH_COUNT]).amax(2)


def _select_pitches(score: Tensor, log_uniform: Tensor, beam_width: int) -> PrioritySample:
    """Sample candidate pitches (batch, chain, candidate) by `score`. Unvoiced is always included, as the last."""
    voiced_count = _scale_count(_VOICED_CANDIDATE_COUNT, beam_width)
    pitch, log_inclusion = sample_by_priority(score / _PITCH_TEMPERATURE, log_uniform, voiced_count)
    return PrioritySample(F.pad(pitch, (0, 1), value=PITCH_COUNT), F.pad(log_inclusion, (0, 1)))


def _predict_log_prior(
    tables: StateTables, previous: States, pitch_transition: Tensor, pitch: Tensor, observation: Observation
) -> Tensor:
    """Return the log predictive weight (batch, chain, pitch, codeword) at each `pitch`, with the sharpness bonus."""
    candidate_transition = pitch_transition.take_along_dim(pitch[:, :, None], 3)
    transition = candidate_transition.mT @ gather_rows(tables.codeword_transition, previous.codeword)
    log_prior = transition.log_().add_(gather_rows(tables.log_prior, pitch))
    return log_prior.addcmul_(gather_rows(tables.sharpness_bonus, pitch), observation.frame_weight[..., None, None])


def _score_candidates(
    tables: StateTables, contexts: _Contexts, pitch: Tensor, log_prior: Tensor, observation: Observation
) -> tuple[Tensor, Tensor]:
    """Return the score and the log gain (batch, chain, context, pitch * codeword) of every codeword at each `pitch`."""
    products, energy = tables.compute_inner_products(pitch, contexts.probes, observation.target_weight)
    gain, score = fit_two_gains(
        aa=energy, ab=products[:, :, :-1], bb=contexts.energy, ay=products[:, :, -1:], by=contexts.correlation
    )
    gain = gain.unflatten(3, (pitch.shape[2], -1))  # (batch, chain, context, pitch, codeword)
    magnitude_sum = gather_rows(tables.codewords.magnitude_sum, pitch)[:, :, None]
    log_gain = torch.addcmul(observation.min_gain[:, None, None, None], gain, magnitude_sum).log_()

    squared_deviation = (log_gain - tables.gain_mean[:, :, None, None]).square_()
    gain_precision = tables.gain_precision[:, :, None, None]
    score += torch.addcmul(log_prior[:, :, None], squared_deviation, gain_precision, value=-0.5).flatten(3)

    score = _normalize_per_context(score)
    log_gain = log_gain.flatten(3)
    score[..., -1] = _SILENCE_SCORE
    log_gain[..., -1] = SILENT_LOG_GAIN
    return score, log_gain


def _normalize_per_context(score: Tensor) -> Tensor:
    """Shift each context's maximum of `score` (..., context, option) to zero, so that all contribute to the beam."""
    return score - score.amax(-1, keepdim=True)
