"""Encoding audio with FFmpeg, through PyAV. The output is bit-exact: equal samples give equal bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from speechmc.audio.stream import Samples
from speechmc.errors import AudioError


class _Encoding(NamedTuple):
    """The FFmpeg names behind one value of `output_format`."""

    container: str
    codec: str
    sample_format: str


_ENCODINGS = {
    "float": _Encoding("wav", "pcm_f32le", "flt"),
    "pcm16": _Encoding("wav", "pcm_s16le", "s16"),
    "flac": _Encoding("flac", "flac", "s32"),
}
_MAX_FLAC_CHANNELS = 8


def get_suffix(output_format: str) -> str:
    """Return the file suffix for `output_format`, with its dot."""
    return "." + _ENCODINGS[output_format].container


def check_format(output_format: str, channel_count: int) -> None:
    """Raise `AudioError` if `output_format` cannot store `channel_count` channels."""
    if output_format == "flac" and channel_count > _MAX_FLAC_CHANNELS:
        raise AudioError(
            f"FLAC supports up to {_MAX_FLAC_CHANNELS} channels, got {channel_count}; use output_format=float"
        )


class AudioWriter:
    """Encodes samples incrementally. A WAV that exceeds 4 GiB becomes RF64.

    Args:
        path: The output file, or None for standard output.
        sample_rate: In Hz.
        channel_count: Of every array passed to `write`.
        output_format: `float`, `pcm16` or `flac`.
        tags: Metadata for the container. In a WAV file, `time_reference` adds a BWF `bext` chunk.
    """

    def __init__(
        self,
        path: Path | None,
        sample_rate: int,
        channel_count: int,
        output_format: str = "float",
        tags: Mapping[str, str] | None = None,
    ) -> None:
        encoding = _ENCODINGS[output_format]
        if tags is None:
            tags = {}
        options = {"fflags": "+bitexact"}
        if path is None:
            options["flush_packets"] = "1"
        elif encoding.container == "wav":
            options["rf64"] = "auto"
            options["write_bext"] = "1" if "time_reference" in tags else "0"
        url = "pipe:1" if path is None else f"file:{path.absolute()}"
        self._container = av.open(url, "w", encoding.container, None, options)
        self._container.metadata.update(tags)
        self._sample_format = encoding.sample_format
        self._sample_rate = sample_rate
        self._sample_count = 0
        self._layout = f"{channel_count}c" if channel_count <= _MAX_FLAC_CHANNELS else f"{channel_count} channels"
        stream = self._container.add_stream(
            encoding.codec, sample_rate, layout=self._layout, format=self._sample_format
        )
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._container.start_encoding()

    def write(self, samples: Samples) -> None:
        """Append `samples` (channel, sample). Raises `OSError` if the disk is full."""
        if not samples.size:
            return
        interleaved: NDArray[Any] = np.ascontiguousarray(samples.T).reshape(1, -1)
        if self._sample_format == "s16":
            interleaved = _quantize_samples(interleaved, 16).astype(np.int16)
        elif self._sample_format == "s32":  # FLAC stores the top 24 bits
            interleaved = _quantize_samples(interleaved, 24).astype(np.int32) << 8
        frame = av.AudioFrame.from_ndarray(interleaved, self._sample_format, self._layout)
        frame.sample_rate = self._sample_rate
        frame.pts = self._sample_count
        self._sample_count += samples.shape[1]
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and finalize the header."""
        try:
            self._container.mux(self._stream.encode(None))
        finally:
            self._container.close()


def _quantize_samples(samples: Samples, bit_depth: int) -> Samples:
    """Scale, round and clip `samples` to the range of a signed integer of `bit_depth` bits."""
    full_scale = 2 ** (bit_depth - 1)
    return (samples * full_scale).round().clip(-full_scale, full_scale - 1)
