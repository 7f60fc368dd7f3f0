"""Short rectangular frames, within which the AR coefficients are constant (section 2)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.stft import overlap_add

_SUBFRAME_COUNT = 8  # a frame is invalid if any of its subframes is all zeros


class Framing(NamedTuple):
    """A batch of waveforms, split into frames."""

    frames: Tensor  # (batch, frame, sample)
    valid_mask: Tensor  # (batch, frame): one, or zero for frames that extend into padding or digital silence
    hop: int
    sample_count: int  # of the waveforms

    @property
    def max_energy_index(self) -> Tensor:
        """The index (batch,) of the valid frame with the most energy, whose draws are traced."""
        return (self.frames.square().sum(-1) * self.valid_mask).argmax(1)

    def synthesize_waveform(self, frames: Tensor, *, independent: bool = False) -> Tensor:
        """Overlap-add `frames` (..., frame, sample) into a waveform (..., sample_count).

        Overlapping frames are cross-faded at constant amplitude, or at constant power if they are `independent`.
        """
        frame_length = frames.shape[-1]
        if self.hop < frame_length:
            exponent = 0.5 if independent else 1
            frames = frames * torch.hann_window(frame_length, device=frames.device) ** exponent
        start = frame_length - self.hop
        return overlap_add(frames, self.hop)[..., start : start + self.sample_count]


def split_into_frames(audio: Tensor, frame_length: int, *, overlap: bool) -> Framing:
    """Split `audio` (batch, sample) into frames of `frame_length` samples, which overlap by half if `overlap`."""
    sample_count = audio.shape[-1]
    hop = frame_length // 2 if overlap else frame_length
    left_padding = frame_length - hop
    right_padding = left_padding + -sample_count % hop
    frames = F.pad(audio, (left_padding, right_padding)).unfold(-1, frame_length, hop)

    subframe_length = frame_length // _SUBFRAME_COUNT
    subframes = frames.unfold(-1, subframe_length, subframe_length)
    valid_mask = (subframes.abs().amax(-1) > 0).all(-1).to(audio.dtype)
    return Framing(frames=frames, valid_mask=valid_mask, hop=hop, sample_count=sample_count)
