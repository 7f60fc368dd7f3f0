"""Digests of user-supplied code."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from speechmc import fingerprints
from speechmc.fingerprints import fingerprint_callable

PLUGIN_SOURCE = """
def enhance(waveform, **settings):
    return waveform

class Enhancer:
    def __call__(self, waveform):
        return waveform
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "fingerprinted.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("fingerprinted")
    del sys.modules["fingerprinted"]


def test_fingerprint_changes_with_the_module_source(plugin):
    targets = [plugin.enhance, plugin.Enhancer, plugin.Enhancer(), partial(print, model=plugin.Enhancer())]
    (original_digest,) = set(map(fingerprint_callable, targets))
    Path(plugin.__file__).write_text(PLUGIN_SOURCE.replace("return waveform", "return -waveform"))
    (edited_digest,) = set(map(fingerprint_callable, targets))
    assert edited_digest != original_digest


def test_fingerprint_depends_on_the_content_of_named_files(plugin, tmp_path):
    def fingerprint_checkpoint(name, content):
        (tmp_path / name).write_bytes(content)
        return fingerprint_callable(partial(plugin.enhance, models=[{"checkpoint": str(tmp_path / name)}]))

    expected = fingerprint_checkpoint("a.pt", b"1")
    assert fingerprint_checkpoint("moved.pt", b"1") == expected
    assert fingerprint_checkpoint("a.pt", b"2") != expected


@pytest.fixture
def weights_path(tmp_path):
    path = tmp_path / "checkpoint/encoder/weights.pt"
    path.parent.mkdir(parents=True)
    path.write_text("1")
    return path


def test_fingerprint_depends_on_the_content_of_a_named_directory(tmp_path, weights_path):
    target = partial(print, model=tmp_path / "checkpoint")
    expected = fingerprint_callable(target)
    os.utime(weights_path, (0, 0))
    weights_path.with_name(".lock").touch()
    assert fingerprint_callable(target) == expected
    weights_path.write_text("2")
    assert fingerprint_callable(target) != expected


def test_large_directory_is_compared_by_modification_time(weights_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_HASHED_DIRECTORY_BYTES", 0)
    target = partial(print, model=weights_path.parent)
    original_digest = fingerprint_callable(target)
    os.utime(weights_path, (0, 0))
    assert fingerprint_callable(target) != original_digest


@pytest.mark.parametrize("reason", ["working directory", "outputs", "entry count"])
def test_directory_that_is_not_a_checkpoint_is_ignored(tmp_path, weights_path, monkeypatch, reason):
    if reason == "working directory":
        monkeypatch.chdir(weights_path.parent)
    elif reason == "outputs":
        weights_path.with_name(".sweep").mkdir()
    else:
        monkeypatch.setattr(fingerprints, "_MAX_DIRECTORY_ENTRIES", 1)
    assert fingerprint_callable(partial(print, root=tmp_path / "checkpoint")) == fingerprint_callable(print)


@pytest.mark.parametrize("value", ["", ".", "x" * 5000, "a\0b", "~no-such-user/x", 0.5, None], ids=range(7))
def test_argument_that_names_no_file_is_ignored(plugin, value):
    assert fingerprint_callable(partial(plugin.enhance, option=value)) == fingerprint_callable(plugin.enhance)
