"""The conditional updates of a sweep. Each leaves the density of `model` invariant, and modifies no argument.

For a short recording the time of a sweep is that of dispatching its operators. A Python scalar operand costs two to
four operators, so constants are tensors of `SweepConstants`, or `alpha` and `value` arguments. An accepted proposal
is selected by `lerp` with a weight of zero or one, which on a CPU is much faster than `where`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.gibbs.collapsed.likelihood import MAX_LOG_STEP, FrameSums, Likelihood
from speechmc.gibbs.collapsed.model import CEILING_PRECISION, ROUGHNESS_DOF, Acoustics, Frames, Prior
from speechmc.gibbs.collapsed.proposal import Proposal
from speechmc.gibbs.collapsed.spectra import FrameStates, Spectra
from speechmc.gibbs.collapsed.state import AcceptanceRates, ChainState, Position
from speechmc.gibbs.collapsed.variates import CHANNEL_STEP, NOISE_STEP, TREND_OVERRELAXATION, FrameVariates, Variates
from speechmc.inference.randomness import sample_gaussian

_MAX_NEWTON_STEP = 1  # in log noise power


class SweepConstants(NamedTuple):
    """The target density, with everything precomputed that no sweep changes."""

    likelihood: Likelihood
    prior: Prior
    spectra: Spectra
    em_channel: Tensor  # (batch, candidate, term): `Proposal.channel_coefficients`
    frame_fraction: Tensor  # (batch, 1, frame): each frame's weight, divided by their sum
    log_noise_ceiling: Tensor  # (batch, 1, band)
    one: Tensor  # ()
    min_residual_variance: Tensor  # (): of the Gaussian that is tangent to the noise's Student-t prior at zero
    trend_products: Tensor  # (term * term, band): the outer products of the trend basis
    trend_precision_matrix: Tensor  # (term * term,)
    trend_prior_shift: Tensor  # (term,): the prior's precision times its mean

    def compute_residual_precision(self, residual: Tensor) -> Tensor:
        """Return `Prior.compute_residual_precision` in two operators."""
        variance = torch.addcmul(self.min_residual_variance, residual, residual, value=1 / (ROUGHNESS_DOF + 1))
        return variance.reciprocal_()


def make_sweep_constants(frames: Frames, prior: Prior, proposal: Proposal) -> SweepConstants:
    """Return the constants of the sweeps whose target is defined by `frames`, `prior` and `proposal`."""
    likelihood = Likelihood.from_frames(frames)
    basis = prior.trend_basis
    return SweepConstants(
        likelihood=likelihood,
        prior=prior,
        spectra=proposal.spectra,
        em_channel=proposal.channel_coefficients,
        frame_fraction=frames.weight[:, None] / likelihood.frame_count.clamp_min(1),
        log_noise_ceiling=frames.log_noise_ceiling[:, None],
        one=basis.new_ones(()),
        min_residual_variance=basis.new_full((), prior.roughness**2 * ROUGHNESS_DOF / (ROUGHNESS_DOF + 1)),
        trend_products=(basis[:, None] * basis).flatten(0, 1),
        trend_precision_matrix=prior.trend_precision.diag().flatten(),
        trend_prior_shift=prior.trend_precision * prior.trend_mean,
    )


def run_sweep(
    constants: SweepConstants, state: ChainState, frame_variates: FrameVariates, variates: Variates
) -> tuple[ChainState, AcceptanceRates]:
    """Update every variable except the speaker, as a pure function of `state` and the variates."""
    state, codeword_rate = update_frame_states(constants, state, frame_variates)
    sums = constants.likelihood.compute_sums(state.precision)
    trend = state.position.acoustics.trend_coefficients @ constants.prior.trend_basis
    state, sums, noise_rate = update_noise(constants, state, variates, sums, trend)
    state, channel_rate = update_channel(constants, state, variates, sums)
    acoustics = update_trend(constants, state.position.acoustics, variates, trend)
    # The full conditional of the leakage is its prior.
    position = state.position._replace(acoustics=acoustics, log_leakage=variates.log_leakage)
    return state._replace(position=position), AcceptanceRates(codeword_rate, noise_rate, channel_rate)


def update_frame_states(
    constants: SweepConstants, state: ChainState, variates: FrameVariates
) -> tuple[ChainState, Tensor]:
    """Update every frame's codeword and gain by Metropolis-Hastings.

    Returns:
        The new state and the acceptance rate (batch, chain).
    """
    position = state.position
    current = position.frame_states
    proposed = variates.proposed_states
    response = constants.prior.compute_response(compute_channel_offset(constants.em_channel, position))
    variance = constants.spectra.compute_variance(proposed, response, position.acoustics.log_noise.exp())
    precision, log_likelihood_delta = constants.likelihood.replace_variance(state.precision, variance)
    is_accepted = log_likelihood_delta - current.log_importance_weight > variates.threshold

    acceptance = is_accepted.to(precision.dtype)
    position = position._replace(
        frame_states=FrameStates(*[torch.where(is_accepted, new, old) for new, old in zip(proposed, current)]),
        log_likelihood=log_likelihood_delta.mul_(acceptance).sum(2).add_(position.log_likelihood),
    )
    torch.lerp(state.precision, precision, acceptance.unsqueeze(3), out=precision)
    return ChainState(position, precision, state.curvature), (acceptance * constants.frame_fraction).sum(2)


class _NoiseExpansion(NamedTuple):
    """The terms (batch, chain, band) of the noise update that depend on one value of the log noise."""

    descent: Tensor  # the log noise minus the estimated mode of its conditional
    inverse_scale: Tensor  # the square root of the estimated curvature
    prior_precision: Tensor  # the Student-t prior is proportional to a power of this
    excess: Tensor  # above the ceiling


def update_noise(
    constants: SweepConstants, state: ChainState, variates: Variates, sums: FrameSums, trend: Tensor
) -> tuple[ChainState, FrameSums, Tensor]:
    """Update the noise by one Newton proposal per band. Given the frame states and the trend, bands are independent.

    Args:
        constants: The target density.
        state: The current state.
        variates: The random numbers of this sweep.
        sums: The sums for `state.precision`.
        trend: (batch, chain, band): the curve of the current trend coefficients.

    Returns:
        The new state, its sums, and the acceptance rate (batch, chain).
    """
    position = state.position
    current = position.acoustics.log_noise

    def expand_conditional(log_noise: Tensor, noise: Tensor, sums: FrameSums) -> _NoiseExpansion:
        residual = log_noise - trend
        prior_precision = constants.compute_residual_precision(residual)
        curvature = prior_precision + state.curvature.noise_information
        descent = constants.likelihood.compute_noise_descent(sums, noise).addcmul_(prior_precision, residual)
        descent.div_(curvature).clamp_(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        height = log_noise - constants.log_noise_ceiling
        mode_excess = (height - descent).relu_()
        descent.addcdiv_(mode_excess, constants.one.add(curvature, alpha=1 / CEILING_PRECISION))
        ceiling_curvature = mode_excess.mul_(curvature).square_().clamp_max_(CEILING_PRECISION / 2)
        return _NoiseExpansion(descent, curvature.add_(ceiling_curvature).sqrt_(), prior_precision, height.relu_())

    noise = current.exp()
    forward = expand_conditional(current, noise, sums)
    unbounded_step = (variates.noise_innovation / forward.inverse_scale).sub_(forward.descent, alpha=NOISE_STEP.drift)
    log_step = unbounded_step.clamp(-MAX_LOG_STEP, MAX_LOG_STEP)
    proposed = current + log_step
    proposed_noise = proposed.exp()
    precision, proposed_sums, log_likelihood_delta = constants.likelihood.shift_noise(
        state.precision, sums, proposed_noise - noise
    )
    reverse = expand_conditional(proposed, proposed_noise, proposed_sums)
    reverse_innovation = log_step.sub(reverse.descent, alpha=NOISE_STEP.drift).mul_(reverse.inverse_scale)

    log_ratio = (reverse.inverse_scale / forward.inverse_scale).log_().add_(log_likelihood_delta)
    log_ratio.add_((reverse.prior_precision / forward.prior_precision).log_(), alpha=(ROUGHNESS_DOF + 1) / 2)
    log_ratio.addcmul_(reverse.excess, reverse.excess, value=-CEILING_PRECISION / 2)
    log_ratio.addcmul_(forward.excess, forward.excess, value=CEILING_PRECISION / 2)
    log_ratio.add_(NOISE_STEP.compute_log_base(reverse_innovation, constants.one), alpha=NOISE_STEP.exponent)
    is_accepted = (log_ratio > variates.noise_threshold) & (log_step == unbounded_step)

    acceptance = is_accepted.to(precision.dtype)
    position = position._replace(
        acoustics=position.acoustics._replace(log_noise=current.lerp(proposed, acceptance)),
        log_likelihood=log_likelihood_delta.mul_(acceptance).sum(2).add_(position.log_likelihood),
    )
    torch.lerp(state.precision, precision, acceptance.unsqueeze(2), out=precision)
    new_sums = FrameSums(*[old.lerp(new, acceptance) for old, new in zip(sums, proposed_sums)])
    return ChainState(position, precision, state.curvature), new_sums, acceptance.mean(2)


def update_channel(
    constants: SweepConstants, state: ChainState, variates: Variates, sums: FrameSums
) -> tuple[ChainState, Tensor]:
    """Update the level and the channel jointly, by a Newton proposal in whitened coordinates.

    Args:
        constants: The target density.
        state: The current state.
        variates: The random numbers of this sweep.
        sums: The sums for `state.precision`.

    Returns:
        The new state and the acceptance rate (batch, chain).
    """
    position = state.position
    prior = constants.prior
    current = position.acoustics.channel_coefficients
    _, whitening, prior_precision = state.curvature
    noise = position.acoustics.log_noise.exp()

    def compute_whitened_gradient(coefficients: Tensor, sums: FrameSums) -> Tensor:
        gradient = F.linear(constants.likelihood.compute_speech_gradient(sums, noise), prior.channel_basis)
        gradient.addcmul_(prior_precision, coefficients, value=-1)
        return (whitening * gradient.unsqueeze(2)).sum(3)

    whitened_step = variates.channel_innovation.add(compute_whitened_gradient(current, sums), alpha=CHANNEL_STEP.drift)
    coefficient_step = (whitened_step.unsqueeze(3) * whitening).sum(2)
    proposed = current + coefficient_step
    unbounded_step = coefficient_step @ prior.channel_basis
    log_step = unbounded_step.clamp(-MAX_LOG_STEP, MAX_LOG_STEP)
    precision, proposed_sums, log_likelihood_delta = constants.likelihood.rescale_speech(
        state.precision, sums, noise, log_step
    )
    reverse_innovation = whitened_step.add_(
        compute_whitened_gradient(proposed, proposed_sums), alpha=CHANNEL_STEP.drift
    )

    current_log_prior, proposed_log_prior = prior.compute_channel_log_prior(torch.stack([current, proposed])).unbind()
    log_ratio = (proposed_log_prior - current_log_prior).add_(log_likelihood_delta)
    log_ratio.add_(CHANNEL_STEP.compute_log_base(reverse_innovation, constants.one).sum(2), alpha=CHANNEL_STEP.exponent)
    is_accepted = (log_ratio > variates.channel_threshold) & (log_step == unbounded_step).all(2)

    acceptance = is_accepted.to(precision.dtype)
    term_acceptance = acceptance.unsqueeze(2)
    position = position._replace(
        acoustics=position.acoustics._replace(channel_coefficients=current.lerp(proposed, term_acceptance)),
        log_likelihood=position.log_likelihood.addcmul(log_likelihood_delta, acceptance),
    )
    torch.lerp(state.precision, precision, term_acceptance.unsqueeze(3), out=precision)
    return ChainState(position, precision, state.curvature), acceptance


def update_trend(constants: SweepConstants, acoustics: Acoustics, variates: Variates, trend: Tensor) -> Acoustics:
    """Update the noise trend, whose current curve is `trend` (batch, chain, band), by an over-relaxed Gibbs step.

    A Student-t is a Gaussian with a Gamma precision. Given draws of those precisions, the trend is Gaussian.
    """
    current = acoustics.trend_coefficients
    precision = constants.compute_residual_precision(acoustics.log_noise - trend).mul_(variates.residual_gamma)
    normal_matrix = F.linear(precision, constants.trend_products, constants.trend_precision_matrix)
    shift = F.linear(precision * acoustics.log_noise, constants.prior.trend_basis, constants.trend_prior_shift)
    centre, _ = sample_gaussian(normal_matrix.view(*current.shape, -1), shift, variates.trend_innovation)
    return acoustics._replace(trend_coefficients=current.lerp(centre, 1 + TREND_OVERRELAXATION))


def compute_channel_offset(em_channel: Tensor, position: Position) -> Tensor:
    """Return each chain's channel coefficients (batch, chain, term) minus its speaker's row of `em_channel`."""
    coefficients = position.acoustics.channel_coefficients
    return coefficients - em_channel.gather(1, position.candidate_index.unsqueeze(2).expand_as(coefficients))
