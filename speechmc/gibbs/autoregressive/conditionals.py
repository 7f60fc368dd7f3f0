"""The full conditionals of section 4. Each (batch, chain, frame) element is updated in parallel."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.gibbs.autoregressive.marginal import compute_log_marginal
from speechmc.gibbs.autoregressive.source import FourierBasis, SourcePosterior, compute_source_posterior
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures
from speechmc.inference.randomness import sample_gaussian

_MIN_PRECISION = 1e-10


class ChainState(NamedTuple):
    """The paper's Theta without the source S, which each sweep computes first."""

    coefficients: Tensor  # a: (batch, chain, frame, order)
    innovation_precision: Tensor  # tau_epsilon: (batch, chain, frame)
    noise_precision: Tensor  # tau_eta: (batch, chain, frame), or (batch, chain, 1) if the frames share it
    speaker: Tensor  # l: (batch, chain, frame)
    component: Tensor  # the index of the nonzero element of z: (batch, chain, frame)


class GammaPrior(NamedTuple):
    """The conjugate prior of a Gaussian precision."""

    shape: float
    rate: float

    def compute_log_density(self, precision: Tensor) -> Tensor:
        """Return the log density of each element of `precision`."""
        log_normalizer = self.shape * math.log(self.rate) - math.lgamma(self.shape)
        return (self.shape - 1) * precision.log() - self.rate * precision + log_normalizer

    def sample_posterior(self, gamma: Tensor, energy: Tensor) -> Tensor:
        """Return the precision of Gaussian terms with sum of squares `energy`, from a unit-rate `gamma` variate."""
        return (gamma / (self.rate + energy / 2)).clamp_min(_MIN_PRECISION)


class Conditionals(NamedTuple):
    """The observations and priors of equation 11.

    In the methods, `source` is S as spectra (batch, chain, frame, 2, frequency), and `moments` is its
    `compute_moments`. Each method that samples a field of `state` takes its random numbers as a tensor, and returns
    the updated state.
    """

    observed: Tensor  # X, as spectra: (batch, 1, frame, 2, frequency)
    valid_mask: Tensor  # (batch, 1, frame): zero for padding frames
    basis: FourierBasis
    mixtures: SpeakerMixtures
    noise_prior: GammaPrior
    innovation_prior: GammaPrior

    @property
    def frame_length(self) -> int:
        """N, in samples."""
        return self.basis.frame_length

    def compute_source_posterior(self, state: ChainState) -> SourcePosterior:
        """Return the full conditional of S."""
        return compute_source_posterior(
            self.basis, self.observed, state.coefficients, state.innovation_precision, state.noise_precision
        )

    def sample_source(self, normal: Tensor | None, state: ChainState) -> Tensor:
        """Return a draw of S as spectra from `normal` (..., `basis.normal_count`), or the smoother's mean if None."""
        return self.compute_source_posterior(state).compute_spectrum(self.basis, normal)

    def compute_log_density(self, state: ChainState) -> Tensor:
        """Return the logarithm (batch, chain) of equation 11 over the valid frames, with S integrated out."""
        label = self.mixtures.get_label(state.speaker, state.component)
        frame_terms = compute_log_marginal(self.basis, self.compute_source_posterior(state))
        frame_terms += self.mixtures.compute_label_log_joint(state.coefficients, label)
        frame_terms += self.innovation_prior.compute_log_density(state.innovation_precision)
        return self.sum_frame_terms(frame_terms, state)

    def sum_frame_terms(self, frame_terms: Tensor, state: ChainState) -> Tensor:
        """Add the log densities `frame_terms` (batch, chain, frame) of the valid frames to the log prior of tau_eta."""
        noise_terms = self.noise_prior.compute_log_density(state.noise_precision)
        is_valid = self.valid_mask > 0
        if state.noise_precision.shape[-1] > 1:
            noise_terms = torch.where(is_valid, noise_terms, 0)
        return torch.where(is_valid, frame_terms, 0).sum(-1) + noise_terms.sum(-1)

    def compute_gamma_shapes(self, *, shared_noise: bool) -> Tensor:
        """Return the posterior shapes a* (batch, 1, frame, 2) of tau_eta and tau_epsilon, which no state changes."""
        frame_counts = torch.ones_like(self.valid_mask)
        noise_frame_counts = frame_counts * self.valid_mask.sum(-1, keepdim=True) if shared_noise else frame_counts
        noise_shape = self.noise_prior.shape + noise_frame_counts * self.frame_length / 2
        innovation_shape = self.innovation_prior.shape + frame_counts * (self.frame_length - self.mixtures.order) / 2
        return torch.stack([noise_shape, innovation_shape], -1)

    def compute_moments(self, source: Tensor) -> Tensor:
        """Return the sum over n >= P of s[n - i] s[n - j], as (batch, chain, frame, P + 1, P + 1) in float64.

        This is the circular autocorrelation minus the P terms that wrap around. Along a diagonal of the result, those
        terms are a sliding window over the lagged products of the samples around the frame's boundary.
        """
        source = source.double()
        order = self.mixtures.order
        real, imaginary = source.unbind(-2)
        autocorrelation = real.square().addcmul_(imaginary, imaginary) @ self.basis.cosine
        boundary_samples = F.pad(source.flatten(-2) @ self.basis.inverse, (1, order))
        lagged = boundary_samples.unfold(-1, order + 1, 1)  # (..., sample, lag)
        cumulative = (lagged * lagged[..., :1]).cumsum(-2)
        diagonals = (cumulative[..., : order + 1, :] - cumulative[..., order:, :]).add_(autocorrelation[..., None, :])
        elements = diagonals.flatten(-2)
        return elements.gather(-1, self.basis.diagonal_index.expand_as(elements)).view_as(diagonals)

    def sample_coefficients(self, normal: Tensor, state: ChainState, moments: Tensor) -> ChainState:
        """Sample a ~ N(mu*, Sigma*). A frame whose Cholesky factorization fails keeps its previous value."""
        mixtures = self.mixtures
        label = mixtures.get_label(state.speaker, state.component)
        innovation_precision = state.innovation_precision[..., None]
        precision = mixtures.gather_precision(label)
        precision.addcmul_(moments[..., 1:, 1:], innovation_precision[..., None].double())
        shift = F.embedding(label, mixtures.shift) + innovation_precision * moments[..., 0, 1:]

        previous = state.coefficients
        draw, is_solved = sample_gaussian(precision, shift, normal)
        return state._replace(coefficients=torch.where(is_solved[..., None], draw.to(previous.dtype), previous))

    def sample_noise_precision(self, gamma: Tensor, state: ChainState, source: Tensor) -> ChainState:
        """Sample tau_eta ~ Gam(a*, b*), per frame or from all the valid frames that share it."""
        energy = self.basis.compute_energy(self.observed - source)
        if state.noise_precision.shape[-1] == 1:
            energy = (energy * self.valid_mask).sum(-1, keepdim=True)
            gamma = gamma[..., :1]
        return state._replace(noise_precision=self.noise_prior.sample_posterior(gamma, energy))

    def sample_innovation_precision(self, gamma: Tensor, state: ChainState, moments: Tensor) -> ChainState:
        """Sample tau_epsilon ~ Gam(a*, b*) from the N - P innovations."""
        whitening_filter = F.pad(-state.coefficients, (1, 0), value=1.0).double()
        filtered_moments = (moments * whitening_filter[..., None, :]).sum(-1)
        energy = (filtered_moments * whitening_filter).sum(-1).clamp_min(0).to(state.coefficients.dtype)
        return state._replace(innovation_precision=self.innovation_prior.sample_posterior(gamma, energy))
