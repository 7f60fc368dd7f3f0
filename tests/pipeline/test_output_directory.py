"""No command, input or kill loses data from an output directory or a library."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile

from speechmc import Library
from speechmc.audio.write import AudioWriter
from speechmc.pipeline.rttm import read_rttm
from tests.helpers import FIXTURES, RATE, SPEAKER_NAMES, add_noise, load_speech, read_csv_rows, si_sdr, write_audio

OUTPUT_DIRECTORY = Path("out")
RESULTS_PATH = OUTPUT_DIRECTORY / "results.csv"
RTTM_PATH = OUTPUT_DIRECTORY / "speakers.rttm"
# Runs the command in argv[2:], and kills itself immediately before rename or append number argv[1].
SELF_KILLING_PROGRAM = """
import os, signal, sys
from speechmc.cli.main import main
remaining_writes = int(sys.argv[1])
def count_write(event, arguments):
    global remaining_writes
    if event == "os.rename" or (event == "open" and arguments[1] == "a"):
        remaining_writes -= 1
        if remaining_writes == 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count_write)
sys.exit(main(sys.argv[2:]))
"""


def read_audio_outputs():
    return {path: path.read_bytes() for path in OUTPUT_DIRECTORY.rglob("*.*") if path.suffix in (".wav", ".flac")}


def run_until_killed(arguments, write_number):
    program = [sys.executable, "-c", SELF_KILLING_PROGRAM, str(write_number)]
    return subprocess.run([*program, *map(str, arguments)], capture_output=True).returncode


def test_same_file_name_in_another_directory_gets_separate_outputs(command, library_file):
    for day, speaker in (("monday", "cori"), ("tuesday", "john"), ("monday", "cori")):
        write_audio(Path(day, "call.wav"), add_noise(load_speech(speaker)))
        assert command("enhance", day, "-l", library_file, "-o", OUTPUT_DIRECTORY)[0] == 0
    rows = read_csv_rows(RESULTS_PATH)
    assert [(row["file"], row["speaker"]) for row in rows] == [("call.wav", "cori"), ("tuesday/call.wav", "john")]
    for row in rows:
        enhanced, _ = soundfile.read(OUTPUT_DIRECTORY / row["output"])
        assert si_sdr(enhanced, load_speech(row["speaker"])) > 12
    assert {segment.file for segment in read_rttm(RTTM_PATH)} == {"call", "tuesday/call"}


def test_different_command_is_rejected_before_writing(command):
    write_audio(Path("a.wav"), load_speech("john"))
    command("enhance", "a.wav", "-o", OUTPUT_DIRECTORY)
    expected_outputs = read_audio_outputs()
    expected_rows = read_csv_rows(RESULTS_PATH)
    status, _, errors = command("separate", "a.wav", "-o", OUTPUT_DIRECTORY)
    assert status == 2
    assert "results of enhance" in errors
    assert read_audio_outputs() == expected_outputs
    assert read_csv_rows(RESULTS_PATH) == expected_rows


def test_user_recordings_inside_the_output_directory_are_processed(command):
    user_path = write_audio(Path("sub/b/user.wav"), load_speech("cori", 0, 1))
    expected_bytes = user_path.read_bytes()
    write_audio(Path("sub/a.wav"), load_speech("john", 0, 1))
    assert command("enhance", "sub", "-o", "sub/b")[0] == 0
    assert [row["file"] for row in read_csv_rows(Path("sub/b/results.csv"))] == ["a.wav", "b/user.wav"]
    assert user_path.read_bytes() == expected_bytes


def test_each_invalid_input_gets_an_error_row(command):
    write_audio(Path("in/good.wav"), load_speech("john", 0, 1))
    write_audio(Path("in/huge.wav"), np.full(RATE, 3e38), subtype="FLOAT")
    write_audio(Path("in/wide.wav"), np.zeros((32, 100)))
    Path("in/loop.wav").symlink_to("loop.wav")
    os.mkfifo("in/pipe.wav")
    assert command("enhance", "in", "-o", OUTPUT_DIRECTORY, "output_format=flac")[0] == 1
    errors = {row["file"]: row["error"] for row in read_csv_rows(RESULTS_PATH)}
    assert "over 1e+12" in errors["huge.wav"]
    assert "cannot be read" in errors["loop.wav"]
    assert "regular" in errors["pipe.wav"]
    assert "8 channels" in errors["wide.wav"]
    assert errors["good.wav"] == ""
    assert list(read_audio_outputs()) == [OUTPUT_DIRECTORY / "good.flac"]


def test_full_disk_prints_one_error_line(command, monkeypatch):
    def raise_disk_full(self, samples):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(AudioWriter, "write", raise_disk_full)
    input_path = write_audio(Path("a.wav"), load_speech("john", 0, 1))
    status, _, errors = command("enhance", input_path, "-o", OUTPUT_DIRECTORY)
    assert status == 2
    assert errors.count("\n") == 1
    assert "disk is full" in errors
    assert not read_audio_outputs()


@pytest.mark.parametrize("variant", [unicodedata.normalize("NFD", "José"), "José "])
def test_speaker_directories_with_equal_normalized_names_are_rejected(command, variant):
    for directory, speaker in (("José", "cori"), (variant, "john")):
        write_audio(Path("speakers", directory, "a.wav"), load_speech(speaker, 0, 5))
    status, _, errors = command("enroll", "speakers", "-l", "lib")
    assert status == 2
    assert "normalize to the same name" in errors
    assert not Path("lib").exists()


def test_version_1_output_directory_is_migrated_without_loss(command):
    shutil.copytree(FIXTURES / "output-v1", ".", dirs_exist_ok=True)
    original_outputs = read_audio_outputs()
    original_rows = read_csv_rows(RESULTS_PATH)
    assert command("separate", "in", "-o", OUTPUT_DIRECTORY)[0] == 2

    write_audio(Path("later/a.flac"), load_speech("cori", 0, 1))
    options = ["-l", FIXTURES / "library-v1.safetensors", "-o", OUTPUT_DIRECTORY, "output_format=flac"]
    assert command("enhance", "later", *options)[0] == 0
    assert read_audio_outputs().items() > original_outputs.items()
    assert all(old.items() <= new.items() for old, new in zip(original_rows, read_csv_rows(RESULTS_PATH)))
    assert [segment.speaker for segment in read_rttm(RTTM_PATH)][:2] == ["guest-1", "guest-1"]

    assert command("enhance", "in", *options)[0] == 0
    assert [row["output"] for row in read_csv_rows(RESULTS_PATH)] == ["a.flac", "b.flac", "a-2.flac"]
    assert len(read_audio_outputs()) == 3


@pytest.mark.parametrize(("seed", "main_command"), [(0, "enhance"), (1, "separate")])
def test_random_sequence_of_commands_and_kills_loses_no_data(command, library, seed, main_command):
    generator = np.random.default_rng(seed)
    Library({"john": library["john"]}).save("lib")
    previous_outputs = {}
    enrolled_names = {"john"}
    row_count = 0
    for step in range(12):
        input_directory = Path(generator.choice(["mon", "tue"]))
        input_name = generator.choice(["call.wav", "Call.flac", "x/call.wav"])
        audio = add_noise(load_speech(SPEAKER_NAMES[step % 3], step, 4), 30, step)
        new_speaker = f"p{step}"
        if step % 4 == 3:
            command_name = "enroll"
            arguments = [write_audio(Path("enrollment.wav"), audio), "--name", new_speaker, "-l", "lib"]
        else:
            command_name = main_command if step == 0 or generator.random() < 0.8 else "identify"
            shutil.rmtree(input_directory, ignore_errors=True)
            input_path = write_audio(input_directory / input_name, audio[:9000])
            arguments = [input_path.parent, "-o", OUTPUT_DIRECTORY]
            if command_name == "identify":  # the others omit the library, since a change to it causes reprocessing
                arguments += ["-l", "lib"]

        if step % 5 == 2:
            write_number = 1 if command_name == "enroll" else generator.integers(1, 5)
            assert run_until_killed([command_name, *arguments], write_number) in (-signal.SIGKILL, 2)
        elif command(command_name, *arguments)[0] == 0:
            if command_name == "enroll":
                enrolled_names.add(new_speaker)
            elif command_name == main_command:
                row_count += 1
        if generator.random() < 0.3:
            user_file_name = generator.choice([f"call-2{step}.wav", f"call/john{step}.wav"])
            write_audio(OUTPUT_DIRECTORY / user_file_name, audio[:99])

        outputs = read_audio_outputs()
        assert outputs.items() >= previous_outputs.items()
        assert set(Library.load("lib").names) >= enrolled_names
        assert len(read_csv_rows(RESULTS_PATH)) >= row_count
        previous_outputs = outputs
    assert row_count >= 3
    assert len(enrolled_names) == 3
    assert not list(Path().glob(".*.part"))


@pytest.mark.parametrize(
    ("command_name", "input_name", "column", "expected_output"),
    [
        ("separate", "results.csv.wav", "output_residual", "results.csv-2/residual.wav"),
        ("enhance", "Config.yaml/a.wav", "output", "Config.yaml-2/a.wav"),
        ("enhance", "results.csv.wav", "output", "results.csv.wav"),
    ],
)
def test_output_does_not_collide_with_a_report(command, command_name, input_name, column, expected_output):
    write_audio(Path("in", input_name), load_speech("john", 0, 1))
    assert command(command_name, "in", "-o", OUTPUT_DIRECTORY)[0] == 0
    assert [row[column] for row in read_csv_rows(RESULTS_PATH)] == [expected_output]
    assert (OUTPUT_DIRECTORY / expected_output).is_file()
