"""The spectral front end of both filters: every FFT bin up to 2 kHz, to resolve harmonics, then wider bands."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import cepstrum, stft
from speechmc.dsp.bands import Filterbank, make_filterbank

MEL_COUNT = 28  # of the filterbank from which a codeword's MFCCs are computed
MAGNITUDE_FLOOR = 1e-5
_FULL_RESOLUTION_HZ = 2000  # above this, the band spacing grows with the square of the frequency
_POWER_SCALE = 3 / 8  # of the STFT power, in both enrollment and separation


class Spectra(NamedTuple):
    """The analysis of a batch of mixtures."""

    spectrum: Tensor  # (batch, frame, bin)
    magnitude: Tensor  # (batch, frame, band), scaled so that each of two equal sources has its enrollment level
    nonsilent_mask: Tensor  # (batch, frame): one, or zero for padding and digital silence
    last_frame: Tensor  # (batch, 1): the last frame that contains a nonzero sample; later frames are padding
    sample_count: int


@lru_cache(maxsize=8)
def get_separation_filterbank(device: torch.device) -> Filterbank:
    """Return the cached filterbank that defines the `band` axis of this package."""
    nyquist_hz = stft.RATE / 2
    bin_spacing_hz = stft.RATE / stft.WINDOW
    centres = [0.0]
    while centres[-1] < nyquist_hz:
        spacing_hz = bin_spacing_hz * max(1, centres[-1] / _FULL_RESOLUTION_HZ) ** 2
        centres.append(centres[-1] + spacing_hz)
    return make_filterbank(torch.tensor([*centres[:-1], nyquist_hz], device=device))


@lru_cache(maxsize=32)
def get_envelope_basis(size: int, device: torch.device) -> Tensor:
    """Return `size` cached mel-spaced basis functions (size, band) for smooth spectral envelopes."""
    return cepstrum.make_mel_basis(size, get_separation_filterbank(device).centre_frequencies)


def compute_band_magnitude(power: Tensor) -> Tensor:
    """Pool `power` (..., bin) into strictly positive magnitudes (..., band)."""
    return (power @ get_separation_filterbank(power.device).bin_to_band).sqrt_().add_(MAGNITUDE_FLOOR)


def compute_enrollment_power(speech: Tensor) -> Tensor:
    """Return the power spectrogram (frame, bin) of `speech` (sample,), normalized to unit variance."""
    return stft.power(stft.stft(speech / speech.std())) * _POWER_SCALE


def analyse_mixture(audio: Tensor) -> Spectra:
    """Return the spectra of two-speaker mixtures `audio` (batch, sample) with mean power one."""
    spectrum = stft.stft(audio)
    power = stft.power(spectrum) * (2 * _POWER_SCALE)
    return Spectra(
        spectrum=spectrum,
        magnitude=compute_band_magnitude(power),
        nonsilent_mask=stft.find_nonsilent_frames(audio).to(audio.dtype),
        last_frame=_find_last_frame(audio),
        sample_count=audio.shape[-1],
    )


def synthesize_sources(mixture: Spectra, band_masks: Tensor) -> Tensor:
    """Apply `band_masks` (batch, 2, frame, band) to `mixture`, and return the waveforms (batch, 2, sample)."""
    bin_masks = band_masks @ get_separation_filterbank(band_masks.device).band_to_bin
    return stft.istft(mixture.spectrum[:, None] * bin_masks, mixture.sample_count)


def hold_last_frame(values: Tensor, last_frame: Tensor) -> Tensor:
    """Return `values` (batch, frame) with the value at `last_frame` (batch, 1) repeated over the later frames."""
    return values.gather(1, torch.arange(values.shape[1], device=values.device).minimum(last_frame))


def average_frames(values: Tensor, nonsilent_mask: Tensor) -> Tensor:
    """Return the mean (batch, 1, feature) of `values` (batch, frame, feature) over `nonsilent_mask` (batch, frame)."""
    return (nonsilent_mask[:, None] @ values + 1e-9) / (nonsilent_mask.sum(1)[:, None, None] + 1e-9)


def _find_last_frame(audio: Tensor) -> Tensor:
    """Return the index (batch, 1) of the last frame whose window covers a nonzero sample of `audio` (batch, sample)."""
    hop_is_nonzero = F.pad(audio, (0, -audio.shape[1] % stft.HOP)).unflatten(1, (-1, stft.HOP)).any(2)
    hop_count = hop_is_nonzero.shape[1]
    last_hop = torch.where(hop_is_nonzero, torch.arange(hop_count, device=audio.device), 0).amax(1, keepdim=True)
    return (last_hop + stft.OVERLAP // 2).clamp_max_(hop_count)
