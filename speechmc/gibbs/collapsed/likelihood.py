"""The change in log-likelihood under a proposal, computed in the fewest passes over frames and bands.

A chain caches `precision` = weight / V, as (batch, chain, frame, band). Every proposal is evaluated from the ratio of
the new V to the old, so no other tensor of that size is stored.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.model import Frames

FRAMES_PER_LOGARITHM = 4  # a logarithm costs as much as four products, so ratios are multiplied first
MAX_LOG_STEP = 4.0  # in log power; FRAMES_PER_LOGARITHM ratios of this size multiply without overflow


class FrameSums(NamedTuple):
    """Sums over frames, each (batch, chain, band)."""

    ratio: Tensor  # of P / V
    derivative: Tensor  # of the derivative of P / V + log V with respect to V


class Likelihood(NamedTuple):
    """`Frames` and the constants derived from them, with axes that broadcast over chains."""

    power: Tensor  # (batch, 1, frame, band)
    weight: Tensor  # (batch, 1, frame, 1)
    missing_weight: Tensor  # (batch, 1, frame, 1): one minus `weight`
    frame_count: Tensor  # (batch, 1, 1): the sum of `weight`
    missing_count: Tensor  # (batch, 1, 1): the sum of `missing_weight`
    shape: Tensor  # (batch, 1, band)
    one: Tensor  # (batch, 1, 1, 1)

    @classmethod
    def from_frames(cls, frames: Frames) -> "Likelihood":
        """Return the likelihood of `frames`."""
        weight = frames.weight[:, None, :, None]
        one = weight.new_ones(len(weight), 1, 1, 1)
        missing_weight = one - weight
        return cls(
            power=frames.power[:, None],
            weight=weight,
            missing_weight=missing_weight,
            frame_count=weight.sum(2),
            missing_count=missing_weight.sum(2),
            shape=frames.shape[:, None],
            one=one,
        )

    def compute_sums(self, precision: Tensor) -> FrameSums:
        """Compute the sums for `precision` (batch, chain, frame, band)."""
        ratio = precision * self.power
        ratio_sum = ratio.sum(2)
        derivative = torch.addcmul(precision, ratio, precision, value=-1, out=ratio)
        return FrameSums(ratio_sum, derivative.sum(2))

    def compute_noise_descent(self, sums: FrameSums, noise: Tensor) -> Tensor:
        """Return minus the gradient of the log-likelihood in the log of `noise` (batch, chain, band)."""
        return (noise * sums.derivative).mul_(self.shape)

    def compute_speech_gradient(self, sums: FrameSums, noise: Tensor) -> Tensor:
        """Return the gradient of the log-likelihood in the log speech power, given `noise` (batch, chain, band)."""
        return (sums.ratio - self.frame_count).addcmul_(noise, sums.derivative).mul_(self.shape)

    def evaluate_variance(self, variance: Tensor) -> Tensor:
        """Return each frame's log-likelihood (batch, hypothesis, frame) for V (batch, hypothesis, frame, band)."""
        loss = variance.log().addcdiv_(self.power, variance)
        return self._sum_over_bands(loss).mul_(self.weight.squeeze(3)).neg_()

    def replace_variance(self, precision: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate a new `variance`, which is overwritten, against `precision`. Both are (batch, chain, frame, band).

        Returns:
            The new precision, and each frame's change in log-likelihood (batch, chain, frame).
        """
        loss = torch.addcmul(self.missing_weight, variance, precision).log_()
        new_precision = torch.div(self.weight, variance, out=variance)
        loss.addcmul_(new_precision - precision, self.power)
        return new_precision, self._sum_over_bands(loss).neg_()

    def shift_noise(self, precision: Tensor, sums: FrameSums, noise_delta: Tensor) -> tuple[Tensor, FrameSums, Tensor]:
        """Evaluate an addition to the noise power.

        Args:
            precision: (batch, chain, frame, band): the current precision.
            sums: The sums for `precision`.
            noise_delta: (batch, chain, band). Rounding errors grow as the noise falls, so callers reject large steps.

        Returns:
            The new precision, its sums, and each band's change in log-likelihood (batch, chain, band).
        """
        variance_ratio = torch.addcmul(self.one, precision, noise_delta.unsqueeze(2))
        new_precision, new_sums, unit_delta = self._rescale_variance(precision, sums, variance_ratio)
        return new_precision, new_sums, unit_delta.mul_(self.shape)

    def rescale_speech(
        self, precision: Tensor, sums: FrameSums, noise: Tensor, log_step: Tensor
    ) -> tuple[Tensor, FrameSums, Tensor]:
        """Evaluate an addition to the log speech power.

        Args:
            precision: (batch, chain, frame, band): the current precision.
            sums: The sums for `precision`.
            noise: (batch, chain, band): the noise power.
            log_step: (batch, chain, band), at most `MAX_LOG_STEP` in magnitude.

        Returns:
            The new precision, its sums, and the change in log-likelihood (batch, chain), summed over bands.
        """
        factor = log_step.exp()
        noise_term = torch.addcmul(noise, noise, factor, value=-1)
        variance_ratio = torch.addcmul(factor.unsqueeze(2), precision, noise_term.unsqueeze(2))
        new_precision, new_sums, unit_delta = self._rescale_variance(precision, sums, variance_ratio)
        unit_delta.addcmul_(log_step, self.missing_count)  # missing frames were counted with the ratio `factor`
        return new_precision, new_sums, unit_delta.mul_(self.shape).sum(2)

    def _rescale_variance(
        self, precision: Tensor, sums: FrameSums, variance_ratio: Tensor
    ) -> tuple[Tensor, FrameSums, Tensor]:
        """Evaluate the `variance_ratio` of the new V to the old, whose memory is reused for the new precision.

        The last result is each band's change in log-likelihood at a shape of one.
        """
        batch_size, chain_count, frame_count, band_count = variance_ratio.shape
        factor_count = math.gcd(frame_count, FRAMES_PER_LOGARITHM)
        products = variance_ratio.view(batch_size, chain_count, factor_count, -1, band_count).prod(2)
        log_ratio_sum = products.log_().sum(2)
        new_precision = torch.div(precision, variance_ratio, out=variance_ratio)
        new_sums = self.compute_sums(new_precision)
        return new_precision, new_sums, (sums.ratio - new_sums.ratio).sub_(log_ratio_sum)

    def _sum_over_bands(self, loss: Tensor) -> Tensor:
        """Weight `loss` (batch, hypothesis, frame, band) by each band's shape, and sum over bands."""
        return torch.bmm(self.shape, loss.flatten(1, 2).mT).view(loss.shape[:-1])
