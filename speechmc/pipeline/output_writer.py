"""Writing one input's tracks and label files in a thread pool."""

import errno
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from speechmc.audio.read import AudioFile
from speechmc.audio.write import AudioWriter, check_format, get_suffix
from speechmc.batching.blocks import OutputChunk
from speechmc.errors import AudioError, SetupError
from speechmc.library.library import is_guest_label
from speechmc.pipeline.file_names import NameAllocator, sanitize_file_name
from speechmc.pipeline.guest_samples import extract_samples, needs_samples, select_sample_intervals
from speechmc.pipeline.labels import format_audacity, format_webvtt
from speechmc.pipeline.output_directory import OutputDirectory, Row
from speechmc.pipeline.planning import OutputPlan, OutputPlanner
from speechmc.results import Result, Separation, Turn, compute_talk_time

_LABEL_END_TOLERANCE_SECONDS = 0.5  # a label that was dragged to the end of a recording may pass it slightly


class OutputWriter:
    """Writes the outputs of one input. Operations run in `pool`, in the order of their submission.

    Args:
        plan: The input and the names of its outputs.
        planner: The planner that made `plan`.
        pool: The writer threads.

    Attributes:
        entry: The input's journal entry. It is final once the future of `submit_result` or `submit_error` is done.
    """

    def __init__(self, plan: OutputPlan, planner: OutputPlanner, pool: Executor) -> None:
        self.plan = plan
        self.entry = plan.entry
        self.source = AudioFile(plan.item.path)
        self._planner = planner
        self._directory = planner.directory
        self._task = planner.task
        self._pool = pool
        self._track_writers: dict[Path, AudioWriter] = {}  # by temporary path, in the order of the tracks
        self._last_operation: Future[None] | None = None

    def hash_input(self) -> None:
        """Add the input's digests to `entry`, if they are needed and planning did not compute them."""
        if self._directory is not None and not self.entry["audio"]:
            self.entry = self._planner.add_digests(self.entry, self.plan.item)

    def submit_chunk(self, chunk: OutputChunk[Any]) -> Future[None]:
        """Append each track of `chunk` to its temporary file."""
        return self._submit_operation(partial(self._write_chunk, chunk))

    def submit_result(self, result: Result | Separation) -> Future[None]:
        """Record `result` in `entry`, write the label files, and commit all outputs."""
        return self._submit_operation(partial(self._commit_result, result))

    def submit_error(self, error: Exception) -> Future[None]:
        """Record `error` in `entry`, and delete the partial tracks."""
        return self._submit_operation(partial(self._record_error, error))

    def _submit_operation(self, operation: Callable[[], None]) -> Future[None]:
        self._last_operation = self._pool.submit(self._run_operation, operation, self._last_operation)
        return self._last_operation

    def _run_operation(self, operation: Callable[[], None], predecessor: Future[None] | None) -> None:
        if predecessor is not None:
            predecessor.result()
        if self.entry["row"]["error"]:
            return
        try:
            operation()
        except (AudioError, OSError) as error:
            self._record_error(error)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError("the disk is full; free some space, and run the same command to resume") from error

    def _write_chunk(self, chunk: OutputChunk[Any]) -> None:
        assert self._directory is not None
        tracks = chunk.tracks.numpy()  # (track, channel, sample)
        channel_count = tracks.shape[1]
        output_format = self._task.settings.output_format
        while len(self._track_writers) < len(tracks):
            path = self._directory.make_temporary_path()
            writer = AudioWriter(path, chunk.sample_rate, channel_count, output_format, self.source.tags)
            self._track_writers[path] = writer
        for writer, track in zip(self._track_writers.values(), tracks):
            writer.write(track)

    def _commit_result(self, result: Result | Separation) -> None:
        row = self.entry["row"] | self._task.make_row(result) | {"warning": self._format_warnings(result)}
        turns = [tuple(turn) for turn in result.turns]
        if self._directory is None:
            self.entry = {**self.entry, "row": row, "turns": turns}
            return

        track_paths = self._close_tracks()
        files: dict[str, Path] = {}
        if isinstance(result, Separation):
            files, output_columns = self._name_tracks(result, track_paths, row)
            row |= output_columns
        elif track_paths:
            files[self.plan.output_name] = track_paths[0]
            row["output"] = self.plan.output_name
        files |= self._write_labels(self._directory, result.turns)
        if self._task.command == "identify" and needs_samples(result.turns):
            files |= self._write_guest_samples(self._directory, result)
        self.entry = self._directory.commit_entry(
            {**self.entry, "row": row, "turns": turns}, files, self._planner.input_paths
        )

    def _format_warnings(self, result: Result | Separation) -> str | None:
        warnings = list(self.source.warnings)
        only_speaker = self._task.options.only_speaker
        if only_speaker and only_speaker not in result.speakers:
            warnings.append(f"{only_speaker} does not speak in it, so no track was written")
        label_end = max((turn.end for turn in self._task.options.turns.get(self.plan.item.name, ())), default=0.0)
        if label_end > max((turn.end for turn in result.turns), default=0.0) + _LABEL_END_TOLERANCE_SECONDS:
            warnings.append(f"its labels run to {label_end:g} s, past its end; check that they belong to this file")
        if isinstance(result, Result) and result.converged is False:
            warnings.append("the chains reached sampler.max_sweeps before their R-hat and ESS targets")
        return "; ".join(warnings) if warnings else None

    def _close_tracks(self) -> list[Path]:
        for writer in self._track_writers.values():
            writer.close()
        paths = list(self._track_writers)
        self._track_writers.clear()
        return paths

    def _name_tracks(self, result: Separation, track_paths: list[Path], row: Row) -> tuple[dict[str, Path], Row]:
        """Return the temporary paths by output name, and the output columns. Delete tracks that `--only` excludes."""
        allocator = NameAllocator()
        suffix = get_suffix(self._task.settings.output_format)
        is_available = partial(self._planner.is_file_available, self.entry["key"])

        def allocate_name(stem: str) -> str:
            return allocator.allocate_name(f"{self.plan.output_name}/{stem}", suffix, is_available)

        residual_name = allocate_name("residual")  # first, so that a speaker called "residual" cannot take the name
        track_names = {speaker: allocate_name(sanitize_file_name(speaker)) for speaker in result.speakers}
        files = dict(zip([*track_names.values(), residual_name], track_paths, strict=True))
        only_speaker = self._task.options.only_speaker
        if only_speaker:
            for name in files.keys() - {track_names.get(only_speaker)}:
                files.pop(name).unlink()
        names_by_column = {
            "output_a": track_names.get(row["speaker_a"]),
            "output_b": track_names.get(row["speaker_b"]),
            "output_residual": residual_name,
        }
        return files, {column: name if name in files else None for column, name in names_by_column.items()}

    def _write_labels(self, directory: OutputDirectory, turns: list[Turn]) -> dict[str, Path]:
        """Return temporary paths by output name. One turn needs no labels, and one speaker needs no timeline."""
        if len(turns) < 2:
            return {}
        stem = self.plan.label_stem
        files = {
            f"{stem}.txt": directory.write_temporary_text(format_audacity(turns)),
            f"{stem}.vtt": directory.write_temporary_text(format_webvtt(turns)),
        }
        if len(compute_talk_time(turns)) > 1:
            from speechmc.reporting.timeline import save_timeline  # matplotlib takes half a second to import

            timeline_path = directory.make_temporary_path()
            save_timeline(timeline_path, turns, self.plan.item.name)
            files[f"{stem}.png"] = timeline_path
        return {name: path for name, path in files.items() if not self._task.is_label_source(directory.root / name)}

    def _write_guest_samples(self, directory: OutputDirectory, result: Result | Separation) -> dict[str, Path]:
        """Return temporary paths by output name. A guest who never speaks alone has no sample."""
        guests = [name for name in result.speakers if is_guest_label(name) and name not in self._task.library]
        intervals = {
            guest: selection for guest in guests if (selection := select_sample_intervals(result.turns, guest))
        }
        if not intervals:
            return {}
        output_format = self._task.settings.output_format
        is_available = partial(self._planner.is_file_available, self.entry["key"])
        files = {}
        for guest, (samples, sample_rate) in extract_samples(self.source.read_chunks(), intervals).items():
            check_format(output_format, len(samples))
            name = NameAllocator().allocate_name(
                f"{self.plan.label_stem}.{guest}", get_suffix(output_format), is_available
            )
            files[name] = directory.make_temporary_path()
            with closing(AudioWriter(files[name], sample_rate, len(samples), output_format)) as writer:
                writer.write(samples.numpy())
        return files

    def _record_error(self, error: Exception) -> None:
        message = f"the output cannot be written: {error.strerror}" if isinstance(error, OSError) else str(error)
        self.entry = {**self.entry, "row": {"file": self.plan.item.name, "error": message}, "turns": []}
        while self._track_writers:
            path, writer = self._track_writers.popitem()
            with suppress(OSError):
                writer.close()
            path.unlink(missing_ok=True)
