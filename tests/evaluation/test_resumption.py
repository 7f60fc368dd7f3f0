"""Which stored sweeps resume, and which are rejected."""

import errno
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from speechmc.config.compose import resolve_plugin
from speechmc.config.evaluation import Data, Evaluation
from speechmc.config.samplers import Autoregressive, Collapsed
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.errors import SettingsError
from speechmc.evaluation import method_selection
from speechmc.evaluation.corpus import load_corpus
from speechmc.evaluation.identity import compute_identity, describe_changes, make_config
from speechmc.evaluation.resumption import describe_reuse, open_sweep
from speechmc.evaluation.store import SweepStore
from speechmc.library import Library
from tests.helpers import FIXTURES, add_noise, load_speech, read_csv_rows, write_audio, write_tiny_encoder

PLUGIN_SOURCE = "def plugin(library, device, checkpoint): ...\n"
PREMIXED_OVERRIDES = "data.noisy=noisy", "data.clean=clean", "hydra.run.dir=run", "batch_trials=1", "stoi=false"


def open_store(directory, settings, corpus=None, warn=lambda message: None):
    store = SweepStore(directory)
    with store.acquire_lock():
        return open_sweep(store, settings, corpus, batch_size=2, warn=warn)


def make_version_1_settings(**sampler_settings):
    data = Data(test_utterances=1, clip_seconds=0.6)
    sampler = Collapsed(**sampler_settings)
    return Evaluation(task="identify", methods=["collapsed"], snrs=[0.0, 10.0], data=data, sampler=sampler)


def write_pairs():
    clean = load_speech("cori", seconds=0.5)
    for name in ("a", "b"):
        write_audio(Path(f"clean/{name}.wav"), clean)
        write_audio(Path(f"noisy/{name}.wav"), add_noise(clean))


