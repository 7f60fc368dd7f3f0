"""Assigning the filter's two outputs to the speakers, from speaker embeddings, pitch and temporal continuity."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import mel, stft
from speechmc.dsp.bands import make_triangular_weights
from speechmc.dsp.pitch import PITCH_COUNT, PITCHES_PER_OCTAVE
from speechmc.inference.memory import split_into_tiles
from speechmc.networks import embedder
from speechmc.networks.assigner import LOW_BAND_COUNT, REGION_COUNT, Assigner
from speechmc.particles.spectra import Spectra, get_envelope_basis, get_separation_filterbank
from speechmc.speakers.gmm_ubm import resample_to_mel_frames
from speechmc.speakers.profiles import load_embedder

# These define the features that the bundled assigner was trained on. Changing one requires retraining it.
_POWER_FLOOR = 1e-3  # relative to the mixture's mean power; levels and similarities below it are uninformative
_LOG_FEATURE_DIVISOR = 4  # of log levels and log priors
_MIN_PITCH_LOG_PRIOR = -12
_SIMILARITY_LAGS = (1, 4)  # frames
_COSINE_MARGIN_SCALE = 5
_WEIGHTED_MARGIN_SCALE = 22.3
_SEMITONES_PER_OCTAVE = 12

_ELEMENTS_PER_LOW_BAND = 32  # of the assigner's largest temporary, for both orders of its inputs


class TargetSpeakers(NamedTuple):
    """The two speakers to whom the outputs are assigned. Every field has leading axes (batch, 2)."""

    embedding: Tensor  # (dimension,)
    pitch_log_prior: Tensor  # (pitch,), with unvoiced last


@lru_cache(maxsize=8)
def get_region_weights(device: torch.device) -> Tensor:
    """Return the cached weights (region, band) that pool the separation bands into the assigner's regions."""
    return get_envelope_basis(REGION_COUNT, torch.device("cpu")).to(device)


@lru_cache(maxsize=8)
def _get_band_to_mel(device: torch.device) -> Tensor:
    """Return the cached weights (band, mel) from the separation bands to the embedder's mel bands."""
    mel_weights = make_triangular_weights(mel.get_mel_frequencies(), stft.get_bin_frequencies())
    return (get_separation_filterbank(torch.device("cpu")).band_to_bin @ mel_weights.T).to(device)


def compute_features(audio: Tensor, mixture: Spectra, masks: Tensor, pitch: Tensor, targets: TargetSpeakers) -> Tensor:
    """Return the assigner's input (batch, 2, frame, feature).

    Args:
        audio: (batch, sample): the mixtures.
        mixture: The spectra of `audio`.
        masks: (batch, 2, frame, band): the filter's masks.
        pitch: (batch, 2, frame): each chain's index into the pitch grid, or `PITCH_COUNT` if unvoiced.
        targets: The speaker of each chain.
    """
    mixture_power = mixture.magnitude.square()[:, None]
    source_power = masks.square() * mixture_power * get_separation_filterbank(audio.device).bandwidth_fraction
    region_power = source_power @ get_region_weights(audio.device).T
    region_fraction = region_power / (region_power.sum(1, keepdim=True) + 1e-9)

    # The log prior of each output's pitch under its own speaker and under the other.
    pitch_priors = (targets.pitch_log_prior, targets.pitch_log_prior.flip(1))
    pitch_log_prior = torch.stack([prior.gather(2, pitch) for prior in pitch_priors], 3)

    level = _compress_level(region_power.sum(3))
    voicing = (pitch < PITCH_COUNT).to(level.dtype)
    frame_features = [level, voicing, *_compute_spectral_continuity(source_power), *_compute_pitch_continuity(pitch)]
    features = [
        _compute_embedding_margins(audio, mixture_power, masks, targets.embedding),
        pitch_log_prior.clamp_min(_MIN_PITCH_LOG_PRIOR) / _LOG_FEATURE_DIVISOR,
        torch.stack(frame_features, 3),
        _compress_level(region_power),
        region_fraction - 0.5,
    ]
    return torch.cat(features, 3)


