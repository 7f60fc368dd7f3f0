"""Sweeps over premixed corpora, baselines, channels and conversations, and comparisons of runs."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import speechmc
from speechmc.config.evaluation import Data
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.evaluation.conversations import simulate_conversation
from speechmc.evaluation.noises import NoisePool, read_recordings
from speechmc.evaluation.premixed import PremixedDataset
from speechmc.pipeline.rttm import RttmSegment, format_rttm
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_speech,
    make_conversation,
    make_white_noise,
    read_csv_rows,
    resample_to,
    write_audio,
)

RUN_DIRECTORY = Path("run")
BASELINES_SOURCE = """
import numpy as np, torch
from speechmc.particles.protocol import Separated

def scale_waveform(waveform, sample_rate, factor=0.5):
    return factor * waveform

class MovingAverage(torch.nn.Module):
    def forward(self, waveform):
        return torch.nn.functional.avg_pool1d(waveform, 3, 1, 1)

class ConstantName:
    def __init__(self, library):
        self.name = library.names[1]
    def __call__(self, waveform, sample_rate):
        return self.name

def predict_uniform(waveform, sample_rate, library):
    return dict.fromkeys(library.names, 0.25)

def duplicate_mixture(waveform, sample_rate):
    return np.stack([waveform, waveform])

class EqualSplitFilter:
    def __init__(self, library, device): ...
    def separate(self, audio, speakers, randomness):
        return Separated(audio[:, None].repeat(1, 2, 1) / 2, audio[:, 0], {})
