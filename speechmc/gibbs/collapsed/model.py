"""The target density.

Given its speaker's codeword and gain, frame t has in band b the variance

    V[t, b] = level * channel[b] * gain[t] * codeword[z[t], b] + noise[b]

and its power P has the log-likelihood -shape[b] * (P / V + log V). The temperature is part of `shape`, so all updates
use the same one. Frames that a recording lacks have zero weight, and bands that it lacks have zero shape.

The stationary term `noise` is the *floor* of the spectrum. Besides the recording's noise it holds speech that the
codewords lack, such as reverberation and breath, in proportion to the speech of the frames that determine it:

    noise[b] = recording_noise[b] * (1 + leakage * quiet_speech[b] / noise[b])

The likelihood depends on the floor alone, so `leakage` keeps its prior. See `compute_leakage_ratio`.

Tensor axes in this package:

- *candidate*: a speaker on the shortlist.
- *hypothesis*: one setting of the continuous parameters for a recording; either a chain or a candidate.
- *state*: a codeword at one gain. States enumerate all codewords at the first gain, then at the next.
- *term*: a basis function of the channel or of the noise trend.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.config.samplers import Collapsed

LOG_POWER_PER_DB = math.log(10) / 10  # one decibel of power, as a natural logarithm
CEILING_STD = 0.5 * LOG_POWER_PER_DB  # of the one-sided Gaussian penalty above the noise ceiling
CEILING_PRECISION = CEILING_STD**-2
ROUGHNESS_DOF = 3.0  # heavy tails allow a tonal noise far above the trend
_CHANNEL_DOF = 30.0
_CHANNEL_TERM_COUNT = 4  # the level, and a cubic in log frequency
_TREND_TERM_COUNT = 8
_TREND_OFFSET_MEAN_DB = -20.0
_TREND_OFFSET_STD_DB = 25.0  # wide enough to include noise-free recordings
_TREND_COSINE_STD_DB = 12.0  # of the first cosine; that of cosine k is smaller by k ** _TREND_STD_DECAY
_TREND_STD_DECAY = 1.5
_FREQUENCY_OFFSET_HZ = 60  # added before the logarithm of the frequency axis
# The Gaussian prior of the log leakage, as printed by scripts/fit_leakage.py.
_LOG_LEAKAGE_MEAN = -0.10
_LOG_LEAKAGE_STD = 0.65
_MIN_PRECISION = 1e-20  # keeps the weighted means of a recording without frames finite


class Frames(NamedTuple):
    """The observations."""

    power: Tensor  # (batch, frame, band), normalized to mean power one
    weight: Tensor  # (batch, frame): one, or zero for a missing frame
    shape: Tensor  # (batch, band): the Gamma shape parameter
    log_noise_ceiling: Tensor  # (batch, band): the log noise power above which the weakest frames become improbable


class Acoustics(NamedTuple):
    """The continuous parameters, as natural logarithms of power."""

    log_noise: Tensor  # (batch, hypothesis, band)
    trend_coefficients: Tensor  # (batch, hypothesis, term): of the smooth curve on which `log_noise` is centred
    channel_coefficients: Tensor  # (batch, hypothesis, term): the speech level, then the shape of the channel


class Codebooks(NamedTuple):
    """One codebook of power spectra per speaker."""

    codewords: Tensor  # (speaker, codeword, band)
    log_weight: Tensor  # (speaker, codeword)
    gains: Tensor  # (gain,): power factors applied to the codewords

    @property
    def variance_size(self) -> int:
        """The number of elements in one speaker's (state, band) table of variances."""
        return self.codewords[0].numel() * len(self.gains)


class Prior(NamedTuple):
    """Gaussian on the level, the trend and the leakage; Student-t on the channel and on the noise's residual.

    Every mean and scale is in natural logarithms of power: one decibel is `LOG_POWER_PER_DB`.
    """

    channel_basis: Tensor  # (term, band)
    trend_basis: Tensor  # (term, band)
    trend_mean: Tensor  # (term,)
    trend_precision: Tensor  # (term,)
    roughness: float  # the scale of the noise residual
    level_std: float
    channel_scale: float
    channel_dof: float
    guest_probability: float  # that a frame's source is a uniformly drawn candidate instead of the speaker
    log_leakage_mean: float = _LOG_LEAKAGE_MEAN
    log_leakage_std: float = _LOG_LEAKAGE_STD

    def compute_source_prior(self, candidate_count: int) -> Tensor:
        """Return p(a frame's source candidate | the speaker), as (speaker candidate, source candidate)."""
        guest_probability = self.guest_probability / candidate_count
        source_prior = self.trend_mean.new_full((candidate_count, candidate_count), guest_probability)
        source_prior.diagonal().fill_(1 - self.guest_probability + guest_probability)
        return source_prior

    def compute_response(self, channel_coefficients: Tensor) -> Tensor:
        """Return level * channel[b], as (..., band), for `channel_coefficients` (..., term)."""
        return (channel_coefficients @ self.channel_basis).exp()

    def compute_residual(self, acoustics: Acoustics) -> Tensor:
        """Return the log noise minus its trend, as (batch, hypothesis, band)."""
        return acoustics.log_noise - acoustics.trend_coefficients @ self.trend_basis

    def compute_residual_precision(self, residual: Tensor) -> Tensor:
        """Return the precision of the Gaussian that is tangent to the Student-t at `residual`, elementwise."""
        return (ROUGHNESS_DOF + 1) / (ROUGHNESS_DOF * self.roughness**2 + residual.square())

    def compute_channel_log_prior(self, channel_coefficients: Tensor) -> Tensor:
        """Return the log prior (...) of `channel_coefficients` (..., term), up to a constant."""
        squared = channel_coefficients.square()
        base = squared[..., 1:].sum(-1).mul_(1 / (self.channel_dof * self.channel_scale**2))
        channel_log_prior = base.log1p_().mul_(-(self.channel_dof + squared.shape[-1] - 1) / 2)
        return channel_log_prior.sub_(squared[..., 0], alpha=0.5 / self.level_std**2)

    def compute_leakage_log_prior(self, log_leakage: Tensor) -> Tensor:
        """Return the log prior of `log_leakage`, elementwise and up to a constant."""
        return -0.5 * ((log_leakage - self.log_leakage_mean) / self.log_leakage_std).square()

    def compute_channel_precision(self, channel_coefficients: Tensor) -> Tensor:
        """Return the precision (..., term) of the Gaussian that is tangent to the prior at `channel_coefficients`."""
        level = channel_coefficients[..., :1]
        channel = channel_coefficients[..., 1:]
        sum_of_squares = self.channel_dof * self.channel_scale**2 + channel.square().sum(-1, keepdim=True)
        channel_precision = (self.channel_dof + channel.shape[-1]) / sum_of_squares
        level_precision = torch.full_like(level, self.level_std**-2)
        return torch.cat([level_precision, channel_precision.expand_as(channel)], -1)


