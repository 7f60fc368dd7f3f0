"""The short-time Fourier transform that every method shares: 64 ms Hann windows with a 16 ms hop."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

RATE = 16_000  # Hz; all inference runs at this sample rate
HOP = 256
OVERLAP = 4  # hops per window
WINDOW = OVERLAP * HOP
BIN_COUNT = WINDOW // 2 + 1


def stft(audio: Tensor, hop: int = HOP, every: int = 1) -> Tensor:
    """Return the complex spectrum (..., frame, bin), scaled so that white noise of unit variance has unit power.

    Both ends are zero-padded, so appending zeros to fill a batch changes no frame.

    Args:
        audio: (..., sample).
        hop: Frame t is centred on sample t * `hop`, and its window has `OVERLAP` * `hop` samples.
        every: The frame stride: only frames 0, `every`, 2 * `every`, ... are computed.
    """
    frames = _pad_for_framing(audio, hop).unfold(-1, OVERLAP * hop, every * hop)
    return torch.fft.rfft(frames * _get_window(hop, audio.device))


def istft(spectrum: Tensor, length: int, hop: int = HOP) -> Tensor:
    """Return the waveform (..., `length`) whose `stft` is closest to `spectrum` (..., frame, bin) in squared error."""
    window = _get_window(hop, spectrum.device)
    window_sum = overlap_add(window.square().expand(spectrum.shape[-2], -1), hop)
    left_padding = OVERLAP // 2 * hop
    unpadded = slice(left_padding, left_padding + length)
    waveform = overlap_add(torch.fft.irfft(spectrum).mul_(window), hop)
    return waveform[..., unpadded] / window_sum[unpadded]


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sum `frames` (..., frame, sample) into (..., sample) at intervals of `hop`, which must divide their length."""
    segments = frames.unflatten(-1, (-1, hop)).unbind(-2)
    frame_count = frames.shape[-2]
    output = frames.new_zeros(*frames.shape[:-2], frame_count + len(segments) - 1, hop)
    for offset, segment in enumerate(segments):
        output[..., offset : offset + frame_count, :] += segment
    return output.flatten(-2)


def power(spectrum: Tensor) -> Tensor:
    """Return the squared magnitude of a complex `spectrum` of any shape."""
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def get_bin_frequencies(device: torch.device | None = None) -> Tensor:
    """Return the frequency (bin,) of each bin at the default hop, in Hz."""
    return torch.linspace(0, RATE / 2, BIN_COUNT, device=device)


def find_nonsilent_frames(audio: Tensor, hop: int = HOP) -> Tensor:
    """Return a boolean mask (..., frame) of the frames of `stft(audio, hop)` with no digital silence or padding.

    The other frames would bias a noise estimate.
    """
    hops = _pad_for_framing(audio, hop).unflatten(-1, (-1, hop))
    is_nonsilent_hop = hops.amax(-1) > hops.amin(-1)
    return is_nonsilent_hop.unfold(-1, OVERLAP, 1).all(-1)


@lru_cache(maxsize=16)
def _get_window(hop: int, device: torch.device) -> Tensor:
    window = torch.hann_window(OVERLAP * hop, device=device)
    return window / window.norm()


def _pad_for_framing(audio: Tensor, hop: int) -> Tensor:
    half_window = OVERLAP // 2 * hop
    return F.pad(audio, (half_window, half_window + -audio.shape[-1] % hop))
