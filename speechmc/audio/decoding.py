"""Conversion of demuxed FFmpeg packets to chunks on a gapless timeline."""

from collections.abc import Iterable, Iterator

import av
import numpy as np
import torch

from speechmc.audio.stream import Chunk, check_layout
from speechmc.errors import AudioError

STRICT_TOLERANCE_SECONDS = 0.005  # timing error allowed where the timestamps or the header should be exact
MAX_TAG_BYTES = 2**13  # up to this many bytes after the samples may be metadata

GAP_WARNING = "missing or damaged audio was replaced by silence"
TRUNCATED_WARNING = "the file is cut short; the available samples were used"
UNUSED_DATA_WARNING = "the header may understate the length; data past that length was not used"

_JITTER_TOLERANCE_SECONDS = 0.04  # timestamp error that occurs without any missing audio
_CLOCK_RESET_SECONDS = 1  # a larger backward jump is a chained stream that restarts its clock
_MAX_GAP_SECONDS = 3600
_TAG_PREFIXES = (b"ID3", b"TAG")  # in concatenated MP3s, FFmpeg demuxes the inner tags as a packet
_CHUNK_SAMPLES = 2**17


class PacketDecoder:
    """Decodes the packets of one audio stream in order, and fills timestamp gaps with silence.

    Args:
        time_base: Seconds per timestamp unit.
        origin_seconds: The stream time of output sample 0, or None to start at the first decoded sample.
    """

    def __init__(self, time_base: float, origin_seconds: float | None) -> None:
        self._time_base = time_base
        self._origin_seconds = origin_seconds
        self._sample_rate = 0
        self.sample_count = 0  # including inserted silence
        self.end_offset = 0  # the byte offset of the end of the last nonempty packet
        self.is_truncated = False  # that packet is incomplete
        self.has_decode_error = False  # since the last decoded frame
        self.has_gaps = False  # silence was inserted after the first sample

    @property
    def seconds(self) -> float:
        """The duration of the output so far."""
        return self.sample_count / self._sample_rate

    def decode_packet(self, packet: "av.Packet[av.AudioStream]") -> Iterator[Chunk]:
        """Yield the frames of `packet`, each preceded by silence for any gap. An invalid packet yields nothing."""
        if packet.size:
            self.end_offset = (packet.pos or 0) + packet.size
            self.is_truncated = packet.is_corrupt
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            self.has_decode_error = not bytes(packet).startswith(_TAG_PREFIXES)
            return
        for frame in frames:
            chunk = convert_frame(frame)
            self._sample_rate = chunk.sample_rate
            if frame.pts is not None:
                yield from self._fill_gap(frame.pts * self._time_base, chunk)
            self.sample_count += frame.samples
            self.has_decode_error = False
            yield chunk

    def _fill_gap(self, frame_seconds: float, chunk: Chunk) -> Iterator[Chunk]:
        """Yield the silence between the output so far and `chunk`, whose stream time is `frame_seconds`."""
        if self._origin_seconds is None:
            self._origin_seconds = frame_seconds - self.seconds
        gap_seconds = frame_seconds - self._origin_seconds - self.seconds
        is_gap_likely = self.has_decode_error or self.sample_count == 0
        tolerance = STRICT_TOLERANCE_SECONDS if is_gap_likely else _JITTER_TOLERANCE_SECONDS
        if gap_seconds > tolerance:
            if self.sample_count:
                self.has_gaps = True
            yield from _make_silence(gap_seconds, chunk)
            self.sample_count += round(gap_seconds * self._sample_rate)
        elif gap_seconds < -_CLOCK_RESET_SECONDS:
            self._origin_seconds += gap_seconds


def convert_frame(frame: av.AudioFrame) -> Chunk:
    """Convert `frame`, in any sample format, to float32 with full scale at 1."""
    raw = frame.to_ndarray()
    if not frame.format.is_planar:
        raw = raw.reshape(frame.samples, -1).T
    if raw.dtype.kind == "f":
        samples = raw.astype(np.float32, "C")
    else:
        scale = np.float32(2 ** (1 - 8 * raw.itemsize))
        samples = np.multiply(raw, scale, dtype=np.float32, order="C")
        if raw.dtype.kind == "u":
            samples -= 1
    return Chunk(torch.from_numpy(samples), frame.sample_rate)


def merge_frames(frames: Iterable[Chunk]) -> Iterator[Chunk]:
    """Concatenate small codec `frames` into larger chunks, and check that their layout is valid and constant."""
    buffer: list[torch.Tensor] = []
    buffered_samples = 0
    layout = None
    for samples, sample_rate in frames:
        channel_count, length = samples.shape
        if layout is None:
            layout = (check_layout(sample_rate, channel_count), channel_count)
        if layout != (sample_rate, channel_count):
            raise AudioError(
                f"the sample rate and number of channels change mid-stream, from {layout[0]} Hz and {layout[1]}"
                f" to {sample_rate} Hz and {channel_count}"
            )
        buffer.append(samples)
        buffered_samples += length
        if buffered_samples >= _CHUNK_SAMPLES:
            yield Chunk(torch.cat(buffer, 1), sample_rate)
            buffer = []
            buffered_samples = 0
    if buffer:
        yield Chunk(torch.cat(buffer, 1), sample_rate)


def _make_silence(seconds: float, template: Chunk) -> Iterator[Chunk]:
    """Return `seconds` of zeros with the sample rate and channel count of `template`."""
    if seconds > _MAX_GAP_SECONDS:
        raise AudioError(f"the timestamps jump by {seconds:,.0f} s; the limit is {_MAX_GAP_SECONDS:,} s")
    length = round(seconds * template.sample_rate)
    zeros = template.samples.new_zeros(len(template.samples), 1).expand(-1, length)
    return (Chunk(samples, template.sample_rate) for samples in zeros.split(_CHUNK_SAMPLES, 1))
