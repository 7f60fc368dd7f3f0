"""Batched cropping and channel augmentation on the training device. Waveforms are (batch, sample) at 16 kHz.

Parameters are drawn on the host from a NumPy generator, so a seed gives the same examples on every device.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from torch import Tensor

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.evaluation.channels import FrequencyResponse

_RESPONSE_GRID_SIZE = 257  # frequencies at which a response is evaluated on the host
_MIN_FREQUENCY_HZ = 20
ROOM_SAMPLES = RATE // 2
_DIRECT_PATH_SAMPLES = 40  # 2.5 ms
_ADDED_RT60_RANGE = (0.25, 1.2)  # seconds, of a decay that shortens the measured rooms, many of which are halls


def convert_to_tensor(values: ArrayLike, device: torch.device) -> Tensor:
    """Return `values` as float32 on `device`."""
    return torch.from_numpy(np.asarray(values, np.float32)).to(device, non_blocking=True)


def normalize_rows(waveforms: Tensor) -> Tensor:
    """Scale each row of `waveforms` to mean power one."""
    return F.normalize(waveforms, dim=-1) * waveforms.shape[-1] ** 0.5


class WaveformBank:
    """Recordings of any lengths, in one half-precision tensor on `device`."""

    def __init__(self, recordings: Sequence[Samples], device: torch.device) -> None:
        self.lengths = np.array([len(recording) for recording in recordings])
        self._offsets = self.lengths.cumsum() - self.lengths
        self._samples = torch.cat([torch.from_numpy(recording).half() for recording in recordings]).to(device)

    def sample_crops(self, random: Generator, indices: NDArray[np.integer], length: int, speed: float = 1) -> Tensor:
        """Return a random crop of `length` samples from each recording in `indices`. Short recordings are looped.

        `speed` multiplies the pitch and tempo of all crops. It is rounded to a ratio of fast FFT sizes.
        """
        if speed == 1:
            return self._gather_crops(random, indices, length)
        output_size = fft.next_fast_len(length, real=True)
        input_size = fft.next_fast_len(round(output_size * speed), real=True)
        spectrum = torch.fft.rfft(self._gather_crops(random, indices, input_size), norm="forward")
        resampled: Tensor = torch.fft.irfft(spectrum, output_size, norm="forward")
        return resampled[:, :length]

    def _gather_crops(self, random: Generator, indices: NDArray[np.integer], length: int) -> Tensor:
        lengths = self.lengths[indices]
        starts = random.integers(np.where(lengths > length, lengths - length, lengths))
        columns = np.stack([self._offsets[indices], starts, lengths])[..., None]
        offset, start, period = torch.from_numpy(columns).to(self._samples.device, non_blocking=True)
        position = start + torch.arange(length, device=start.device)
        if (lengths <= length).any():
            position %= period
        return self._samples[offset + position].float()


def apply_frequency_responses(waveforms: Tensor, responses: Sequence[FrequencyResponse]) -> Tensor:
    """Apply one of the zero-phase filters `responses` to each row of `waveforms` (..., batch, sample)."""
    frequencies = np.linspace(0, RATE / 2, _RESPONSE_GRID_SIZE).clip(_MIN_FREQUENCY_HZ)
    gains = convert_to_tensor([response(frequencies) for response in responses], waveforms.device)
    spectrum = torch.fft.rfft(waveforms)
    gains = F.interpolate(gains[None], spectrum.shape[-1], mode="linear", align_corners=True)[0]
    filtered: Tensor = torch.fft.irfft(spectrum * gains, waveforms.shape[-1])
    return filtered


class RoomBank:
    """The reverberant tails of measured `impulse_responses`, which start at the direct path, on `device`."""

    def __init__(self, impulse_responses: Sequence[Samples], device: torch.device) -> None:
        padded = [np.pad(response, (0, ROOM_SAMPLES))[:ROOM_SAMPLES] for response in impulse_responses]
        self._tails = convert_to_tensor(padded, device)
        self._tails[:, :_DIRECT_PATH_SAMPLES] = 0

    def sample_responses(self, random: Generator, tail_gains: ArrayLike) -> Tensor:
        """Return responses (batch, `ROOM_SAMPLES`): a unit impulse, then a tail of norm `tail_gains` (batch,)."""
        device = self._tails.device
        gains = convert_to_tensor(tail_gains, device)[:, None]
        indices = torch.from_numpy(random.integers(len(self._tails), size=len(gains))).to(device, non_blocking=True)
        rt60 = convert_to_tensor(random.uniform(*_ADDED_RT60_RANGE, (len(gains), 1)), device)
        decay = 10 ** (-3 * torch.arange(ROOM_SAMPLES, device=device) / RATE / rt60)
        responses = gains * F.normalize(self._tails[indices] * decay)
        responses[:, 0] = 1
        return responses


def convolve_rows(waveforms: Tensor, impulse_responses: Tensor) -> Tensor:
    """Convolve each row of `waveforms` with its row of `impulse_responses`. The length is preserved."""
    length = waveforms.shape[-1]
    fft_size = fft.next_fast_len(length + impulse_responses.shape[-1], real=True)
    spectrum = torch.fft.rfft(waveforms, fft_size) * torch.fft.rfft(impulse_responses, fft_size)
    convolved: Tensor = torch.fft.irfft(spectrum, fft_size)
    return convolved[..., :length]
