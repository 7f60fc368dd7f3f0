"""`sampler=ar`: identification and enhancement from a short run of `ExactKernel`."""

import torch
from torch import Tensor

from speechmc.config.samplers import Autoregressive
from speechmc.gibbs.autoregressive.chains import AutoregressiveSampler, Estimate, ShortRun, normalize_power, stack_draws
from speechmc.gibbs.autoregressive.conditionals import ChainState, Conditionals
from speechmc.gibbs.autoregressive.exact_kernel import (
    ExactKernel,
    detect_speech_frames,
    run_exact_sweep,
    run_fixed_speaker_sweep,
)
from speechmc.gibbs.autoregressive.kernel import select_frame
from speechmc.gibbs.autoregressive.source import transform_to_frames
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures
from speechmc.gibbs.protocol import Inference, Request
from speechmc.inference.acceleration import bind_step
from speechmc.inference.randomness import Randomness

_ENHANCEMENT_BURN_IN = 3  # sweeps after the speaker is fixed, before the first state that is used
_MIN_DRAWS_FOR_JUMPS = 1024  # over all chains; a shorter run does not repay the set-up of the jumps


class ExactSampler(AutoregressiveSampler):
    """The engine's adapter of `ExactKernel`."""

    overlap = ExactKernel.overlap
    draws_waveforms = True

    def build_kernel(self, request: Request) -> ExactKernel:
        """Return the kernel of the blocks in `request`. It has jumps, unless the settings fix a short run."""
        settings = self.settings
        kernel = ExactKernel.from_audio(request.audio, self.mixtures, settings)
        runs_to_target = settings.sweeps is None or settings.target_rhat or settings.target_ess
        is_long_run = runs_to_target or settings.chains * settings.sweep_count >= _MIN_DRAWS_FOR_JUMPS
        return kernel.add_jumps() if is_long_run else kernel

    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Score the speakers, then enhance with the MAP speaker fixed if `request.enhance`.

        The sweeps have no jumps, whose set-up would cost several times this short run.
        """
        kernel = ExactKernel.from_audio(request.audio, self.mixtures, self.settings)
        run, state = _score_speakers(kernel, randomness, self.settings)
        if not request.enhance:
            return run.convert_to_inference(None)
        map_speaker = (run.evidence + request.log_prior[:, :-1]).argmax(1)
        speech, samples = _sample_sources(kernel, randomness, self.settings, state, map_speaker, request.samples)
        return run.convert_to_inference(speech, samples)


def run_exact_sampler(
    waveforms: Tensor, mixtures: SpeakerMixtures, settings: Autoregressive, randomness: Randomness
) -> Estimate:
    """Identify `waveforms` with the exact sampler, then enhance them with the most probable speaker fixed.

    Args:
        waveforms: (batch, sample): noisy speech at any level, padded with zeros.
        mixtures: The speakers' priors, from `fit_speaker_mixtures`.
        settings: The frame length, the Gamma priors and the numbers of chains and sweeps.
        randomness: The source of random numbers.
    """
    audio, rms = normalize_power(waveforms)
    kernel = ExactKernel.from_audio(audio.to(mixtures.centre.dtype), mixtures, settings)
    run, state = _score_speakers(kernel, randomness, settings)
    source, _ = _sample_sources(kernel, randomness, settings, state, run.evidence.argmax(1), draw_count=0)
    return run.convert_to_estimate(source * rms)


def _score_speakers(
    kernel: ExactKernel, randomness: Randomness, settings: Autoregressive
) -> tuple[ShortRun, ChainState]:
    """Return the log product of the speech frames' speaker posteriors, and the final state."""
    speaker_count = kernel.mixtures.speaker_count
    valid_mask = kernel.framing.valid_mask
    frame_posterior = valid_mask.new_zeros(*valid_mask.shape, speaker_count)
    traced_states = []
    sweep_count = settings.warmup_count + settings.sweep_count
    sweep = bind_step(_run_scoring_sweep, kernel.conditionals, kernel.traced_frame_index, call_count=sweep_count)
    state = kernel.init(randomness)
    for sweep_index in range(sweep_count):
        state, speaker_probability, traced_state = sweep(randomness, state)
        if sweep_index >= settings.warmup_count:
            frame_posterior.add_(speaker_probability, alpha=1 / settings.sweep_count)
            traced_states.append(traced_state)

    noise_variance = torch.stack([traced.noise_precision for traced in traced_states]).reciprocal().mean((0, 2))
    speech_mask = detect_speech_frames(kernel.framing, noise_variance)
    # A short chain cannot resolve a small probability, so each posterior is mixed with the uniform distribution.
    log_posterior = (frame_posterior + 1 / speaker_count).log()
    evidence = (log_posterior * speech_mask[..., None]).sum(1) / 2  # each sample lies in two frames
    return ShortRun(evidence, noise_variance, stack_draws(traced_states)), state


def _run_scoring_sweep(
    model: Conditionals, traced_frame_index: Tensor, randomness: Randomness, state: ChainState
) -> tuple[ChainState, Tensor, ChainState]:
    """Return the next state, the chains' mean speaker probabilities (batch, frame, speaker), and the traced frame."""
    state, info = run_exact_sweep(model, None, 0, randomness, state)
    return state, info.speaker_probability.mean(1), select_frame(state, traced_frame_index)


def _sample_sources(
    kernel: ExactKernel,
    randomness: Randomness,
    settings: Autoregressive,
    state: ChainState,
    speaker: Tensor,
    draw_count: int,
) -> tuple[Tensor, Tensor]:
    """Continue the chains from `state` with `speaker` (batch,) fixed.

    Returns:
        The estimate of equation 13 (batch, sample), Rao-Blackwellized by averaging conditional means, and
        `draw_count` draws (batch, draw, sample), distributed evenly over the sweeps.
    """
    model = kernel.conditionals
    sweep_count = settings.sweep_count // 2
    mean = torch.zeros_like(model.observed[:, 0])
    draws = []
    draw_randomness = randomness.fork()  # so that the mean does not depend on `draw_count`
    sweep = bind_step(run_fixed_speaker_sweep, model, speaker, call_count=_ENHANCEMENT_BURN_IN + sweep_count)
    for _ in range(_ENHANCEMENT_BURN_IN):
        state, _ = sweep(randomness, state)
    for sweep_index in range(sweep_count):
        if sweep_index < draw_count:
            posterior = model.compute_source_posterior(state)
            for draw_index in range(sweep_index, draw_count, sweep_count):
                normal = draw_randomness.normal(*state.speaker.shape, model.basis.normal_count)
                draws.append(posterior.compute_spectrum(model.basis, normal)[:, draw_index % kernel.chain_count, None])
        state, source_mean = sweep(randomness, state)
        mean.add_(source_mean, alpha=1 / sweep_count)
    frames = transform_to_frames(torch.cat([mean[:, None], *draws], 1))
    speech = kernel.framing.synthesize_waveform(frames[:, 0])
    deviations = kernel.framing.synthesize_waveform(frames[:, 1:] - frames[:, :1], independent=True)
    return speech, speech[:, None] + deviations
