"""Seeded random sampling on one device, independent of torch's global random state."""

import math

import torch
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)
_MIN_UNIFORM = 2.0**-24  # the spacing of float32 uniforms
_GAMMA_PROPOSAL_COUNT = 5  # all are rejected with probability below 1e-6


class Randomness:
    """The source of every random number in a run. No method synchronizes with the host.

    Args:
        seed: The seed of the generator.
        device: The device of every sample.
        dtype: The floating-point type of every sample.
    """

    def __init__(self, seed: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.generator = self._make_generator(seed)
        self._seed = seed
        self._fork_count = 0

    def _make_generator(self, seed: int) -> torch.Generator | None:
        return torch.Generator(self.device).manual_seed(seed)

    def fork(self) -> "Randomness":
        """Return an independent source. Sampling from it does not advance this generator."""
        self._fork_count += 1
        return Randomness(hash((self._seed, self._fork_count)) % 2**32, self.device, self.dtype)

    def select_rows(self, indices: Tensor) -> "Randomness":
        """Return the source for the rows `indices` of a batch. This one is shared by all rows, so that is itself."""
        return self

    def uniform(self, *shape: int) -> Tensor:
        """Sample uniforms of `shape` on the open interval (0, 1), so that their logarithms are finite."""
        samples = torch.rand(shape, generator=self.generator, device=self.device, dtype=self.dtype)
        return samples.clamp_min_(_MIN_UNIFORM)

    def normal(self, *shape: int) -> Tensor:
        """Sample standard normal values of `shape`."""
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=self.dtype)

    def gumbel(self, *shape: int) -> Tensor:
        """Sample standard Gumbel values of `shape`."""
        return self.uniform(*shape).log_().neg_().log_().neg_()

    def gamma(self, concentration: Tensor) -> Tensor:
        """Sample a Gamma value with unit rate for each element of `concentration`.

        Uses the rejection method of Marsaglia and Tsang, with a fixed number of proposals.
        """
        # The method needs a concentration of at least 1: sample at concentration + 1, then scale by a uniform's power.
        scale = concentration[..., None] + 2 / 3
        uniform = self.uniform(*concentration.shape, 2 * _GAMMA_PROPOSAL_COUNT + 1)
        for_proposals, for_acceptance, for_power = uniform.split(_GAMMA_PROPOSAL_COUNT, -1)
        normal = (2 * for_proposals - 1).erfinv_().mul_(math.sqrt(2))
        proposals = (1 + normal * (9 * scale).rsqrt()).clamp_min_(1e-6) ** 3
        log_acceptance = normal.square() / 2 + scale * (1 - proposals + proposals.log())
        first_accepted_index = (for_acceptance.log() < log_acceptance).to(proposals.dtype).argmax(-1, keepdim=True)
        boosted = scale * proposals.gather(-1, first_accepted_index)
        return boosted[..., 0] * for_power[..., 0] ** (1 / concentration)

    def categorical(self, logits: Tensor) -> Tensor:
        """Sample indices (...) from the unnormalized log probabilities `logits` (..., category)."""
        return sample_categorical(logits, self.uniform(*logits.shape[:-1]))


def sample_categorical(logits: Tensor, uniform: Tensor) -> Tensor:
    """Sample indices (...) from `logits` (..., category) by inversion of `uniform`, which broadcasts to (...)."""
    return invert_cdf(logits.softmax(-1).cumsum(-1), uniform[..., None])[..., 0]


def sample_gaussian(precision: Tensor, shift: Tensor, normal: Tensor | float) -> tuple[Tensor, Tensor]:
    """Sample from N(precision^-1 shift, precision^-1).

    Args:
        precision: (..., dimension, dimension).
        shift: (..., dimension): the precision times the mean.
        normal: (..., dimension): standard normal values, or 0 to obtain the mean.

    Returns:
        The sample (..., dimension), and whether (...) `precision` is positive definite. If not, the sample is invalid.
    """
    cholesky_factor, error_code = torch.linalg.cholesky_ex(precision)
    whitened = torch.linalg.solve_triangular(cholesky_factor, shift[..., None], upper=False)[..., 0] + normal
    sample = torch.linalg.solve_triangular(cholesky_factor.mT, whitened[..., None], upper=True)[..., 0]
    return sample, error_code == 0


def invert_cdf(cumulative: Tensor, quantile: Tensor) -> Tensor:
    """Return the indices (..., sample) at `quantile` (..., sample), in (0, 1], of `cumulative` (..., category).

    `cumulative` need not be normalized. A category of zero mass is never selected.
    """
    index = torch.searchsorted(cumulative, (quantile * cumulative[..., -1:]).contiguous())
    return index.clamp_max_(cumulative.shape[-1] - 1)


def student_log_density(squared_norm: Tensor, freedom: float, dimension_count: int = 1) -> Tensor:
    """Return the unnormalized log density of standard Student-t vectors.

    Args:
        squared_norm: Of each vector; the result has its shape.
        freedom: The degrees of freedom.
        dimension_count: The dimension of each vector.
    """
    return -0.5 * (freedom + dimension_count) * (squared_norm / freedom).log1p()
