"""Metropolis-Hastings jumps between the modes of a frame's posterior, with the source integrated out.

In noise, the posterior has a mode for each mixture component that fits the audible part of the spectrum. A Gibbs
sweep crosses between them slowly, because a drawn source determines the coefficients closely. A jump proposes another
label, and a position whose standardized deviation from that label's mode is correlated with the current one.

All proposals of a sweep are drawn around one auxiliary centre (Tjelmeland, 2004). Given the centre they are
independence proposals, so their densities are evaluated in one batch.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.gibbs.autoregressive.conditionals import ChainState, Conditionals
from speechmc.gibbs.autoregressive.laplace import LaplaceFits, compute_position_density
from speechmc.inference.randomness import Randomness, invert_cdf

_CORRELATION = 0.85  # of each standardized deviation with the centre; higher is accepted more often, but moves less
_LOG_PRECISION_STEP = 1.0  # standard deviation of the random walk; about that of a masked frame's posterior
_NOISE_STEP = 4.0  # that of log(tau_eta), in units of its posterior standard deviation given the source


class JumpVariates(NamedTuple):
    """The random numbers of one sweep's jumps, each (batch, chain, frame, ...)."""

    normal: Tensor  # (..., jump + 1, order + 1): the first is for the centre
    candidate_uniform: Tensor  # (..., jump)
    acceptance_uniform: Tensor  # (..., jump)
    walk_normal: Tensor  # (..., 1)
    walk_uniform: Tensor  # (..., 1)
    noise_normal: Tensor  # (batch, chain, 1)
    noise_uniform: Tensor  # (batch, chain, 1)


class JumpInfo(NamedTuple):
    """What one sweep's jumps compute besides the new state."""

    has_jumped: Tensor  # (batch, chain, frame): whether any proposal was accepted
    log_density: Tensor  # (batch, chain): `Conditionals.compute_log_density` of the new state


class _Point(NamedTuple):
    """Each frame's parameters, with the candidate axis of `compute_position_density`."""

    position: Tensor  # (batch, chain, frame, 1, order + 1)
    label: Tensor  # (batch, chain, frame, 1)
    log_density: Tensor  # (batch, chain, frame, 1)


def sample_jump_variates(randomness: Randomness, state: ChainState, jump_count: int) -> JumpVariates:
    """Return the random numbers of `jump_count` proposals for each frame of `state`, and of the two random walks."""
    *shape, order = state.coefficients.shape
    normal = randomness.normal(*shape, jump_count + 2, order + 1)
    uniform = randomness.uniform(*shape, 2, jump_count + 1)
    return JumpVariates(
        normal=normal[..., 1:, :],
        candidate_uniform=uniform[..., 0, 1:],
        acceptance_uniform=uniform[..., 1, 1:],
        walk_normal=normal[..., 0, :1],
        walk_uniform=uniform[..., 0, :1],
        noise_normal=normal[:, :, :1, 0, 1],
        noise_uniform=uniform[:, :, :1, 1, 0],
    )


def run_jumps(
    model: Conditionals, fits: LaplaceFits, variates: JumpVariates, state: ChainState
) -> tuple[ChainState, JumpInfo]:
    """Update each frame's label, a and tau_epsilon jointly, then tau_epsilon alone, and then the shared tau_eta."""
    point, has_jumped = _jump_between_modes(model, fits, variates, state)
    point = _step_innovation_precision(model, variates, point, state.noise_precision)
    point, noise_precision = _step_noise_precision(model, variates, point, state.noise_precision)
    position, label, log_density = (field[:, :, :, 0] for field in point)
    log_precision = position[..., -1]
    state = state._replace(
        coefficients=position[..., :-1].contiguous(),
        innovation_precision=log_precision.exp(),
        noise_precision=noise_precision,
        speaker=label // model.mixtures.component_count,
        component=label % model.mixtures.component_count,
    )
    return state, JumpInfo(has_jumped, model.sum_frame_terms(log_density - log_precision, state))  # less the Jacobian


