"""The loop of identify, editing the labels, and separate --rttm."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import speechmc
from speechmc import Turn
from speechmc.pipeline.guest_samples import MAX_SAMPLE_SECONDS, select_sample_intervals
from speechmc.pipeline.inputs import Input, match_file_ids
from tests.helpers import RATE, add_noise, load_speech, read_csv_rows, write_audio

REUSE_MESSAGE = "Reused 1 of 1"
AUDACITY_LABELS = "0\t1\tAna Lee\n1.5\t2.5\tben\n"
RTTM_LABELS = "SPEAKER call 1 1.5 1 <NA> <NA> ben 0.4 <NA>\nSPEAKER call 1 0 1 <NA> <NA> Ana Lee <NA> <NA>\n"


@pytest.fixture
def separate_call(command):
    """A function that writes labels for a short call, and runs `separate --rttm` into `out`."""
    audio = np.r_[load_speech("cori", 0, 1), np.zeros(RATE // 2), load_speech("john", 0, 1)]
    write_audio(Path("call.wav"), add_noise(audio, 30))

    def run_separate(labels, *options, path="labels.txt"):
        Path(path).write_text(labels, "utf-8")
        return command("separate", "call.wav", "--rttm", path, "-o", "out", "filter.particles=16", *options)

    return run_separate


def list_tracks():
    return sorted(path.stem for path in Path("out/call").iterdir())


def test_identify_without_a_library_writes_samples_and_its_labels_give_tracks(command):
    speech = {"guest-1": load_speech("cori", 0, 7), "guest-2": load_speech("john", 0, 4)}
    write_audio(Path("calls/a.wav"), add_noise(np.concatenate(list(speech.values())), 10))
    status, output, _ = command("identify", "calls", "-o", "calls/who", "--count", 2)
    assert status == 0
    assert "speechmc separate calls --rttm calls/who/speakers.rttm" in output
    for guest in speech:
        sample, _ = soundfile.read(f"calls/who/labels/a.{guest}.wav")
        assert 2 * RATE < len(sample) <= MAX_SAMPLE_SECONDS * RATE + 1
        peaks = {name: np.abs(np.correlate(audio, sample[RATE : 2 * RATE])).max() for name, audio in speech.items()}
        assert max(peaks, key=peaks.get) == guest
        frame_levels = sample[: len(sample) // 800 * 800].reshape(-1, 800).std(1)
        assert np.quantile(frame_levels, 0.05) < 0.5 * 0.05 * 10 ** (-10 / 20)  # half the level of the noise

    rttm_path = Path("calls/who/speakers.rttm")
    rttm_path.write_text(rttm_path.read_text().replace("guest-1", "Ana Lee"))
    status, _, errors = command("separate", "calls", "--rttm", rttm_path, "-o", "out", "filter.particles=16")
    assert (status, errors) == (0, "")  # the samples are not inputs
    assert {path.stem for path in Path("out/a").iterdir()} == {"Ana Lee", "guest-2", "residual"}
    assert {turn.speaker for turn in speechmc.read_turns(rttm_path)} == {"Ana Lee", "guest-2"}


def test_sample_avoids_other_speakers_and_improbable_turns():
    turns = [Turn(0, 9, "a", 0.3), Turn(10, 20, "a"), Turn(11, 13, "b"), Turn(12, 16, "c"), Turn(19.9, 21, "c")]
    assert select_sample_intervals(turns, "a") == [pytest.approx((16.3, 19.6))]
    assert select_sample_intervals(turns, "b") == []


def test_edited_labels_are_never_answered_from_an_earlier_run(separate_call):
    assert separate_call(AUDACITY_LABELS)[0] == 0
    assert list_tracks() == ["Ana Lee", "ben", "residual"]
    assert REUSE_MESSAGE in separate_call(RTTM_LABELS)[1]  # the same turns in another format and order

    original_track = Path("out/call/ben.wav").read_bytes()
    assert REUSE_MESSAGE not in separate_call(AUDACITY_LABELS.replace("\t1\t", "\t2\t").replace("1.5", "2"))[1]
    assert Path("out/call/ben.wav").read_bytes() != original_track

    assert REUSE_MESSAGE not in separate_call(AUDACITY_LABELS.replace("Ana Lee", "ben"))[1]
    assert list_tracks() == ["ben", "residual"]
    assert [row["speakers"] for row in read_csv_rows(Path("out/results.csv"))] == ["ben"]


@pytest.mark.parametrize(
    ("path", "labels"), [("out/speakers.rttm", RTTM_LABELS), ("out/labels/call.txt", AUDACITY_LABELS)]
)
def test_labels_can_be_edited_inside_the_output_directory(separate_call, path, labels):
    separate_call(AUDACITY_LABELS)
    edited_labels = labels.replace("ben", "cy")
    assert separate_call(edited_labels, path=path)[0] == 0
    assert list_tracks() == ["Ana Lee", "cy", "residual"]
    assert Path(path).read_text() == edited_labels
    assert sorted(path.name for path in Path("out/labels").iterdir()) == ["call.png", "call.txt", "call.vtt"]


def test_names_stay_text_in_paths(separate_call):
    assert separate_call("0\t1\t../../x\n1.5\t2.5\tresidual\n")[0] == 0
    assert list_tracks() == ["_._.._x", "residual", "residual-2"]


def test_only_option_takes_a_name_of_the_labels(separate_call, library_file):
    assert separate_call(AUDACITY_LABELS, "-l", library_file, "--only", "Ana Lee")[0] == 0
    assert list_tracks() == ["Ana Lee"]


def test_labels_past_the_end_get_a_warning(separate_call):
    status, _, errors = separate_call("0\t1000\tana\n")
    assert status == 0
    assert "labels run to 1000 s, past its end" in errors


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (AUDACITY_LABELS + "2\t3\t\n", [], "line 3: the label has no name"),
        ("0\t1\tguest-1\n1\t2\tGuest-1\n", [], "line 2: 'Guest-1' differs only in case"),
        ("1\t1\tana\n", [], "only point labels"),
        ("WEBVTT\n\n00:00.000 --> 00:01.000\nana\n", [], "is WebVTT"),
        (RTTM_LABELS.replace("call", "other"), [], "has labels of other, and none of call.wav"),
        (AUDACITY_LABELS, ["--only", "ana"], "which have Ana Lee, ben"),
        (AUDACITY_LABELS, ["--count", "2"], "cannot be combined"),
    ],
)
def test_unusable_labels_are_one_error_before_any_output(separate_call, labels, options, message):
    status, _, errors = separate_call(labels, *options)
    assert status == 2
    assert message in errors
    assert errors.count("\n") == 1
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("root", "names", "file_ids", "expected"),
    [
        ("/calls/tue", ["a.wav"], {"a", "tue/a"}, {"a.wav": "tue/a"}),
        ("/calls", ["a.wav", "tue/a.wav"], {"a"}, {"a.wav": "a"}),
        ("/calls", ["a.wav", "calls/a.wav"], {"a", "calls/a"}, {"a.wav": "a", "calls/a.wav": "calls/a"}),
        ("/calls", ["tue/a.wav"], {"a.wav"}, {"tue/a.wav": "a.wav"}),
    ],
)
def test_file_id_is_the_longest_matching_part_of_the_path(root, names, file_ids, expected):
    assert match_file_ids([Input(name, Path(root, name)) for name in names], file_ids) == expected
