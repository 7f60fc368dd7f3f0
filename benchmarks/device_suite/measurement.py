"""Measuring one case, in a worker process."""

import argparse
import gc
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import BenchmarkData

from device_suite.cases import MIXED_LENGTHS, Case, Mode, Workload
from device_suite.job import Job
from device_suite.peer_workloads import make_peer_job
from device_suite.row import Row
from device_suite.workloads import make_job, make_settings
from speechmc.inference import compilation
from speechmc.inference.launches import count_launches

_MEGABYTE = 10**6
_MAX_TIMED_CALLS = 5
_MIN_TIMED_SECONDS = 1.0  # calls are repeated until they have taken this long
_COMPILE_THREADS = 3  # per worker; by default each would use every core, and slow the cases being timed
_MAX_WARNINGS = 1000


def prepare_case(arguments: argparse.Namespace, case: Case) -> Callable[[], Row]:
    """Load the inputs of `case`, compile it if its mode says so, and return the function that measures it."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(_COMPILE_THREADS))
    fitting_settings = make_settings(case._replace(device="cpu", mode=Mode.EAGER))  # so all cases share their models
    data = BenchmarkData(arguments, fitting_settings, is_quiet=True)
    if case.workload.is_peer:
        return partial(_time_job, case, make_peer_job(case, data, arguments.campplus))
    job = make_job(case, data)
    if case.is_counted:
        if case.workload.method != MIXED_LENGTHS:
            make_job(case._replace(size=1, mode=Mode.EAGER), data).run()  # fills the caches of models and constants
        return partial(_count_job, case, job)
    if case.device == "cuda" and not torch.cuda.is_initialized():
        make_job(Case(Workload("collapsed"), 1, "cuda"), data).run()  # loads cuBLAS, cuDNN and cuFFT
    if not case.mode.compiles:
        return partial(_time_job, case, job)
    _, first_seconds = _time_call(job.run)
    torch.cuda.empty_cache()  # for the cases that are measured while this one waits
    return partial(_time_job, case, job, first_seconds)


def _time_job(case: Case, job: Job, first_seconds: float | None = None) -> Row:
    """Time a first call of `job`, unless `first_seconds` is given, and then repeat it. The fastest call counts."""
    get_peak_megabytes = _track_cuda_memory() if case.device == "cuda" else _track_process_memory()
    initial_failure_count = _count_failed_allocations()
    call_seconds: list[float] = []
    with _capture_warnings() as records:
        if first_seconds is None:
            _, first_seconds = _time_call(job.run_minimal or job.run)
        while len(call_seconds) < _MAX_TIMED_CALLS and sum(call_seconds) < _MIN_TIMED_SECONDS:
            output, seconds = _time_call(job.run)
            call_seconds.append(seconds)
            peak_megabytes = get_peak_megabytes()
            score = job.score_output(output)
            del output
    seconds = min(call_seconds)
    notes = list(dict.fromkeys(record.getMessage() for record in records))
    if _count_failed_allocations() > initial_failure_count:
        notes.append("batches were halved for lack of GPU memory, which compiling workers share; see --compile-workers")
    return Row(
        case,
        detail="; ".join(notes),
        speed=score.audio_seconds / seconds,
        setup_seconds=first_seconds if job.run_minimal else max(0.0, first_seconds - seconds),
        peak_megabytes=peak_megabytes or None,  # torch does not see a peer's GPU memory
        ess_per_second=None if score.ess is None else score.ess / seconds,
        si_sdr_db=score.si_sdr_db,
    )


def _count_job(case: Case, job: Job) -> Row:
    """Run `job` on the CPU with emulated graphs. Compilations are counted, and not performed."""
    compiled_keys = set()

    def record_compilation(function: Callable[..., Any], signature: object) -> Callable[..., Any]:
        compiled_keys.add((function, signature))
        return function

    with (
        patch.object(compilation, compilation.compile_function.__name__, record_compilation),
        patch.object(compilation, compilation.find_missing_compiler.__name__, return_value=None),
        count_launches() as counts,
    ):
        output = job.run()
    audio_seconds = job.score_output(output).audio_seconds
    row = Row(case, captures=counts.capture_count if case.mode.replays else None)
    if case.mode.compiles:  # the launches and the traffic of fused kernels are unknown without compiling
        return replace(row, compilations=len(compiled_keys))
    return replace(row, launches=counts.launch_count, traffic_megabytes=counts.byte_count / _MEGABYTE / audio_seconds)


def _time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    output = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return output, time.perf_counter() - start


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect speechmc's logged warnings, such as the reason for which `auto` runs a step eagerly."""
    handler = BufferingHandler(_MAX_WARNINGS)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("speechmc")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _count_failed_allocations() -> int:
    return torch.cuda.memory_stats().get("num_ooms", 0) if torch.cuda.is_initialized() else 0


def _track_cuda_memory() -> Callable[[], float | None]:
    """Return a function that gives the peak growth of torch's reserved memory, which includes the pools of graphs."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_reserved()
    return lambda: (torch.cuda.max_memory_reserved() - initial_bytes) / _MEGABYTE


def _track_process_memory() -> Callable[[], float | None]:
    """Return a function that gives the peak growth of the resident set. It gives None except on Linux."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return lambda: None
    initial_bytes = _read_peak_resident_bytes()
    return lambda: (_read_peak_resident_bytes() - initial_bytes) / _MEGABYTE


def _read_peak_resident_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
