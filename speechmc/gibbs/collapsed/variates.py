"""The random numbers of many sweeps, drawn in advance in a few large tensors. A sweep is then a pure function."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.model import Prior
from speechmc.gibbs.collapsed.proposal import UNIFORMS_PER_MIXTURE_DRAW, Proposal
from speechmc.gibbs.collapsed.spectra import FrameStates
from speechmc.inference.randomness import Randomness


class NewtonStep(NamedTuple):
    """An over-relaxed Newton proposal with a Student-t innovation, in units of the conditional's standard deviation.

    The proposal is centred beyond the conditional mode by `overrelaxation` times the distance to it. That counteracts
    the correlation with the other variables, which draws the conditional toward the chain's previous position.

    The innovation needs heavy tails: with Gaussian ones, the reverse move to a distant initial position is so
    improbable that the chain never leaves that position.
    """

    overrelaxation: float
    dof: int

    @property
    def drift(self) -> float:
        """The mean of the step, relative to the distance to the mode."""
        return 1 + self.overrelaxation

    @property
    def exponent(self) -> float:
        """The innovation's log density is this times `compute_log_base`, up to a constant."""
        return -(self.dof + 1) / 2

    @property
    def squared_width(self) -> float:
        """`dof` times the squared scale with which an over-relaxed step would preserve a Gaussian's variance."""
        return self.dof * (1 - self.overrelaxation**2)

    def compute_log_base(self, innovation: Tensor, one: Tensor) -> Tensor:
        """Return log(1 + innovation ** 2 / squared_width), elementwise. `one` is a tensor with that value."""
        return torch.addcmul(one, innovation, innovation, value=1 / self.squared_width).log_()

    def transform_uniforms(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Map `uniform` (..., 2 * count) to innovations and their log bases (..., count), by Bailey's (1994) method."""
        radius_uniform, angle_uniform = uniform.chunk(2, -1)
        radius = radius_uniform.log().mul_(-2 / self.dof).exp_().sub_(1).mul_(self.squared_width).sqrt_()
        innovation = radius.mul_((math.pi * angle_uniform).cos_())
        return innovation, self.compute_log_base(innovation, uniform.new_ones(()))


UNIFORMS_PER_FRAME_UPDATE = 1 + UNIFORMS_PER_MIXTURE_DRAW  # the first is for the threshold
NOISE_STEP = NewtonStep(overrelaxation=0.27, dof=8)
CHANNEL_STEP = NewtonStep(overrelaxation=0.27, dof=30)
TREND_OVERRELAXATION = 0.7
_TREND_INNOVATION_SCALE = math.sqrt(1 - TREND_OVERRELAXATION**2) / (1 + TREND_OVERRELAXATION)


class FrameVariates(NamedTuple):
    """The proposals of one update of the frame states. Every field is (batch, chain, frame)."""

    proposed_states: FrameStates
    threshold: Tensor  # as in `Variates`


class Variates(NamedTuple):
    """The random numbers of one sweep's continuous updates. Every field starts with (batch, chain).

    A proposal is accepted if its log ratio exceeds its threshold: the logarithm of a uniform variate, minus those terms
    of the ratio that are known when the proposal is drawn.
    """

    noise_innovation: Tensor  # (band,)
    noise_threshold: Tensor  # (band,)
    channel_innovation: Tensor  # (term,)
    channel_threshold: Tensor
    residual_gamma: Tensor  # (band,): of mean one, and of the shape (3 + 1) / 2 that the noise's Student-t prior needs
    trend_innovation: Tensor  # (term,): normal, and scaled for `TREND_OVERRELAXATION`
    log_leakage: Tensor  # a draw from its prior


def sample_frame_variates(
    proposal: Proposal, source_prior: Tensor, sweep_count: int, randomness: Randomness
) -> list[FrameVariates]:
    """Draw independent proposals for each of `sweep_count` sweeps.

    Args:
        proposal: The tables from which frame states are drawn.
        source_prior: (batch, chain, candidate): given each chain's speaker, which must not change during these sweeps.
        sweep_count: The number of sweeps.
        randomness: The source of random numbers.
    """
    batch_size, chain_count, _ = source_prior.shape
    frame_count = proposal.log_evidence.shape[1]
    uniform = randomness.uniform(batch_size, sweep_count * chain_count, UNIFORMS_PER_FRAME_UPDATE, frame_count)
    states = proposal.sample_mixture(source_prior.repeat(1, sweep_count, 1), uniform[:, :, 1:])
    threshold = uniform[:, :, 0].log().sub_(states.log_importance_weight)
    chunks = zip(*[field.chunk(sweep_count, 1) for field in (threshold, *states)])
    return [FrameVariates(FrameStates(*fields), sweep_threshold) for sweep_threshold, *fields in chunks]


def propose_alternatives(
    proposal: Proposal, source_prior: Tensor, current: FrameStates, uniform: Tensor
) -> FrameVariates:
    """Propose states that differ from `current`, given `uniform` (batch, chain, UNIFORMS_PER_FRAME_UPDATE, frame)."""
    states, log_correction = proposal.sample_alternatives(source_prior, current, uniform[:, :, 1:])
    return FrameVariates(states, uniform[:, :, 0].log().sub_(states.log_importance_weight).sub_(log_correction))


def sample_variates(
    prior: Prior, batch_size: int, chain_count: int, sweep_count: int, randomness: Randomness
) -> list[Variates]:
    """Draw the variates of each of `sweep_count` sweeps, in one call of `randomness`."""
    channel_term_count, band_count = prior.channel_basis.shape
    sizes = (2 * band_count, band_count, 2 * channel_term_count, 1, 2 * band_count, len(prior.trend_basis) + 1)
    uniforms = randomness.uniform(batch_size, sweep_count * chain_count, sum(sizes)).split(sizes, 2)
    noise_pairs, noise_uniform, channel_pairs, channel_uniform, gamma_pairs, normal_uniform = uniforms
    noise_innovation, noise_log_base = NOISE_STEP.transform_uniforms(noise_pairs)
    channel_innovation, channel_log_base = CHANNEL_STEP.transform_uniforms(channel_pairs)
    normal = torch.special.ndtri(normal_uniform)
    variates = Variates(
        noise_innovation=noise_innovation,
        noise_threshold=noise_uniform.log().add_(noise_log_base, alpha=NOISE_STEP.exponent),
        channel_innovation=channel_innovation,
        channel_threshold=channel_uniform[..., 0].log().add_(channel_log_base.sum(2), alpha=CHANNEL_STEP.exponent),
        residual_gamma=(gamma_pairs[..., :band_count] * gamma_pairs[..., band_count:]).log_().mul_(-0.5),
        trend_innovation=_TREND_INNOVATION_SCALE * normal[..., :-1],
        log_leakage=prior.log_leakage_mean + prior.log_leakage_std * normal[..., -1],
    )
    return [Variates(*fields) for fields in zip(*[field.chunk(sweep_count, 1) for field in variates])]
