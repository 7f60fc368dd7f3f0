"""Libraries, output directories and sweeps written by earlier commits stay usable. See fixtures/README.md."""

import json
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import speechmc
from speechmc import Library, Settings
from speechmc.config.filters import Adapted, PaperFilter
from speechmc.config.samplers import Autoregressive, Collapsed, MaximumLikelihood, PaperGibbs
from speechmc.evaluation import sweep
from speechmc.pipeline import planning, reports
from tests.helpers import FIXTURES, RATE, add_noise, compute_si_sdr_gain, load_speech, read_csv_rows

LIBRARY_PATH = FIXTURES / "library-v1-all-models/library.safetensors"
ENCODER_PATH = FIXTURES / "library-v1-all-models/encoder.onnx"
SPEAKER_NAMES = ("cori", "john")
IDENTIFICATION_OPTIONS = {
    "collapsed": {"sampler": Collapsed()},
    "ar": {"sampler": Autoregressive(sweeps=8, burn_in=4)},
    "paper": {"sampler": PaperGibbs(chains=16)},  # 16 chains: its probability is only about 0.53, +- 0.003 by seed
    "ml": {"sampler": MaximumLikelihood()},
    "encoder": {"encoder": str(ENCODER_PATH)},
}
NEWER_METRICS = ("ess", "ess_per_second")  # added after the fixtures were written
SWEEP_OVERRIDES = {
    "enhance": ("batch_trials=2", "snrs=[0,10]", "data.clip_seconds=1"),
    "converse": ("batch_trials=1", "task=converse", "data.noisy=recordings", "data.rttm=speakers.rttm"),
}


@pytest.fixture
def stored_library(monkeypatch):
    """The stored library. Calling the fit function of any model fails the test."""
    original_fit = Library.fit_models

    def fit_without_training(self, specs, device):
        guarded_specs = [spec._replace(fit=lambda _, key=spec.key: pytest.fail(f"refitted {key}")) for spec in specs]
        original_fit(self, guarded_specs, device)

    monkeypatch.setattr(Library, "fit_models", fit_without_training)
    return Library.load(LIBRARY_PATH)


def get_model_layouts(speaker):
    return {
        key: {name: (array.shape, array.dtype) for name, array in arrays.items()}
        for key, arrays in speaker.models.items()
    }


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def read_entries(output_directory):
    return [record["entry"] for record in read_journal(output_directory / ".speechmc/0.jsonl") if record["entry"]]


def select_columns(rows, columns):
    return [[row[column] for column in columns] for row in rows]


def list_filled_columns(rows):
    return [[column for column, value in row.items() if value] for row in rows]


def test_missing_model_triggers_the_refit_guard(stored_library):
    settings = Settings(device="cpu", sampler=MaximumLikelihood(order=3))
    with pytest.raises(pytest.fail.Exception, match="refitted ar-1-3-"):
        speechmc.identify(load_speech("cori"), RATE, stored_library, settings=settings)


@pytest.mark.parametrize("method", IDENTIFICATION_OPTIONS)
def test_stored_models_identify_speakers_without_refit(stored_library, method):
    # Enrollment speech: the models are fitted to one sentence, too little to generalize reliably.
    waveforms = [stored_library[name].speech()[: 2 * RATE] for name in SPEAKER_NAMES]
    settings = Settings(device="cpu", **IDENTIFICATION_OPTIONS[method])
    results = speechmc.identify(waveforms, RATE, stored_library, closed_set=True, settings=settings)
    assert tuple(result.closest for result in results) == SPEAKER_NAMES


@pytest.mark.parametrize(
    "filter_settings", [Adapted(particles=256), PaperFilter(particles=256)], ids=["adapted", "paper"]
)
def test_stored_models_separate_speakers_without_refit(stored_library, filter_settings):
    sources = {name: stored_library[name].speech()[: 2 * RATE] for name in SPEAKER_NAMES}
    sources = {name: 0.05 * source / source.std() for name, source in sources.items()}
    mixture = sum(sources.values())
    settings = Settings(device="cpu", filter=filter_settings)
    separation = speechmc.separate(mixture, RATE, stored_library, speakers=SPEAKER_NAMES, settings=settings)
    assert separation.speakers == SPEAKER_NAMES
    for name, track in separation.sources.items():
        gains_db = {source_name: compute_si_sdr_gain(track, mixture, source) for source_name, source in sources.items()}
        assert max(gains_db, key=gains_db.get) == name


def test_new_models_have_the_stored_keys_and_array_names(command):
    enrollment_directory = FIXTURES / "sweep-v2/corpus/enroll/john"
    for override in ("sampler=ar", "sampler=paper", "sampler=ml", "filter=paper", f"encoder={ENCODER_PATH}"):
        arguments = enrollment_directory, "--name", "john", "-l", "new.safetensors", "device=cpu", override
        assert command("enroll", *arguments)[0] == 0
    expected = get_model_layouts(Library.load(LIBRARY_PATH)["john"])
    assert get_model_layouts(Library.load("new.safetensors")["john"]) == expected


