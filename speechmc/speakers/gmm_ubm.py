"""GMM-UBM speaker scores on the cepstra of the estimated clean speech, like the Gibbs paper's on AR coefficients.

The universal background model (UBM) represents an unknown speaker, and each speaker's means are MAP-adapted from it
(Reynolds, Quatieri and Dunn, 2000). The subspace in which microphones, rooms and residual noise move the means is
projected out.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from speechmc.data import UBM_PATH
from speechmc.dsp import mel, stft
from speechmc.dsp.bands import get_mask_filterbank, make_triangular_weights
from speechmc.dsp.cepstrum import make_dct_matrix
from speechmc.dsp.steps import group_by_step
from speechmc.networks.refiner import FullBandOutput

COEFFICIENT_COUNT = 16  # excluding c0, which is used only as a delta; the sampler already models finer detail
_POWER_FLOOR = 2e-3  # relative to the mean speech power; anything weaker is mostly residual noise
_RELEVANCE_FACTOR = 4.0  # the frame count at which a component's sample mean has the same weight as the UBM's
_MEAN_SUBTRACTION_FRACTION = 0.4  # the long-term spectrum depends on both the speaker and the microphone
_HALF_WEIGHT_POWER = 0.01  # relative to the mean speech power; a frame at this power has half weight
_MIN_LOG_RESPONSIBILITY = -30  # relative to the best component; avoids denormals


class UniversalBackgroundModel(NamedTuple):
    """A diagonal-covariance Gaussian mixture, and the nuisance subspace of its supervectors."""

    log_weight: Tensor  # (component,)
    mean: Tensor  # (component, feature)
    precision: Tensor  # (component, feature)
    channel_subspace: Tensor  # (direction, component * feature): orthonormal in the space of `compute_supervector`


# The tensor names in background.safetensors, in the field order of `UniversalBackgroundModel`.
STORED_NAMES = ("log_weight", "mean", "precision", "channels")


class CepstralFeatures(NamedTuple):
    """Cepstra and their deltas, with a weight for each frame."""

    values: Tensor  # (batch, frame, feature)
    weight: Tensor  # (batch, frame)


@lru_cache(maxsize=8)
def load_ubm(device: torch.device) -> UniversalBackgroundModel:
    """Return the bundled UBM on `device`."""
    tensors = load_file(UBM_PATH)
    return UniversalBackgroundModel(*(tensors[name].float().to(device) for name in STORED_NAMES))


@lru_cache(maxsize=8)
def _get_band_to_mel(device: torch.device) -> Tensor:
    """Return the matrix (band, mel) from the mask filterbank to the mel filterbank."""
    band_to_bin = get_mask_filterbank(torch.device("cpu")).band_to_bin
    mel_weights = make_triangular_weights(mel.get_mel_frequencies(), stft.get_bin_frequencies())
    return (band_to_bin @ mel_weights.T).to(device)


@lru_cache(maxsize=8)
def _get_dct_matrix(device: torch.device) -> Tensor:
    return make_dct_matrix(mel.MEL_COUNT, 1 + COEFFICIENT_COUNT, device)


def resample_to_mel_frames(values: Tensor, frame_count: int) -> Tensor:
    """Interpolate `values` (batch, STFT frame, column) at the centres of the first `frame_count` mel frames."""
    centres = torch.arange(frame_count, device=values.device) + 0.5
    positions = (centres * (mel.HOP / stft.HOP)).clamp_max(values.shape[1] - 1)
    lower = values.index_select(1, positions.long())
    upper = values.index_select(1, positions.ceil().long())
    return lower.lerp_(upper, positions.frac()[:, None])


def mask_mel_power(mel_power: Tensor, band_power: Tensor, mask: Tensor) -> Tensor:
    """Return the speech power (batch, frame, mel) in a noisy mel spectrogram.

    Args:
        mel_power: The noisy power (batch, frame, mel).
        band_power: The noisy power (batch, STFT frame, band).
        mask: The fraction of `band_power` that is speech, of the same shape.
    """
    band_to_mel = _get_band_to_mel(mask.device)
    mel_mask = ((mask * band_power) @ band_to_mel) / (band_power @ band_to_mel + 1e-12)
    return mel_power * resample_to_mel_frames(mel_mask, mel_power.shape[1])


def compute_features(mel_power: Tensor, speech_probability: Tensor) -> CepstralFeatures:
    """Compute the features of `mel_power` (batch, frame, mel), weighted by `speech_probability` (batch, frame)."""
    frame_power = mel_power.mean(2)
    speech_frame_count = speech_probability.sum(1, keepdim=True) + 1e-6
    mean_power = (frame_power * speech_probability).sum(1, keepdim=True) / speech_frame_count + 1e-9
    weight = speech_probability * frame_power / (frame_power + _HALF_WEIGHT_POWER * mean_power)
    cepstra = (mel_power / mean_power[..., None] + _POWER_FLOOR).log_() @ _get_dct_matrix(mel_power.device)
    cepstral_mean = (weight[:, None] @ cepstra) / (weight.sum(1)[:, None, None] + 1e-6)
    normalized = cepstra - _MEAN_SUBTRACTION_FRACTION * cepstral_mean
    return CepstralFeatures(torch.cat([normalized[..., 1:], _compute_deltas(cepstra)], 2), weight)


def _compute_deltas(cepstra: Tensor) -> Tensor:
    """Return the unnormalized five-frame regression slope of `cepstra` (batch, frame, coefficient)."""
    padded = F.pad(cepstra.mT, (2, 2), "replicate").mT
    outer_difference = padded[:, 4:] - padded[:, :-4]
    inner_difference = padded[:, 3:-1] - padded[:, 1:-3]
    return outer_difference.add_(inner_difference, alpha=0.5)


def compute_enhanced_features(mel_power: Tensor, band_power: Tensor, full_band: FullBandOutput) -> CepstralFeatures:
    """Compute the features of the posterior mean speech power in noisy audio.

    Args:
        mel_power: The noisy power (batch, frame, mel).
        band_power: The noisy power (batch, STFT frame, band).
        full_band: The refiner's mask and speech logits for that audio.
    """
    speech_power = mask_mel_power(mel_power, band_power, full_band.mask)
    speech_probability = full_band.speech_logits[..., :1].sigmoid()
    speech_probability = resample_to_mel_frames(speech_probability, speech_power.shape[1])
    return compute_features(speech_power, speech_probability[..., 0])


def compute_responsibilities(ubm: UniversalBackgroundModel, features: CepstralFeatures) -> Tensor:
    """Return the component posteriors (batch, frame, component), multiplied by the frame weights."""
    bias = ubm.log_weight + 0.5 * (ubm.precision.log() - ubm.mean.square() * ubm.precision).sum(1)
    natural_parameters = torch.cat([ubm.mean * ubm.precision, -0.5 * ubm.precision], 1)
    sufficient_statistics = torch.cat([features.values, features.values.square()], 2)
    logits = F.linear(sufficient_statistics, natural_parameters, bias)
    logits.sub_(logits.amax(2, keepdim=True)).clamp_min_(_MIN_LOG_RESPONSIBILITY)
    return logits.softmax(2).mul_(features.weight[..., None])


def accumulate_statistics(
    ubm: UniversalBackgroundModel, responsibilities: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Accumulate Baum-Welch statistics over frames.

    Args:
        ubm: Provides the means and precisions.
        responsibilities: Weighted component posteriors (..., frame, component).
        values: Features (..., frame, feature).

    Returns:
        The counts (..., component), and the centred and whitened first-order statistics (..., component, feature).
    """
    counts = responsibilities.sum(-2)
    first_order = (responsibilities.mT @ values).addcmul_(counts[..., None], ubm.mean, value=-1)
    return counts, first_order.mul_(ubm.precision.sqrt())


