from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch
from scipy import signal

import speechmc
from speechmc.audio.read import AudioFile, read_audio
from speechmc.audio.stream import Chunk
from speechmc.audio.write import AudioWriter
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.errors import AudioError
from tests.helpers import RATE, add_noise, load_speech, resample_to, write_audio

WAVEFORM = add_noise(load_speech("john"), 20)


@pytest.mark.parametrize(
    ("name", "container", "subtype"),
    [
        *(("a.wav", "WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
        ("a.WAV", "RF64", "PCM_16"),
        ("a.flac", "FLAC", "PCM_24"),
        ("a.aiff", "AIFF", "PCM_16"),
        ("a.sph", "NIST", "PCM_16"),
        ("really a flac: #1?.mp3", "FLAC", "PCM_16"),
    ],
)
def test_lossless_formats_match_libsndfile(tmp_path, name, container, subtype):
    path = write_audio(tmp_path / name, np.stack([WAVEFORM, -0.5 * WAVEFORM]), format=container, subtype=subtype)
    samples, rate = read_audio(path)
    np.testing.assert_allclose(samples, soundfile.read(path)[0].T, atol=1e-6)
    assert rate == RATE


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "mp3"), ("a.m4a", "aac"), ("a.mp4", "aac"), ("a.opus", "libopus"), ("a.ogg", None)]
)
def test_lossy_formats_preserve_speaker_identity(library, tmp_path, name, codec):
    if codec:
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream(codec, RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(WAVEFORM[None], "fltp", "mono")
            frame.sample_rate = RATE
            container.mux(stream.encode(frame) + stream.encode(None))
    else:
        write_audio(tmp_path / name, WAVEFORM)
    assert speechmc.identify(*read_audio(tmp_path / name), library).speaker == "john"


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("a.wav", lambda data: data[:44], "no samples"),
        ("a.wav", lambda data: b"", "empty"),
        ("a.wav", lambda data: b"words, not sound" * 50, "not audio"),
        ("a.wav", lambda data: b"RIFX" + data[4:], "big-endian"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, corrupt, message):
    path = write_audio(tmp_path / name, WAVEFORM)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(AudioError, match=message):
        read_audio(path)


def test_playlist_is_rejected(tmp_path):
    write_audio(tmp_path / "other.wav", WAVEFORM)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(AudioError, match="not audio"):
        read_audio(tmp_path / "list.wav")


def encode_media(
    path,
    codec,
    *,
    start_seconds=0.0,
    keep_packet=lambda seconds: True,
    video=False,
    tracks=(WAVEFORM,),
    default_track=0,
):
    """Encode `tracks` at 48 kHz, and mux only the packets whose timestamp satisfies `keep_packet`."""
    sample_rate = 48_000
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("mpeg4", rate=10, width=32, height=32) if video else None
        streams = [container.add_stream(codec, sample_rate, layout="mono") for _ in tracks]
        packets = []
        for index, (stream, audio) in enumerate(zip(streams, tracks)):
            stream.disposition = av.stream.Disposition.default.value if index == default_track else 0
            frame = av.AudioFrame.from_ndarray(resample_to(audio, sample_rate)[None], "fltp", "mono")
            frame.sample_rate = sample_rate
            frame.pts = round(sample_rate * start_seconds)
            frame.time_base = Fraction(1, sample_rate)
            track_packets = stream.encode(frame) + stream.encode(None)
            packets += [packet for packet in track_packets if keep_packet(packet.pts * packet.time_base)]
        if video:
            for index in range(30):
                frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), "uint8"), "rgb24")
                frame.pts = index
                packets += video_stream.encode(frame)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def read_with_warnings(path):
    """Return the audio as 16 kHz mono, and the decoder's warnings."""
    audio_file = AudioFile(path)
    chunks = list(audio_file.read_chunks())
    samples = torch.cat([chunk.samples for chunk in chunks], 1)
    mono = convert_to_mono(Chunk(samples, chunks[0].sample_rate))
    return mono.numpy(), list(audio_file.warnings)