def test_draws_keep_their_acceptance_keys(stored_library):
    result = speechmc.identify(add_noise(load_speech("john", seconds=1)), RATE, stored_library, draws=True)
    acceptance_keys = {key for key in result.draws if key.startswith("acceptance_")}
    assert acceptance_keys == {"acceptance_codewords", "acceptance_noise", "acceptance_voice"}


def test_output_directory_resumes_without_reprocessing(command, monkeypatch):
    shutil.copytree(FIXTURES / "output-v2", ".", dirs_exist_ok=True)
    output_directory = Path("out")
    expected_files = read_files(output_directory)
    expected_entries = read_entries(output_directory)
    arguments = "in", "-l", LIBRARY_PATH, "-o", output_directory, "device=cpu", "output_format=flac"
    # The digest covers the version and every setting, so another release reprocesses by design.
    stored_digest = expected_entries[0]["recipe"]
    monkeypatch.setattr(planning, "_compute_config_digest", lambda _: stored_digest)
    monkeypatch.setattr(reports, "dump_settings", lambda _: expected_files["config.yaml"].decode())

    assert command("enhance", *arguments)[0] == 0
    assert read_entries(output_directory) == expected_entries
    assert read_files(output_directory) == expected_files

    (output_directory / "john.flac").unlink()
    assert command("enhance", *arguments)[0] == 0
    *_, stored_entry, new_entry = read_entries(output_directory)
    assert new_entry["key"] == stored_entry["key"]
    assert new_entry.keys() == stored_entry.keys()
    assert new_entry["row"].keys() == stored_entry["row"].keys()


def test_output_directory_of_an_earlier_release_is_reprocessed_in_place(command):
    shutil.copytree(FIXTURES / "output-v2", ".", dirs_exist_ok=True)
    output_directory = Path("out")
    stored_files = read_files(output_directory)
    stored_keys = {entry["key"] for entry in read_entries(output_directory)}
    assert command("enhance", "in", "-l", LIBRARY_PATH, "-o", output_directory, "output_format=flac")[0] == 0
    assert read_files(output_directory).keys() == stored_files.keys()
    assert read_files(output_directory) != stored_files
    assert {entry["key"] for entry in read_entries(output_directory)} == stored_keys


@pytest.mark.parametrize("task", SWEEP_OVERRIDES)
def test_partial_sweep_resumes_with_the_same_columns(command, cache, task):
    shutil.copytree(FIXTURES / "sweep-v2", ".", dirs_exist_ok=True)
    journal_path = Path(task, ".sweep/0.jsonl")
    [stored_batch] = read_journal(journal_path)

    overrides = "data.root=corpus", "device=cpu", "methods=[collapsed]", cache, *SWEEP_OVERRIDES[task]
    status, _, errors = command("evaluate", f"hydra.run.dir={task}", *overrides)
    assert status == 0
    assert "reusing 1 of the 2 batches" in errors
    assert "1 by version 0.2" in errors

    first_batch, second_batch = read_journal(journal_path)
    assert first_batch == stored_batch
    assert [row.keys() - {"ess"} for row in second_batch["rows"]] == [row.keys() for row in stored_batch["rows"]]

    trials = read_csv_rows(Path(task, "trials.csv"))
    expected_trials = read_csv_rows(Path(f"{task}-expected/trials.csv"))
    stored_row_count = len(stored_batch["rows"])
    trial_columns = "trial", "method", "noise", "snr_db", "ratio_db", "channel", "file", "truth"
    assert trials[:stored_row_count] == [row | {"ess": ""} for row in expected_trials[:stored_row_count]]
    assert select_columns(trials, trial_columns) == select_columns(expected_trials, trial_columns)

    summary = [row for row in read_csv_rows(Path(task, "summary.csv")) if row["metric"] not in NEWER_METRICS]
    expected_summary = read_csv_rows(Path(f"{task}-expected/summary.csv"))
    summary_columns = "method", "noise", "snr_db", "metric", "n"
    assert list(summary[0]) == list(expected_summary[0])
    assert select_columns(summary, summary_columns) == select_columns(expected_summary, summary_columns)
    assert list_filled_columns(summary) == list_filled_columns(expected_summary)


def test_version_3_sweep_resumes_only_with_its_baseline_and_checkpoint(command, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "TensorBoardWriter", MagicMock())  # the test above renders the figures
    shutil.copytree(FIXTURES / "sweep-v2/recordings", "recordings")
    shutil.copytree(FIXTURES / "sweep-v3", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    data_overrides = "data.noisy=recordings", "data.clean=recordings", "stoi=false"
    baseline_overrides = "+define.gain._target_=stored_baseline.apply_gain", "+define.gain.checkpoint=gain.txt"
    arguments = "evaluate", "hydra.run.dir=run", "methods=[gain]", *data_overrides, *baseline_overrides

    status, _, errors = command(*arguments)
    assert status == 0
    assert "reusing 1 of the 2 batches" in errors
    rows = [row for row in read_csv_rows(Path("run/trials.csv")) if row["method"] == "gain"]
    assert [float(row["output_snr_db"]) for row in rows] == pytest.approx([20, 20], abs=1e-3)

    Path("gain.txt").write_text("0.5")
    status, _, errors = command(*arguments)
    assert status == 2
    assert "define.gain changed" in errors
