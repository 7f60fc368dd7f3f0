"""A running TensorBoard follows the curves of a sweep."""

import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest

from speechmc.reporting.tensorboard_writer import TensorBoardWriter

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 120  # reached only on failure
TAG = "stoi/white noise, by SNR in 0.1 dB"
STEPS = range(-10, 11)


@pytest.fixture(autouse=True)
def without_images(monkeypatch):
    for method_name in ("_log_overview", "write_figure_files"):
        monkeypatch.setattr(TensorBoardWriter, method_name, lambda *_: None)


def make_rows(value, method="collapsed"):
    condition = {"method": method, "noise": "white", "ratio_db": None, "channel": "none", "metric": "stoi"}
    return [condition | {"snr_db": snr_db, "value": value, "low": value, "high": value} for snr_db in (-1.0, 1.0)]


@contextmanager
def run_tensorboard(log_directory):
    """Start TensorBoard with its Python loader, the only one on some platforms, and yield its port."""
    options = f"--logdir={log_directory}", f"--host={HOST}", "--port=0", "--load_fast=false", "--reload_interval=0.2"
    arguments = sys.executable, "-m", "tensorboard.main", *options
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(rf"http://{HOST}:(\d+)", line) for line in process.stderr)
            yield int(next(filter(None, matches))[1])
        finally:
            process.kill()


def fetch_curve(port):
    """Return the (step, value) of each point that TensorBoard serves."""
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", f"/data/plugin/scalars/scalars?{urlencode({'run': 'collapsed', 'tag': TAG})}")
        response = connection.getresponse()
        return [(step, value) for _, step, value in json.load(response)] if response.status == 200 else []


def wait_for_curve(port, value):
    expected = [(step, value) for step in STEPS]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (curve := fetch_curve(port)) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert curve == expected


def test_curve_changes_during_a_sweep_and_after_it_resumes(tmp_path):
    with run_tensorboard(tmp_path / "tensorboard") as port:
        with closing(TensorBoardWriter(tmp_path)) as writer:
            for step, value in enumerate([0.25, 0.5]):
                writer.update_curves(make_rows(value), step)
                wait_for_curve(port, value)
        event_files = list(tmp_path.rglob("events.*"))
        time.sleep(1)  # TensorBoard orders event files by a name that starts with the time in seconds
        with closing(TensorBoardWriter(tmp_path)) as writer:
            writer.write_final_results(make_rows(0.75), {}, {"seed": 0}, 2)
        wait_for_curve(port, 0.75)
    assert all(path.exists() for path in event_files)


def test_methods_whose_sanitized_names_are_equal_get_separate_runs(tmp_path):
    methods = "a/b", "a:b", "A_B", "figures"
    with closing(TensorBoardWriter(tmp_path)) as writer:
        writer.update_curves([row for method in methods for row in make_rows(0.5, method)], 0)
    run_names = {path.name for path in (tmp_path / "tensorboard").iterdir()}
    assert run_names == {"a_b", "a_b (2)", "A_B (3)", "figures", "figures (2)"}
