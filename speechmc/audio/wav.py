"""Reading WAV from a file or a pipe, with the same result.

FFmpeg parses the header and decodes the samples. This module decides only where the samples end, because recorders
leave wrong sizes in the header, and FFmpeg neither reports nor corrects them.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer

from speechmc.audio.decoding import (
    GAP_WARNING,
    MAX_TAG_BYTES,
    TRUNCATED_WARNING,
    UNUSED_DATA_WARNING,
    PacketDecoder,
    convert_frame,
)
from speechmc.audio.stream import Chunk, check_layout
from speechmc.errors import AudioError

SIGNATURE_BYTES = 12

_SIGNATURE = re.compile(rb"(RIFF|RIFX|RF64|BW64)....WAVE", re.DOTALL)
# After an optional pad byte: an ID3v2, ID3v1 or APE tag, or the ID and size of a chunk under 16 MB.
_METADATA_START = re.compile(rb".?(ID3[\2-\4]\0|TAG.{125}\Z|APETAGEX|[\w ]{4}...\0)", re.DOTALL)
_CHUNK_HEADER_BYTES = 8  # the ID and the size, which the size excludes
_PAD_BYTES = 1  # follows a chunk of odd size
_RF64_DATA_SIZE = slice(28, 36)  # in the ds64 chunk, which is always first
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV written to a pipe declares zero or at least this size, as does one over 2 GB
_SIZE_TOLERANCE_BYTES = 64  # by which the declared size may exceed the samples without a warning
_MAX_PIPED_HEADER_BYTES = 2**24  # bounds the memory for a stream that never reaches its samples
_FILE_READ_BYTES = 2**18
_PIPE_READ_BYTES = 2**13

_HEADER_OPTIONS = {
    "fflags": "+noparse+nofillin",  # the first packet then starts exactly at the first byte of the samples
    "probesize": "32",  # the minimum, since the header states the format
    "max_probe_packets": "1",
}
_PCM_SAMPLE_BYTES = {
    "pcm_u8": 1,
    "pcm_alaw": 1,
    "pcm_mulaw": 1,
    "pcm_s16le": 2,
    "pcm_s24le": 3,
    "pcm_s32le": 4,
    "pcm_f32le": 4,
    "pcm_f64le": 8,
}
_UNDERSTATED_WARNING = "the header understates the length; the whole file was used"


class _SequentialReader:
    """A file object for FFmpeg that reads `blocks` in order and cannot seek."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._current_block = io.BytesIO()
        self.reached_end = False

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, waiting for at most one block. The result is empty only at the end."""
        data = self._current_block.read(size)
        if not data:
            self._current_block = io.BytesIO(next(self._blocks, b""))
            data = self._current_block.read(size)
            self.reached_end = not data
        return data

    def read_blocks(self, byte_count: int) -> Iterator[bytes]:
        """Yield the next `byte_count` bytes as they arrive, or fewer at the end."""
        while byte_count and (block := self.read(byte_count)):
            byte_count -= len(block)
            yield block

    def read_remainder(self) -> Iterator[bytes]:
        """Yield all unread bytes as they arrive."""
        yield self._current_block.read()
        yield from self._blocks


def has_wav_signature(prefix: bytes) -> bool:
    """Return whether `prefix`, the first `SIGNATURE_BYTES` of a file, starts any variant of WAV."""
    return bool(_SIGNATURE.match(prefix))


def read_wav_file(
    path: Path, set_tags: Callable[[dict[str, str]], None], add_warning: Callable[[str], None]
) -> Iterator[Chunk]:
    """Yield the samples of the WAV file at `path`, and pass its metadata to `set_tags`."""
    with path.open("rb") as stream:
        _check_byte_order(stream.peek())
        with av.open(f"file:{path.absolute()}", "r", "wav", container_options=_HEADER_OPTIONS) as container:
            set_tags(container.metadata)
            data_offset = _find_data_offset(container)
            if data_offset is None:
                raise AudioError("there are no samples")
            header = stream.read(data_offset)
            blocks = iter(partial(stream.read, _FILE_READ_BYTES), b"")
            yield from _decode_samples(container, header, blocks, add_warning)


def read_wav_pipe(read: Callable[[int], bytes], add_warning: Callable[[str], None]) -> Iterator[Chunk]:
    """Yield the samples of a WAV stream as they arrive.

    Given the pipe itself, FFmpeg would wait for 64 kB of PCM, which is 2 s at 16 kHz, to check it for S/PDIF frames.
    It is given the bytes received so far instead, until they include a sample.

    Args:
        read: Like `os.read`: waits for at least one byte, and returns none at the end of the stream.
        add_warning: Receives a message if the stream disagrees with its header.
    """
    received = b""
    data_offset = None
    while data_offset is None:
        block = read(max(_PIPE_READ_BYTES, len(received)))
        received += block
        if not received:
            raise AudioError("the file is empty")
        if len(received) > _MAX_PIPED_HEADER_BYTES:
            raise AudioError(f"there are no samples in the first {_MAX_PIPED_HEADER_BYTES:,} bytes")
        _check_byte_order(received)
        reader = _SequentialReader([received])
        try:
            container = av.open(reader, "r", "wav", container_options=_HEADER_OPTIONS)
        except av.FFmpegError:
            if block and reader.reached_end:
                continue
            raise
        with container:
            data_offset = _find_data_offset(container)
            if data_offset is not None:
                blocks = chain([received[data_offset:]], iter(partial(read, _PIPE_READ_BYTES), b""))
                yield from _decode_samples(container, received[:data_offset], blocks, add_warning)
            elif not block:
                raise AudioError("there are no samples")


def _check_byte_order(prefix: bytes) -> None:
    if prefix.startswith(b"RIFX"):  # FFmpeg would decode the samples as little-endian
        raise AudioError("big-endian WAV (RIFX) is not supported; convert it with sox")


def _find_data_offset(container: InputContainer) -> int | None:
    """Return the byte offset of the first sample in `container`, or None if it has no samples."""
    streams = container.streams.audio
    if not streams or streams[0].codec_context is None:
        raise AudioError("the WAV header has an unknown format tag")
    return next((packet.pos for packet in container.demux(streams[0]) if packet.size), None)


def _decode_samples(
    container: InputContainer, header: bytes, blocks: Iterable[bytes], add_warning: Callable[[str], None]
) -> Iterator[Chunk]:
    """Decode `blocks`, which are all the bytes after `header`. `container` has parsed that header."""
    codec = container.streams.audio[0].codec_context
    check_layout(codec.sample_rate, codec.channels)
    sample_blocks = _select_sample_bytes(header, _SequentialReader(blocks), add_warning)
    if codec.name in _PCM_SAMPLE_BYTES:
        chunks = _decode_pcm(codec, sample_blocks)
    else:
        chunks = _decode_compressed(header, sample_blocks, add_warning)
    first_chunk = next(chunks, None)
    if first_chunk is None:
        raise AudioError("there are no samples")
    yield first_chunk
    yield from chunks


def _select_sample_bytes(
    header: bytes, reader: _SequentialReader, add_warning: Callable[[str], None]
) -> Iterator[bytes]:
    """Yield the declared bytes of samples from `reader`, and then the rest if that is also samples."""
    declared_size = _get_declared_size(header)
    if not declared_size:
        yield from reader.read_remainder()
        return
    may_be_placeholder = header.startswith(b"RIFF") and declared_size >= _UNKNOWN_SIZE
    missing_bytes = declared_size
    for block in reader.read_blocks(declared_size):
        missing_bytes -= len(block)
        yield block
    if missing_bytes > _SIZE_TOLERANCE_BYTES and not may_be_placeholder:
        add_warning(TRUNCATED_WARNING)

    zero_count, trailer = _read_trailer(reader)
    if len(trailer) <= _PAD_BYTES:
        return
    riff_size = int.from_bytes(header[4:8], "little")
    bytes_past_riff = len(header) + declared_size + zero_count + len(trailer) - (_CHUNK_HEADER_BYTES + riff_size)
    is_short = len(trailer) < MAX_TAG_BYTES
    if _SIGNATURE.search(trailer, 0, _PAD_BYTES + SIGNATURE_BYTES):  # another recording
        add_warning(UNUSED_DATA_WARNING)
    elif _METADATA_START.match(trailer):
        if not is_short and bytes_past_riff + sum(map(len, reader.read_remainder())) > MAX_TAG_BYTES:
            add_warning(UNUSED_DATA_WARNING)
    elif is_short and bytes_past_riff > 0 and not may_be_placeholder:  # may be a tag of an unknown format
        add_warning(UNUSED_DATA_WARNING)
    else:
        if not may_be_placeholder:
            add_warning(_UNDERSTATED_WARNING)
        for offset in range(0, zero_count, _FILE_READ_BYTES):
            yield bytes(min(_FILE_READ_BYTES, zero_count - offset))
        yield trailer
        yield from reader.read_remainder()


def _read_trailer(reader: _SequentialReader) -> tuple[int, bytes]:
    """Return the number of zero bytes that come next in `reader`, and up to `MAX_TAG_BYTES` bytes after them."""
    zero_count = 0
    trailer = b""
    while not trailer and (block := reader.read(MAX_TAG_BYTES)):
        trailer = block.lstrip(b"\0")
        zero_count += len(block) - len(trailer)
    return zero_count, trailer + b"".join(reader.read_blocks(MAX_TAG_BYTES - len(trailer)))


def _get_declared_size(header: bytes) -> int:
    """Return the size in bytes that `header` declares for the samples after it."""
    size_field = header[-4:] if header.startswith(b"RIFF") else header[_RF64_DATA_SIZE]
    return int.from_bytes(size_field, "little")


def _decode_pcm(codec: av.AudioCodecContext, blocks: Iterable[bytes]) -> Iterator[Chunk]:
    """Decode `blocks` of any size at once, carrying an incomplete sample frame over to the next block."""
    frame_bytes = _PCM_SAMPLE_BYTES[codec.name] * codec.channels
    buffer = b""
    for block in blocks:
        buffer += block
        complete_bytes = len(buffer) // frame_bytes * frame_bytes
        if complete_bytes:
            yield from map(convert_frame, codec.decode(av.Packet(buffer[:complete_bytes])))
            buffer = buffer[complete_bytes:]


def _decode_compressed(header: bytes, blocks: Iterable[bytes], add_warning: Callable[[str], None]) -> Iterator[Chunk]:
    """Decode `blocks` in a codec such as ADPCM or MP3, which FFmpeg must first split into packets."""
    reader = _SequentialReader(chain([header], blocks))
    with av.open(reader, "r", "wav", container_options={"ignore_length": "1", "probesize": "32"}) as container:
        stream = container.streams.audio[0]
        decoder = PacketDecoder(float(stream.time_base or 0), None)
        for packet in container.demux(stream):
            yield from decoder.decode_packet(packet)
    if decoder.has_gaps:
        add_warning(GAP_WARNING)
