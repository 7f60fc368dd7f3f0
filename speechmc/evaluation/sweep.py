"""Running or resuming a sweep in its output directory."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar, cast

import torch

from speechmc.batching.device import get_batch_samples, resolve_device
from speechmc.config.evaluation import Evaluation
from speechmc.dsp.stft import RATE
from speechmc.errors import SpeechMCError
from speechmc.evaluation import examples, scoring, selected_trials, summary
from speechmc.evaluation.corpus import Corpus, load_corpus, open_cached_library
from speechmc.evaluation.identity import make_config, override_sampler_settings
from speechmc.evaluation.method_selection import INPUT_METHOD, select_methods
from speechmc.evaluation.methods import Method
from speechmc.evaluation.premixed import PremixedDataset
from speechmc.evaluation.resumption import SweepPlan, describe_reuse, open_sweep
from speechmc.evaluation.store import SweepStore
from speechmc.evaluation.trials import ClipTrials, ConversationTrials, TrialSet
from speechmc.files import write_atomically
from speechmc.library import Library
from speechmc.pipeline.output_directory import Row
from speechmc.pipeline.processes import ProcessGroup
from speechmc.pipeline.tables import write_table
from speechmc.reporting.tensorboard_writer import TensorBoardWriter

_ENGINE_BATCH_COUNT = 2  # a saved batch has as much audio as this many batches of the default sampler
_SEPARATION_COST = 4  # a separation trial counts as this many enhancement trials in a batch
_DRAWS_PER_TRIAL_COST = 8  # this many waveform draws count as one more trial
_MIN_BATCH_COUNT = 8  # per process, so that a small sweep also updates its curves, and loses little if interrupted
_PREMIXED_FILE_SECONDS = 8  # assumed, since the durations are unknown until the files are read
_UPDATE_INTERVAL_SECONDS = 20  # between updates of the TensorBoard curves
# Updates are appended to the event files. To limit their size, the interval grows to this fraction of the elapsed time.
_UPDATE_INTERVAL_FRACTION = 0.05

ResultT = TypeVar("ResultT")


def run_sweep(
    settings: Evaluation,
    output_directory: Path,
    processes: ProcessGroup,
    on_progress: Callable[[float], None] = lambda fraction: None,
    warn: Callable[[str], None] = lambda message: None,
) -> list[Row]:
    """Run this process's shard of the unfinished batches. The main process also writes the results.

    Args:
        settings: The corpus, the conditions and the methods.
        output_directory: Where the sweep is stored. A sweep with the same settings and files is resumed.
        processes: The processes that share the batches.
        on_progress: Called after each batch with the finished fraction of this process's shard.
        warn: Called with each warning.

    Returns:
        The rows of summary.csv in the main process, and no rows in the others.
    """
    device = resolve_device(settings.device)
    store = SweepStore(output_directory, processes.rank)
    select_methods(settings)  # rejects an invalid method before anything is written
    corpus = load_corpus(settings.data) if settings.data.root or not settings.data.noisy else None
    trial_set = _make_trial_set(settings, corpus)
    default_batch_size = _choose_batch_size(settings, len(trial_set), device, processes.size)
    with ExitStack() as stack:

        def lock_and_open_sweep() -> SweepPlan:
            stack.enter_context(store.acquire_lock())
            return open_sweep(store, settings, corpus, default_batch_size, warn)

        plan = _call_on_main_process(lock_and_open_sweep, processes)
        if not plan.finished_batches:  # once a batch is saved, repairing a file would change the sweep's identity
            trial_set.check_files(processes)
        elif processes.is_main:
            warn(describe_reuse(store, math.ceil(len(trial_set) / plan.batch_size)))
        settings = override_sampler_settings(settings, plan.sampler_overrides)
        with _open_library(settings, corpus, device) as library:
            methods = {name: factory(library) for name, factory in select_methods(settings).items()}
        reporter = None
        if processes.is_main:
            reporter = stack.enter_context(closing(_SweepReporter(store, settings, methods, trial_set)))
            reporter.write_examples(library.names)

        batch_count = math.ceil(len(trial_set) / plan.batch_size)
        shard = processes.shard_items(sorted(set(range(batch_count)) - set(plan.finished_batches)))
        start_time = time.monotonic()
        for finished_count, batch_index in enumerate(shard, 1):
            first_number = batch_index * plan.batch_size
            trials = [trial_set[number] for number in range(len(trial_set))[first_number:][: plan.batch_size]]
            batch = trial_set.mix_trials(trials, device)
            rows = scoring.score_batch(methods, trials, batch, settings, trial_set.root, library.names)
            store.save_batch(batch_index, rows)
            on_progress(finished_count / len(shard))
            if reporter:
                remaining_count = len(shard) - finished_count
                remaining_seconds = (time.monotonic() - start_time) / finished_count * remaining_count
                reporter.log_progress(1 - remaining_count * processes.size / batch_count, remaining_seconds)
                if remaining_count:
                    reporter.update_curves()
        processes.all_gather(None)  # a barrier: every shard is saved
        return reporter.write_results(batch_count) if reporter else []


def _call_on_main_process(function: Callable[[], ResultT], processes: ProcessGroup) -> ResultT:
    """Call `function` on rank 0, and return its result or raise its error in every process."""
    outcome: ResultT | SpeechMCError | OSError | None = None
    if processes.is_main:
        try:
            outcome = function()
        except (SpeechMCError, OSError) as error:
            outcome = error
    outcome = processes.all_gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return cast(ResultT, outcome)


class _SweepReporter:
    """Writes the outputs of the main process."""

    def __init__(
        self, store: SweepStore, settings: Evaluation, methods: Mapping[str, Method], trial_set: TrialSet
    ) -> None:
        self._store = store
        self._settings = settings
        self._methods = methods
        self._trial_set = trial_set
        self._device = resolve_device(settings.device)
        self._tensorboard = TensorBoardWriter(store.directory)
        self._partial_summary = summary.SummaryAccumulator(settings.stranger_prior)
        self._summarized_batches: set[int] = set()
        self._start_time = time.monotonic()
        self._next_update_time = self._start_time

    def close(self) -> None:
        """Close the TensorBoard event files."""
        self._tensorboard.close()

    def write_examples(self, speaker_names: Sequence[str]) -> None:
        """Trace each method on the example trial, and save the figures."""
        trial = self._trial_set[self._trial_set.example_index]
        batch = self._trial_set.mix_trials([trial], self._device)
        trace_writer = self._tensorboard.trace_writer
        for name, figure in examples.trace_examples(self._methods, trial, batch, speaker_names, trace_writer):
            self._tensorboard.write_figure_files(name, figure)

    def log_progress(self, fraction: float, remaining_seconds: float) -> None:
        """Append a line to progress.log."""
        remaining_time = timedelta(seconds=round(remaining_seconds))
        with (self._store.directory / "progress.log").open("a", encoding="utf-8") as log:
            print(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {fraction:4.0%} done, {remaining_time} left", file=log)

    def update_curves(self) -> None:
        """Add the new batches of all processes to the curves, at most once per `_UPDATE_INTERVAL_SECONDS`."""
        if time.monotonic() < self._next_update_time:
            return
        for batch_index in set(self._store.list_finished_batches()) - self._summarized_batches:
            self._partial_summary.add_rows(self._store.load_batch(batch_index))
            self._summarized_batches.add(batch_index)
        self._tensorboard.update_curves(self._partial_summary.compute_rows(), len(self._summarized_batches))
        now = time.monotonic()
        interval = max(_UPDATE_INTERVAL_SECONDS, _UPDATE_INTERVAL_FRACTION * (now - self._start_time))
        self._next_update_time = now + interval

    def write_results(self, batch_count: int) -> list[Row]:
        """Write the tables, the final figures and the selected trials, and return the rows of summary.csv.

        The batches are read in index order, so that the summary does not depend on the sharding.
        """
        accumulator = summary.SummaryAccumulator(self._settings.stranger_prior)
        main_method = next(name for name in self._methods if name != INPUT_METHOD)
        selector = selected_trials.TrialSelector(self._trial_set, main_method)

        def accumulate_rows() -> Iterator[Row]:
            for batch_index in self._store.list_finished_batches():
                rows = self._store.load_batch(batch_index)
                accumulator.add_rows(rows)
                selector.add_rows(rows)
                yield from rows

        with write_atomically(self._store.directory / "trials.csv") as temporary_path:
            write_table(temporary_path, scoring.COLUMNS, accumulate_rows())
        summary_rows = accumulator.compute_rows()
        with write_atomically(self._store.directory / "summary.csv") as temporary_path:
            write_table(temporary_path, summary.COLUMNS, summary_rows)
        config = make_config(self._settings)
        self._tensorboard.write_final_results(summary_rows, accumulator.confusion, config, batch_count)
        method = self._methods[main_method]
        for group, row in selector.get_selection():
            selected_trials.log_trial(group, row, method, self._trial_set, self._device, self._tensorboard.trace_writer)
        return summary_rows


def _make_trial_set(settings: Evaluation, corpus: Corpus | None) -> TrialSet:
    if settings.data.noisy or corpus is None:
        return PremixedDataset(settings.data)
    if settings.task == "converse":
        return ConversationTrials(settings, corpus)
    return ClipTrials(settings, corpus)


def _open_library(settings: Evaluation, corpus: Corpus | None, device: torch.device) -> AbstractContextManager[Library]:
    if corpus is None:
        return nullcontext(Library())
    return open_cached_library(corpus, Path(settings.cache), device)


def _choose_batch_size(settings: Evaluation, trial_count: int, device: torch.device, process_count: int) -> int:
    """Return `settings.batch_trials`, or else the number of trials that fills the device's batch duration."""
    if settings.batch_trials:
        return settings.batch_trials
    data = settings.data
    if settings.task == "converse":
        trial_seconds = math.inf if data.noisy else data.talk_seconds
    else:
        trial_seconds = _PREMIXED_FILE_SECONDS if data.noisy else data.clip_seconds
    task_cost = _SEPARATION_COST if settings.task == "separate" else 1
    relative_cost = task_cost * (1 + settings.samples / _DRAWS_PER_TRIAL_COST)
    batch_seconds = _ENGINE_BATCH_COUNT * get_batch_samples(device) / RATE
    duration_limit = batch_seconds / (trial_seconds * relative_cost)
    count_limit = math.ceil(trial_count / (_MIN_BATCH_COUNT * process_count))
    return max(1, int(min(duration_limit, count_limit)))
