"""The contract between the engine and a sampler. docs/extending.md has a worked example."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from speechmc.inference.mcmc import MarkovKernel
from speechmc.inference.randomness import Randomness
from speechmc.library import Library
from speechmc.networks.refiner import Posterior

SamplerState = tuple[Tensor, ...]  # each tensor is (batch, ...)


@dataclass(frozen=True)
class Request:
    """The input of a sampler: one batch of blocks."""

    audio: Tensor
    """(batch, sample): mono at 16 kHz with mean power one, padded with zeros."""
    log_prior: Tensor
    """(batch, speaker + 1): the log prior of each enrolled speaker, then that of an unknown speaker."""
    enhance: bool
    """Whether enhanced audio is requested."""
    samples: int = 0
    """The number of posterior draws of the clean waveform that are requested."""
    state: SamplerState | None = None
    """In a `Stream`, the `state` of the previous `Inference`."""
    hint: Tensor | None = None
    """(batch, speaker): log odds from the speaker embedding network, for preselecting candidates."""


@dataclass(frozen=True)
class Inference:
    """The output of a sampler. Only `evidence` is required."""

    evidence: Tensor
    """Log-likelihoods, either (batch, speaker) or per 0.24 s step as (batch, step, speaker)."""
    open_set: bool = False
    """Whether `evidence` is a ratio against an unknown speaker. If not, unknown speakers are excluded."""
    saturation_seconds: float = math.inf
    """The evidence of `t` seconds of speech is divided by `1 + t / saturation_seconds`."""
    activity: Tensor | None = None
    """(batch, step): the fraction of each step that is speech. By default, all that is not digital silence."""
    speech: Tensor | None = None
    """(batch, sample): the enhanced audio, if `Request.enhance` is set."""
    samples: Tensor | None = None
    """(batch, draw, sample): draws of the clean audio, if `Request.samples` is positive."""
    snr_db: Tensor | None = None
    """(batch,): the estimated SNR of the input."""
    draws: dict[str, Tensor] = field(default_factory=dict)
    """Posterior draws by name, each (batch, chain, draw, ...)."""
    monitored: tuple[str, ...] = ()
    """The names of the scalar `draws` that get an R-hat and an effective sample size."""
    posterior: Posterior | None = None
    """If set, the refiner and the score calibration replace the fields from `open_set` to `snr_db`."""
    state: SamplerState | None = None
    """In a `Stream`, tensors (batch, ...) to pass to the next `Request`."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the engine must know of a sampler before it calls `infer`. A sampler without `capabilities` gets these."""

    enhances: bool = True
    """Whether it can return `speech` or a `posterior`. If not, a sweep scores only its identification."""
    provides_posterior: bool = True
    """Whether it can return a `posterior`. If not, the embedding and GMM-UBM speaker models are not loaded."""
    draws_waveforms: bool = False
    """Whether a sweep should request draws of the clean waveform, and score their coverage."""
    memory_factor: float = 1.0
    """Its memory per second of audio, relative to the default sampler's. Batch sizes are divided by this."""


class Sampler(Protocol):
    """Infers the speaker, and optionally the clean speech, of a batch of blocks."""

    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Process `request`, drawing every random number from `randomness`."""


@runtime_checkable
class KernelSampler(Protocol):
    """A sampler whose Markov chains can be stepped one sweep at a time."""

    def build_kernel(self, request: Request) -> MarkovKernel[Any, Any]:
        """Return the kernel whose targets are the posteriors of the rows of `request`."""


SamplerFactory = Callable[[Library, torch.device], Sampler]


@runtime_checkable
class _DeclaresCapabilities(Protocol):
    capabilities: Capabilities


def get_capabilities(sampler: Sampler) -> Capabilities:
    """Return `sampler.capabilities`, or the defaults if the sampler does not declare any."""
    return sampler.capabilities if isinstance(sampler, _DeclaresCapabilities) else Capabilities()
