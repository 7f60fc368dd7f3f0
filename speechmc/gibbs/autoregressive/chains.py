"""The fixed-length runs of the two AR Gibbs samplers: their result, and their adapter to the engine."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.config.samplers import Autoregressive
from speechmc.gibbs.autoregressive import speakers
from speechmc.gibbs.autoregressive.conditionals import ChainState
from speechmc.gibbs.autoregressive.framing import Framing, split_into_frames
from speechmc.gibbs.autoregressive.kernel import convert_to_draws
from speechmc.gibbs.protocol import Capabilities, Inference
from speechmc.inference.memory import map_fields
from speechmc.library import Library

_MONITORED_DRAWS = ("noise_precision_db", "innovation_precision_db")  # in the short run of `infer`


class Estimate(NamedTuple):
    """The result of `run_paper_sampler` or `run_exact_sampler`."""

    speaker: Tensor  # (batch,): the index of the most probable speaker
    speaker_posterior: Tensor  # (batch, speaker), under a uniform prior
    source: Tensor  # (batch, sample): the clean speech, at the level of the input
    draws: dict[str, Tensor]  # of the loudest frame, each (batch, chain, sweep, ...), for audio of mean power one


class ShortRun(NamedTuple):
    """The averages over a fixed number of sweeps that identify the speaker."""

    evidence: Tensor  # (batch, speaker): log scores
    noise_variance: Tensor  # (batch,)
    draws: dict[str, Tensor]  # each (batch, chain, sweep, ...)

    def convert_to_estimate(self, source: Tensor) -> Estimate:
        """Return the result of a plain function, given the `source` (batch, sample)."""
        return Estimate(self.evidence.argmax(1), self.evidence.softmax(1), source, self.draws)

    def convert_to_inference(self, speech: Tensor | None, samples: Tensor | None = None) -> Inference:
        """Return the result of `infer`, given the waveforms that were requested."""
        speech_power = (1 - self.noise_variance).clamp_min(1e-3)
        return Inference(
            evidence=self.evidence,
            speech=speech,
            samples=samples,
            snr_db=10 * (speech_power / self.noise_variance.clamp_min(1e-9)).log10(),
            draws=self.draws,
            monitored=_MONITORED_DRAWS,
        )


class AutoregressiveSampler:
    """Loads the speaker mixtures from a library. Subclasses set `overlap`, and implement `build_kernel` and `infer`."""

    overlap: bool  # whether frames overlap by half
    draws_waveforms = False
    make_model_spec = staticmethod(speakers.make_model_spec)

    def __init__(self, settings: Autoregressive, library: Library, device: torch.device) -> None:
        self.settings = settings
        self.mixtures = speakers.load_mixtures(library, settings, device)
        memory_factor = 8 * settings.chains * speakers.estimate_memory_scale(library, settings)
        self.capabilities = Capabilities(
            provides_posterior=False, draws_waveforms=self.draws_waveforms, memory_factor=memory_factor
        )

    def frame_audio(self, audio: Tensor) -> Framing:
        """Split `audio` (batch, sample) into this sampler's frames."""
        return split_into_frames(audio, self.settings.frame_length, overlap=self.overlap)


def stack_draws(traced_states: list[ChainState]) -> dict[str, Tensor]:
    """Stack one single-frame state per sweep into draws, each of shape (batch, chain, sweep, ...)."""
    return convert_to_draws(map_fields(lambda *fields: torch.stack(fields, 2), *traced_states))


def normalize_power(waveforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return `waveforms` (batch, sample) with mean power one over their nonzero samples, and their RMS (batch, 1)."""
    if waveforms.ndim != 2 or not waveforms.is_floating_point():
        raise ValueError(
            f"waveforms must be floating-point, of shape (batch, sample), got {waveforms.dtype} {[*waveforms.shape]}"
        )
    sample_count = waveforms.count_nonzero(1).clamp_min(1)
    rms = (waveforms.norm(dim=1) / sample_count.sqrt())[:, None]
    return waveforms / rms.clamp_min(torch.finfo(rms.dtype).tiny), rms
