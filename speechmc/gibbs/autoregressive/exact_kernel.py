"""The Markov kernel of `sampler=ar`, which leaves the posterior of the paper's frame model invariant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from speechmc.dsp.lpc import compute_lpc
from speechmc.gibbs.autoregressive.conditionals import ChainState, Conditionals
from speechmc.gibbs.autoregressive.framing import Framing
from speechmc.gibbs.autoregressive.jumps import run_jumps, sample_jump_variates
from speechmc.gibbs.autoregressive.kernel import AutoregressiveKernel, SweepInfo
from speechmc.gibbs.autoregressive.laplace import LaplaceFits, fit_laplace
from speechmc.inference.acceleration import bind_step
from speechmc.inference.memory import index_fields
from speechmc.inference.randomness import Randomness, invert_cdf
from speechmc.inference.streams import RowRandomness

_MIN_SPEECH_POWER = 0.05  # above the noise, relative to the mean power; frames with less are non-speech
_MIN_LOG_RATIO = -60  # floor on a label's log probability relative to the most probable label's
_PILOT_SWEEPS = 64  # of the run that estimates the noise for the jumps' proposals
_JUMP_COUNT = 2  # proposals per frame and sweep; more add less to the ESS than to the time
_CANDIDATE_COUNT = 192  # labels per frame; at 0 dB, fewer leave out modes that only the Gibbs sweep then reaches

# The initial state.
_NOISE_QUANTILE = 0.2  # of the mean power spectrum over frequency: the noise estimate
_NOISE_LOG_STD = 0.3  # dispersion of the chains' noise variances about that estimate
_INNOVATION_SPEECH_FRACTION = 0.1  # the innovation variance is this fraction of the frame's speech power,
_INNOVATION_NOISE_FRACTION = 0.05  # plus this fraction of the noise variance
_HANN_MEAN_POWER = 3 / 8


class GibbsVariates(NamedTuple):
    """The random numbers of one Gibbs sweep, each (batch, chain, frame, ...)."""

    source_normal: Tensor
    coefficient_normal: Tensor
    noise_gamma: Tensor
    innovation_gamma: Tensor
    label_uniform: Tensor


def run_exact_sweep(
    model: Conditionals, fits: LaplaceFits | None, jump_count: int, randomness: Randomness, state: ChainState
) -> tuple[ChainState, SweepInfo]:
    """Sample every variable from its full conditional, and then propose `jump_count` jumps if there are `fits`.

    The speaker and the component are sampled jointly: component m of one speaker is unrelated to component m of
    another, so conditioning on m would prevent mixing.
    """
    variates = _sample_gibbs_variates(model, randomness, state)
    source = model.sample_source(variates.source_normal, state)
    state = _sample_parameters(model, variates, state, source)

    component_count = model.mixtures.component_count
    label_cdf = _compute_cdf(model.mixtures.compute_log_joint(state.coefficients).flatten(-2))
    label = invert_cdf(label_cdf, variates.label_uniform[..., None])[..., 0]
    speaker_cdf = label_cdf[..., component_count - 1 :: component_count] / label_cdf[..., -1:]
    speaker_probability = speaker_cdf.diff(prepend=torch.zeros_like(speaker_cdf[..., :1]))
    state = state._replace(speaker=label // component_count, component=label % component_count)
    if fits is None:
        return state, SweepInfo(speaker_probability)
    state, jump_info = run_jumps(model, fits, sample_jump_variates(randomness, state, jump_count), state)
    return state, SweepInfo(speaker_probability, jump_info)


def run_fixed_speaker_sweep(
    model: Conditionals, speaker: Tensor, randomness: Randomness, state: ChainState
) -> tuple[ChainState, Tensor]:
    """Run a Gibbs sweep in which every frame has the `speaker` (batch,), and only its component is sampled.

    Returns:
        The new state, and the conditional mean of the source given `state`, averaged over the chains, as spectra
        (batch, frame, 2, frequency).
    """
    variates = _sample_gibbs_variates(model, randomness, state)
    posterior = model.compute_source_posterior(state)
    source_mean = posterior.compute_spectrum(model.basis, None).mean(1)
    state = _sample_parameters(model, variates, state, posterior.compute_spectrum(model.basis, variates.source_normal))

    component_cdf = _compute_cdf(model.mixtures.compute_component_log_joint(state.coefficients, speaker))
    component = invert_cdf(component_cdf, variates.label_uniform[..., None])[..., 0]
    return state._replace(speaker=speaker[:, None, None].expand_as(component), component=component), source_mean


def _sample_gibbs_variates(model: Conditionals, randomness: Randomness, state: ChainState) -> GibbsVariates:
    shape = state.speaker.shape
    normal_counts = (model.basis.normal_count, model.mixtures.order)
    normals = randomness.normal(*shape, sum(normal_counts)).split_with_sizes(normal_counts, -1)
    gammas = randomness.gamma(model.compute_gamma_shapes(shared_noise=True).expand(*shape, 2)).unbind(-1)
    return GibbsVariates(normals[0], normals[1], gammas[0], gammas[1], randomness.uniform(*shape))


def _sample_parameters(model: Conditionals, variates: GibbsVariates, state: ChainState, source: Tensor) -> ChainState:
    """Sample a, tau_eta and tau_epsilon, given a draw of the `source`."""
    moments = model.compute_moments(source)
    state = model.sample_coefficients(variates.coefficient_normal, state, moments)
    state = model.sample_noise_precision(variates.noise_gamma, state, source)
    return model.sample_innovation_precision(variates.innovation_gamma, state, moments)


def _compute_cdf(log_weights: Tensor) -> Tensor:
    """Return the unnormalized cumulative distribution over the last axis of `log_weights`."""
    return (log_weights - log_weights.amax(-1, keepdim=True)).clamp_min_(_MIN_LOG_RATIO).exp_().cumsum_(-1)


@dataclass(frozen=True)
class ExactKernel(AutoregressiveKernel):
    """Samples the source too, on half-overlapping frames that share one noise precision.

    A step is one Gibbs sweep. After `add_jumps`, Metropolis-Hastings jumps follow it.
    """

    overlap = True

    fits: LaplaceFits | None = None  # the jumps' proposals; after replacing `mixtures`, call `add_jumps` again
    jump_count: int = 0

    def add_jumps(self, jump_count: int = _JUMP_COUNT, candidate_count: int = _CANDIDATE_COUNT) -> Self:
        """Return this kernel with jumps between modes. The result depends on the audio and the priors alone.

        Args:
            jump_count: The number of proposals per frame and sweep.
            candidate_count: The number of labels per frame to fit. Set-up time and memory are proportional to it.
        """
        if min(jump_count, candidate_count) < 1:
            raise ValueError(f"jump_count and candidate_count must be positive, got {jump_count} and {candidate_count}")
        frames = self.framing.frames
        randomness = RowRandomness(0, frames.new_zeros(len(frames), dtype=torch.int32), frames.dtype)
        state = replace(self, chain_count=1).init(randomness)
        sweep = bind_step(run_exact_sweep, self.conditionals, None, 0, call_count=_PILOT_SWEEPS)
        for _ in range(_PILOT_SWEEPS):
            state, _ = sweep(randomness, state)
        fits = fit_laplace(self.conditionals, state.noise_precision.flatten(), candidate_count)
        return replace(self, fits=fits, jump_count=jump_count)

    @cached_property
    def voting_mask(self) -> Tensor:
        """(batch, frame): the speech frames, by the initial estimate of the noise."""
        return detect_speech_frames(self.framing, _estimate_noise_variance(self.framing))

    def init(self, randomness: Randomness) -> ChainState:
        """Start from the LPC of the noisy frames, with the chains' noise variances dispersed about an estimate."""
        frames = self.framing.frames
        coefficients = compute_lpc(frames, self.mixtures.order)[:, None].repeat(1, self.chain_count, 1, 1)

        dispersion = (_NOISE_LOG_STD * randomness.normal(len(frames), self.chain_count, 1)).exp()
        noise_variance = _estimate_noise_variance(self.framing)[:, None, None] * dispersion
        speech_power = (frames.square().mean(-1)[:, None] - noise_variance).clamp_min(0)
        innovation_variance = _INNOVATION_SPEECH_FRACTION * speech_power + _INNOVATION_NOISE_FRACTION * noise_variance

        label = randomness.categorical(self.mixtures.compute_log_joint(coefficients).flatten(-2))
        return ChainState(
            coefficients=coefficients,
            innovation_precision=1 / innovation_variance,
            noise_precision=1 / noise_variance,
            speaker=label // self.mixtures.component_count,
            component=label % self.mixtures.component_count,
        )

    def step(self, randomness: Randomness, state: ChainState) -> tuple[ChainState, SweepInfo]:
        """Run one Gibbs sweep, then the jumps, if any."""
        return self._sweep(randomness, state)

    def extract_draws(self, state: ChainState, info: SweepInfo) -> dict[str, Tensor]:
        """Also record the fraction of the valid frames that jumped."""
        draws = super().extract_draws(state, info)
        if info.jumps is not None:
            valid_mask = self.conditionals.valid_mask
            draws["acceptance_jump"] = (valid_mask * info.jumps.has_jumped).sum(-1) / valid_mask.sum(-1).clamp_min(1)
        return draws

    def select_rows(self, indices: Tensor) -> Self:
        """Return the kernel of the recordings `indices` (row,)."""
        return replace(super().select_rows(indices), fits=self.fits and index_fields(self.fits, indices))

    @cached_property
    def _sweep(self) -> Callable[[Randomness, ChainState], tuple[ChainState, SweepInfo]]:
        return bind_step(run_exact_sweep, self.conditionals, self.fits, self.jump_count, call_count=1)


def detect_speech_frames(framing: Framing, noise_variance: Tensor) -> Tensor:
    """Return a mask (batch, frame) of the valid frames whose power exceeds `noise_variance` (batch,) by a margin."""
    is_speech = framing.frames.square().mean(-1) - noise_variance[:, None] > _MIN_SPEECH_POWER
    return framing.valid_mask * is_speech


def _estimate_noise_variance(framing: Framing) -> Tensor:
    """Return the white-noise variance (batch,) implied by the weakest frequencies of the mean power spectrum."""
    frame_length = framing.frames.shape[-1]
    window = torch.hann_window(frame_length, dtype=framing.frames.dtype, device=framing.frames.device)
    power = torch.fft.rfft(framing.frames * window).abs().square()
    valid_count = framing.valid_mask.sum(1, keepdim=True).clamp_min(1)
    mean_power = (framing.valid_mask[:, None] @ power)[:, 0] / valid_count
    return mean_power.quantile(_NOISE_QUANTILE, dim=-1) / (_HANN_MEAN_POWER * frame_length) + 1e-6
