import os
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import settings

import speechmc
from speechmc.cli.main import main
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.evaluation import comparison, examples, selected_trials, sweep
from speechmc.library.model_cache import CACHE_DIRECTORY_VARIABLE

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolated_model_cache(tmp_path_factory):
    """Keeps the models that tests fit out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(CACHE_DIRECTORY_VARIABLE, str(tmp_path_factory.mktemp("model_cache")))
        yield


@pytest.fixture(scope="session")
def library_file(tmp_path_factory):
    """The path of a library with the bundled speakers: cori, john and ljspeech."""
    path = tmp_path_factory.mktemp("library") / "voices.safetensors"
    speechmc.enroll(DEMO_CORPUS_DIRECTORY / "enroll").save(path)
    return path


@pytest.fixture(scope="session")
def library(library_file):
    """The shared library of the bundled speakers. A test that mutates a library must load its own copy."""
    return speechmc.Library.load(library_file)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """The `cache=` override, with which all sweeps share their enrollment."""
    return f"cache={tmp_path_factory.mktemp('cache')}"


@pytest.fixture(scope="session")
def real_data():
    """The directory of recorded test data. CONTRIBUTING.md describes its layout."""
    if "SPEECHMC_TEST_DATA" not in os.environ:
        pytest.skip("set SPEECHMC_TEST_DATA to test on real speech")
    return Path(os.environ["SPEECHMC_TEST_DATA"])


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """A function that runs `speechmc` in a temporary working directory and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out, captured.err

    return run_command


@pytest.fixture
def without_figures(monkeypatch):
    """Skips the figures and TensorBoard events, which are most of the cost of a small sweep."""
    monkeypatch.setattr(sweep, "TensorBoardWriter", MagicMock())
    monkeypatch.setattr(comparison, "TensorBoardWriter", MagicMock())
    monkeypatch.setattr(examples, "trace_examples", lambda *arguments: [])
    monkeypatch.setattr(selected_trials, "log_trial", lambda *arguments: None)
