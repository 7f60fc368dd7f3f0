"""Reading audio files and standard input with FFmpeg, through PyAV."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import av
import torch
from av.container import InputContainer
from av.stream import Disposition

from speechmc.audio.decoding import (
    GAP_WARNING,
    MAX_TAG_BYTES,
    STRICT_TOLERANCE_SECONDS,
    TRUNCATED_WARNING,
    UNUSED_DATA_WARNING,
    PacketDecoder,
    merge_frames,
)
from speechmc.audio.stream import Chunk
from speechmc.audio.wav import SIGNATURE_BYTES, has_wav_signature, read_wav_file, read_wav_pipe
from speechmc.errors import AudioError

_DEMUXER_OPTIONS = {
    # Without the whitelists, FFmpeg follows playlists and URLs.
    "protocol_whitelist": "file",
    "format_whitelist": "aac,aiff,amr,ape,asf,au,avi,caf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav,wv",
    "max_probe_packets": "1",  # more would take longer than decoding a short file
}
_EXACT_DURATION_FORMATS = {"aiff", "ape", "au", "caf", "flac", "nistsphere", "w64", "wav", "wv"}
_ESTIMATED_DURATION_FORMATS = {"mp3", "mov,mp4,m4a,3gp,3g2,mj2"}
_ESTIMATE_TOLERANCE_SECONDS = 0.5  # an estimated duration may exceed the decoded one by this much...
_ESTIMATE_TOLERANCE_FRACTION = 0.2  # ...or by this fraction of it
_IGNORED_TAGS = {
    "encoder",
    "encoded_by",
    "major_brand",
    "minor_version",
    "compatible_brands",
    "duration",
    "handler_name",
}
_MAX_TAG_FRACTION = 0.1  # of the file size; replaces `MAX_TAG_BYTES` for large files
_STDIN_DESCRIPTOR = 0


@dataclass
class AudioFile:
    """The default audio stream of a file. Reading it populates `tags` and `warnings`.

    Timing is preserved: a delayed start, a timestamp gap or an undecodable packet becomes silence.
    """

    path: Path
    tags: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set

    def read_chunks(self) -> Iterator[Chunk]:
        """Yield the decoded audio, and raise `AudioError` at the position where decoding fails."""
        with _translate_ffmpeg_errors():
            if has_wav_signature(self._read_signature()):
                yield from merge_frames(read_wav_file(self.path, self._set_tags, self._add_warning))
            else:
                with av.open(f"file:{self.path.absolute()}", container_options=_DEMUXER_OPTIONS) as container:
                    yield from merge_frames(self._decode_frames(container))

    def _add_warning(self, message: str) -> None:
        self.warnings[message] = None

    def _set_tags(self, tags: dict[str, str]) -> None:
        self.tags = {key.lower(): value for key, value in tags.items() if key.lower() not in _IGNORED_TAGS}

    def _read_signature(self) -> bytes:
        """Return the first bytes of the file, which must be a nonempty regular file."""
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise AudioError("the path is not a regular file")
        with self.path.open("rb") as stream:
            signature = stream.read(SIGNATURE_BYTES)
        if not signature:
            raise AudioError("the file is empty")
        return signature

    def _decode_frames(self, container: InputContainer) -> Iterator[Chunk]:
        stream = _select_audio_stream(container)
        self._set_tags({**stream.metadata, **container.metadata})
        # An audio-only file starts at its first sample. The audio of a video follows the container's clock.
        origin_seconds = (container.start_time or 0) / av.time_base if _has_video(container) else None
        time_base = float(stream.time_base or 0)
        decoder = PacketDecoder(time_base, origin_seconds)
        for packet in container.demux(stream):
            yield from decoder.decode_packet(packet)
        if not decoder.sample_count:
            raise AudioError("the file is damaged" if decoder.has_decode_error else "there are no samples")
        if decoder.has_gaps:
            self._add_warning(GAP_WARNING)
        self._check_duration(container, decoder, (stream.duration or 0) * time_base)

    def _check_duration(self, container: InputContainer, decoder: PacketDecoder, declared_seconds: float) -> None:
        """Add a warning if the decoded audio disagrees with `declared_seconds` or with the file size."""
        missing_seconds = declared_seconds - decoder.seconds
        is_exact = container.format.name in _EXACT_DURATION_FORMATS
        is_truncated = decoder.is_truncated or (is_exact and missing_seconds > STRICT_TOLERANCE_SECONDS)
        estimate_tolerance = max(_ESTIMATE_TOLERANCE_SECONDS, _ESTIMATE_TOLERANCE_FRACTION * decoder.seconds)
        if is_truncated:
            self._add_warning(TRUNCATED_WARNING)
        elif container.format.name in _ESTIMATED_DURATION_FORMATS and missing_seconds > estimate_tolerance:
            self._add_warning("the audio is shorter than its declared duration, and may be cut short")
        elif is_exact and len(container.streams) == 1:
            file_size = container.size or 0
            if file_size - decoder.end_offset > max(MAX_TAG_BYTES, _MAX_TAG_FRACTION * file_size):
                self._add_warning(UNUSED_DATA_WARNING)


def read_audio(path: Path) -> Chunk:
    """Decode the whole file at `path` into one chunk."""
    chunks = list(AudioFile(path).read_chunks())
    return Chunk(torch.cat([chunk.samples for chunk in chunks], 1), chunks[0].sample_rate)


def read_standard_input(add_warning: Callable[[str], None]) -> Iterator[Chunk]:
    """Yield the samples of a WAV on standard input as they arrive. `add_warning` gets what `AudioFile` would list."""
    with _translate_ffmpeg_errors():
        yield from read_wav_pipe(partial(os.read, _STDIN_DESCRIPTOR), add_warning)


@contextmanager
def _translate_ffmpeg_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise AudioError("the file is damaged, or is not audio in a known format") from error
    except OSError as error:
        raise AudioError(f"cannot be read: {error.strerror}") from error


def _select_audio_stream(container: InputContainer) -> av.AudioStream:
    """Return the audio stream that is flagged as the default, or else the first."""
    streams = container.streams.audio
    if not streams:
        raise AudioError("the file has no audio stream")
    return next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])


def _has_video(container: InputContainer) -> bool:
    """Return whether `container` has a video stream other than cover art."""
    return any(not stream.disposition & Disposition.attached_pic for stream in container.streams.video)