def make_prior(settings: Collapsed, frequencies: Tensor) -> Prior:
    """Build the prior for bands centred at `frequencies` (band,), in Hz.

    The channel basis is a set of Legendre polynomials in log frequency, and the trend basis is a set of cosines.
    """
    log_frequency = (frequencies + _FREQUENCY_OFFSET_HZ).log()
    log_position = (log_frequency - log_frequency[0]) / (log_frequency[-1] - log_frequency[0])
    band_position = torch.linspace(0, 1, len(frequencies), device=frequencies.device)
    trend_position = (log_position + band_position) / 2
    order = torch.arange(_TREND_TERM_COUNT, device=frequencies.device)
    channel_order = order[:_CHANNEL_TERM_COUNT, None].float()
    trend_mean_db = torch.where(order == 0, _TREND_OFFSET_MEAN_DB, 0.0)
    trend_std_db = torch.where(order == 0, _TREND_OFFSET_STD_DB, _TREND_COSINE_STD_DB / order**_TREND_STD_DECAY)
    return Prior(
        channel_basis=torch.special.legendre_polynomial_p(2 * log_position - 1, channel_order),
        trend_basis=(math.pi * order[:, None] * trend_position).cos(),
        trend_mean=trend_mean_db * LOG_POWER_PER_DB,
        trend_precision=(trend_std_db * LOG_POWER_PER_DB) ** -2,
        roughness=settings.roughness_db * LOG_POWER_PER_DB,
        level_std=settings.level_db * LOG_POWER_PER_DB,
        channel_scale=settings.channel_db * LOG_POWER_PER_DB,
        channel_dof=_CHANNEL_DOF,
        guest_probability=settings.guest,
    )


def compute_noise_log_prior(prior: Prior, frames: Frames, log_noise: Tensor, trend: Tensor) -> Tensor:
    """Return the log prior of `log_noise` given its `trend` curve. All three are (..., batch, hypothesis, band).

    Under the likelihood alone, the noise would rise to absorb the codebook's quantization error, and speech with it.
    A steep one-sided Gaussian penalty above the noise ceiling prevents that.
    """
    excess = (log_noise - frames.log_noise_ceiling[:, None]).relu_()
    base = (log_noise - trend).square_().mul_(1 / (ROUGHNESS_DOF * prior.roughness**2))
    return base.log1p_().mul_(-(ROUGHNESS_DOF + 1) / 2).addcmul_(excess, excess, value=-CEILING_PRECISION / 2)


def compute_log_prior(prior: Prior, frames: Frames, acoustics: Acoustics) -> Tensor:
    """Return the log prior (batch, hypothesis) of `acoustics`, up to a constant."""
    trend = acoustics.trend_coefficients @ prior.trend_basis
    noise_log_prior = compute_noise_log_prior(prior, frames, acoustics.log_noise, trend).sum(-1)
    trend_squared_distance = (acoustics.trend_coefficients - prior.trend_mean).square() @ prior.trend_precision
    channel_log_prior = prior.compute_channel_log_prior(acoustics.channel_coefficients)
    return noise_log_prior.sub_(trend_squared_distance, alpha=0.5).add_(channel_log_prior)


def compute_quiet_variance(precision: Tensor) -> Tensor:
    """Return the mean of V (batch, hypothesis, band) over frames, weighted by the square of `precision` = weight / V.

    A frame informs the floor in proportion to that weight. To first order, a relative error in the speech power
    therefore shifts the floor by that error times `quiet_speech`: this mean minus the floor.
    """
    return precision.sum(2).div_(precision.square().sum(2).clamp_min_(_MIN_PRECISION))


def compute_leakage_ratio(log_leakage: Tensor, log_noise: Tensor, quiet_variance: Tensor) -> Tensor:
    """Return the ratio (..., band) of the speech in the floor to the recording's noise.

    Args:
        log_leakage: (...).
        log_noise: (..., band): the log floor.
        quiet_variance: (..., band): the result of `compute_quiet_variance`.
    """
    relative_quiet_speech = (quiet_variance / log_noise.exp()).sub_(1).relu_()
    return log_leakage.exp()[..., None] * relative_quiet_speech


def gather_hypotheses(values: Tensor, indices: Tensor) -> Tensor:
    """Return values[b, indices[b, i]] for `values` (batch, hypothesis, ...) and `indices` (batch, count)."""
    return values[torch.arange(len(indices), device=indices.device)[:, None], indices]
