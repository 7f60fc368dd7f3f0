"""Running, resuming and distributing sweeps, and the corpora and trials that they use."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import speechmc.conf
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechmc.batching.transfers import HOST
from speechmc.config.evaluation import Data, Evaluation
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.errors import SpeechMCError
from speechmc.evaluation import scoring
from speechmc.evaluation.corpus import load_corpus
from speechmc.evaluation.trials import ClipTrials
from tests.helpers import (
    FIXTURES,
    RATE,
    SPEAKER_NAMES,
    load_speech,
    make_white_noise,
    read_csv_rows,
    run_torchrun,
    write_audio,
)

RUN_DIRECTORY = Path("run")
RUN_OVERRIDE = f"hydra.run.dir={RUN_DIRECTORY}"
TIMED_METRICS = ("real_time", "ess_per_second")
EXPERIMENT_FIGURES = {
    "gibbs_table1": ["accuracy"],
    "gibbs_figure1": ["ar_coefficients_paper"],
    "gibbs_figure2": ["posterior"],
    "particles_figure2": ["reconstruction_oracle", "reconstruction_enrolled"],
    "snr_curves": ["overview", "chains_collapsed", "confusion_collapsed"],
    "separation": ["si_sdr_gain_db"],
    "ablation": ["accuracy"],
    "ablation_separation": ["si_sdr_gain_db"],
}


@pytest.fixture(scope="module")
def small_corpus(cache):
    """Overrides for one short clip per speaker."""
    return cache, "data.test_utterances=1", "data.clip_seconds=0.6", "repeats=1"


@pytest.fixture
def small_sweep(small_corpus):
    """Overrides for six identification trials in three batches."""
    return *small_corpus, "task=identify", "methods=[collapsed]", "snrs=[0,10]", "batch_trials=2"


def load_events(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def read_untimed_trials(directory):
    return [row | {"seconds": None} for row in read_csv_rows(directory / "trials.csv")]


def read_untimed_summary(directory):
    return [row for row in read_csv_rows(directory / "summary.csv") if row["metric"] not in TIMED_METRICS]


def read_gain_rows(directory):
    return [row for row in read_csv_rows(directory / "summary.csv") if row["metric"] == "si_sdr_gain_db"]


def test_every_bundled_experiment_is_tested():
    paths = Path(speechmc.conf.__file__).parent.glob("experiment/*.yaml")
    assert {path.stem for path in paths} == {*EXPERIMENT_FIGURES, "sbc"}  # test_sbc.py runs the last


@pytest.mark.parametrize("name", EXPERIMENT_FIGURES)
def test_experiment_writes_matching_summary_and_tensorboard_events(command, small_corpus, name):
    assert command("evaluate", f"experiment={name}", RUN_OVERRIDE, *small_corpus)[0] == 0
    summary = read_csv_rows(RUN_DIRECTORY / "summary.csv")
    assert list(summary[0])[:8] == ["method", "noise", "snr_db", "metric", "value", "low", "high", "n"]
    assert all(float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in summary if row["low"] != "nan")
    for method in {row["method"] for row in summary}:
        events = load_events(RUN_DIRECTORY / "tensorboard" / method)
        points = [
            (tag.split("/")[0], point.step, point.value)
            for tag in events.Tags()["scalars"]
            for point in events.Scalars(tag)
        ]
        for row in summary:
            if row["method"] == method and row["value"] != "nan":
                step = round(10 * float(row["ratio_db"] or row["snr_db"]))
                assert (row["metric"], step, pytest.approx(float(row["value"]), rel=1e-4, abs=1e-9)) in points
        assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    tags = load_events(RUN_DIRECTORY / "tensorboard/figures").Tags()
    assert any(tag.startswith("0 overview/") for tag in tags["images"])
    for snr_db in {float(row["snr_db"]) for row in summary}:
        level = f"SNR {snr_db:g} dB" if np.isfinite(snr_db) else "no added noise"
        for group in (f"{level}, example", f"{level}, worst trial"):
            assert f"{group}/trial" in tags["images"]
            assert f"{group}/input" in tags["audio"]
    for figure in EXPERIMENT_FIGURES[name]:
        assert (RUN_DIRECTORY / f"figures/{figure}.pdf").stat().st_size > 3000


def test_interrupted_sweep_has_partial_curves_and_resumes_to_same_results(command, small_sweep, monkeypatch):
    reference_directory = Path("uninterrupted")
    assert command("evaluate", f"hydra.run.dir={reference_directory}", *small_sweep)[0] == 0
    score_batch = scoring.score_batch
    call_count = 0

    def interrupt_third_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return score_batch(*arguments)

    monkeypatch.setattr(scoring, "score_batch", interrupt_third_call)
    status, _, errors = command("evaluate", *small_sweep)
    (directory,) = Path("runs").iterdir()
    assert status == 130
    assert errors.split()[-1] == f"hydra.run.dir={directory}"
    directory.rename(RUN_DIRECTORY)
    assert "67% done" in (RUN_DIRECTORY / "progress.log").read_text()
    events = load_events(RUN_DIRECTORY / "tensorboard/collapsed")
    assert len(events.Scalars("accuracy/white noise, by SNR in 0.1 dB")) == 101

    status, _, errors = command("evaluate", RUN_OVERRIDE, *small_sweep, "sampler.chains=3")
    assert status == 2
    assert "sampler.chains is 2 there and 3 here" in errors

    assert command("evaluate", RUN_OVERRIDE, *small_sweep)[0] == 0
    assert call_count == 4
    assert read_untimed_trials(RUN_DIRECTORY) == read_untimed_trials(reference_directory)
    assert read_untimed_summary(RUN_DIRECTORY) == read_untimed_summary(reference_directory)


def test_two_processes_match_single_process(command, small_sweep):
    def read_decisions(directory):
        return [(row["trial"], row["file"], row["snr_db"], row["closest"]) for row in read_untimed_trials(directory)]

    def read_values(directory):
        return [float(row["value"]) for row in read_untimed_summary(directory) if row["metric"] not in ("rhat", "ess")]

    run_torchrun("evaluate", *small_sweep)
    assert command("evaluate", RUN_OVERRIDE, *small_sweep, "device=cpu")[0] == 0
    (distributed_directory,) = Path("runs").iterdir()
    assert read_decisions(RUN_DIRECTORY) == read_decisions(distributed_directory)
    np.testing.assert_allclose(read_values(RUN_DIRECTORY), read_values(distributed_directory), atol=0.05)


def test_submitit_multirun_runs_and_compares_jobs(command, small_sweep):
    multirun = "evaluate", "-m", "hydra/launcher=submitit_local"
    assert command(*multirun, f"hydra.sweep.dir={RUN_DIRECTORY}", *small_sweep, "seed=1,2")[0] == 0
    first_trials = read_untimed_trials(RUN_DIRECTORY / "0")
    second_trials = read_untimed_trials(RUN_DIRECTORY / "1")
    assert len(first_trials) == len(second_trials) == 6
    assert first_trials != second_trials
    comparison = RUN_DIRECTORY / "comparison"
    assert {row["method"] for row in read_csv_rows(comparison / "summary.csv")} == {"seed=1", "seed=2"}
    assert {path.name for path in (comparison / "tensorboard").iterdir()} == {"figures", "seed=1", "seed=2"}

    status, _, errors = command(*multirun, "hydra.sweep.dir=invalid", "data.root=nowhere")
    assert status == 2
    assert errors.count("\n") == 1
    assert "not a directory" in errors


@pytest.mark.usefixtures("without_figures")
def test_version_1_sweep_can_be_compared_and_resumed(command, small_sweep):
    shutil.copytree(FIXTURES / "sweep-v1", RUN_DIRECTORY)
    old_rows = read_csv_rows(RUN_DIRECTORY / "trials.csv")
    assert command("compare", RUN_DIRECTORY, "-o", "comparison")[0] == 0
    (RUN_DIRECTORY / ".sweep/2.json").unlink()
    status, _, errors = command("evaluate", RUN_OVERRIDE, *small_sweep)
    assert status == 0
    assert "reusing 2 of the 3 batches" in errors
    assert "2 by version 0.1" in errors
    assert "sampler.sweeps=16" in errors
    new_rows = read_csv_rows(RUN_DIRECTORY / "trials.csv")
    assert all(old.items() <= new.items() for old, new in zip(old_rows[:4], new_rows))
    assert [row["file"] for row in new_rows] == [row["file"] for row in old_rows]


def test_slurm_launcher_config_composes(command):
    _, output, _ = command("evaluate", "hydra/launcher=slurm", "--cfg", "hydra")
    assert "SlurmLauncher" in output
    assert "gpus_per_node: 1" in output


@pytest.mark.usefixtures("without_figures")
def test_plugin_sampler_runs_beside_default_methods(command, small_corpus, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    definition = "+define.plugin._target_=long_term_spectrum.LongTermSpectrum", "+define.plugin.floor=0.2"
    assert command("evaluate", RUN_OVERRIDE, *small_corpus, *definition, "snrs=[0]")[0] == 0
    gains = {row["method"]: float(row["value"]) for row in read_gain_rows(RUN_DIRECTORY)}
    assert gains["input"] == 0 < gains["plugin"] < gains["collapsed"]
    assert "generic_then_identify" in gains


@pytest.mark.usefixtures("without_figures")
def test_nested_corpus_is_split_by_utterance_and_enrolled_once(command, monkeypatch):
    root = Path("my corpus, é (1)")
    for name in SPEAKER_NAMES:
        chapter = root / name / "chapter"
        chapter.mkdir(parents=True)
        for file in sorted((DEMO_CORPUS_DIRECTORY / "enroll" / name).iterdir())[:6]:
            for microphone in (1, 2):
                shutil.copy(file, chapter / f"{file.stem}_mic{microphone}.opus")
    corpus = load_corpus(Data(root=str(root), stranger_share=0.34))
    assert len(corpus.enrollment) == 2
    enrollment_contents = {path.read_bytes() for paths in corpus.enrollment.values() for path in paths}
    assert enrollment_contents.isdisjoint(clip.path.read_bytes() for clip in corpus.clips)
    assert corpus != load_corpus(Data(root=str(root), stranger_share=0.34, split_seed=1))

    overrides = f"data.root={root}", "data.stranger_share=0.34", "task=identify", "methods=[ml]", "snrs=[20]"
    assert command("evaluate", *overrides, RUN_OVERRIDE)[0] == 0
    assert "false_accept" in {row["metric"] for row in read_csv_rows(RUN_DIRECTORY / "summary.csv")}
    monkeypatch.delattr("speechmc.evaluation.corpus.merge_enrollment")  # the second run must use the cache
    assert command("evaluate", *overrides)[0] == 0


@pytest.mark.usefixtures("without_figures")
def test_silent_reference_is_counted_as_missing(command, small_corpus):
    shutil.copytree(DEMO_CORPUS_DIRECTORY, "corpus")
    write_audio(Path("corpus/test/john/00.wav"), np.zeros(RATE))
    overrides = "data.root=corpus", "snrs=[5]", "methods=[collapsed]"
    assert command("evaluate", RUN_OVERRIDE, *small_corpus, *overrides)[0] == 0
    assert {(row["n"], row["missing"]) for row in read_gain_rows(RUN_DIRECTORY)} == {("2", "1")}


@pytest.mark.parametrize("task", ["enhance", "separate"])
def test_trials_have_requested_levels_and_are_independent_of_batch(tmp_path, task):
    write_audio(tmp_path / "noise.wav", 0.1 * make_white_noise(5000))
    data = Data(noise_folder=str(tmp_path))
    noises = ["white", "pink", "babble", "recorded", "none"]
    settings = Evaluation(task=task, noises=noises, snrs=[-5, 12], ratios=[0, 6], data=data)
    trial_set = ClipTrials(settings, load_corpus(data))
    trials = [trial_set[number] for number in range(40)]
    batch = trial_set.mix_trials(trials, HOST)

    speech = batch.sources.sum(1)
    snr_db = 10 * (speech.square().sum(1) / (batch.audio - speech).square().sum(1)).log10()
    np.testing.assert_allclose(snr_db, [trial.condition.snr_db for trial in trials], atol=1e-3)
    ratio_db = 20 * (batch.sources[:, 0].norm(dim=1) / batch.sources[:, -1].norm(dim=1)).log10()
    np.testing.assert_allclose(ratio_db, [trial.condition.ratio_db or 0 for trial in trials], atol=1e-3)
    torch.testing.assert_close(trial_set.mix_trials([trials[21]], HOST).audio[0], batch.audio[21])


def test_silent_noise_file_raises_error_with_its_name(tmp_path):
    write_audio(tmp_path / "babble.wav", load_speech("cori"))
    write_audio(tmp_path / "zeros.wav", np.zeros(RATE))
    data = Data(noise_folder=str(tmp_path))
    with pytest.raises(SpeechMCError, match=r"zeros\.wav is silent"):
        ClipTrials(Evaluation(noises=["recorded"], data=data), load_corpus(data))


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        ("# @package _global_\nsnrs: [0, 5\n", "line 2"),
        ("# @package _global_\nsnr: [0]\n", "'snr'"),
        ("# A comment.\n# @package _global_\nsnrs: [0]\n", "first line"),
    ],
)
def test_invalid_experiment_file_gives_one_line_error(command, tmp_path, content, expected_cause):
    config_directory = tmp_path / "user_config"
    (config_directory / "experiment").mkdir(parents=True)
    (config_directory / "experiment/broken.yaml").write_text(content)
    status, _, errors = command("evaluate", "--config-dir", config_directory, "experiment=broken")
    assert status == 2
    assert errors.count("\n") == 1
    assert "broken.yaml" in errors
    assert expected_cause in errors
