"""EM estimation of the noise, level and channel on small codebooks, and scoring of speakers at those estimates.

The search determines the shortlist and the proposals. It is not part of the target density.
"""

import torch
from torch import Tensor

from speechmc.gibbs.collapsed import state_scores
from speechmc.gibbs.collapsed.derivatives import (
    Derivatives,
    apply_noise_ceiling,
    build_channel_system,
    build_trend_system,
    compute_derivatives,
)
from speechmc.gibbs.collapsed.model import Acoustics, Codebooks, Frames, Prior
from speechmc.inference.least_squares import solve_normal_equations
from speechmc.inference.memory import concatenate_fields, index_fields, map_fields, split_into_tiles

_INITIAL_CEILING_MARGIN = 0.5  # in log power
_INITIAL_LOG_LEVEL = -0.7
_MAX_CHANNEL_STEP = 1.5  # in log power
# Bounds on the relative change of the noise power in one M step.
_MIN_NOISE_CHANGE = -0.8
_MAX_NOISE_CHANGE = 8
# Small codebooks are less accurate, so each frame's posterior over speakers is tempered and mixed with a uniform one.
_INVERSE_TEMPERATURE = 0.4
_UNIFORM_WEIGHT = 0.4


def initialize_acoustics(frames: Frames, prior: Prior) -> Acoustics:
    """Return one hypothesis, with the noise slightly below its ceiling and a flat channel."""
    log_noise = frames.log_noise_ceiling[:, None] - _INITIAL_CEILING_MARGIN
    trend_coefficients = solve_normal_equations(*build_trend_system(prior, log_noise, frames.shape[:, None]))
    channel_coefficients = log_noise.new_zeros(len(log_noise), 1, len(prior.channel_basis))
    channel_coefficients[..., 0] = _INITIAL_LOG_LEVEL
    return Acoustics(log_noise, trend_coefficients, channel_coefficients)


def run_em(
    frames: Frames, prior: Prior, codebooks: Codebooks, speaker_index: Tensor, initial: Acoustics, iteration_count: int
) -> Acoustics:
    """Estimate the acoustics under each speaker.

    Args:
        frames: The observations.
        prior: The prior.
        codebooks: The codebooks of all speakers.
        speaker_index: (batch, hypothesis): rows of `codebooks`.
        initial: The initial estimate: one hypothesis in all, or one per speaker.
        iteration_count: The number of EM iterations.
    """
    acoustics = map_fields(lambda field: field.expand(*speaker_index.shape, -1), initial)
    for _ in range(iteration_count):
        derivatives = run_e_step(frames, prior, codebooks, speaker_index, acoustics)
        acoustics = run_m_step(frames, prior, acoustics, derivatives)
    return acoustics


def run_e_step(
    frames: Frames, prior: Prior, codebooks: Codebooks, speaker_index: Tensor, acoustics: Acoustics
) -> Derivatives:
    """Return the derivatives (batch, hypothesis, band) of the expected log-likelihood at `acoustics`. See `run_em`."""
    batch_size, hypothesis_count = speaker_index.shape
    response = prior.compute_response(acoustics.channel_coefficients)
    noise = acoustics.log_noise.exp()
    tile_derivatives = []
    for tile in split_into_tiles(batch_size, hypothesis_count * codebooks.variance_size, speaker_index.device):
        tile_frames = index_fields(frames, tile)
        variance, log_prior = state_scores.compute_state_variances(
            codebooks, speaker_index[tile], response[tile], noise[tile]
        )
        table = state_scores.score_states(tile_frames, variance, log_prior)
        row_sum, _ = state_scores.marginalize_rows_(table)
        responsibility = table.mul_((tile_frames.weight[..., None] / row_sum)[..., None]).flatten(2)
        occupancy = responsibility.sum(1) + 1e-12
        mean_power = (responsibility.mT @ tile_frames.power).div_(occupancy[..., None]).view_as(variance)
        shape = tile_frames.shape[:, None]
        derivatives = compute_derivatives(mean_power, occupancy.view_as(log_prior), shape, variance, noise[tile])
        tile_derivatives.append(derivatives)
    return concatenate_fields(tile_derivatives)


def run_m_step(frames: Frames, prior: Prior, acoustics: Acoustics, derivatives: Derivatives) -> Acoustics:
    """Update `acoustics` by one step of Fisher scoring, given the `derivatives` from `run_e_step`."""
    # Where the modelled speech is too weak, the observed curvature exceeds the expected one and a step would overshoot.
    damped_information = derivatives.speech_information + derivatives.speech_gradient.clamp_min(0)
    damped_derivatives = derivatives._replace(speech_information=damped_information)
    gradient, curvature = build_channel_system(prior, acoustics.channel_coefficients, damped_derivatives)
    channel_step = solve_normal_equations(gradient, curvature).clamp(-_MAX_CHANNEL_STEP, _MAX_CHANNEL_STEP)

    information = derivatives.noise_information + 1e-6
    noise_change = (derivatives.noise_gradient / information).clamp(_MIN_NOISE_CHANGE, _MAX_NOISE_CHANGE)
    observed_log_noise = apply_noise_ceiling(frames, acoustics.log_noise + noise_change.log1p(), information)
    prior_precision = prior.compute_residual_precision(prior.compute_residual(acoustics))
    data_weight = information / (information + prior_precision)
    marginal_precision = prior_precision * data_weight
    trend_coefficients = solve_normal_equations(*build_trend_system(prior, observed_log_noise, marginal_precision))
    trend = trend_coefficients @ prior.trend_basis
    log_noise = torch.lerp(trend, observed_log_noise, data_weight)
    max_log_noise = observed_log_noise.maximum(frames.log_noise_ceiling[:, None])
    return Acoustics(
        log_noise=log_noise.minimum(max_log_noise),
        trend_coefficients=trend_coefficients,
        channel_coefficients=acoustics.channel_coefficients + channel_step,
    )


def score_candidates(
    frames: Frames, prior: Prior, codebooks: Codebooks, speaker_index: Tensor, acoustics: Acoustics
) -> Tensor:
    """Return each frame's tempered log score (batch, frame, hypothesis) for each speaker.

    Args:
        frames: The observations.
        prior: The prior.
        codebooks: The codebooks of all speakers.
        speaker_index: (batch, hypothesis): rows of `codebooks`.
        acoustics: One hypothesis in all, or one per speaker.
    """
    batch_size, hypothesis_count = speaker_index.shape
    response = prior.compute_response(acoustics.channel_coefficients)
    noise = acoustics.log_noise.exp()
    log_evidence = noise.new_empty(*frames.weight.shape, hypothesis_count)
    for tile in split_into_tiles(batch_size, hypothesis_count * codebooks.variance_size, noise.device):
        table = state_scores.score_states(
            index_fields(frames, tile),
            *state_scores.compute_state_variances(codebooks, speaker_index[tile], response[tile], noise[tile]),
        )
        log_evidence[tile] = state_scores.marginalize_rows_(table)[1]
    posterior = (log_evidence * _INVERSE_TEMPERATURE).softmax(2)
    return (posterior * hypothesis_count + _UNIFORM_WEIGHT).log_() * frames.weight[..., None]
