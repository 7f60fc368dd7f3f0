"""`sampler=paper`: Algorithm 1 as printed, run on each frame independently."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.config.samplers import Autoregressive, PaperGibbs
from speechmc.gibbs.autoregressive.baseline import compute_log_likelihood
from speechmc.gibbs.autoregressive.chains import AutoregressiveSampler, Estimate, ShortRun, normalize_power, stack_draws
from speechmc.gibbs.autoregressive.conditionals import ChainState, Conditionals
from speechmc.gibbs.autoregressive.kernel import AutoregressiveKernel, SweepInfo, select_frame
from speechmc.gibbs.autoregressive.source import transform_to_frames
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures
from speechmc.gibbs.protocol import Inference, Request
from speechmc.inference.acceleration import bind_step
from speechmc.inference.randomness import Randomness, sample_categorical

_INITIAL_PRECISION = 0.1  # section 5.1
_VOTE_PSEUDOCOUNT = 1e-3  # keeps the evidence of a speaker with no votes finite
_SWEEPS_PER_DRAW = 20  # a call to `Randomness` costs more than one sweep's numbers, so one call serves this many


class PaperVariates(NamedTuple):
    """The random numbers of one sweep, each (batch, chain, frame, ...)."""

    coefficient_normal: Tensor
    noise_gamma: Tensor
    innovation_gamma: Tensor
    component_uniform: Tensor
    speaker_uniform: Tensor


def make_initial_state(speaker: Tensor, order: int, dtype: torch.dtype) -> ChainState:
    """Return the initial values of section 5.1: z = [1, 0, 0, 0], a = 0 and both precisions 0.1.

    Args:
        speaker: (batch, chain, frame): the initial speaker indices.
        order: P, the number of AR coefficients.
        dtype: The type of the continuous fields.
    """
    precision = torch.full_like(speaker, _INITIAL_PRECISION, dtype=dtype)
    return ChainState(
        coefficients=precision.new_zeros(*speaker.shape, order),
        innovation_precision=precision,
        noise_precision=precision,
        speaker=speaker,
        component=torch.zeros_like(speaker),
    )


def run_sweep(model: Conditionals, variates: PaperVariates, state: ChainState) -> tuple[ChainState, Tensor]:
    """Run the six lines of Algorithm 1. Return the new state, and S as spectra (batch, chain, frame, 2, frequency).

    The source is the smoother's mean, not a draw, so the chain's stationary distribution is not the posterior.
    """
    source = model.sample_source(None, state)
    moments = model.compute_moments(source)
    state = model.sample_coefficients(variates.coefficient_normal, state, moments)
    state = model.sample_noise_precision(variates.noise_gamma, state, source)
    state = model.sample_innovation_precision(variates.innovation_gamma, state, moments)
    log_joint = model.mixtures.compute_log_joint(state.coefficients)
    component = sample_categorical(_select_row(log_joint, state.speaker), variates.component_uniform)  # equation 14
    speaker = sample_categorical(_select_row(log_joint.mT, component), variates.speaker_uniform)
    return state._replace(speaker=speaker, component=component), source


def _sample_variates(gamma_shapes: Tensor, order: int, sweep_count: int, randomness: Randomness) -> PaperVariates:
    """Return the random numbers (sweep, batch, chain, frame, ...), given `gamma_shapes` (batch, chain, frame, 2)."""
    batch_size, chain_count, frame_count, _ = gamma_shapes.shape
    shape = (batch_size, sweep_count, chain_count, frame_count)
    normal = randomness.normal(*shape, order)
    gammas = randomness.gamma(gamma_shapes[:, None].expand(*shape, 2)).unbind(-1)
    uniforms = randomness.uniform(*shape, 2).unbind(-1)
    return PaperVariates(*[field.transpose(0, 1).contiguous() for field in (normal, *gammas, *uniforms)])


def _count_votes(model: Conditionals, state: ChainState) -> Tensor:
    """Return the indicator (batch, chain, frame, speaker) of equation 15."""
    speakers = torch.arange(model.mixtures.speaker_count, device=state.speaker.device)
    return (state.speaker[..., None] == speakers).to(state.coefficients.dtype)


def _run_kernel_step(model: Conditionals, randomness: Randomness, state: ChainState) -> tuple[ChainState, SweepInfo]:
    gamma_shapes = model.compute_gamma_shapes(shared_noise=False).expand(*state.speaker.shape, 2)
    variates = _sample_variates(gamma_shapes, model.mixtures.order, 1, randomness)
    state, _ = run_sweep(model, PaperVariates(*[field[0] for field in variates]), state)
    return state, SweepInfo(_count_votes(model, state))


def _run_recorded_sweep(
    model: Conditionals, traced_frame_index: Tensor, variates: PaperVariates, state: ChainState
) -> tuple[ChainState, Tensor, Tensor, ChainState]:
    """Return the results of `run_sweep`, then the votes, and the state of the traced frame."""
    state, source = run_sweep(model, variates, state)
    return state, source, _count_votes(model, state), select_frame(state, traced_frame_index)


def _select_row(matrices: Tensor, row: Tensor) -> Tensor:
    """Return matrices[..., row, :] for `row` of shape (...), in fewer operations than `take_along_dim`."""
    index = row.view(*row.shape, 1, 1).expand(*row.shape, 1, matrices.shape[-1])
    return matrices.gather(-2, index).squeeze(-2)


class PaperKernel(AutoregressiveKernel):
    """Algorithm 1 on non-overlapping frames, each with its own noise precision. It does not preserve `log_density`."""

    overlap = False

    def init(self, randomness: Randomness) -> ChainState:
        """Return the initial values of section 5.1, which are the same for all chains. `randomness` is unused."""
        # The paper starts at the wrong speaker on purpose. The true one is unknown, so use the baseline's least likely.
        valid_mask = self.framing.valid_mask
        speaker = compute_log_likelihood(self.mixtures, self.framing).argmin(1)
        speaker = speaker[:, None, None].repeat(1, self.chain_count, valid_mask.shape[1])
        return make_initial_state(speaker, self.mixtures.order, valid_mask.dtype)

    def step(self, randomness: Randomness, state: ChainState) -> tuple[ChainState, SweepInfo]:
        """Run one sweep of Algorithm 1."""
        return self._sweep(randomness, state)

    def generate_variates(self, randomness: Randomness, sweep_count: int) -> Iterator[PaperVariates]:
        """Yield the random numbers of each of `sweep_count` sweeps."""
        gamma_shapes = self.conditionals.compute_gamma_shapes(shared_noise=False).expand(-1, self.chain_count, -1, -1)
        sample_variates = bind_step(_sample_variates, gamma_shapes, self.mixtures.order, call_count=1)
        for start in range(0, sweep_count, _SWEEPS_PER_DRAW):
            variates = sample_variates(min(_SWEEPS_PER_DRAW, sweep_count - start), randomness)
            yield from map(PaperVariates, *(field.unbind() for field in variates))

    @cached_property
    def _sweep(self) -> Callable[[Randomness, ChainState], tuple[ChainState, SweepInfo]]:
        return bind_step(_run_kernel_step, self.conditionals, call_count=1)


class PaperSampler(AutoregressiveSampler):
    """The engine's adapter of `PaperKernel`."""

    overlap = PaperKernel.overlap

    def build_kernel(self, request: Request) -> PaperKernel:
        """Return the kernel of the blocks in `request`."""
        return PaperKernel.from_audio(request.audio, self.mixtures, self.settings)

    @torch.inference_mode()  # the tensors of one utterance are so small that dispatch overhead dominates
    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Return the log vote counts of equation 15 as the evidence, and the source estimate of equation 13."""
        run, source = _average_sweeps(self.build_kernel(request), randomness, self.settings)
        return run.convert_to_inference(source if request.enhance else None)


def run_paper_sampler(
    waveforms: Tensor, mixtures: SpeakerMixtures, settings: PaperGibbs, randomness: Randomness
) -> Estimate:
    """Identify and enhance `waveforms` by Algorithm 1, with the estimates of equations 13 and 15.

    Args:
        waveforms: (batch, sample): noisy speech at any level, padded with zeros.
        mixtures: The speakers' priors, from `fit_speaker_mixtures`.
        settings: The frame length, the Gamma priors and the numbers of chains and sweeps.
        randomness: The source of random numbers.
    """
    audio, rms = normalize_power(waveforms)
    kernel = PaperKernel.from_audio(audio.to(mixtures.centre.dtype), mixtures, settings)
    run, source = _average_sweeps(kernel, randomness, settings)
    return run.convert_to_estimate(source * rms)


def _average_sweeps(kernel: PaperKernel, randomness: Randomness, settings: Autoregressive) -> tuple[ShortRun, Tensor]:
    """Run the sweeps of `settings`, and return the log vote counts and the source estimate (batch, sample)."""
    model = kernel.conditionals
    valid_mask = kernel.framing.valid_mask
    state = kernel.init(randomness)
    frame_votes = valid_mask.new_zeros(*state.speaker.shape, kernel.mixtures.speaker_count)
    source_sum = torch.zeros_like(model.observed).repeat(1, kernel.chain_count, 1, 1, 1)
    traced_states = []
    sweep_count = settings.warmup_count + settings.sweep_count
    sweep = bind_step(_run_recorded_sweep, model, kernel.traced_frame_index, call_count=sweep_count)
    for sweep_index, variates in enumerate(kernel.generate_variates(randomness, sweep_count)):
        state, source, sweep_votes, traced_state = sweep(variates, state)
        if sweep_index >= settings.warmup_count:
            frame_votes += sweep_votes
            source_sum += source
            traced_states.append(traced_state)

    votes = (frame_votes.sum(1) * valid_mask[..., None]).sum(1)  # equation 15, over all frames
    source_mean = source_sum.mean(1) / settings.sweep_count  # equation 13
    residual_power = model.basis.compute_energy(model.observed[:, 0] - source_mean) / model.frame_length
    run = ShortRun(
        evidence=(votes + _VOTE_PSEUDOCOUNT).log(),
        noise_variance=(residual_power * valid_mask).sum(1) / valid_mask.sum(1).clamp_min(1),
        draws=stack_draws(traced_states),
    )
    return run, kernel.framing.synthesize_waveform(transform_to_frames(source_mean))
