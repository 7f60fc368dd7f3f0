"""A WAV gives the same samples, warnings and errors by name and through a pipe."""

import io
import struct

import numpy as np
import pytest
import soundfile
import torch

from speechmc.audio import read, wav
from speechmc.audio.read import AudioFile, read_standard_input
from speechmc.errors import AudioError

RATE = 16_000
SAMPLES = np.random.default_rng(0).integers(-3000, 3000, 2 * RATE).astype("<i2")
SAMPLE_BYTES = SAMPLES.tobytes()
WAVEFORM = SAMPLES / 2**15


def make_chunk(chunk_id, content, size=None):
    return chunk_id + struct.pack("<I", len(content) if size is None else size) + content + bytes(len(content) % 2)


def make_title(text):
    return make_chunk(b"LIST", b"INFO" + make_chunk(b"INAM", text + b"\0"))


def make_wav(*, before=b"", after=b"", data_size=None, riff_size=None, format_tag=1, channel_count=1):
    format_chunk = make_chunk(b"fmt ", struct.pack("<HHIIHH", format_tag, channel_count, RATE, 2 * RATE, 2, 16))
    data_chunk = make_chunk(b"data", SAMPLE_BYTES, data_size)
    return make_chunk(b"RIFF", b"WAVE" + format_chunk + before + data_chunk + after, riff_size)


def encode_wav(waveform, subtype, **options):
    stream = io.BytesIO()
    soundfile.write(stream, waveform, RATE, subtype, **{"format": "WAV", **options})
    return stream.getvalue()


class MockPipe:
    """Standard input that delivers `data` in blocks. If `is_live`, a read past `data` fails instead of blocking."""

    def __init__(self, data, block_size, *, is_live=False):
        self.stream = io.BytesIO(data)
        self.block_size = block_size
        self.is_live = is_live

    def read(self, descriptor, size):
        block = self.stream.read(min(size, self.block_size))
        assert block or not self.is_live, "the reader waits for more input"
        return block


@pytest.fixture(params=["file", "pipe", "fragmented pipe"])
def read_wav(request, tmp_path, monkeypatch):
    """A function from the bytes of a WAV to its samples (channel, sample) and warnings."""

    def read_file(data):
        audio_file = AudioFile(tmp_path / "a.wav")
        audio_file.path.write_bytes(data)
        samples = torch.cat([chunk.samples for chunk in audio_file.read_chunks()], 1)
        return samples.numpy(), list(audio_file.warnings)

    def read_pipe(data):
        monkeypatch.setattr(read, "os", MockPipe(data, 2**16 if request.param == "pipe" else 333))
        warnings = []
        samples = torch.cat([chunk.samples for chunk in read_standard_input(warnings.append)], 1)
        return samples.numpy(), warnings

    return read_file if request.param == "file" else read_pipe