def apply_assigner(
    assigner: Assigner, masks: Tensor, power: Tensor, features: Tensor, nonsilent_mask: Tensor
) -> Tensor:
    """Return each speaker's mask (batch, 2, frame, band), averaged over both orders of the assigner's inputs.

    Args:
        assigner: The network.
        masks: (batch, 2, frame, band): the filter's masks.
        power: (batch, frame, band): the mixture's power, at any level.
        features: (batch, 2, frame, feature), from `compute_features`.
        nonsilent_mask: (batch, frame).
    """
    region_weights = get_region_weights(masks.device)
    elements_per_row = _ELEMENTS_PER_LOW_BAND * LOW_BAND_COUNT * masks.shape[2]
    assigned_masks = torch.empty_like(masks)
    for tile in split_into_tiles(len(masks), elements_per_row, masks.device):
        direct, swapped = assigner(
            torch.cat([masks[tile], masks[tile].flip(1)]),
            power[tile].repeat(2, 1, 1),
            torch.cat([features[tile], features[tile].flip(1)]),
            nonsilent_mask[tile].repeat(2, 1),
            region_weights,
        ).chunk(2)
        assigned_masks[tile] = (direct + swapped.flip(1)) / 2
    return assigned_masks


def _compress_level(power: Tensor) -> Tensor:
    return (power / _POWER_FLOOR).log1p() / _LOG_FEATURE_DIVISOR


def _delay_frames(values: Tensor, lag: int) -> Tensor:
    """Delay `values` (..., frame, feature) by `lag` frames, padding with zeros."""
    return F.pad(values, (0, 0, lag, 0))[..., :-lag, :]


def _compute_spectral_continuity(source_power: Tensor) -> list[Tensor]:
    """Return each output's cosine similarity (batch, 2, frame) to its own past and the other's, at each lag."""
    unit_magnitude = source_power.sqrt() / (source_power.sum(3, keepdim=True) + _POWER_FLOOR).sqrt()
    return [
        torch.linalg.vecdot(unit_magnitude, _delay_frames(reference, lag))
        for reference in (unit_magnitude, unit_magnitude.flip(1))
        for lag in _SIMILARITY_LAGS
    ]


def _compute_pitch_continuity(pitch: Tensor) -> list[Tensor]:
    """Return exp(-semitones) (batch, 2, frame) from each output's previous pitch and the other's; zero if unvoiced."""
    previous_pitch = _delay_frames(pitch[..., None], 1)[..., 0]
    semitones_per_step = _SEMITONES_PER_OCTAVE / PITCHES_PER_OCTAVE
    is_voiced = pitch < PITCH_COUNT
    return [
        torch.where(is_voiced, (-semitones_per_step * (pitch - reference).abs()).exp(), 0)
        for reference in (previous_pitch, previous_pitch.flip(1))
    ]


def _compute_embedding_margins(audio: Tensor, power: Tensor, masks: Tensor, target_embedding: Tensor) -> Tensor:
    """Return each output's similarity to its own speaker minus that to the other, as (batch, 2, frame, 2).

    The first margin is a difference of cosines. The second is weighted by the norm of the output's embedding,
    relative to the mean norm. Neither depends on the scale of the embedder's output.
    """
    band_to_mel = _get_band_to_mel(audio.device)
    mel_power = mel.compute_mel_power(audio)
    mel_mask = ((masks.square() * power) @ band_to_mel / (power @ band_to_mel)).flatten(0, 1)
    mel_mask = resample_to_mel_frames(mel_mask, mel_power.shape[1]).unflatten(0, (-1, 2))
    source_mel_power = (2 * mel_power[:, None] * mel_mask).flatten(0, 1)
    embeddings = load_embedder(audio.device)(source_mel_power).unflatten(0, (-1, 2))

    margin = embeddings @ (target_embedding - target_embedding.flip(1))[..., None]
    norm = embeddings.norm(dim=3, keepdim=True)
    mean_norm = norm.sum((1, 2), keepdim=True) / (norm > 0).sum((1, 2), keepdim=True).clamp_min(1)
    cosine_margin = _COSINE_MARGIN_SCALE * margin / (norm + 1e-6)
    weighted_margin = _WEIGHTED_MARGIN_SCALE * margin / (mean_norm + 1e-6)
    margins = torch.cat([cosine_margin, weighted_margin.asinh() / 2], 3)
    step_index = torch.arange(masks.shape[2], device=audio.device) * stft.HOP // (embedder.STRIDE * mel.HOP)
    return F.pad(margins, (0, 0, 0, 2)).index_select(2, step_index)  # the last frames may lie beyond the last step
