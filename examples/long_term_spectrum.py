"""A minimal sampler plug-in: identification by long-term spectrum, and enhancement by spectral subtraction.

PYTHONPATH=examples speechmc evaluate +define.mine._target_=long_term_spectrum.LongTermSpectrum
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc import Inference, Library, Randomness, Request
from speechmc.dsp.stft import istft, power, stft

OVERSUBTRACTION_FACTOR = 3
EVIDENCE_SCALE = 50  # converts a cosine similarity to a log likelihood


def compute_long_term_spectrum(frame_power: Tensor) -> Tensor:
    """Return the RMS spectrum (..., bin) of `frame_power` (..., frame, bin), with unit norm."""
    return F.normalize(frame_power.mean(-2).sqrt(), dim=-1)


class LongTermSpectrum:
    """Scores each speaker by the cosine similarity of long-term spectra.

    Args:
        library: The enrolled speakers.
        device: The device of every request.
        floor: The minimum value of the mask.
    """

    def __init__(self, library: Library, device: torch.device, floor: float = 0.1) -> None:
        waveforms = (torch.from_numpy(library[name].speech()).to(device) for name in library.names)
        self.templates = torch.stack([compute_long_term_spectrum(power(stft(waveform))) for waveform in waveforms])
        self.floor = floor

    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Return the evidence (batch, speaker) and the speech (batch, sample) for `request.audio` (batch, sample)."""
        spectrum = stft(request.audio)
        noisy_power = power(spectrum) + 1e-12
        noise_power = noisy_power.median(1, keepdim=True).values
        mask = (1 - OVERSUBTRACTION_FACTOR * noise_power / noisy_power).clamp_min(self.floor)
        speech_spectrum = compute_long_term_spectrum(noisy_power * mask.square())
        return Inference(
            evidence=EVIDENCE_SCALE * speech_spectrum @ self.templates.T,
            speech=istft(spectrum * mask, request.audio.shape[1]),
        )
