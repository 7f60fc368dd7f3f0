"""Laplace approximations of a frame's posterior given a label, with the source integrated out.

The parameters of a frame are one *position* (..., order + 1): a, then log(tau_epsilon). The approximations serve only
as proposals, so their errors lower an acceptance rate and do not change the stationary distribution.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.autoregressive import marginal
from speechmc.gibbs.autoregressive.conditionals import Conditionals
from speechmc.gibbs.autoregressive.source import SourcePosterior, compute_source_posterior, transform_to_frames
from speechmc.inference.memory import map_fields, split_into_tiles

# Successive halving: after each round of Newton steps, only the more probable half of the candidates continues.
_NEWTON_STEPS_PER_ROUND = (2, 1, 3)
_MIN_ROUND_CANDIDATES = 16  # halving leaves at least this many
_MAX_LOG_PRECISION_STEP = 1.5  # of a Newton step; the density is nearly flat where the noise masks the speech
_STEP_GROWTH = 1.5  # of the step length after an improvement, up to the full Newton step
_STEP_SHRINKAGE = 0.35  # after a step that is not one
_MIN_LOG_PRECISION_CURVATURE = 0.3  # bounds the standard deviation of log(tau_epsilon) where the density is flat
_PRECISION_GRID = (-1.0, 5.0, 25)  # the first and last log10(tau_epsilon) that the screening tries, and their count


class LaplaceFits(NamedTuple):
    """Gaussian approximations for the most probable labels of each frame, each field (batch, frame, candidate, ...)."""

    label: Tensor
    log_weight: Tensor  # the approximate log posterior probability of the label, up to a constant per frame
    mode: Tensor  # (..., order + 1)
    scale: Tensor  # (..., order + 1, order + 1), lower triangular: mode + z @ scale is a draw, for standard normal z


class _NewtonState(NamedTuple):
    position: Tensor  # (..., order + 1)
    log_density: Tensor  # (..., 1)
    direction: Tensor  # (..., order + 1): the Fisher scoring step
    step_length: Tensor  # (..., 1): the fraction of `direction` to try next
    curvature_factor: Tensor  # (..., order + 1, order + 1): Cholesky's, of the information plus the prior's precision
    label: Tensor  # (..., 1)


def compute_position_density(
    model: Conditionals, position: Tensor, label: Tensor, noise_precision: Tensor
) -> tuple[Tensor, SourcePosterior]:
    """Return the joint log density (batch, chain, frame, candidate) of X, `position` and `label`, and S's posterior.

    Args:
        model: The observations and priors.
        position: (batch, chain, frame, candidate, order + 1).
        label: (batch, chain, frame, candidate).
        noise_precision: (batch, chain, 1), or one value per frame.
    """
    coefficients = position[..., :-1]
    log_precision = position[..., -1]
    precision = log_precision.exp()
    posterior = compute_source_posterior(
        model.basis, model.observed[:, :, :, None], coefficients, precision, noise_precision[..., None]
    )
    log_density = marginal.compute_log_marginal(model.basis, posterior)
    log_density += model.mixtures.compute_label_log_joint(coefficients, label)
    log_density += model.innovation_prior.compute_log_density(precision) + log_precision  # with the Jacobian
    return log_density.nan_to_num(-math.inf, -math.inf, -math.inf), posterior


def fit_laplace(model: Conditionals, noise_precision: Tensor, candidate_count: int) -> LaplaceFits:
    """Fit up to `candidate_count` labels per frame, given an estimate `noise_precision` (batch,)."""
    batch_size, _, frame_count = model.valid_mask.shape
    label_count = len(model.mixtures.mean)
    candidate_count = min(candidate_count, label_count)
    device = noise_precision.device
    elements_per_row = label_count * max(frame_count * _PRECISION_GRID[-1], model.observed.shape[-1])
    screened = [
        _screen_labels(model._replace(observed=model.observed[rows]), noise_precision[rows], candidate_count)
        for rows in split_into_tiles(batch_size, elements_per_row, device)
    ]

    # Each frame becomes a row of its own, so that tiles need not follow the recordings.
    label, log_precision = (torch.cat(parts).view(-1, 1, 1, candidate_count) for parts in zip(*screened))
    position = torch.cat([model.mixtures.mean[label], log_precision[..., None]], -1)
    observed = model.observed.flatten(0, 2)[:, None, None]
    frame_noise_precision = noise_precision[:, None].expand(-1, frame_count).reshape(-1, 1, 1)
    elements_per_frame = 2 * candidate_count * position.shape[-1] ** 2  # a float64 matrix per candidate
    tiles = [
        _maximize_density(
            model._replace(observed=observed[tile]), position[tile], label[tile], frame_noise_precision[tile]
        )
        for tile in split_into_tiles(len(label), elements_per_frame, device)
    ]
    return map_fields(lambda *fields: torch.cat(fields)[:, 0, 0].unflatten(0, (batch_size, frame_count)), *tiles)


def _screen_labels(model: Conditionals, noise_precision: Tensor, candidate_count: int) -> tuple[Tensor, Tensor]:
    """Rank each frame's labels by Whittle's likelihood at their means, on a grid of tau_epsilon.

    Returns:
        The best labels (batch, frame, candidate), and the best log(tau_epsilon) of each.
    """
    frames = transform_to_frames(model.observed[:, 0])
    window = torch.hann_window(model.frame_length, dtype=frames.dtype, device=frames.device).sqrt()
    periodogram = torch.fft.rfft(frames * window).abs().square() / window.square().sum()
    bin_weights = model.basis.bin_weights * model.frame_length / 2
    real, imaginary = model.basis.compute_whitening_response(model.mixtures.mean)
    speech_shape = (real.square() + imaginary.square()).clamp_min(torch.finfo(real.dtype).eps).reciprocal()

    grid = torch.logspace(*_PRECISION_GRID, dtype=frames.dtype, device=frames.device)
    grid_log_prior = model.innovation_prior.compute_log_density(grid) + grid.log()
    grid_scores = []
    for precision, log_prior in zip(grid, grid_log_prior):
        spectrum = speech_shape / precision + 1 / noise_precision[:, None, None]  # (batch, label, frequency)
        log_determinant = spectrum.log() @ bin_weights
        grid_scores.append(log_prior - periodogram @ (bin_weights / spectrum).mT - log_determinant[:, None])
    scores = torch.stack(grid_scores, -1)  # (batch, frame, label, grid)
    label_scores = scores.logsumexp(-1) + model.mixtures.log_weight
    label = label_scores.topk(candidate_count).indices
    return label, grid.log()[scores.argmax(-1).gather(-1, label)]


def _maximize_density(model: Conditionals, position: Tensor, label: Tensor, noise_precision: Tensor) -> LaplaceFits:
    """Run damped Fisher scoring from `position`, and return the fits at the best positions."""
    state = _evaluate_position(model, position, label, noise_precision)
    finished = []
    for round_index, step_count in enumerate(_NEWTON_STEPS_PER_ROUND):
        if round_index > 0 and state.label.shape[3] >= 2 * _MIN_ROUND_CANDIDATES:
            state, improbable = _split_candidates(state)
            finished.append(improbable)
        for _ in range(step_count):
            state = _run_newton_step(model, state, noise_precision)
    state = map_fields(lambda *fields: torch.cat(fields, 3), state, *finished)

    identity = torch.eye(position.shape[-1], dtype=position.dtype, device=position.device)
    scale = torch.linalg.solve_triangular(state.curvature_factor, identity, upper=False)
    return LaplaceFits(state.label[..., 0], _compute_log_weight(state), state.position, scale.contiguous())


def _compute_log_weight(state: _NewtonState) -> Tensor:
    """Return Laplace's approximation (..., candidate) of each label's log probability, up to a constant."""
    return (state.log_density[..., 0] - state.curvature_factor.diagonal(0, -2, -1).log().sum(-1)).nan_to_num()


def _split_candidates(state: _NewtonState) -> tuple[_NewtonState, _NewtonState]:
    """Return the more probable half of each frame's candidates, and the other half."""
    ranking = _compute_log_weight(state).argsort(dim=-1, descending=True, stable=True)[:, 0, 0]
    frame_index = torch.arange(len(ranking), device=ranking.device)[:, None]

    def select_candidates(index: Tensor) -> _NewtonState:
        return map_fields(lambda field: field[frame_index, 0, 0, index][:, None, None], state)

    probable, improbable = ranking.chunk(2, -1)
    return select_candidates(probable), select_candidates(improbable)


