"""End-to-end tests of the commands."""

import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechmc import Library
from speechmc.pipeline.output_writer import OutputWriter
from speechmc.pipeline.rttm import read_rttm
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_enrollment,
    load_speech,
    read_csv_rows,
    resample_to,
    run_torchrun,
    write_audio,
)

CLEAN = load_speech("john")
NOISY = add_noise(CLEAN)
OUTPUT_DIRECTORY = Path("out")


def read_results():
    return {row["file"]: row for row in read_csv_rows(OUTPUT_DIRECTORY / "results.csv")}


def get_output_mtimes():
    return {
        path.relative_to(OUTPUT_DIRECTORY).as_posix(): path.stat().st_mtime_ns
        for path in OUTPUT_DIRECTORY.rglob("*.wav")
    }


def test_valid_files_are_processed_despite_invalid_ones(command, library_file):
    names = ["a/x.wav", "b/x.wav", "x.wav", "x.flac", "X.ogg", "é, snr=5 (1).WAV", "=1+1.wav"]
    for name in names:
        write_audio(Path("in", name), NOISY)
    for name in (".DS_Store", "._x.wav", "notes.txt"):
        Path("in", name).write_text("not audio")
    Path("in/broken.wav").write_bytes(b"")
    Path("in/x.wav").write_bytes(Path("in/x.wav").read_bytes()[:-900])
    status, _, errors = command("enhance", "in", "-l", library_file, "-o", OUTPUT_DIRECTORY)
    rows = read_results()
    assert status == 1
    assert errors == f"speechmc: broken.wav: the file is empty\nspeechmc: x.wav: warning: {rows['x.wav']['warning']}\n"
    assert rows.pop("broken.wav")["error"] == "the file is empty"
    assert "cut short" in rows["x.wav"]["warning"]
    assert set(rows) == {*names[:-1], "'=1+1.wav"}
    assert {row["speaker"] for row in rows.values()} == {"john"}
    assert rows["x.wav"]["output"] == "x.wav"
    assert len({name.casefold() for name in get_output_mtimes()}) == len(names)
    assert compute_si_sdr_gain(soundfile.read(OUTPUT_DIRECTORY / "a/x.wav")[0], NOISY, CLEAN) > 4
    assert {segment.speaker for segment in read_rttm(OUTPUT_DIRECTORY / "speakers.rttm")} == {"john"}


@pytest.mark.parametrize(
    ("output_format", "name", "subtype"),
    [("float", "a.wav", "FLOAT"), ("pcm16", "a.wav", "PCM_16"), ("flac", "a.flac", "PCM_24")],
)
def test_output_preserves_sample_rate_channels_and_length(command, output_format, name, subtype):
    resampled = resample_to(np.tile(NOISY, 4), 44_100)[:-7]
    input_path = write_audio(Path("a.aiff"), np.stack([resampled, resampled]), 44_100)
    assert command("enhance", input_path, "-o", OUTPUT_DIRECTORY, f"output_format={output_format}")[0] == 0
    info = soundfile.info(OUTPUT_DIRECTORY / name)
    assert (info.samplerate, info.channels, info.frames, info.subtype) == (44_100, 2, len(resampled), subtype)


def test_rerun_processes_only_outdated_inputs(command, library_file):
    for name in "abc":
        write_audio(Path(f"in/{name}.wav"), NOISY[:RATE])
    Library.load(library_file).save("lib")

    def list_rewritten_outputs(*overrides):
        previous_mtimes = get_output_mtimes()
        assert command("enhance", "in", "-l", "lib", "-o", OUTPUT_DIRECTORY, *overrides)[0] == 0
        assert {"a.wav", "b.wav", "c.wav"} <= set(read_results())
        return sorted(name for name, mtime in get_output_mtimes().items() if previous_mtimes.get(name) != mtime)

    assert len(list_rewritten_outputs()) == 3
    assert list_rewritten_outputs() == []
    write_audio(Path("in/b.wav"), NOISY[RATE:])
    (OUTPUT_DIRECTORY / "c.wav").unlink()
    assert list_rewritten_outputs() == ["b-2.wav", "c.wav"]
    assert [read_results()[name]["output"] for name in ("b.wav", "b (earlier 1).wav")] == ["b-2.wav", "b.wav"]
    assert len(list_rewritten_outputs("seed=1")) == 3
    command("speakers", "-l", "lib", "--remove", "cori")
    assert len(list_rewritten_outputs("seed=1")) == 3


