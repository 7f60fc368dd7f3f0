"""What the Markov kernels of `sampler=paper` and `sampler=ar` share: the model, its density and the recorded draws."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from speechmc.config.samplers import Autoregressive
from speechmc.gibbs.autoregressive.conditionals import ChainState, Conditionals, GammaPrior
from speechmc.gibbs.autoregressive.framing import Framing, split_into_frames
from speechmc.gibbs.autoregressive.jumps import JumpInfo
from speechmc.gibbs.autoregressive.source import get_fourier_basis, transform_to_spectrum
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures


class SweepInfo(NamedTuple):
    """What one sweep computes besides the new state."""

    speaker_probability: Tensor  # (batch, chain, frame, speaker): its mean over sweeps is each frame's posterior
    jumps: JumpInfo | None = None  # if jumps followed the sweep


@dataclass(frozen=True)
class AutoregressiveKernel:
    """A `MarkovKernel` without `init` and `step`. To change a prior, use `dataclasses.replace`."""

    overlap: ClassVar[bool]  # whether frames overlap by half

    framing: Framing  # the noisy audio X, of mean power one
    mixtures: SpeakerMixtures  # the prior of a, l and z
    noise_prior: GammaPrior  # of tau_eta
    innovation_prior: GammaPrior  # of tau_epsilon
    chain_count: int

    @classmethod
    def from_audio(cls, audio: Tensor, mixtures: SpeakerMixtures, settings: Autoregressive) -> Self:
        """Return the kernel of `audio` (batch, sample), of mean power one, with the priors and chains of `settings`."""
        if mixtures.order != settings.order:
            raise ValueError(f"mixtures.order must equal settings.order, got {mixtures.order} and {settings.order}")
        return cls(
            framing=split_into_frames(audio, settings.frame_length, overlap=cls.overlap),
            mixtures=mixtures,
            noise_prior=GammaPrior(settings.noise_shape, settings.noise_rate),
            innovation_prior=GammaPrior(settings.innovation_shape, settings.innovation_rate),
            chain_count=settings.chains,
        )

    @cached_property
    def conditionals(self) -> Conditionals:
        """The full conditionals of section 4."""
        frames = self.framing.frames
        return Conditionals(
            observed=transform_to_spectrum(frames)[:, None],
            valid_mask=self.framing.valid_mask[:, None],
            basis=get_fourier_basis(frames.shape[-1], self.mixtures.order, frames.dtype, frames.device),
            mixtures=self.mixtures,
            noise_prior=self.noise_prior,
            innovation_prior=self.innovation_prior,
        )

    @cached_property
    def voting_mask(self) -> Tensor:
        """(batch, frame): one for the frames that `speaker_posterior` averages, otherwise zero."""
        return self.framing.valid_mask

    @property
    def monitored(self) -> tuple[str, ...]:
        """The keys of `extract_draws`, except for an acceptance rate."""
        return (
            "speaker",
            "ar_coefficients",
            "noise_precision_db",
            "innovation_precision_db",
            "speaker_posterior",
            "log_density",
        )

    def log_density(self, state: ChainState) -> Tensor:
        """Return the logarithm (batch, chain) of equation 11, with the source integrated out."""
        return self.conditionals.compute_log_density(state)

    def extract_draws(self, state: ChainState, info: SweepInfo) -> dict[str, Tensor]:
        """Return the parameters of the loudest frame, the frames' mean speaker probabilities and the log density."""
        voting_weights = self.voting_mask / self.voting_mask.sum(1, keepdim=True).clamp_min(1)
        return {
            **convert_to_draws(self.select_traced_frame(state)),
            "speaker_posterior": (info.speaker_probability * voting_weights[:, None, :, None]).sum(2),
            "log_density": self.log_density(state) if info.jumps is None else info.jumps.log_density,
        }

    def select_rows(self, indices: Tensor) -> Self:
        """Return the kernel of the recordings `indices` (row,)."""
        framing = self.framing
        selected = framing._replace(frames=framing.frames[indices], valid_mask=framing.valid_mask[indices])
        return replace(self, framing=selected)

    def select_traced_frame(self, state: ChainState) -> ChainState:
        """Reduce each field of `state` from (batch, chain, frame, ...) to the loudest frame's (batch, chain, ...)."""
        return select_frame(state, self.traced_frame_index)

    @cached_property
    def traced_frame_index(self) -> Tensor:
        """(batch,): the index of the loudest frame."""
        return self.framing.max_energy_index


def select_frame(state: ChainState, frame_index: Tensor) -> ChainState:
    """Reduce each field of `state` from (batch, chain, frame, ...) to (batch, chain, ...) at `frame_index` (batch,)."""
    batch_index = torch.arange(len(frame_index), device=frame_index.device)

    def select_from_field(field: Tensor) -> Tensor:
        is_shared = field.shape[2] == 1
        return field[:, :, 0] if is_shared else field[batch_index, :, frame_index]

    return ChainState(*map(select_from_field, state))


def convert_to_draws(traced_state: ChainState) -> dict[str, Tensor]:
    """Return the fields of a single-frame state under their names and units in `draws`."""
    return {
        "speaker": traced_state.speaker,
        "ar_coefficients": traced_state.coefficients,
        "noise_precision_db": 10 * traced_state.noise_precision.log10(),
        "innovation_precision_db": 10 * traced_state.innovation_precision.log10(),
    }