@pytest.fixture
def plugin_entry(tmp_path, monkeypatch):
    """A `_target_` in tmp_path/user_plugin.py, whose argument names tmp_path/weights.pt."""
    (tmp_path / "user_plugin.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "weights.pt").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    yield {"_target_": "user_plugin.plugin", "checkpoint": str(tmp_path / "weights.pt")}
    sys.modules.pop("user_plugin", None)


def test_absent_setting_has_its_default_and_removed_setting_is_ignored():
    stored = compute_identity(Evaluation(), None)
    del stored["collar"], stored["data"]["talks"], stored["sampler"]["shortlist"], stored["filter"]["codewords"]
    stored["removed"] = stored["data"]["removed"] = stored["sampler"]["removed"] = 1
    assert describe_changes(stored, compute_identity(Evaluation(), None)) == []
    changed = compute_identity(Evaluation(collar=0.2, sampler=Collapsed(shortlist=5)), None)
    assert describe_changes(stored, changed) == [
        "sampler.shortlist is 4 there and 5 here",
        "collar is 0.1 there and 0.2 here",
    ]


@pytest.mark.parametrize(("stored_sweeps", "change_count"), [(8, 0), (9, 1)])
def test_setting_that_defaults_to_none_is_compared_by_effective_value(stored_sweeps, change_count):
    stored = {"sampler": {"method": "collapsed", "sweeps": stored_sweeps}}
    requested = {"sampler": {"method": "collapsed", "sweeps": None}}
    assert len(describe_changes(stored, requested)) == change_count


@pytest.mark.parametrize("adaptive_setting", [{"target_rhat": 1.1}, {"target_ess": 100.0}, {"superchains": 2}])
def test_adaptive_run_is_compared_by_raw_values(adaptive_setting):
    stored = {"sampler": {"method": "collapsed", **adaptive_setting}}
    requested = {"sampler": {**stored["sampler"], "sweeps": 8, "burn_in": 2}}
    assert describe_changes(stored, requested) == [
        "sampler.sweeps is null there and 8 here",
        "sampler.burn_in is null there and 2 here",
    ]


def test_explicit_defaults_match_implicit_ones():
    explicit = compute_identity(Evaluation(sampler=Autoregressive(sweeps=80, burn_in=20)), None)
    assert describe_changes(explicit, compute_identity(Evaluation(sampler=Autoregressive()), None)) == []
    assert describe_changes(explicit, compute_identity(Evaluation(), None)) == [
        'sampler.method is "ar" there and "collapsed" here'
    ]


def test_reuse_message_counts_batches_of_other_releases(tmp_path):
    shutil.copytree(FIXTURES / "sweep-v2/enhance", tmp_path, dirs_exist_ok=True)
    store = SweepStore(tmp_path)
    store.save_batch(1, [])
    store.list_finished_batches()
    message = describe_reuse(store, batch_count=5)
    assert message.startswith("reusing 2 of the 5 batches")
    assert message.endswith("may differ: 1 by version 0.2")


def test_version_1_sweep_keeps_its_default_and_rejects_other_values(tmp_path):
    shutil.copytree(FIXTURES / "sweep-v1", tmp_path, dirs_exist_ok=True)
    corpus = load_corpus(make_version_1_settings().data)
    for changed_setting in ({"sweeps": 8}, {"sweeps": 32}, {"codewords": 64}):
        with pytest.raises(SettingsError, match=f"sampler.{next(iter(changed_setting))} is"):
            open_store(tmp_path, make_version_1_settings(**changed_setting), corpus)
    assert open_store(tmp_path, make_version_1_settings(), corpus).sampler_overrides == {"sweeps": 16}
    assert open_store(tmp_path, make_version_1_settings(sweeps=16), corpus).sampler_overrides == {}
    assert (tmp_path / "config.yaml").read_text() == (FIXTURES / "sweep-v1/config.yaml").read_text()


def test_sweep_without_results_restarts_with_new_settings(tmp_path):
    open_store(tmp_path, Evaluation(seed=1))
    open_store(tmp_path, Evaluation(seed=2))
    assert "seed: 2" in (tmp_path / "config.yaml").read_text()
    SweepStore(tmp_path).save_batch(0, [])
    with pytest.raises(SettingsError, match="seed is 2 there and 1 here"):
        open_store(tmp_path, Evaluation(seed=1))


def test_second_sweep_in_a_directory_is_rejected(command):
    with SweepStore(Path("run")).acquire_lock():
        status, _, errors = command("evaluate", "hydra.run.dir=run")
    assert status == 2
    assert errors == f"speechmc: error: another sweep is running in {Path('run').absolute()}\n"
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize(
    "content", [b"", bytes(100), b"\xff\xfe{", b"[]", b"{}", b'{"identity": 1, "batch_trials": 1}']
)
def test_damaged_header_is_named(tmp_path, content):
    shutil.copytree(FIXTURES / "sweep-v2/enhance", tmp_path, dirs_exist_ok=True)
    (tmp_path / ".sweep/sweep.json").write_bytes(content)
    with pytest.raises(SettingsError, match=r"sweep\.json is damaged"):
        open_store(tmp_path, Evaluation())


def test_header_of_a_later_format_is_rejected(tmp_path):
    (tmp_path / ".sweep").mkdir()
    header = {"version": 99, "identity": make_config(Evaluation()), "batch_trials": 1}
    (tmp_path / ".sweep/sweep.json").write_text(json.dumps(header))
    with pytest.raises(SettingsError, match="format 99; upgrade"):
        open_store(tmp_path, Evaluation())


@pytest.mark.parametrize(
    ("setting", "changed_file"),
    [
        ("define.x", "user_plugin.py"),
        ("define.x", "weights.pt"),
        ("define.nested", "weights.pt"),
        ("sampler", "user_plugin.py"),
        ("filter", "weights.pt"),
        ("encoder", "encoder.onnx"),
        ("define.y.encoder", "encoder.onnx"),
    ],
)
def test_changed_code_or_model_is_rejected(tmp_path, plugin_entry, setting, changed_file):
    encoder = str(write_tiny_encoder(tmp_path / "encoder.onnx"))
    nested_entry = {**plugin_entry, "library": None, "device": None}
    options = {
        "define.x": {"define": {"x": plugin_entry}},
        "define.nested": {"define": {"nested": {"_target_": "builtins.print", "model": nested_entry}}},
        "sampler": {"sampler": resolve_plugin(plugin_entry)},
        "filter": {"filter": resolve_plugin(plugin_entry)},
        "encoder": {"encoder": encoder},
        "define.y.encoder": {"define": {"y": {"method": "collapsed", "encoder": encoder}}},
    }
    settings = Evaluation(**options[setting])
    open_store(tmp_path / "run", settings)
    SweepStore(tmp_path / "run").save_batch(0, [])
    assert open_store(tmp_path / "run", settings).finished_batches == [0]
    with (tmp_path / changed_file).open("a") as stream:
        stream.write("\n")
    with pytest.raises(SettingsError, match=f"a file of {setting} changed"):
        open_store(tmp_path / "run", settings)


def test_sweep_without_fingerprints_warns_once_and_then_detects_changes(tmp_path, plugin_entry):
    settings = Evaluation(define={"x": plugin_entry})
    store = SweepStore(tmp_path / "run")
    open_store(store.directory, settings)
    store.write_header(store.read_header()._replace(fingerprints=None, format_version=2))
    store.save_batch(0, [])
    messages = []
    for _ in range(2):
        open_store(store.directory, settings, warn=messages.append)
    assert messages == ["warning: the stored results have no digest of define.x, which is assumed unchanged"]
    (tmp_path / "weights.pt").write_text("2")
    with pytest.raises(SettingsError, match=r"define\.x changed"):
        open_store(store.directory, settings)


def test_unset_encoder_ignores_the_encoder_of_the_cached_library(monkeypatch):
    monkeypatch.setattr(Library, "get_model_keys", lambda _: {"encoder-1-wespeaker"})
    settings = Evaluation(methods=["collapsed", "x"], define={"x": {"method": "collapsed", "encoder": None}})
    factories = method_selection.select_methods(settings)
    assert [factories[name].keywords["settings"].encoder for name in settings.methods] == ["none", "none"]


@pytest.mark.usefixtures("without_figures")
def test_unusable_pairs_are_named_before_any_batch_and_can_be_repaired(command):
    write_pairs()
    write_audio(Path("clean/a.wav"), load_speech("cori", seconds=1))
    Path("noisy/b.wav").write_bytes(b"not audio")
    status, _, errors = command("evaluate", *PREMIXED_OVERRIDES)
    assert (status, errors.count("\n")) == (2, 1)
    assert "a.wav and its reference differ in length" in errors
    assert "b.wav" in errors
    assert SweepStore(Path("run")).list_finished_batches() == []

    write_pairs()
    assert command("evaluate", *PREMIXED_OVERRIDES)[::2] == (0, "")
    assert {row["file"] for row in read_csv_rows(Path("run/trials.csv"))} == {"a.wav", "b.wav"}
    assert command("evaluate", *PREMIXED_OVERRIDES)[2].startswith("speechmc: reusing 2 of the 2 batches")


def test_unreadable_test_clip_is_named_before_any_batch(command):
    shutil.copytree(DEMO_CORPUS_DIRECTORY, "corpus")
    Path("corpus/test/john/00.wav").write_bytes(b"not audio")
    status, _, errors = command("evaluate", "data.root=corpus", "data.test_utterances=1", "hydra.run.dir=run")
    assert status == 2
    assert "00.wav" in errors
    assert not Path("run/tensorboard").exists()


@pytest.mark.parametrize("mode_arguments", [(), ("-m", "hydra.sweep.dir=run")], ids=["run", "multirun"])
def test_full_disk_gives_one_line_error(command, monkeypatch, mode_arguments):
    def write_to_full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_pairs()
    thread_errors = []
    monkeypatch.setattr(threading, "excepthook", thread_errors.append)
    monkeypatch.setattr(RecordWriter, "write", write_to_full_disk)  # called by TensorBoard's background thread
    status, _, errors = command("evaluate", *mode_arguments, *PREMIXED_OVERRIDES)
    assert (status, errors.count("\n")) == (2, 1)
    assert "the disk is full" in errors
    assert thread_errors == []