def compute_supervector(ubm: UniversalBackgroundModel, features: CepstralFeatures) -> Tensor:
    """Return the adapted mean offsets (batch, component * feature), scaled so that distances are the mixtures'."""
    counts, first_order = accumulate_statistics(ubm, compute_responsibilities(ubm, features), features.values)
    mean_offsets = first_order / (counts[..., None] + _RELEVANCE_FACTOR)
    supervector = (mean_offsets * (ubm.log_weight[:, None] / 2).exp()).flatten(1)
    return supervector - supervector @ ubm.channel_subspace.T @ ubm.channel_subspace


def compute_step_scores(ubm: UniversalBackgroundModel, features: CepstralFeatures, supervectors: Tensor) -> Tensor:
    """Return log-likelihood ratios (batch, step, model) against the UBM, to first order in the mean offsets.

    Args:
        ubm: The background model.
        features: Of the test audio.
        supervectors: The speaker models (model, component * feature). They have unit norm, because the norm would
            otherwise grow with the duration of the enrollment speech.
    """
    responsibilities = group_by_step(compute_responsibilities(ubm, features), mel.HOP)
    values = group_by_step(features.values, mel.HOP)
    _, first_order = accumulate_statistics(ubm, responsibilities, values)
    first_order.mul_((ubm.log_weight[:, None] / -2).exp())
    frame_seconds = mel.HOP / stft.RATE
    return first_order.flatten(2) @ supervectors.T * frame_seconds
