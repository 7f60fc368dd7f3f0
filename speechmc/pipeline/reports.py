"""The reports of an output directory. They cover every input of this run and of earlier runs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from speechmc.config.compose import dump_settings
from speechmc.pipeline.inputs import strip_suffix
from speechmc.pipeline.output_directory import JournalEntry, OutputDirectory, Row
from speechmc.pipeline.rttm import RttmSegment, format_rttm
from speechmc.pipeline.tables import write_table
from speechmc.pipeline.tasks import RESULT_COLUMNS, Task
from speechmc.results import Turn, compute_talk_time

REPORT_NAMES = ("results.csv", "talk_time.csv", "speakers.rttm", "config.yaml")
_TALK_TIME_COLUMNS = ("file", "speaker", "seconds", "share")


def list_report_names(task: Task, directory: OutputDirectory) -> list[str]:
    """Return the `REPORT_NAMES` to write: all but an RTTM file from which `task` reads its labels."""
    return [name for name in REPORT_NAMES if not task.is_label_source(directory.root / name)]


def write_reports(task: Task, directory: OutputDirectory, current_entries: Sequence[JournalEntry]) -> None:
    """Write the files of `list_report_names`.

    Args:
        task: The command and settings of this run.
        directory: The locked output directory, whose journal holds the entries of earlier runs.
        current_entries: The entries of this run, from all processes.
    """
    entries = _merge_entries(directory.entries, current_entries)
    turns = {name: [Turn(*fields) for fields in entry["turns"]] for name, entry in entries.items()}

    commands = [task.command, *(entry["command"] for entry in entries.values())]
    columns = dict.fromkeys(column for command in commands for column in RESULT_COLUMNS[command])
    result_rows = (entry["row"] | {"file": name} for name, entry in entries.items())
    results_path = directory.make_temporary_path()
    write_table(results_path, list(columns), result_rows)

    talk_time_path = directory.make_temporary_path()
    write_table(talk_time_path, _TALK_TIME_COLUMNS, _make_talk_time_rows(turns))

    temporary_paths = {
        "results.csv": results_path,
        "talk_time.csv": talk_time_path,
        "speakers.rttm": directory.write_temporary_text(format_rttm(_make_rttm_segments(turns))),
        "config.yaml": directory.write_temporary_text(dump_settings(task.settings)),
    }
    directory.commit_files({name: temporary_paths[name] for name in list_report_names(task, directory)})


def _merge_entries(
    journal_entries: Mapping[str, JournalEntry], current_entries: Sequence[JournalEntry]
) -> dict[str, JournalEntry]:
    """Return all entries by display name, in sorted order."""
    entries = dict(journal_entries)
    for entry in current_entries:
        # An input that failed in this run keeps its earlier row, since the earlier outputs still exist.
        if not entry["row"]["error"] or entry["key"] not in journal_entries:
            entries[entry["key"]] = entry
    current_keys = {entry["key"] for entry in current_entries}
    return dict(sorted(_assign_display_names(entries.values(), current_keys).items()))


def _assign_display_names(entries: Iterable[JournalEntry], current_keys: Container[str]) -> dict[str, JournalEntry]:
    """Give each entry a unique name.

    A duplicate name from another source is prefixed with its parent directories. The latest version of a modified
    file keeps the name, and its earlier versions are numbered.
    """
    versions_by_name: defaultdict[str, dict[str, list[JournalEntry]]] = defaultdict(dict)
    for entry in entries:
        versions_by_name[entry["row"]["file"]].setdefault(entry["source"], []).append(entry)

    named_entries: dict[str, JournalEntry] = {}
    for name, versions_by_source in versions_by_name.items():
        for index, (source, versions) in enumerate(versions_by_source.items()):
            display_name = name if index == 0 else _qualify_name(name, source, (versions_by_name, named_entries))
            *earlier_versions, latest_version = sorted(versions, key=lambda entry: entry["key"] in current_keys)
            named_entries[display_name] = latest_version
            stem = strip_suffix(display_name)
            suffix = display_name.removeprefix(stem)
            for number, entry in enumerate(earlier_versions, 1):
                named_entries[f"{stem} (earlier {number}){suffix}"] = entry
    return named_entries


def _qualify_name(name: str, source: str, used_names: Collection[Container[str]]) -> str:
    """Return the shortest suffix of the path `source` that is longer than `name` and in none of `used_names`."""
    parts = Path(source).parts
    name_depth = name.count("/") + 1
    for depth in range(name_depth + 1, len(parts) + 1):
        candidate = Path(*parts[-depth:]).as_posix()
        if not any(candidate in names for names in used_names):
            return candidate
    return source


def _make_talk_time_rows(turns: Mapping[str, list[Turn]]) -> Iterator[Row]:
    for name, file_turns in turns.items():
        talk_time = compute_talk_time(file_turns)
        total_seconds = sum(talk_time.values())
        for speaker, seconds in talk_time.items():
            if seconds > 0:
                yield {"file": name, "speaker": speaker, "seconds": round(seconds, 3), "share": seconds / total_seconds}


def _make_rttm_segments(turns: Mapping[str, list[Turn]]) -> Iterator[RttmSegment]:
    """A file ID is the name without its suffix, unless that would be ambiguous."""
    stem_counts = Counter(map(strip_suffix, turns))
    for name, file_turns in turns.items():
        stem = strip_suffix(name)
        is_ambiguous = stem_counts[stem] > 1 or stem in turns
        file_id = name if is_ambiguous else stem
        for turn in file_turns:
            yield RttmSegment(
                file=file_id, start=turn.start, end=turn.end, speaker=turn.speaker, probability=turn.probability
            )