@pytest.mark.parametrize("output_directory", ["in", "in/out"])
def test_inputs_are_not_overwritten_and_outputs_are_not_inputs(command, output_directory):
    original = write_audio(Path("in/a.wav"), NOISY).read_bytes()
    for seed in range(2):
        assert command("enhance", "in", "-o", output_directory, f"seed={seed}")[0] == 0
    assert Path("in/a.wav").read_bytes() == original
    assert [row["file"] for row in read_csv_rows(Path(output_directory, "results.csv"))] == ["a.wav"]
    assert len(list(Path("in").rglob("*.wav"))) == 2


def test_user_files_in_the_output_directory_are_preserved(command):
    write_audio(Path("a.wav"), NOISY)
    user_bytes = write_audio(OUTPUT_DIRECTORY / "a.wav", CLEAN).read_bytes()
    assert command("enhance", "a.wav", "-o", OUTPUT_DIRECTORY)[0] == 0
    assert (OUTPUT_DIRECTORY / "a.wav").read_bytes() == user_bytes
    assert read_results()["a.wav"]["output"] == "a-2.wav"
    (OUTPUT_DIRECTORY / "results.csv").write_text("my notes")
    assert command("enhance", "a.wav", "-o", OUTPUT_DIRECTORY)[0] == 2
    assert (OUTPUT_DIRECTORY / "results.csv").read_text() == "my notes"