def _run_newton_step(model: Conditionals, best: _NewtonState, noise_precision: Tensor) -> _NewtonState:
    """Try one step from `best`, and keep it where it raises the density."""
    excess = (best.direction[..., -1:].abs() / _MAX_LOG_PRECISION_STEP).clamp_min(1)
    position = best.position + best.direction * best.step_length / excess
    trial = _evaluate_position(model, position, best.label[..., 0], noise_precision)
    is_better = trial.log_density > best.log_density
    longer_step = (best.step_length * _STEP_GROWTH).clamp_max(1)
    return best._replace(
        position=torch.where(is_better, trial.position, best.position),
        log_density=torch.where(is_better, trial.log_density, best.log_density),
        direction=torch.where(is_better, trial.direction, best.direction),
        step_length=torch.where(is_better, longer_step, best.step_length * _STEP_SHRINKAGE),
        curvature_factor=torch.where(is_better[..., None], trial.curvature_factor, best.curvature_factor),
    )


def _evaluate_position(model: Conditionals, position: Tensor, label: Tensor, noise_precision: Tensor) -> _NewtonState:
    """Return the density at `position`, and the Fisher scoring step from there.

    A failure gives no step, and a standard normal of zero weight, which is never proposed and never left by a jump.
    """
    mixtures = model.mixtures
    log_density, posterior = compute_position_density(model, position, label, noise_precision)
    prior_precision = mixtures.gather_precision(label)
    deviation = (position[..., :-1] - mixtures.mean[label]).double()
    scaled_rate = model.innovation_prior.rate * position[..., -1].exp()

    gradient = marginal.compute_gradient(model.basis, posterior).double()
    gradient[..., :-1] -= (prior_precision * deviation[..., None, :]).sum(-1)
    gradient[..., -1] += model.innovation_prior.shape - scaled_rate
    curvature = marginal.compute_information(model.basis, posterior).double()
    curvature[..., :-1, :-1] += prior_precision
    curvature[..., -1, -1] += scaled_rate + _MIN_LOG_PRECISION_CURVATURE

    upper_factor, error_code = torch.linalg.cholesky_ex(curvature, upper=True)
    whitened = torch.linalg.solve_triangular(upper_factor.mT, gradient[..., None], upper=False)
    direction = torch.linalg.solve_triangular(upper_factor, whitened, upper=True)[..., 0].to(position.dtype)
    is_valid = ((error_code == 0) & (direction.sum(-1) + log_density).isfinite())[..., None]
    identity = torch.eye(position.shape[-1], dtype=position.dtype, device=position.device)
    return _NewtonState(
        position=position,
        log_density=torch.where(is_valid, log_density[..., None], -math.inf),
        direction=torch.where(is_valid, direction, 0),
        step_length=torch.ones_like(position[..., :1]),
        curvature_factor=torch.where(is_valid[..., None], upper_factor.mT.to(position.dtype), identity),
        label=label[..., None],
    )
