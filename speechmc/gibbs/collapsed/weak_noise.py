"""Extra updates for recordings whose noise is weakly identified: in many bands the data only bound it from above.

Given that noise, the trend is known to a fraction of a decibel, but together they range over tens of decibels, so
alternating updates take thousands of sweeps. `update_trend_and_noise` moves them jointly. A single band can also have
one mode on the trend and another far above it, which `update_noise_by_random_walk` connects.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.gibbs.collapsed.derivatives import compute_whitening
from speechmc.gibbs.collapsed.likelihood import FrameSums, Likelihood
from speechmc.gibbs.collapsed.model import (
    CEILING_PRECISION,
    ROUGHNESS_DOF,
    Acoustics,
    Frames,
    Prior,
    compute_log_prior,
    compute_noise_log_prior,
)
from speechmc.gibbs.collapsed.state import ChainState
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness

_LEAPFROG_COUNT = 6
# The step size is uniform on this range, in standard deviations given the centred bands.
_MIN_STEP_SIZE = 0.1
_MAX_STEP_SIZE = 0.7
_MAX_LOG_STEP = 8.0  # in log power; after a larger decrease, the rescaled float32 precision keeps under four digits
_INFORMATION_EXPONENT = 2  # the Fisher information of a faint noise's logarithm grows as this power of the noise
_MIN_INFORMATION = 1e-20  # keeps the logits of a band outside the passband finite
_RANDOM_WALK_STD = 2.0  # in log power: 9 dB, of the order of the distance between a band's modes
# A recording gets these updates if the prior supplies more than this fraction of its mean band's information. In white
# noise the fraction is 0.15 to 0.37 at an SNR of 20 dB, where they gain less than they cost, and often more at 30 dB.
_MIN_PRIOR_FRACTION = 0.4


class WeakNoiseVariates(NamedTuple):
    """The random numbers of both updates. Every field starts with (batch, chain). A threshold is a log uniform."""

    indicator_uniform: Tensor  # (band,)
    step_uniform: Tensor
    momentum: Tensor  # (term,): standard normal
    trajectory_threshold: Tensor
    random_walk_normal: Tensor  # (band,)
    random_walk_threshold: Tensor  # (band,)


def sample_variates(randomness: Randomness, acoustics: Acoustics) -> WeakNoiseVariates:
    """Draw the variates for chains with the shapes of `acoustics`, in one call of `randomness`."""
    batch_size, chain_count, band_count = acoustics.log_noise.shape
    sizes = (band_count, 1, acoustics.trend_coefficients.shape[2], 1, band_count, band_count)
    uniforms = randomness.uniform(batch_size, chain_count, sum(sizes)).split(sizes, 2)
    indicator_uniform, step_uniform, momentum_uniform, trajectory_uniform, walk_uniform, band_uniform = uniforms
    return WeakNoiseVariates(
        indicator_uniform=indicator_uniform,
        step_uniform=step_uniform[..., 0],
        momentum=torch.special.ndtri(momentum_uniform),
        trajectory_threshold=trajectory_uniform[..., 0].log(),
        random_walk_normal=torch.special.ndtri(walk_uniform),
        random_walk_threshold=band_uniform.log(),
    )


def detect_weak_noise(frames: Frames, prior: Prior, noise_information: Tensor) -> Tensor:
    """Return whether each recording (batch,) needs these updates, given `Curvature.noise_information`."""
    residual_information = _compute_residual_information(prior)
    prior_fraction = residual_information / (residual_information + noise_information.mean(1))
    passband_mask = frames.shape > 0
    return prior_fraction.masked_fill(~passband_mask, 0).sum(1) > _MIN_PRIOR_FRACTION * passband_mask.sum(1)


def update_noise_by_random_walk(
    frames: Frames, prior: Prior, state: ChainState, variates: WeakNoiseVariates
) -> ChainState:
    """Update each band's noise by random-walk Metropolis, with steps much wider than those of `update_noise`."""
    acoustics = state.position.acoustics
    current = acoustics.log_noise
    log_step = _RANDOM_WALK_STD * variates.random_walk_normal
    proposed = current + log_step
    likelihood = Likelihood.from_frames(frames)
    sums = likelihood.compute_sums(state.precision)
    precision, _, log_likelihood_delta = likelihood.shift_noise(state.precision, sums, log_step.expm1() * current.exp())
    trend = acoustics.trend_coefficients @ prior.trend_basis
    current_log_prior, proposed_log_prior = compute_noise_log_prior(
        prior, frames, torch.stack([current, proposed]), trend
    )
    log_ratio = log_likelihood_delta + proposed_log_prior - current_log_prior
    is_accepted = (log_ratio > variates.random_walk_threshold) & (log_step.abs() < _MAX_LOG_STEP)

    position = state.position._replace(
        acoustics=acoustics._replace(log_noise=torch.where(is_accepted, proposed, current)),
        log_likelihood=state.position.log_likelihood + torch.where(is_accepted, log_likelihood_delta, 0).sum(2),
    )
    return ChainState(position, torch.where(is_accepted[:, :, None], precision, state.precision), state.curvature)


