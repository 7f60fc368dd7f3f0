"""Warnings and errors of `speechmc enhance - -o -` for malformed input."""

import io
import subprocess
import sys
from unittest.mock import Mock

import pytest
import soundfile

from speechmc.cli import pipe
from speechmc.errors import AudioError
from tests.helpers import RATE, load_speech

TIMEOUT_SECONDS = 120


def test_understated_size_is_enhanced_in_full_with_warning():
    stream = io.BytesIO()
    soundfile.write(stream, load_speech("john", 0, 1), RATE, "PCM_16", format="WAV")
    wav_bytes = bytearray(stream.getvalue())
    wav_bytes[40:44] = (1000).to_bytes(4, "little")
    arguments = [sys.executable, "-m", "speechmc", "enhance", "-", "-o", "-", "output_format=pcm16"]
    process = subprocess.run(arguments, input=wav_bytes, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
    assert len(soundfile.read(io.BytesIO(process.stdout))[0]) == RATE
    assert process.stderr.decode().splitlines() == [
        "speechmc: standard input: warning: the header understates the length; the whole file was used"
    ]


def test_audio_error_is_reported_in_one_line(command, monkeypatch):
    monkeypatch.setattr(pipe, "read_standard_input", Mock(side_effect=AudioError("the file is empty")))
    status, _, errors = command("enhance", "-", "-o", "-")
    assert status == 2
    assert errors == "speechmc: error: cannot read standard input as WAV: the file is empty\n"


def test_unexpected_reader_error_is_raised_instead_of_hanging(command, monkeypatch):
    monkeypatch.setattr(pipe, "read_standard_input", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        command("enhance", "-", "-o", "-")
