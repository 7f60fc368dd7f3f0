"""The scheduler, the workloads and the reports of benchmarks/devices.py. test_benchmarks.py runs the program."""

import argparse
import os
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # also in the workers, which import this module

import ar_frames
import devices
from common import BenchmarkData
from device_suite import plots, tables, workloads
from device_suite.cases import DIARIZATION, METHODS, Case, Mode, Workload, list_cases
from device_suite.job import UnavailablePeerError
from device_suite.row import Row, Status
from device_suite.scheduler import Limits, run_cases

from tests.helpers import add_noise, load_speech


def prepare_faulty_case(case):
    """Behave as the case's method says. It touches no device."""
    method = case.workload.method
    if method == "missing":
        raise UnavailablePeerError("not installed")
    return partial(measure_faulty_case, case)


def measure_faulty_case(case):
    method = case.workload.method
    if method == "raise":
        raise RuntimeError("CUDA error:\nillegal memory access")
    if method == "crash":
        os._exit(3)
    if method == "hang":
        threading.Event().wait()
    return Row(case, detail=str(os.getpid()))


def run_faulty_cases(methods, limits):
    rows = []
    run_cases([Case(Workload(method), 1, "cuda") for method in methods], prepare_faulty_case, limits, rows.append)
    return rows


def test_scheduler_replaces_a_worker_only_after_a_failure():
    methods = ["ok", "ok", "raise", "ok", "crash", "missing", "ok"]
    first, second, raised, third, crashed, missing, last = run_faulty_cases(methods, Limits(600, 300, 300, 1))
    assert [row.status for row in (first, second, third, last)] == [Status.OK] * 4
    assert first.detail == second.detail != third.detail != last.detail
    assert (raised.status, raised.detail) == (Status.FAILED, "RuntimeError: CUDA error: illegal memory access")
    assert (crashed.status, crashed.detail) == (Status.FAILED, "the worker exited with code 3")
    assert (missing.status, missing.detail) == (Status.UNAVAILABLE, "not installed")


def test_scheduler_kills_a_case_that_hangs():
    rows = run_faulty_cases(["hang", "hang"], Limits(600, 0.5, 300, 1))
    assert [row.status for row in rows] == [Status.TIMED_OUT] * 2


def test_scheduler_skips_cases_beyond_the_time_budget():
    rows = run_faulty_cases(["hang", "ok"], Limits(0.5, 300, 300, 1))
    assert [row.status for row in rows] == [Status.SKIPPED] * 2


@pytest.mark.parametrize("has_gpu", [False, True])
def test_cases_are_distinct_and_have_valid_settings(has_gpu):
    cases = list_cases(has_gpu=has_gpu)
    assert len({(case.workload.name, *case[1:]) for case in cases}) == len(cases)
    assert {case.workload.method for case in cases} == set(METHODS)
    assert {workloads.make_settings(case).device for case in cases} == ({"cpu", "cuda"} if has_gpu else {"cpu"})


@pytest.mark.usefixtures("without_figures")
def test_every_job_runs_and_reports_its_audio(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.CLIP_SECONDS", 0.5)
    data = BenchmarkData(argparse.Namespace(corpus=None, threads=torch.get_num_threads()), is_quiet=True)
    parameters = {"adapted": {"particles": 16}, "ar": {"sweeps": 4}}
    for method in ("adapted", "ar", "converged draws", DIARIZATION, "enroll", "AR draws", "evaluate enhance"):
        job = workloads.make_job(Case(Workload(method, parameters.get(method, {})), 1, "cpu"), data)
        assert job.score_output(job.run()).audio_seconds >= 0.5


def test_reports_cover_every_gpu_mode(tmp_path):
    rows = [Row(case, speed=10.0 * case.size) for case in list_cases(has_gpu=True)]
    rows[0] = Row(rows[0].case, Status.FAILED, "the reason")
    tables.write_markdown(rows, "a machine", tmp_path / "devices.md")
    plots.write_plots(rows, "a machine", tmp_path)
    lines = (tmp_path / "devices.md").read_text().splitlines()
    assert lines[2] == f"| Times real time | CPU | {' | '.join(f'GPU, {mode}' for mode in Mode)} |"
    assert lines[4] == "| collapsed | 640 | failed | 10,240 | 10,240 | 10,240 | 10,240 |"
    assert "the reason" in lines[-1]
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("cuda_db", "expected"), [(10.5, []), (8.0, ["collapsed"]), (np.nan, ["collapsed"])])
def test_si_sdr_is_compared_on_equal_files(cuda_db, expected):
    workload = Workload("collapsed")
    rows = [
        Row(Case(workload, 1, "cpu"), si_sdr_db=3.0),
        Row(Case(workload, 8, "cpu"), si_sdr_db=10.0),
        Row(Case(workload, 256, "cuda"), si_sdr_db=cuda_db),
    ]
    assert devices.find_disagreements(rows) == expected


def test_jax_smoother_draws_from_the_same_posterior():
    jax = pytest.importorskip("jax")
    from device_suite.jax_smoother import draw_signals

    draw_count = 2000
    clip = add_noise(load_speech("john"))
    frames, coefficients = ar_frames.split_into_frames([clip * ar_frames.AMPLITUDE / clip.std()])
    frames, coefficients = (values[20].float().repeat(draw_count, 1) for values in (frames, coefficients))
    actual = np.asarray(draw_signals(frames.numpy(), coefficients.numpy(), jax.random.key(0)))[:, 160]
    expected = ar_frames.draw_with_speechmc(frames, coefficients, is_random=True).numpy()[:, 160]
    assert actual.mean() == pytest.approx(expected.mean(), abs=5 * float(expected.std()) * (2 / draw_count) ** 0.5)
    assert actual.std() == pytest.approx(expected.std(), rel=5 / draw_count**0.5)
