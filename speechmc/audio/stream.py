"""A recording as a stream of validated chunks, from a file or from memory."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechmc.errors import AudioError

Samples = NDArray[np.float32]

MIN_RATE = 4_000
MAX_RATE = 384_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 1e12  # far above 32-bit integers stored as floats, and its square fits in float32
INVALID_SAMPLES_MESSAGE = f"some samples are NaN, infinite or over {MAX_AMPLITUDE:g}, where full scale is 1"

_MAX_LAST_WINDOW_HOPS = 1.5


class Chunk(NamedTuple):
    """Consecutive samples of a recording."""

    samples: Tensor  # (channel, sample), float32, on any device
    sample_rate: int


class Window(NamedTuple):
    """A segment of a recording, which may overlap its neighbours."""

    samples: Tensor  # (channel, sample)
    sample_rate: int
    start: int  # sample offset in the recording
    start_overlap: int  # samples shared with the previous window
    end_overlap: int  # samples shared with the next window
    is_last: bool


def check_layout(sample_rate: Any, channel_count: int) -> int:
    """Check `sample_rate` and `channel_count` against the limits, and return the rate as an `int`."""
    is_number = type(sample_rate) is int or isinstance(sample_rate, numbers.Real)  # the first test is much faster
    if not is_number or sample_rate % 1:
        raise AudioError(f"the sample rate must be an integer number of Hz, got {sample_rate!r}")
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise AudioError(f"the sample rate must be from {MIN_RATE:,} to {MAX_RATE:,} Hz, got {sample_rate}")
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise AudioError(f"the number of channels must be from 1 to {MAX_CHANNELS}, got {channel_count:,}")
    return int(sample_rate)


def check_peak(peak: float) -> None:
    """Raise `AudioError` if `peak`, the largest absolute sample value, is NaN or over `MAX_AMPLITUDE`."""
    if not peak <= MAX_AMPLITUDE:
        raise AudioError(INVALID_SAMPLES_MESSAGE)


def make_chunk(waveform: Any, sample_rate: int) -> Chunk:
    """Validate a caller's array or tensor, (sample,) or (channel, sample). A tensor stays on its device."""
    samples = _convert_to_tensor(waveform)
    if samples.ndim == 1:
        samples = samples[None]
    if samples.ndim != 2 or samples.shape[0] > MAX_CHANNELS:
        raise AudioError(
            f"the shape {tuple(waveform.shape)} is neither (samples,) nor (channels, samples) with up to"
            f" {MAX_CHANNELS} channels; transpose it, or pass a list for a batch"
        )
    return Chunk(samples, check_layout(sample_rate, samples.shape[0]))


def _convert_to_tensor(waveform: Any) -> Tensor:
    """Return `waveform` as a float32 tensor, without a copy where possible."""
    match waveform:
        case np.ndarray() if waveform.dtype.kind == "f":
            can_share_memory = waveform.dtype == np.float32 and waveform.flags.writeable and waveform.flags.c_contiguous
            return torch.from_numpy(waveform if can_share_memory else waveform.astype(np.float32, "C"))
        case Tensor() if waveform.dtype.is_floating_point:
            return waveform.detach().float()
        case np.ndarray() | Tensor():
            raise AudioError(f"samples must be floating point, not {waveform.dtype}; divide 16-bit samples by 32768")
        case _:
            raise AudioError(f"a waveform must be an array or a tensor, not {type(waveform).__name__}")


def split_into_windows(chunks: Iterable[Chunk], hop_seconds: float, overlap_seconds: float = 0.0) -> Iterator[Window]:
    """Split a stream into windows. The last window holds the remainder, from 0.5 to 1.5 hops.

    Args:
        chunks: The recording, in chunks of any length.
        hop_seconds: The interval between window starts.
        overlap_seconds: How far each window extends into the next.
    """
    buffer: list[Tensor] = []
    buffered_samples = 0
    window_count = 0
    start = 0
    start_overlap = 0
    for samples, sample_rate in chunks:
        buffer.append(samples)
        buffered_samples += samples.shape[1]
        while buffered_samples > _MAX_LAST_WINDOW_HOPS * hop_seconds * sample_rate:
            window_count += 1
            hop = round(window_count * hop_seconds * sample_rate) - start  # rounding errors do not accumulate
            overlap = round(overlap_seconds * sample_rate)
            pending = concatenate_samples(buffer)
            yield Window(
                samples=pending[:, : hop + overlap],
                sample_rate=sample_rate,
                start=start,
                start_overlap=start_overlap,
                end_overlap=overlap,
                is_last=False,
            )
            buffer = [pending[:, hop:]]
            buffered_samples -= hop
            start += hop
            start_overlap = overlap
    if not buffer:
        raise AudioError("there are no samples")
    yield Window(
        samples=concatenate_samples(buffer),
        sample_rate=sample_rate,
        start=start,
        start_overlap=start_overlap,
        end_overlap=0,
        is_last=True,
    )


def concatenate_samples(segments: Sequence[Tensor]) -> Tensor:
    """Concatenate `segments` (..., sample) in time. A single segment is returned without a copy."""
    return segments[0] if len(segments) == 1 else torch.cat(list(segments), -1)
