"""Running a task over files. One thread pool decodes ahead of the engine, and another writes its outputs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from speechmc.audio.stream import Chunk
from speechmc.audio.write import check_format
from speechmc.batching.blocks import OutputChunk, Recording, RecordingCompleted
from speechmc.engine.engine import Engine
from speechmc.errors import SettingsError
from speechmc.inference.mcmc import ChainRun
from speechmc.pipeline.inputs import Input
from speechmc.pipeline.output_directory import TRACE_DIRECTORY, JournalEntry, OutputDirectory
from speechmc.pipeline.output_writer import OutputWriter
from speechmc.pipeline.planning import OutputPlanner
from speechmc.pipeline.prefetch import PrefetchingDecoder
from speechmc.pipeline.processes import ProcessGroup
from speechmc.pipeline.reports import list_report_names, write_reports
from speechmc.pipeline.tasks import EngineEvent, Task

if TYPE_CHECKING:
    from speechmc.reporting.traces import TraceWriter

_MAX_THREADS = 16  # per pool
_BUFFERED_BATCHES = 2  # the decoders buffer this many batches of samples, and so do the writers


class RunResult(NamedTuple):
    """The outcome of `process_files`, over all processes."""

    entries: list[JournalEntry]  # one for each input
    reused_count: int  # the inputs that were skipped because their outputs were up to date


def process_files(
    task: Task,
    inputs: Sequence[Input],
    directory: OutputDirectory | None,
    processes: ProcessGroup,
    *,
    trace: bool = False,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> RunResult:
    """Process this rank's shard of `inputs`, skipping those whose outputs are up to date.

    Args:
        task: The command and its options.
        inputs: The inputs of all processes.
        directory: Receives the outputs and reports. With None, nothing is written.
        processes: The process group. Every member must call this function.
        trace: Whether to log traces to TensorBoard. If so, no input is skipped.
        on_progress: Receives the completed fraction of this process's work.
    """
    trace_writer: TraceWriter | None = None

    def log_draws(recording: Recording[OutputWriter], run: ChainRun) -> None:
        if trace_writer is not None:
            trace_writer.log_unfinished_run(recording.tag.plan.item.name, run, task.library.names)

    engine = Engine(task.library, task.settings, trace=trace, on_draws=log_draws if trace else None)
    task.run_engine(engine, [])  # rejects an unsupported command before anything is written
    with ExitStack() as stack:
        if directory is not None:
            _validate_directory(task, directory)
            stack.enter_context(directory.acquire_lock())
            _validate_directory(task, directory)  # another run may have finished before the lock was acquired
            if trace:
                from speechmc.reporting import traces

                trace_writer = stack.enter_context(traces.TraceWriter(directory.root / TRACE_DIRECTORY))

        cpu_count = os.cpu_count() or 1
        thread_count = max(1, min(_MAX_THREADS, cpu_count // processes.size))
        reader_pool = ThreadPoolExecutor(thread_count)
        writer_pool = ThreadPoolExecutor(thread_count)
        stack.callback(writer_pool.shutdown)  # completed inputs are committed even after Ctrl-C
        stack.callback(reader_pool.shutdown, cancel_futures=True)

        planner = OutputPlanner(task, inputs, directory)
        plans = planner.plan_outputs(reader_pool)
        processes.all_gather(None)  # a barrier: every process allocates the same names before any of them writes
        writers = [OutputWriter(plan, planner, writer_pool) for plan in processes.shard_items(plans)]
        active_writers = [writer for writer in writers if trace or not writer.plan.is_up_to_date]

        max_samples = _BUFFERED_BATCHES * engine.batcher.capacity_samples
        recordings = _prefetch_recordings(task, active_writers, reader_pool, thread_count, max_samples)
        completed_writers = _write_events(task.run_engine(engine, recordings), max_samples, trace_writer)
        for completed_count, _ in enumerate(completed_writers, 1):
            on_progress(completed_count / len(active_writers))

        shards = processes.all_gather([writer.entry for writer in writers])
        entries = [shards[index % processes.size][index // processes.size] for index in range(len(inputs))]
        if directory is not None and processes.is_main:
            write_reports(task, directory, entries)
    reused_count = 0 if trace else sum(plan.is_up_to_date for plan in plans)
    return RunResult(entries, reused_count)


def _validate_directory(task: Task, directory: OutputDirectory) -> None:
    if directory.last_command not in (None, task.command):
        raise SettingsError(
            f"{directory.root} contains the results of {directory.last_command}; pass another -o to {task.command}"
        )
    directory.require_writable(list_report_names(task, directory))


def _prefetch_recordings(
    task: Task, writers: Iterable[OutputWriter], pool: Executor, thread_count: int, max_samples: int
) -> Iterator[Recording[OutputWriter]]:
    """Yield the input of each of `writers` as a recording that is decoded in `pool` and tagged with its writer."""
    decoder = PrefetchingDecoder[OutputWriter](pool, max_samples, file_fraction=1 / (2 * thread_count))

    def decode_input(writer: OutputWriter) -> Iterator[Chunk]:
        writer.hash_input()
        for chunk in writer.source.read_chunks():
            if task.command != "identify":
                check_format(task.settings.output_format, len(chunk.samples))
            yield chunk

    def start_pass(writer: OutputWriter, prefetched: list[Iterator[Chunk]]) -> Iterator[Chunk]:
        """The first pass consumes the `prefetched` iterator; a later pass decodes the file again."""
        if prefetched:
            return prefetched.pop()
        return decoder.prefetch_chunks(decode_input(writer))

    for writer, chunks in decoder.prefetch_items(writers, decode_input):
        name = writer.plan.item.name
        read_chunks = partial(start_pass, writer, [chunks])
        yield Recording(read_chunks, task.get_speaker_prior(name), writer, task.options.turns.get(name))


def _write_events(
    events: Iterable[EngineEvent[OutputWriter]], max_samples: int, trace_writer: "TraceWriter | None"
) -> Iterator[OutputWriter]:
    """Submit each event to its writer, and yield the writer when its recording has completed or failed.

    This blocks while more than `max_samples` samples are queued, and ends when all writes have finished.
    """
    queue: deque[tuple[Future[None], int]] = deque()
    queued_samples = 0
    for event in events:
        writer = event.recording.tag
        if isinstance(event, OutputChunk):
            queue.append((writer.submit_chunk(event), event.tracks.numel()))
            queued_samples += event.tracks.numel()
        elif isinstance(event, RecordingCompleted):
            queue.append((writer.submit_result(event.result), 0))
            if trace_writer is not None:
                trace_writer.log_result(writer.plan.item.name, event.result)
            yield writer
        else:
            queue.append((writer.submit_error(event.error), 0))
            yield writer

        while queue:
            future, sample_count = queue[0]
            if queued_samples <= max_samples and not future.done():
                break
            future.result()
            queue.popleft()
            queued_samples -= sample_count
    for future, _ in queue:
        future.result()