"""


@pytest.fixture
def run_evaluation(command, cache):
    """A function that runs `speechmc evaluate` with overrides, and returns the rows of summary.csv."""

    def run_with_overrides(*overrides, directory=RUN_DIRECTORY):
        common_overrides = f"hydra.run.dir={directory}", cache, "data.test_utterances=1"
        status, _, errors = command("evaluate", *common_overrides, *overrides)
        assert (status, errors) == (0, "")
        return read_csv_rows(directory / "summary.csv")

    return run_with_overrides


def group_by_method(summary):
    values = {}
    for row in summary:
        values.setdefault(row["method"], {})[row["metric"]] = float(row["value"])
    return values


def make_baseline_overrides(*names):
    definitions = [f"+define.{name}._target_=user_baselines.{name}" for name in names]
    return [*definitions, f"methods=[{','.join(names)}]", "snrs=[0]"]


def test_premixed_pairs_are_scored_whole_and_match_python_api(run_evaluation, command):
    references = {name: load_speech(name, 0, seconds) for name, seconds in zip(SPEAKER_NAMES, (1, 2.5, 9))}
    for name, clean in references.items():
        write_audio(Path(f"set/clean_testset/{name}.wav"), resample_to(clean, 48_000), 48_000, subtype="FLOAT")
        write_audio(Path(f"set/noisy_testset/{name}.wav"), add_noise(clean), subtype="FLOAT")
    run_evaluation("data.noisy=set/noisy_testset", "data.clean=set/clean_testset")
    rows = [row for row in read_csv_rows(RUN_DIRECTORY / "trials.csv") if row["method"] == "collapsed"]
    assert [float(row["audio_seconds"]) for row in rows] == [1, 2.5, 9]
    for row, clean in zip(rows, references.values()):
        noisy = add_noise(clean)
        expected = compute_si_sdr_gain(speechmc.enhance(noisy, RATE).audio, noisy, clean)
        assert float(row["si_sdr_gain_db"]) == pytest.approx(expected, abs=0.3)

    status, _, errors = command("evaluate", "data.root=set")
    assert status == 2
    assert "data.noisy" in errors


def test_premixed_directory_may_be_outside_the_working_directory(tmp_path, monkeypatch):
    for directory in ("noisy", "clean", "work"):
        write_audio(tmp_path / directory / "a.wav", make_white_noise(100) / 10)
    monkeypatch.chdir(tmp_path / "work")
    dataset = PremixedDataset(Data(noisy="../noisy", clean="../clean"))
    assert dataset[0].clips[0].path.relative_to(dataset.root) == Path("a.wav")


def test_silence_is_kept_in_impulse_responses_and_removed_from_noise(tmp_path):
    response = np.zeros(RATE, np.float32)
    response[[0, 14_000]] = 0.5
    write_audio(tmp_path / "echo.wav", response)
    (recording,) = read_recordings(tmp_path, "data.impulse_responses", 10)
    assert recording.nonzero().flatten().tolist() == [0, 14_000]
    noises = NoisePool(["recorded"], str(tmp_path), [], RATE, seed=0)
    (segment,) = noises.sample_segments("recorded", np.random.default_rng(0), RATE, set())
    assert segment.loop_length == RATE // 2


def test_conversation_shorter_than_its_first_turn_is_truncated():
    monologues = {name: make_white_noise(12 * RATE, seed) for seed, name in enumerate("ab")}
    end_times = []
    for seed in range(20):
        tracks, turns = simulate_conversation(monologues, np.random.default_rng(seed), seconds=5, overlap=0.3)
        assert tracks.keys() == {turn.speaker for turn in turns} != set()
        assert all(len(track) <= 5 * RATE for track in tracks.values())
        end_times.append(turns[-1].end)
    assert max(end_times) == 5


@pytest.mark.usefixtures("without_figures")
def test_conversation_without_enough_speech_names_its_speakers(command, cache):
    for name in SPEAKER_NAMES:
        shutil.copytree(DEMO_CORPUS_DIRECTORY / "enroll" / name, Path("corpus/enroll", name))
        write_audio(Path("corpus/test", name, "0.wav"), load_speech(name, seconds=0.5))
    status, _, errors = command("evaluate", "task=converse", "data.root=corpus", cache)
    assert status == 2
    assert re.fullmatch(r"speechmc: error: the test speech of \w+ and \w+ is too short for task=converse\n", errors)


@pytest.mark.usefixtures("without_figures")
def test_premixed_separation_is_scored_in_best_permutation(run_evaluation):
    first, second = SPEAKER_NAMES[:2]
    for mixture_index, names in enumerate([(first, second), (second, first)]):
        sources = [load_speech(name, mixture_index + offset, 1.5) for offset, name in enumerate(names)]
        for directory, audio in zip(("mix_clean", "s1", "s2"), (sum(sources), *sources)):
            write_audio(Path(directory, f"{mixture_index}.wav"), audio)
    summary = run_evaluation("task=separate", "data.noisy=mix_clean", "data.sources=[s1,s2]", "filter.particles=64")
    assert group_by_method(summary)["adapted"]["si_sdr_gain_db"] > 4


def test_simulated_conversations_are_scored_by_der(run_evaluation):
    overrides = "data.test_utterances=4", "data.talks=2", "data.talk_seconds=15", "snrs=[20]"
    summary = run_evaluation("task=converse", *overrides)
    assert group_by_method(summary)["collapsed"]["der"] < 0.2


@pytest.mark.usefixtures("without_figures")
def test_recorded_conversations_are_scored_against_rttm(run_evaluation):
    tracks, turns = make_conversation(SPEAKER_NAMES, 25)
    write_audio(Path("meetings/meeting.wav"), add_noise(sum(tracks.values()), 20))
    segments = [RttmSegment("meeting", turn.start, turn.end, turn.speaker) for turn in turns]
    Path("all.rttm").write_text(format_rttm(segments))
    summary = run_evaluation("task=converse", "data.noisy=meetings", "data.rttm=all.rttm")
    assert 0 < group_by_method(summary)["collapsed"]["der"] < 0.3


def test_baseline_return_type_selects_metrics(run_evaluation, monkeypatch, tmp_path):
    Path("user_baselines.py").write_text(BASELINES_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    overrides = make_baseline_overrides("scale_waveform", "MovingAverage", "ConstantName", "predict_uniform")
    values = group_by_method(run_evaluation(*overrides, "+define.scale_waveform.factor=0.3"))
    assert values["scale_waveform"]["si_sdr_gain_db"] == pytest.approx(0, abs=1e-3)
    assert "accuracy" not in values["scale_waveform"]
    assert values["MovingAverage"]["si_sdr_gain_db"] > 2
    assert values["ConstantName"].keys() == {"accuracy", "real_time"}
    assert values["ConstantName"]["accuracy"] == pytest.approx(1 / 3)
    assert values["predict_uniform"]["posterior"] == 0.25
    assert "stoi" not in values["predict_uniform"]

    separators = "duplicate_mixture", "EqualSplitFilter"
    overrides = make_baseline_overrides(*separators)
    values = group_by_method(run_evaluation("task=separate", "noises=[none]", *overrides, directory=Path("separation")))
    assert [values[name]["si_sdr_gain_db"] for name in separators] == pytest.approx([0, 0], abs=0.3)


@pytest.mark.usefixtures("without_figures")
def test_draws_are_calibrated_in_every_channel(run_evaluation):
    tail = 0.02 * make_white_noise(2000) * np.exp(-np.arange(2000) / 400)
    write_audio(Path("rooms/hall.wav"), np.r_[0, 0, 0.9, tail])
    kinds = ["none", "room", "telephone", "mp3", "microphone", "recorded"]
    overrides = f"channels=[{','.join(kinds)}]", "data.impulse_responses=rooms", "samples=32", "data.clip_seconds=1"
    summary = run_evaluation(*overrides, "snrs=[10]", "methods=[collapsed]")
    for metric, low, high in (("coverage", 0.75, 0.95), ("crps_ratio", 0.6, 0.85)):
        values = {row["channel"]: float(row["value"]) for row in summary if row["metric"] == metric}
        assert list(values) == kinds
        assert len(set(values.values())) == len(kinds)
        assert all(low < value < high for value in values.values())


@pytest.mark.usefixtures("without_figures")
def test_si_sdr_gain_is_undefined_without_noise(run_evaluation):
    summary = run_evaluation("noises=[none]", "methods=[collapsed]", "data.clip_seconds=1")
    assert {(row["value"], row["n"]) for row in summary if row["metric"] == "si_sdr_gain_db"} == {("nan", "0")}


def test_compare_labels_runs_by_differing_settings_and_pairs_trials(run_evaluation, command):
    mean_gains = {}
    for limit_db in (40, 3):
        directory = Path(f"run{limit_db}")
        run_evaluation(f"max_attenuation_db={limit_db}", "methods=[collapsed]", "snrs=[0,10]", directory=directory)
        rows = read_csv_rows(directory / "trials.csv")
        mean_gains[limit_db] = np.mean([float(row["si_sdr_gain_db"]) for row in rows if row["method"] == "collapsed"])
    assert command("compare", "run40", "run3", "-o", "comparison")[0] == 0
    differences = read_csv_rows(Path("comparison/differences.csv"))
    (pooled,) = (row for row in differences if row["noise"] == "all" and row["metric"] == "si_sdr_gain_db")
    assert pooled["method"] == "max_attenuation_db=3.0"
    assert pooled["against"] == "max_attenuation_db=40.0"
    assert pooled["n"] == "6"
    assert float(pooled["difference"]) == pytest.approx(mean_gains[3] - mean_gains[40], abs=1e-3)
    assert float(pooled["low"]) < float(pooled["difference"]) < float(pooled["high"]) < 0
    assert Path("comparison/figures/si_sdr_gain_db.png").exists()
    assert command("compare", "run3", "-o", "run40")[0] == 2  # it must not overwrite a run