def test_interrupted_run_leaves_no_partial_outputs(command, monkeypatch):
    write_audio(Path("in/a.wav"), NOISY)
    write_audio(Path("in/b.wav"), np.tile(NOISY, 5))
    submit_chunk = OutputWriter.submit_chunk
    futures = []

    def interrupt_third_chunk(writer, chunk):
        futures.append(submit_chunk(writer, chunk))
        if len(futures) == 3:
            raise KeyboardInterrupt
        return futures[-1]

    monkeypatch.setattr(OutputWriter, "submit_chunk", interrupt_third_chunk)
    assert command("enhance", "in", "-o", OUTPUT_DIRECTORY)[0] == 130
    assert list(get_output_mtimes()) == ["a.wav"]
    assert not list(OUTPUT_DIRECTORY.rglob("*.part"))
    assert command("enhance", "in", "-o", OUTPUT_DIRECTORY)[0] == 0
    assert soundfile.info(OUTPUT_DIRECTORY / "b.wav").frames == 5 * len(NOISY)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("identify a.wav -l none", "no library at none"),
        ("identify a.wav -l a.wav", "not a speechmc library"),
        ("identify b.wav -l LIB", "no file or directory b.wav"),
        ("identify a.wav -l LIB --wrong", "unrecognized"),
        ("identify a.wav -l LIB sampler.sweps=4", "no setting sampler.sweps"),
        ("identify a.wav -l LIB --trace", "pass -o"),
        ("enhance a.wav", "-o/--out"),
        ("enhance a.wav -o a.wav", "is a file"),
        ("enhance a.wav -o out --speaker john", "need a library"),
        ("enhance a.wav -o out -l LIB --speaker jon", "did you mean"),
        ("enhance a.wav -o out -l LIB sampler=ml", "only identifies"),
        ("enhance a.wav -o out sampler=ar", "needs a library"),
        ("separate a.wav -o out -l LIB --speakers john ana", "no speaker named 'ana'"),
        ("separate a.wav -o out --count 99", "from 1 to 16"),
        ("enhance a.wav -o out sampler=null", "sampler"),
        ("enhance - -o out", "enhance - -o -"),
        ("compare . -o out", "no finished run"),
        ("enroll a.wav -l new", "--name"),
        ("enroll a.wav --name ana -l new", "at least 3 s"),
        ("evaluate snr=[0]", "no setting snr"),
        ("evaluate methods=[best]", "there is no best"),
        ("evaluate data.root=nowhere", "not a directory"),
        pytest.param(
            "enhance a.wav -o out device=cuda",
            "no CUDA",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(command, library_file, command_line, message):
    write_audio(Path("a.wav"), NOISY)
    arguments = [library_file if argument == "LIB" else argument for argument in command_line.split()]
    status, _, errors = command(*arguments)
    assert status == 2
    assert errors.count("\n") == 1
    assert message in errors
    assert not OUTPUT_DIRECTORY.exists()
    assert not Path("new").exists()


def test_prior_and_closed_set_determine_the_speaker(command, library_file):
    write_audio(Path("k=v.wav"), NOISY)
    Path("prior.csv").write_text("file,speaker,probability\nk=v.wav,cori,1\n")
    output = command("identify", "k=v.wav", "--closed-set", "-l", library_file, "--prior", "prior.csv", "seed=3")[1]
    assert output.splitlines()[1].split()[:4] == ["k=v.wav", "cori", "cori", "1.00"]


@pytest.mark.parametrize(
    ("arguments", "expected_images"),
    [
        (["enhance"], {"chains", "acceptance", "speaker_posterior", "noise_spectrum", "spectrograms", "credible_band"}),
        (["enhance", "sampler=paper"], {"chains", "speaker_posterior", "spectrograms"}),
        (["enhance", "sampler=ar", "sampler.sweeps=4"], {"chains", "speaker_posterior", "spectrograms"}),
        (["identify", "sampler=ml"], {"speaker_posterior", "spectrograms"}),
        (["separate", "--count=2", "filter.particles=64"], {"particles", "spectrograms"}),
    ],
)
def test_tracing_does_not_change_results(command, library_file, arguments, expected_images):
    write_audio(Path("a.wav"), NOISY[:RATE])
    assert command(*arguments, "a.wav", "-l", library_file, "-o", "untraced")[0] == 0
    assert command(*arguments, "a.wav", "-l", library_file, "-o", OUTPUT_DIRECTORY, "--trace")[0] == 0
    (untraced_row,) = read_csv_rows(Path("untraced/results.csv"))
    (traced_row,) = read_csv_rows(OUTPUT_DIRECTORY / "results.csv")
    expected_row = dict(untraced_row)
    if arguments[0] == "enhance":  # with traces, the R-hat is that of the run that is traced
        assert float(traced_row["rhat"]) > 0.5
        expected_row["rhat"] = traced_row["rhat"]
    assert traced_row == expected_row
    for name in get_output_mtimes():
        np.testing.assert_array_equal(
            soundfile.read(Path("untraced", name))[0], soundfile.read(OUTPUT_DIRECTORY / name)[0]
        )
    tags = EventAccumulator(str(OUTPUT_DIRECTORY / "tensorboard")).Reload().Tags()
    assert {tag.split("/")[1] for tag in tags["images"]} - {"turns"} == expected_images
    assert len(tags["audio"]) == {"identify": 1, "enhance": 2, "separate": 3}[arguments[0]]


@pytest.mark.parametrize("names", [("../../up", "residual"), ("=SUM(A1)", "$x^$"), ("Ana", "ana")])
def test_speaker_names_are_escaped_in_paths_and_tables(command, library, names):
    Library(dict(zip(names, (library["cori"], library["john"])))).save("lib")
    mixture = write_audio(Path("m.wav"), load_speech("cori", 1, 0.5) + CLEAN[:8000], subtype="FLOAT")
    options = ["--trace", "--closed-set", "--count=2", "filter.particles=16"]
    assert command("separate", mixture, "-l", "lib", "-o", OUTPUT_DIRECTORY, *options)[0] == 0
    (row,) = read_results().values()
    expected_cell = f"'{names[0]}" if names[0].startswith("=") else names[0]
    assert row["speaker_a"] == expected_cell
    assert row["output_residual"] == "m/residual.wav"
    paths = [(OUTPUT_DIRECTORY / row[f"output_{part}"]).resolve() for part in ("a", "b", "residual")]
    assert {path.parent for path in paths} == {(OUTPUT_DIRECTORY / "m").resolve()}
    assert len({path.name.casefold() for path in paths}) == 3
    np.testing.assert_allclose(sum(soundfile.read(path)[0] for path in paths), soundfile.read(mixture)[0], atol=1e-6)


def test_speakers_can_be_enrolled_added_and_removed(command):
    for name, suffix, rate in (("cori", "flac", 44_100), ("john", "ogg", RATE)):
        # The generic speaker model was trained on the enrollment sentences, so its scores on those are biased.
        for index, sentence in enumerate(load_speech(name, index, 4.5) for index in range(0, 8, 2)):
            write_audio(Path(f"speakers/{name}/day/{index}.{suffix}"), resample_to(sentence, rate), rate)
    Path("speakers/john/broken.wav").write_text("not audio")
    status, output, errors = command("enroll", "speakers", "-l", "lib")
    assert status == 1
    assert "broken.wav" in errors
    assert re.search(r"([1-9]) of \1 held-out", output)
    Path("speakers").rename("moved")
    write_audio(Path("lj.wav"), np.concatenate(load_enrollment("ljspeech")))
    assert command("enroll", "lj.wav", "--name", "L J", "-l", "lib")[0] == 0
    assert command("speakers", "-l", "lib", "--remove", "cori")[0] == 0
    assert Library.load("lib").names == ["john", "L J"]


def test_enrollment_report_lists_confused_speakers(command, library):
    Library({"john": library["john"]}).save("lib")
    write_audio(Path("duplicate.wav"), np.concatenate(load_enrollment("john")))
    _, output, _ = command("enroll", "duplicate.wav", "--name", "duplicate", "-l", "lib")
    assert output.splitlines()[1].endswith("john")


def test_enroll_with_rttm_uses_only_the_labelled_segments(command):
    utterances = []
    lines = []
    start = 0.0
    for index in range(4):
        for name in SPEAKER_NAMES[:2]:
            utterance = load_enrollment(name)[index]
            duration = len(utterance) / RATE
            utterances.append(utterance)
            lines.append(f"SPEAKER meeting 1 {start:.2f} {duration:.2f} <NA> <NA> {name} <NA> <NA>")
            start += duration
    write_audio(Path("meeting.wav"), np.concatenate([*utterances, *load_enrollment("ljspeech")]))
    Path("meeting.rttm").write_text("\n".join(lines))
    assert command("enroll", "meeting.wav", "--rttm", "meeting.rttm", "-l", "lib")[0] == 0
    assert all(10 < Library.load("lib")[name].seconds < 18 for name in SPEAKER_NAMES[:2])
    _, output, _ = command("identify", write_audio(Path("a.wav"), NOISY), "-l", "lib")
    assert output.splitlines()[1].split()[1] == "john"


def test_labels_extend_an_enrolled_speaker_only_on_request(command, library):
    Library({"cori": library["cori"]}).save("lib")
    write_audio(Path("meeting.wav"), load_speech("john", 0, 9))
    Path("labels.txt").write_text("0\t5\tdee\n5\t8\tcori\n8\t9\tguest-2\n")
    arguments = "enroll", "meeting.wav", "--rttm", "labels.txt", "-l", "lib"

    status, output, errors = command(*arguments)
    assert status == 0
    assert Library.load("lib").names == ["cori", "dee"]
    assert Library.load("lib")["cori"].digests == library["cori"].digests
    assert f"Enrolled dee with {Library.load('lib')['dee'].seconds:.1f} s" in output
    assert re.search("skipped cori.*--extend", errors)
    assert re.search("skipped guest-2.*replace the label", errors)

    status, _, errors = command(*arguments)
    assert status == 2
    assert "names no new speaker" in errors

    status, output, _ = command(*arguments, "--extend")
    added_seconds = Library.load("lib")["cori"].seconds - library["cori"].seconds
    assert status == 0
    assert 1 < added_seconds <= 3
    assert f"Added {added_seconds:.1f} s of speech to cori" in output
    assert "Added 0.0 s of speech to dee" in output


@pytest.mark.parametrize(("inputs", "expected_status"), [(["a.wav"], 0), (["a.wav", "broken.wav"], 1)])
def test_closed_standard_output_changes_neither_status_nor_errors(command, inputs, expected_status):
    write_audio(Path("a.wav"), NOISY[:RATE])
    Path("broken.wav").write_bytes(b"")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w", buffering=1) as pipe, redirect_stdout(pipe):
        status, _, errors = command("enhance", *inputs, "-o", OUTPUT_DIRECTORY)
    assert status == expected_status
    assert errors == "".join(f"speechmc: {name}: the file is empty\n" for name in inputs[1:])


def test_semicolon_in_a_name_does_not_count_as_two_speakers(command, library):
    Library({"Doe; John": library["john"]}).save("lib")
    _, output, _ = command("identify", write_audio(Path("a.wav"), NOISY), "-l", "lib", "--closed-set")
    header, row = output.splitlines()
    assert "Doe; John" in row
    assert "speakers" not in header


def test_torchrun_shards_inputs_across_processes(command, library_file):
    for index in range(5):
        write_audio(Path(f"in/{index}.wav"), add_noise(load_speech(SPEAKER_NAMES[index % 3])))
    run_torchrun("enhance", "in", "-l", library_file, "-o", OUTPUT_DIRECTORY)
    assert [row["speaker"] for row in read_results().values()] == [*SPEAKER_NAMES, *SPEAKER_NAMES[:2]]
    assert len(get_output_mtimes()) == 5
    assert len(list(OUTPUT_DIRECTORY.glob(".speechmc/*.jsonl"))) == 2


def test_demo_identifies_enhances_and_separates(command):
    status, output, _ = command("demo")
    assert status == 0
    rows = [line.split() for line in output.splitlines() if line.startswith(SPEAKER_NAMES)]
    enhancement_rows = rows[:6]
    separation_rows = rows[6:8]
    conversation_rows = rows[8:]
    for truth, _, label, _, gain_db, _ in enhancement_rows:
        assert label == truth
        assert float(gain_db) > 4
    assert np.median([float(rhat) for *_, rhat in enhancement_rows]) < 1.1
    for truth, label, gain_db in separation_rows:
        assert label == truth
        assert float(gain_db) > 5
    assert [label for _, label, _, _ in conversation_rows] == ["cori", "john", "guest-1"]
    assert all(float(gain_db) > 5 for *_, gain_db in conversation_rows)
    assert "tensorboard --logdir" in output
    assert len(list(Path("runs/demo").rglob("*.wav"))) == 19