def update_trend_and_noise(
    frames: Frames, prior: Prior, reference_log_noise: Tensor, state: ChainState, variates: WeakNoiseVariates
) -> ChainState:
    """Move the trend and the non-centred bands along one Hamiltonian trajectory.

    An auxiliary indicator is drawn for each band first. A *centred* band keeps its log noise, and a *non-centred* band
    keeps its residual about the trend (Papaspiliopoulos, Roberts and Sköld, 2007). The lower a band's noise, the more
    probably it is non-centred, so the steps grow as the noise falls. The indicators' probability is part of the
    density that the trajectory preserves.

    Args:
        frames: The observations.
        prior: The prior.
        reference_log_noise: (batch, 1, band): the point at which `state.curvature` was computed.
        state: The current state.
        variates: The random numbers of this update.
    """
    current = state.position.acoustics
    band_count = current.log_noise.shape[2]
    likelihood = Likelihood.from_frames(frames)
    relative_information = state.curvature.noise_information / _compute_residual_information(prior)
    reference_logits = relative_information.clamp_min(_MIN_INFORMATION).log()
    logit_offset = reference_logits - _INFORMATION_EXPONENT * reference_log_noise

    def compute_centred_logits(acoustics: Acoustics) -> Tensor:
        return logit_offset.add(acoustics.log_noise, alpha=_INFORMATION_EXPONENT)

    is_centred = variates.indicator_uniform < compute_centred_logits(current).sigmoid()
    step_size = _MIN_STEP_SIZE + (_MAX_STEP_SIZE - _MIN_STEP_SIZE) * variates.step_uniform
    directions = _compute_directions(prior, is_centred).mul_(step_size[..., None, None])

    def compute_augmented_log_prior(acoustics: Acoustics) -> Tensor:
        indicator_log_probability = F.logsigmoid(-compute_centred_logits(acoustics)).masked_fill_(is_centred, 0)
        return compute_log_prior(prior, frames, acoustics) + indicator_log_probability.sum(2)

    def compute_impulse(acoustics: Acoustics, sums: FrameSums) -> Tensor:
        noise_gradient, trend_gradient = _compute_prior_gradients(frames, prior, acoustics)
        noise_gradient.sub_(likelihood.compute_noise_descent(sums, acoustics.log_noise.exp()))
        noise_gradient.sub_(compute_centred_logits(acoustics).sigmoid_(), alpha=_INFORMATION_EXPONENT)
        return torch.cat([noise_gradient, trend_gradient], 2)[:, :, None] @ directions.mT

    noise = current.log_noise.exp()
    sums = likelihood.compute_sums(state.precision)
    momentum = variates.momentum[:, :, None] + 0.5 * compute_impulse(current, sums)
    displacement = torch.zeros_like(directions[:, :, 0])
    for leapfrog_index in range(_LEAPFROG_COUNT):
        displacement = displacement + (momentum @ directions)[:, :, 0]
        log_step = displacement[..., :band_count]
        proposed = current._replace(
            log_noise=current.log_noise + log_step,
            trend_coefficients=current.trend_coefficients + displacement[..., band_count:],
        )
        precision, proposed_sums, band_log_likelihood_delta = likelihood.shift_noise(
            state.precision, sums, log_step.expm1() * noise
        )
        is_last = leapfrog_index == _LEAPFROG_COUNT - 1
        momentum = momentum.add(compute_impulse(proposed, proposed_sums), alpha=0.5 if is_last else 1)

    log_likelihood_delta = band_log_likelihood_delta.sum(2)
    log_prior_delta = compute_augmented_log_prior(proposed) - compute_augmented_log_prior(current)
    kinetic_energy_delta = 0.5 * (momentum[:, :, 0].square() - variates.momentum.square()).sum(2)
    log_ratio = log_likelihood_delta + log_prior_delta - kinetic_energy_delta
    is_accepted = (log_ratio > variates.trajectory_threshold) & (log_step.abs().amax(2) < _MAX_LOG_STEP)

    position = state.position._replace(
        acoustics=map_fields(lambda new, old: torch.where(is_accepted[..., None], new, old), proposed, current),
        log_likelihood=state.position.log_likelihood + torch.where(is_accepted, log_likelihood_delta, 0),
    )
    return ChainState(position, torch.where(is_accepted[..., None, None], precision, state.precision), state.curvature)


def _compute_residual_information(prior: Prior) -> float:
    """Return the Fisher information of one band's log noise about the trend, under the Student-t prior."""
    return (ROUGHNESS_DOF + 1) / (ROUGHNESS_DOF + 3) / prior.roughness**2


def _compute_directions(prior: Prior, is_centred: Tensor) -> Tensor:
    """Return the change (batch, chain, term, band + term) in the log noise and the trend per unit of each momentum.

    The mass matrix is the trend's expected curvature given the bands in `is_centred` (batch, chain, band).
    """
    basis = prior.trend_basis
    centred_basis = is_centred[:, :, None] * basis
    mass_matrix = _compute_residual_information(prior) * centred_basis @ basis.T + prior.trend_precision.diag()
    whitening = compute_whitening(mass_matrix)
    return torch.cat([whitening @ (basis - centred_basis), whitening], 3)


def _compute_prior_gradients(frames: Frames, prior: Prior, acoustics: Acoustics) -> tuple[Tensor, Tensor]:
    """Return the log prior's gradients in the log noise (batch, chain, band) and the trend (batch, chain, term)."""
    residual = prior.compute_residual(acoustics)
    residual_score = prior.compute_residual_precision(residual).mul_(residual)
    excess = (acoustics.log_noise - frames.log_noise_ceiling[:, None]).clamp_min_(0)
    noise_gradient = residual_score.add(excess, alpha=CEILING_PRECISION).neg_()
    trend_gradient = residual_score @ prior.trend_basis.T
    trend_gradient.addcmul_(prior.trend_mean - acoustics.trend_coefficients, prior.trend_precision)
    return noise_gradient, trend_gradient
