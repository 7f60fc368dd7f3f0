"""The outputs of the commands for a conversation."""

from pathlib import Path

import pytest
import soundfile
from pyannote.database.util import load_rttm

from speechmc import Library
from speechmc.pipeline.rttm import read_rttm
from tests.helpers import (
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_speech,
    make_conversation,
    read_csv_rows,
    write_audio,
)

CONVERSATION = make_conversation(SPEAKER_NAMES, 40)
NOISY = add_noise(sum(CONVERSATION.tracks.values()), 25)
OUTPUT_DIRECTORY = Path("out")
MARKUP_NAME = "<b>=A&B $x$"


def test_outputs_are_consistent_and_edited_labels_enroll_a_guest(command, library):
    Library({"cori": library["cori"], MARKUP_NAME: library["john"]}).save("lib")
    write_audio(Path("meeting.wav"), NOISY)
    assert command("separate", "meeting.wav", "-l", "lib", "-o", OUTPUT_DIRECTORY, "filter.particles=64")[0] == 0

    (result_row,) = read_csv_rows(OUTPUT_DIRECTORY / "results.csv")
    segments = read_rttm(OUTPUT_DIRECTORY / "speakers.rttm")
    talk_time_rows = read_csv_rows(OUTPUT_DIRECTORY / "talk_time.csv")
    speakers = [row["speaker"] for row in talk_time_rows]
    assert result_row["speakers"].split("; ") == speakers
    assert {result_row["speaker_a"], result_row["speaker_b"]} == set(speakers[:2])
    assert set(speakers) == {"cori", MARKUP_NAME, "guest-1"}
    for row in talk_time_rows:
        seconds = sum(segment.end - segment.start for segment in segments if segment.speaker == row["speaker"])
        assert float(row["seconds"]) == pytest.approx(seconds, abs=0.01)
    assert len(load_rttm(OUTPUT_DIRECTORY / "speakers.rttm")["meeting"].labels()) == 3
    assert len(list(OUTPUT_DIRECTORY.glob("meeting/*.wav"))) == 4
    assert (OUTPUT_DIRECTORY / "labels/meeting.png").stat().st_size > 5000

    webvtt = (OUTPUT_DIRECTORY / "labels/meeting.vtt").read_text()
    assert webvtt.count("-->") == len(segments)
    assert "<b>" not in webvtt
    assert "&lt;b&gt;=A&amp;B" in webvtt
    audacity_lines = (OUTPUT_DIRECTORY / "labels/meeting.txt").read_text().splitlines()
    assert [line.split("\t")[2] for line in audacity_lines] == [segment.speaker for segment in segments]

    edited_lines = [line.replace("guest-1", "Lee") for line in audacity_lines if "guest" in line]
    Path("edited.txt").write_text("\r\n".join(edited_lines))
    assert command("enroll", "meeting.wav", "--rttm", "edited.txt", "-l", "lib")[0] == 0
    write_audio(Path("later.wav"), add_noise(load_speech("ljspeech", 7, 3), 20))
    _, output, _ = command("identify", "later.wav", "-l", "lib")
    assert output.splitlines()[1].split()[1] == "Lee"


def test_only_option_writes_a_single_track(command, library_file):
    write_audio(Path("meeting.wav"), NOISY)
    options = ["--only", "john", "filter.particles=64"]
    assert command("separate", "meeting.wav", "-l", library_file, "-o", OUTPUT_DIRECTORY, *options)[0] == 0
    track_path = OUTPUT_DIRECTORY / "meeting/john.wav"
    assert list(OUTPUT_DIRECTORY.rglob("*.wav")) == [track_path]
    assert compute_si_sdr_gain(soundfile.read(track_path)[0], NOISY, CONVERSATION.tracks["john"]) > 5


def test_guest_label_is_rejected_as_a_speaker_name(command):
    write_audio(Path("a.wav"), load_speech("john", 0, 5))
    status, _, errors = command("enroll", "a.wav", "--name", "Guest-2", "-l", "lib")
    assert status == 2
    assert "label of a guest" in errors


def test_unknown_speaker_does_not_share_an_enrolled_guest_label(command, library):
    Library({"guest-1": library["cori"]}).save("lib")  # version 0.1 accepted this name
    arguments = write_audio(Path("a.wav"), add_noise(load_speech("john"), 20)), "-l", "lib", "stranger_prior=0.999"
    assert command("identify", *arguments, "-o", "turns")[0] == 0
    assert {segment.speaker for segment in read_rttm(Path("turns/speakers.rttm"))} == {"guest-2"}
    assert command("separate", *arguments, "-o", "pair", "--count=2", "filter.particles=16")[0] == 0
    assert {path.stem for path in Path("pair/a").iterdir()} == {"guest-2", "guest-3", "residual"}