def _jump_between_modes(
    model: Conditionals, fits: LaplaceFits, variates: JumpVariates, state: ChainState
) -> tuple[_Point, Tensor]:
    """Return each frame's new point, and whether it jumped. A frame whose label is not in `fits` cannot."""
    label = model.mixtures.get_label(state.speaker, state.component)[..., None]
    position = torch.cat([state.coefficients, state.innovation_precision.log()[..., None]], -1)[..., None, :]
    is_fitted, current_candidate = (fits.label[:, None] == label).max(-1, keepdim=True)
    candidate_cdf = fits.log_weight.softmax(-1).cumsum(-1)[:, None].expand(*state.speaker.shape, -1)
    proposed_candidates = invert_cdf(candidate_cdf.contiguous(), variates.candidate_uniform)
    selected = _select_candidates(fits, torch.cat([current_candidate, proposed_candidates], -1))

    offset = position - selected.mode[..., :1, :]
    deviation = torch.linalg.solve_triangular(selected.scale[..., 0, :, :], offset, upper=False, left=False)
    innovations = variates.normal * math.sqrt(1 - _CORRELATION**2)
    centre = _CORRELATION * deviation + innovations[..., :1, :]
    proposed_deviations = _CORRELATION * centre + innovations[..., 1:, :]
    proposed_offsets = (proposed_deviations[..., None] * selected.scale[..., 1:, :, :]).sum(-2)

    # Index 0 of the candidate axis is the current state.
    deviations = torch.cat([deviation, proposed_deviations], -2)
    positions = torch.cat([position, selected.mode[..., 1:, :] + proposed_offsets], -2)
    labels = torch.cat([label, selected.label[..., 1:]], -1)
    log_target, _ = compute_position_density(model, positions, labels, state.noise_precision)
    log_volume = selected.scale.diagonal(0, -2, -1).log().sum(-1)
    log_proposal = selected.log_weight - log_volume - deviations.square().sum(-1) / 2
    index = _run_independence_chain(log_target - log_proposal, variates.acceptance_uniform).masked_fill(~is_fitted, 0)
    point = _Point(
        positions.take_along_dim(index[..., None], -2), labels.gather(-1, index), log_target.gather(-1, index)
    )
    return point, index[..., 0] > 0


def _step_innovation_precision(
    model: Conditionals, variates: JumpVariates, point: _Point, noise_precision: Tensor
) -> _Point:
    """Take a random-walk step in log(tau_epsilon), whose density in a masked frame has a tail that no fit covers."""
    order = model.mixtures.order
    proposal = point.position + F.pad(_LOG_PRECISION_STEP * variates.walk_normal[..., None], (order, 0))
    log_density, _ = compute_position_density(model, proposal, point.label, noise_precision)
    is_accepted = variates.walk_uniform.log() < log_density - point.log_density
    return _Point(
        position=torch.where(is_accepted[..., None], proposal, point.position),
        label=point.label,
        log_density=torch.where(is_accepted, log_density, point.log_density),
    )


def _step_noise_precision(
    model: Conditionals, variates: JumpVariates, point: _Point, noise_precision: Tensor
) -> tuple[_Point, Tensor]:
    """Take a random-walk step in log(tau_eta), which a drawn source determines too closely where the noise is faint."""
    sample_count = model.frame_length * model.valid_mask.sum(-1, keepdim=True).clamp_min(1)
    log_step = _NOISE_STEP * (2 / sample_count).sqrt() * variates.noise_normal
    proposal = noise_precision * log_step.exp()
    log_density, _ = compute_position_density(model, point.position, point.label, proposal)
    frame_log_ratio = torch.where(model.valid_mask > 0, (log_density - point.log_density)[..., 0], 0)
    prior = model.noise_prior
    prior_log_ratio = prior.shape * log_step - prior.rate * (proposal - noise_precision)  # with the Jacobian
    is_accepted = variates.noise_uniform.log() < frame_log_ratio.sum(-1, keepdim=True) + prior_log_ratio
    point = point._replace(log_density=torch.where(is_accepted[..., None], log_density, point.log_density))
    return point, torch.where(is_accepted, proposal, noise_precision)


def _select_candidates(fits: LaplaceFits, candidate: Tensor) -> LaplaceFits:
    """Return the fits (batch, chain, frame, jump, ...) at the indices `candidate` (batch, chain, frame, jump)."""
    batch_size, frame_count, candidate_count = fits.label.shape
    offsets = torch.arange(batch_size * frame_count, device=candidate.device) * candidate_count
    index = (candidate + offsets.view(batch_size, 1, frame_count, 1)).flatten()
    return LaplaceFits(*(field.flatten(0, 2).index_select(0, index).unflatten(0, candidate.shape) for field in fits))


def _run_independence_chain(log_weights: Tensor, uniform: Tensor) -> Tensor:
    """Start at index 0 of `log_weights` (..., jump + 1), propose the others in turn, and return the last (..., 1)."""
    current = log_weights[..., :1]
    index = torch.zeros_like(current, dtype=torch.long)
    for jump, log_uniform in enumerate(uniform.log().split(1, -1), 1):
        proposed = log_weights[..., jump, None]
        is_accepted = log_uniform < proposed - current
        current = torch.where(is_accepted, proposed, current)
        index = index.masked_fill(is_accepted, jump)
    return index
