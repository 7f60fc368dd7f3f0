"""Converting a sampler's `Inference`, whose fields are nearly all optional, to the engine's own records."""

from typing import NamedTuple

from torch import Tensor

from speechmc.errors import SettingsError
from speechmc.gibbs.protocol import Capabilities, Inference, SamplerState
from speechmc.networks.refiner import Posterior
from speechmc.speakers.scores import RawScoreScale


class WaveformEstimate(NamedTuple):
    """The estimates of a sampler that provides no `Posterior`. They are used as they are. See `Inference`."""

    score_scale: RawScoreScale
    activity: Tensor | None  # (row, step)
    snr_db: Tensor | None  # (row,)
    speech: Tensor | None  # (row, sample)
    speech_draws: Tensor | None  # (row, draw, sample)


class SamplerOutput(NamedTuple):
    """A sampler's output for the rows of a `PreprocessedBatch`."""

    estimate: Posterior | WaveformEstimate
    log_likelihood: Tensor  # (row, speaker) or (row, step, speaker)
    draws: dict[str, Tensor]  # each (row, chain, draw, ...)
    monitored: tuple[str, ...]  # keys of `draws`
    state: SamplerState | None


def convert_inference(inference: Inference, capabilities: Capabilities) -> SamplerOutput:
    """Select the fields of `inference` that apply, according to whether it has a posterior.

    Raises:
        SettingsError: If `inference` has a posterior that the sampler's `capabilities` exclude.
    """
    estimate: Posterior | WaveformEstimate
    if inference.posterior is None:
        estimate = WaveformEstimate(
            score_scale=RawScoreScale(inference.open_set, inference.saturation_seconds),
            activity=inference.activity,
            snr_db=inference.snr_db,
            speech=inference.speech,
            speech_draws=inference.samples,
        )
    elif capabilities.provides_posterior:
        estimate = inference.posterior
    else:
        raise SettingsError("the sampler returned a posterior, but its capabilities have provides_posterior=False")
    return SamplerOutput(estimate, inference.evidence, inference.draws, inference.monitored, inference.state)
