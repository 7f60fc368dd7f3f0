"""Streaming through `speechmc enhance - -o -`."""

import io
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_speech,
    make_conversation,
)

TIMEOUT_SECONDS = 60


def start_pipe(*options):
    arguments = [sys.executable, "-m", "speechmc", "enhance", "-", "-o", "-", *options]
    return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)


def encode_wav(audio):
    stream = io.BytesIO()
    soundfile.write(stream, audio, RATE, "PCM_16", format="WAV")
    return stream.getvalue()


def read_output(process, byte_count):
    """Read at least `byte_count` bytes, unless the process exits or a read times out."""
    output = b""
    while len(output) < byte_count:
        readable, _, _ = select.select([process.stdout], [], [], TIMEOUT_SECONDS)
        if not readable or process.poll() is not None:
            break
        output += process.stdout.read(byte_count)
    return output


def test_pipe_enhances_audio_and_prints_speaker_changes(library_file):
    clean = np.concatenate([load_speech("cori", 0, 3), load_speech("john", 1, 3)])
    noisy = add_noise(clean)
    with start_pipe("-l", library_file) as process:
        output, errors = process.communicate(encode_wav(noisy))
    assert process.returncode == 0
    data_offset = output.index(b"data") + 8  # after the chunk's ID and size
    enhanced = np.frombuffer(output[data_offset:], np.float32)
    assert len(enhanced) == len(clean)
    assert compute_si_sdr_gain(enhanced, noisy, clean) > 4
    assert [word for word in errors.decode().split() if word in SPEAKER_NAMES] == ["cori", "john"]


@pytest.mark.parametrize("termination", ["interrupt", "close"])
def test_pipe_writes_before_end_of_input_and_exits_cleanly(termination):
    conversation = make_conversation(SPEAKER_NAMES, 40)
    wav_bytes = encode_wav(add_noise(sum(conversation.tracks.values()), 25))
    with start_pipe("output_format=pcm16") as process:
        process.stdin.write(wav_bytes[:20_000])
        assert len(read_output(process, 7000)) >= 7000
        if termination == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(wav_bytes[20_000:60_000])
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert process.stderr.read() == b""
