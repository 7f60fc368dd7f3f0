"""Computing the model's observations from waveforms."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import stft
from speechmc.dsp.bands import (
    Filterbank,
    compute_band_power,
    detect_passband,
    get_mask_filterbank,
    get_speech_filterbank,
)
from speechmc.dsp.floors import compute_soft_minimum
from speechmc.gibbs.collapsed.codebook import POWER_FLOOR
from speechmc.gibbs.collapsed.likelihood import FRAMES_PER_LOGARITHM
from speechmc.gibbs.collapsed.model import Frames

STFT_FRAMES_PER_GROUP = 3  # a frame of the model is the mean of this many STFT frames, which overlap by 75%
_MAX_POWER = 1e6  # relative to the recording's mean power
# A band's Gamma shape grows sublinearly with its number of bins, and is boosted at the informative low harmonics.
_SHAPE_BIN_EXPONENT = 0.65
_LOW_FREQUENCY_BOOST = 1.4
_LOW_FREQUENCY_DECAY_HZ = 450
_BASE_TEMPERATURE = 3.5  # divides the shape at `temperature` = 1
# The noise ceiling uses means of two STFT frames, whose Gamma shape is linear in a band's number of bins.
_CEILING_GROUP_SIZE = 2
_CEILING_SHAPE_INTERCEPT = 0.95
_CEILING_SHAPE_PER_BIN = 0.7
_CEILING_MARGIN = 0.3  # in log power; allows for slightly nonstationary noise


class Analysis(NamedTuple):
    """The spectral analysis of a batch. All powers are in the units of `frames.power`."""

    stft_power: Tensor  # (batch, STFT frame, 1 + band), in the mask filterbank
    frames: Frames
    added_noise: Tensor  # (batch, band): the power that was added to the recording's in `frames`
    noise_ceiling: Tensor  # (batch, band): the maximum noise power of the recording itself
    measured_noise: Tensor  # (batch, 1 + band): the noise power according to the weakest frames, without a model
    mean_power: Tensor  # (batch,): the unit of all these powers, in the units of the audio

    def remove_added_noise(self, noise: Tensor) -> Tensor:
        """Return the recording's part of a `noise` power (batch, band) that was estimated from `frames`."""
        return noise * self.noise_ceiling / (self.noise_ceiling + self.added_noise)


def analyse_audio(
    audio: Tensor, temperature: float, noise_floor: Tensor, group_size: int = STFT_FRAMES_PER_GROUP
) -> Analysis:
    """Compute the frames of `audio`, restricted to its passband.

    Args:
        audio: (batch, sample).
        temperature: The divisor of the log-likelihood.
        noise_floor: (band,): the enrollments' noise power. A recording with less noise is raised to it, because the
            codebooks do not model anything below it.
        group_size: The number of STFT frames per frame of the model.
    """
    filterbank = get_speech_filterbank(audio.device)
    nonsilent_mask = stft.find_nonsilent_frames(audio).float()
    stft_power = compute_band_power(audio)
    band_power = stft_power[..., 1:]  # a view, so the normalization below applies to it
    mean_spectrum = (nonsilent_mask[:, None] @ band_power)[:, 0] / nonsilent_mask.sum(1, keepdim=True).clamp_min(1)
    passband_mask = detect_passband(mean_spectrum)
    mean_power = ((mean_spectrum * passband_mask) @ filterbank.bandwidth_fraction).clamp_min(1e-12)
    stft_power.div_(mean_power[:, None, None]).clamp_max_(_MAX_POWER)

    measured_noise = _measure_noise(stft_power, nonsilent_mask)
    noise_ceiling = measured_noise[:, 1:] * math.exp(_CEILING_MARGIN)
    added_noise = (noise_floor - noise_ceiling).clamp_min(0)
    group_power, weight = _average_frame_groups(band_power, nonsilent_mask, group_size)
    frames = Frames(
        power=group_power.addcmul_(weight[..., None], added_noise[:, None]),
        weight=weight,
        shape=passband_mask * compute_gamma_shape(temperature, audio.device),
        log_noise_ceiling=(noise_ceiling + added_noise).log(),
    )
    return Analysis(
        stft_power=stft_power,
        frames=frames,
        added_noise=added_noise,
        noise_ceiling=noise_ceiling,
        measured_noise=measured_noise,
        mean_power=mean_power,
    )


def compute_gamma_shape(temperature: float, device: torch.device) -> Tensor:
    """Return the likelihood's shape parameter (band,) at `temperature`."""
    filterbank = get_speech_filterbank(device)
    boost = 1 + _LOW_FREQUENCY_BOOST * (-filterbank.centre_frequencies / _LOW_FREQUENCY_DECAY_HZ).exp()
    return _count_effective_bins(filterbank) ** _SHAPE_BIN_EXPONENT * boost / (_BASE_TEMPERATURE * temperature)


def _count_effective_bins(filterbank: Filterbank) -> Tensor:
    return 1 / filterbank.bin_to_band.square().sum(0)


def _measure_noise(power: Tensor, nonsilent_mask: Tensor) -> Tensor:
    """Return the noise power (batch, 1 + band) that explains the harmonic mean of pairs of frames. Speech raises it."""
    pair_power, weight = _average_frame_groups(power, nonsilent_mask, _CEILING_GROUP_SIZE)
    bin_count = _count_effective_bins(get_mask_filterbank(power.device))
    gamma_shape = _CEILING_SHAPE_INTERCEPT + _CEILING_SHAPE_PER_BIN * bin_count
    soft_minimum = compute_soft_minimum(pair_power, weight, 1.0)
    return soft_minimum * gamma_shape / (gamma_shape - 1)


def _average_frame_groups(power: Tensor, nonsilent_mask: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Return the mean power of each `group_size` frames, and a weight that is one if none of them is silent."""
    padding = -nonsilent_mask.shape[1] % (group_size * FRAMES_PER_LOGARITHM)
    weight = F.pad(nonsilent_mask, (0, padding)).unflatten(1, (-1, group_size)).amin(2)
    group_power = F.pad(power, (0, 0, 0, padding)).unflatten(1, (-1, group_size)).mean(2)
    return group_power.mul_(weight[..., None]).add_(POWER_FLOOR), weight
