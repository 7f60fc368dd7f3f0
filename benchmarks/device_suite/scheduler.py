"""Running cases in worker processes, so that one that fails, hangs or corrupts the CUDA context costs only its row.

With a GPU, three queues run at once: the CPU cases, the CUDA cases, and the CUDA cases that compile. Compilation takes
minutes of host time, so several of those prepare in parallel. Only one case at a time is measured on each device.
"""

import multiprocessing
import os
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from device_suite.cases import Case
from device_suite.job import UnavailablePeerError
from device_suite.row import Row, Status

# Does a case's work that may overlap the measurement of another, and returns the function that measures it.
CasePreparer = Callable[[Case], Callable[[], Row]]

# Workers are forked from a server that has imported these, which saves seconds each.
_PRELOADED_MODULES = ["speechmc.api", "speechmc.evaluation.sweep"]
_MAX_DETAIL_LENGTH = 300  # characters; the worker prints the whole traceback
_KILL_TIMEOUT_SECONDS = 5  # a process that is blocked in a GPU driver may never exit


class Limits(NamedTuple):
    """Bounds on time, in seconds, and on concurrency."""

    total_seconds: float
    case_timeout: float  # for preparing a case, and again for measuring it
    long_timeout: float  # for preparing a case that compiles, and for counting operators, which slows them severalfold
    compile_worker_count: int


def run_cases(cases: Iterable[Case], prepare_case: CasePreparer, limits: Limits, on_row: Callable[[Row], None]) -> None:
    """Run `cases`, each queue in their order, and call `on_row` once for each. `prepare_case` must be picklable."""
    queues: defaultdict[tuple[str, bool], deque[Case]] = defaultdict(deque)
    for case in cases:
        queues[case.device, _needs_compiler(case)].append(case)
    scheduler = _Scheduler(prepare_case, limits, on_row)
    worker_queues = [
        queue
        for (_, needs_compiler), queue in queues.items()
        for _ in range(limits.compile_worker_count if needs_compiler else 1)
    ]
    with ThreadPoolExecutor(max(1, len(worker_queues))) as executor:
        try:
            for future in as_completed([executor.submit(scheduler.drain_queue, queue) for queue in worker_queues]):
                future.result()
        finally:  # also on Ctrl-C
            scheduler.cancel()


def _needs_compiler(case: Case) -> bool:
    return case.mode.compiles and not case.is_counted


class _Worker:
    """A process that answers a case with None once it is prepared, and the next message with its row."""

    def __init__(self, prepare_case: CasePreparer) -> None:
        # Otherwise a call of `torch.cuda.is_available` in an import would make CUDA unusable after the fork.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED_MODULES)
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_cases, args=(child_connection, prepare_case))
        self._process.start()
        child_connection.close()

    def request_reply(self, case: Case, timeout: float) -> Row | None:
        """Send `case` and return the reply, or a row that says why there is none within `timeout` seconds."""
        try:
            self._connection.send(case)
            if not self._connection.poll(max(0, timeout)):
                return Row(case, Status.TIMED_OUT, f"no result in {timeout:.0f} s")
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(_KILL_TIMEOUT_SECONDS)
            return Row(case, Status.FAILED, f"the worker exited with code {self._process.exitcode}")

    def kill_process(self) -> None:
        self._process.kill()
        self._process.join(_KILL_TIMEOUT_SECONDS)


class _Scheduler:
    """The state that the threads of `run_cases` share."""

    def __init__(self, prepare_case: CasePreparer, limits: Limits, on_row: Callable[[Row], None]) -> None:
        self._prepare_case = prepare_case
        self._limits = limits
        self._on_row = on_row
        self._deadline = time.monotonic() + limits.total_seconds
        self._device_locks = {"cpu": threading.Lock(), "cuda": threading.Lock()}
        self._output_lock = threading.Lock()
        self._workers: list[_Worker] = []

    def cancel(self) -> None:
        """End the time budget, and kill every worker."""
        self._deadline = time.monotonic()
        for worker in self._workers:
            worker.kill_process()

    def drain_queue(self, queue: deque[Case]) -> None:
        """Run the cases of `queue`, which other threads may share, until it is empty."""
        worker = None
        for case in iter(lambda: _pop_case(queue), None):
            if self._get_remaining_seconds() <= 0:
                row = Row(case, Status.SKIPPED, "the time budget was spent")
            else:
                worker = worker or self._start_worker()
                row = self._run_case(worker, case)
                if not _can_reuse_worker(row):
                    worker.kill_process()
                    worker = None
            with self._output_lock:
                self._on_row(row)
        if worker:
            worker.kill_process()

    def _start_worker(self) -> _Worker:
        worker = _Worker(self._prepare_case)
        self._workers.append(worker)
        return worker

    def _run_case(self, worker: _Worker, case: Case) -> Row:
        preparation_timeout = self._limits.long_timeout if _needs_compiler(case) else self._limits.case_timeout
        if failure := self._request_reply(worker, case, preparation_timeout):
            return failure
        measurement_timeout = self._limits.long_timeout if case.is_counted else self._limits.case_timeout
        with self._device_locks[case.device]:
            row = self._request_reply(worker, case, measurement_timeout)
        assert row is not None
        return row

    def _request_reply(self, worker: _Worker, case: Case, timeout: float) -> Row | None:
        row = worker.request_reply(case, min(timeout, self._get_remaining_seconds()))
        if row is None or row.status in (Status.OK, Status.UNAVAILABLE):
            return row
        worker.kill_process()  # before the next case gets the device
        if self._get_remaining_seconds() <= 0:
            return Row(case, Status.SKIPPED, "the time budget was spent while it ran")
        return row

    def _get_remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()


def _pop_case(queue: deque[Case]) -> Case | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _can_reuse_worker(row: Row) -> bool:
    """Initializing CUDA takes seconds, so its workers are reused. A CPU case needs a new one for its peak memory."""
    case = row.case
    return row.status is Status.OK and case.device == "cuda" and not case.mode.compiles and not case.workload.is_peer


def _serve_cases(connection: Connection, prepare_case: CasePreparer) -> None:
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # the scheduler has exited, or is about to
        while True:
            connection.send(_serve_case(connection, connection.recv(), prepare_case))


def _serve_case(connection: Connection, case: Case, prepare_case: CasePreparer) -> Row:
    try:
        measure_case = prepare_case(case)
        connection.send(None)
        connection.recv()
        return measure_case()
    except UnavailablePeerError as error:
        return Row(case, Status.UNAVAILABLE, _shorten_text(str(error)))
    except Exception as error:
        traceback.print_exc()
        return Row(case, Status.FAILED, _shorten_text(f"{type(error).__name__}: {error}"))


def _shorten_text(text: str) -> str:
    return " ".join(text.split())[:_MAX_DETAIL_LENGTH]