VALID_FILES = {
    "plain": make_wav(),
    "data in a tag": make_wav(before=make_title(b"data talk")),
    "long leading tag": make_wav(before=make_title(b"data" * 20_000)),
    "long unknown chunk": make_wav(before=make_chunk(b"JUNK", bytes(100_001))),
    "trailing tag": make_wav(after=make_title(b"talk")),
    "long trailing tag": make_wav(after=make_title(b"talk" * 20_000)),
    "ID3v1 tag": make_wav() + b"TAG" + b"talk".ljust(125, b"\0"),
    "short zero padding": make_wav() + bytes(100),
    "long zero padding": make_wav() + bytes(2**15),
    "zero sizes": make_wav(data_size=0, riff_size=0),
    "sizes of sox": make_wav(data_size=0x7FFFF000, riff_size=0x7FFFF024),
    "sizes of FFmpeg": make_wav(data_size=0xFFFFFFFF, riff_size=0xFFFFFFFF),
    "RF64 with trailing tag": encode_wav(SAMPLES, "PCM_16", format="RF64") + make_title(b"talk"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_tags_and_unknown_sizes_do_not_change_samples(read_wav, name):
    samples, warnings = read_wav(VALID_FILES[name])
    np.testing.assert_array_equal(samples, [WAVEFORM])
    assert warnings == []


@pytest.mark.parametrize(
    "sizes", [{"data_size": 10_000}, {"data_size": 10_001, "riff_size": 10_037}, {"data_size": 63_000}], ids=str
)
def test_understated_size_is_read_to_the_end_with_warning(read_wav, sizes):
    samples, warnings = read_wav(make_wav(**sizes))
    np.testing.assert_array_equal(samples, [WAVEFORM])
    assert warnings == ["the header understates the length; the whole file was used"]


def test_silence_after_an_understated_size_is_preserved(read_wav):
    samples, _ = read_wav(make_wav() + bytes(20_000) + SAMPLE_BYTES)
    np.testing.assert_array_equal(samples, [np.concatenate([WAVEFORM, np.zeros(10_000), WAVEFORM])])


@pytest.mark.parametrize(
    "layout", [{"after": make_title(b"talk")}, {"data_size": 10_000}], ids=["exact size", "placeholder"]
)
def test_size_in_the_placeholder_range_selects_only_samples(read_wav, monkeypatch, layout):
    monkeypatch.setattr(wav, "_UNKNOWN_SIZE", 10_000)  # avoids a file of 2 GB
    samples, warnings = read_wav(make_wav(**layout))
    np.testing.assert_array_equal(samples, [WAVEFORM])
    assert warnings == []


FILES_WITH_UNUSED_DATA = {
    "second recording": encode_wav(SAMPLES, "PCM_24") * 2,
    "second recording after a tag": make_wav(after=make_title(b"talk")) * 2,
    "short data past the RIFF size": make_wav() + SAMPLE_BYTES[:1000],
}


@pytest.mark.parametrize("name", FILES_WITH_UNUSED_DATA)
def test_unused_data_is_reported(read_wav, name):
    samples, warnings = read_wav(FILES_WITH_UNUSED_DATA[name])
    np.testing.assert_array_equal(samples, [WAVEFORM])
    assert warnings == ["the header may understate the length; data past that length was not used"]


@pytest.mark.parametrize("container", ["WAV", "RF64"])
def test_truncated_input_is_decoded_with_warning(read_wav, container):
    samples, warnings = read_wav(encode_wav(SAMPLES, "PCM_16", format=container)[:-1999])
    np.testing.assert_array_equal(samples, [WAVEFORM[:-1000]])
    assert warnings == ["the file is cut short; the available samples were used"]


@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW", "MS_ADPCM", "IMA_ADPCM"]
)
def test_encodings_match_libsndfile(read_wav, subtype):
    data = encode_wav(np.stack([WAVEFORM, -0.5 * WAVEFORM], 1), subtype)
    samples, warnings = read_wav(data)
    expected = soundfile.read(io.BytesIO(data))[0].T
    tolerance = 0.01 if "ADPCM" in subtype else 1e-7  # ADPCM decoders round their predictions differently
    np.testing.assert_allclose(samples, expected, atol=tolerance)
    assert warnings == []


INVALID_FILES = {
    "RIFX": (encode_wav(SAMPLES, "PCM_16", endian="BIG"), "big-endian"),
    "unknown format tag": (make_wav(format_tag=0x1234), "unknown format tag"),
    "no channels": (make_wav(channel_count=0), "channels|damaged"),
    "headerless samples": (SAMPLE_BYTES, "not audio"),
}
INCOMPLETE_FILES = {
    "empty": (b"", "empty"),
    "partial header": (make_wav()[:30], "damaged"),
    "header only": (make_wav()[:44], "no samples"),
    "partial sample": (make_wav()[:45], "no samples"),
}


@pytest.mark.parametrize("name", INVALID_FILES | INCOMPLETE_FILES)
def test_invalid_input_error_names_the_cause(read_wav, name):
    data, message = (INVALID_FILES | INCOMPLETE_FILES)[name]
    with pytest.raises(AudioError, match=message):
        read_wav(data)


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_live_stream_fails_without_waiting_for_its_end(monkeypatch, name):
    data, message = INVALID_FILES[name]
    monkeypatch.setattr(read, "os", MockPipe(data[:200], 7, is_live=True))
    with pytest.raises(AudioError, match=message):
        next(read_standard_input(pytest.fail))


def test_live_stream_yields_each_sample_on_arrival(monkeypatch):
    data = make_wav(before=make_title(b"data talk"))
    header_size = len(data) - len(SAMPLE_BYTES)
    monkeypatch.setattr(read, "os", MockPipe(data[: header_size + 6], 1, is_live=True))
    chunks = read_standard_input(pytest.fail)
    assert [next(chunks).samples.item() for _ in range(3)] == WAVEFORM[:3].tolist()


def test_real_wav_files_match_libsndfile(read_wav, real_data):
    paths = sorted((real_data / "formats").glob("*.wav"))
    assert paths
    for path in paths:
        samples, warnings = read_wav(path.read_bytes())
        np.testing.assert_allclose(samples, soundfile.read(path, always_2d=True)[0].T, atol=1e-6, err_msg=path.name)
        assert warnings == [], path.name