def measure_delay(audio):
    """Return the delay in seconds of the last half second of `WAVEFORM` within `audio`."""
    template = WAVEFORM[-RATE // 2 :]
    position = signal.correlate(audio, template, "valid").argmax()
    return (position - len(WAVEFORM) + len(template)) / RATE


@pytest.mark.parametrize(
    ("name", "options", "expected_delay", "expects_warning"),
    [
        ("a.mkv", {"start_seconds": 0.8}, 0.8, False),
        ("a.mp4", {"keep_packet": lambda seconds: not 0.5 <= seconds < 1}, 0, True),
        ("a.mkv", {"tracks": (0 * WAVEFORM, WAVEFORM), "default_track": 1}, 0, False),
    ],
    ids=["delayed start", "gap", "second track"],
)
def test_video_audio_stays_synchronized(tmp_path, name, options, expected_delay, expects_warning):
    audio, warnings = read_with_warnings(encode_media(tmp_path / name, "aac", video=True, **options))
    assert measure_delay(audio) == pytest.approx(expected_delay, abs=0.03)
    assert bool(warnings) == expects_warning


def test_missing_ogg_page_becomes_silence(tmp_path):
    path = encode_media(tmp_path / "a.ogg", "libopus", tracks=[np.r_[load_speech("cori", 0, 4), WAVEFORM]])
    pages = path.read_bytes().split(b"OggS")
    path.write_bytes(b"OggS".join(pages[:4] + pages[5:]))
    audio, warnings = read_with_warnings(path)
    assert measure_delay(audio) == pytest.approx(4, abs=0.03)
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("corrupt", "seconds", "expects_warning"),
    [
        (lambda data: data * 2, 4, False),
        (lambda data: data + bytes(1000), 2, False),
        (lambda data: data[:5000] + b"\xff" * 600 + data[5600:], 2, True),
    ],
    ids=["concatenated", "padded", "damaged"],
)
def test_malformed_mp3_is_decoded(tmp_path, corrupt, seconds, expects_warning):
    path = encode_media(tmp_path / "a.mp3", "libmp3lame")
    path.write_bytes(corrupt(path.read_bytes()))
    audio, warnings = read_with_warnings(path)
    assert len(audio) / RATE == pytest.approx(seconds, abs=0.12)
    assert bool(warnings) == expects_warning
    assert measure_delay(audio) % 2 == pytest.approx(0, abs=0.12) or measure_delay(audio) == pytest.approx(0, abs=0.12)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "W64", "RF64", "NIST", "FLAC", "AU"])
def test_truncated_file_is_decoded_with_warning(tmp_path, container):
    path = write_audio(tmp_path / "a.wav", WAVEFORM, format=container, subtype="PCM_16")
    assert read_with_warnings(path)[1] == []
    path.write_bytes(path.read_bytes()[:30_000])
    audio, warnings = read_with_warnings(path)
    assert "cut short" in warnings[-1]
    np.testing.assert_allclose(audio[:12_000], WAVEFORM[:12_000], atol=1e-4)


@pytest.mark.parametrize(
    "sizes_by_offset", [{4: 10_036, 40: 10_000}, {40: 10_000}], ids=["RIFF and data sizes", "data size"]
)
def test_understated_wav_size_warns(tmp_path, sizes_by_offset):
    path = write_audio(tmp_path / "a.wav", WAVEFORM)
    data = bytearray(path.read_bytes())
    for offset, size in sizes_by_offset.items():
        data[offset : offset + 4] = size.to_bytes(4, "little")
    path.write_bytes(data)
    audio, (warning,) = read_with_warnings(path)
    assert "understate" in warning
    assert len(audio) == len(WAVEFORM) or "not used" in warning


def test_enhance_preserves_title_and_time_reference(command):
    tags = {"title": "Café", "time_reference": "172800000"}
    writer = AudioWriter(Path("a.wav"), RATE, 1, "pcm16", tags)
    writer.write(WAVEFORM[None])
    writer.close()
    assert command("enhance", "a.wav", "-o", "out")[0] == 0
    with av.open("out/a.wav") as container:
        assert container.metadata.items() >= tags.items()
    assert b"bext" in Path("out/a.wav").read_bytes()[:200]


@pytest.mark.parametrize(
    ("output_format", "rate", "channels"), [("float", RATE, 32), ("pcm16", 8000, 2), ("flac", 96_001, 8)]
)
def test_writer_is_deterministic_and_round_trips(tmp_path, output_format, rate, channels):
    samples = WAVEFORM.reshape(channels, -1)
    for name in "ab":
        writer = AudioWriter(tmp_path / name, rate, channels, output_format)
        for segment in np.split(samples, 4, 1):
            writer.write(segment)
        writer.close()
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert read_audio(tmp_path / "a").sample_rate == rate
    np.testing.assert_allclose(read_audio(tmp_path / "a").samples, samples, atol=2e-5)


def test_non_utf8_tags_do_not_prevent_decoding(tmp_path):
    path = tmp_path / "tagged.wav"
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        file.title = "caf?"
        file.write(np.full(100, 0.25))
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1"), 1))
    assert read_audio(path).samples.tolist() == [[0.25] * 100]
