"""An output directory that records which of its files speechmc wrote, and from which input and settings."""

import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock, Timeout

from speechmc.diarization.labeling import generate_guest_labels
from speechmc.errors import SettingsError
from speechmc.files import hash_file, make_temporary_path
from speechmc.pipeline.journal import Journal
from speechmc.pipeline.processes import ProcessGroup

Row = dict[str, Any]

TRACE_DIRECTORY = "tensorboard"
LABEL_DIRECTORY = "labels"
STATE_DIRECTORY = ".speechmc"

# The record of one input. A later entry with the same "key" replaces it; no other may modify its outputs.
# Entries are never modified in place.
JournalEntry = TypedDict(  # noqa: UP013 - the keys are stored in the journal, so they are string literals
    "JournalEntry",
    {
        "key": str,
        "command": str,
        "source": str,  # the input's path
        "audio": str,  # a digest of the input's bytes and of `--only`
        "recipe": str,  # a digest of the package version, the library and the settings
        "content": str,  # a digest of the input's bytes and of the speaker options that apply to it
        "row": Row,
        "turns": list[Any],  # the fields of each `Turn`
        "outputs": dict[str, str],  # digests by relative path
    },
)


class OutputDirectory:
    """Writes files below `root` atomically, and replaces only files that it owns.

    It owns a file while the file's digest is one that the journal records for that name. A name is a POSIX path
    relative to `root`. Each of the `processes` appends to a separate journal file.
    """

    def __init__(self, root: Path, processes: ProcessGroup) -> None:
        if root.exists() and not root.is_dir():
            raise SettingsError(f"the output {root} is a file; pass a directory to -o")
        self.root = root.resolve()
        self.entries: dict[str, JournalEntry] = {}  # by key
        self.last_command: str | None = None
        self._processes = processes
        self._state_directory = self.root / STATE_DIRECTORY
        self._temporary_directory = self._state_directory / "drafts"
        self._journal = Journal(self._state_directory, processes.rank, required_keys={"time", "outputs", "entry"})
        self._journal_lock = threading.Lock()
        self._output_digests: defaultdict[str, set[str]] = defaultdict(set)  # by name
        self._replay_journal()

    def acquire_lock(self) -> ExitStack:
        """Exclude other runs until the returned context exits. Temporary files are deleted on entry and on exit."""
        stack = ExitStack()
        if self._processes.is_main:
            self._state_directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(self._state_directory / "lock", timeout=0))
            except Timeout:
                raise SettingsError(f"another run is writing to {self.root}") from None
            shutil.rmtree(self._temporary_directory, ignore_errors=True)
            self._temporary_directory.mkdir()
            stack.callback(shutil.rmtree, self._temporary_directory, ignore_errors=True)
        self._replay_journal()  # another run may have finished since the last replay
        return stack

    def is_writable(self, name: str) -> bool:
        """Return whether the file `name` is absent or owned."""
        return not os.path.lexists(f"{self.root}/{name}") or self._owns_file(name)

    def require_writable(self, names: Iterable[str]) -> None:
        """Raise `SettingsError` if any of `names` is not writable."""
        unowned_names = [name for name in names if not self.is_writable(name)]
        if unowned_names and self._journal.damaged_paths:
            raise SettingsError(
                f"{min(self._journal.damaged_paths)} is damaged, so speechmc cannot verify that it wrote"
                f" {', '.join(unowned_names)}; move or delete those files and run the same command, or change -o"
            )
        if unowned_names and unowned_names[0] in self._output_digests:
            raise SettingsError(
                f"{self.root / unowned_names[0]} was edited, so it is not replaced; move it, or change -o"
            )
        if unowned_names:
            raise SettingsError(f"{self.root / unowned_names[0]} was not written by speechmc; move it, or change -o")

    def is_output(self, path: Path) -> bool:
        """Return whether `path` is an owned file, which must not be read as an input."""
        if not self._output_digests:
            return False
        resolved = path.parent.resolve() / path.name
        return resolved.is_relative_to(self.root) and self._owns_file(resolved.relative_to(self.root).as_posix())

    def is_intact(self, entry: JournalEntry) -> bool:
        """Return whether every output of `entry` still has its recorded digest."""
        return all(_has_digest(self.root / name, digest) for name, digest in entry["outputs"].items())

    def make_temporary_path(self) -> Path:
        """Return an unused path at which to write a file before it is committed."""
        return make_temporary_path(self._temporary_directory)

    def write_temporary_text(self, text: str) -> Path:
        """Write `text` to a temporary file, and return its path."""
        path = self.make_temporary_path()
        path.write_text(text, "utf-8", errors="backslashreplace", newline="")
        return path

    def commit_files(self, temporary_paths: Mapping[str, Path]) -> None:
        """Move each of `temporary_paths`, which belong to no single input, to the name that is its key."""
        self._journal_and_move(temporary_paths, _hash_files(temporary_paths), None)

    def commit_entry(
        self, entry: JournalEntry, temporary_paths: Mapping[str, Path], input_paths: Container[str]
    ) -> JournalEntry:
        """Commit the outputs of one input, and delete the unmodified outputs that only its previous entry had.

        Args:
            entry: The input's record. Its "outputs" are ignored.
            temporary_paths: The output files, by name.
            input_paths: The real paths of this run's inputs, which are never deleted.

        Returns:
            `entry` with the digests of its outputs.
        """
        digests = _hash_files(temporary_paths)
        committed_entry: JournalEntry = {**entry, "outputs": digests}
        self._journal_and_move(temporary_paths, digests, committed_entry)
        previous_entry = self.entries.get(entry["key"])
        if previous_entry is not None:
            for name, digest in previous_entry["outputs"].items():
                path = self.root / name
                if name not in digests and str(path) not in input_paths and _has_digest(path, digest):
                    path.unlink()
        self._register_entry(committed_entry)
        return committed_entry

    def _journal_and_move(
        self, temporary_paths: Mapping[str, Path], digests: dict[str, str], entry: JournalEntry | None
    ) -> None:
        """The journal is written first, so that a kill between the two steps leaves no unrecorded file."""
        with self._journal_lock:
            self._journal.append_record({"time": time.time(), "outputs": digests, "entry": entry})
            self._register_digests(digests)
        for name, temporary_path in temporary_paths.items():
            if "/" in name:
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            temporary_path.replace(self.root / name)

    def _owns_file(self, name: str) -> bool:
        if name not in self._output_digests:
            return False
        path = self.root / name
        return path.is_file() and hash_file(path) in self._output_digests[name]

    def _replay_journal(self) -> None:
        records = [record for _, record in self._journal.read_new_records()]
        for record in sorted(records, key=lambda record: record["time"]):
            self._register_digests(record["outputs"])
            if record["entry"]:
                self._register_entry(_migrate_entry(record["entry"]))

    def _register_digests(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            self._output_digests[name].add(digest)

    def _register_entry(self, entry: JournalEntry) -> None:
        self.entries[entry["key"]] = entry
        self.last_command = entry["command"]


def _hash_files(paths: Mapping[str, Path]) -> dict[str, str]:
    return {name: hash_file(path) for name, path in paths.items()}


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and hash_file(path) == digest


def _migrate_entry(entry: Any) -> JournalEntry:
    """Upgrade an `entry` of version 0.1, which was keyed by input name and had no label for unknown speakers."""
    if "key" in entry:
        return entry
    row = entry["row"]
    if "speaker_a" in row:
        command = "separate"
    elif "output" in row:
        command = "enhance"
    else:
        command = "identify"
    enrolled_names = [row.get("closest"), *(speaker for _, _, speaker in entry["turns"])]
    guest_label = next(generate_guest_labels(filter(None, enrolled_names)))
    turns = [(start, end, speaker or guest_label) for start, end, speaker in entry["turns"]]
    return entry | {"command": command, "key": row["file"], "audio": entry["content"], "turns": turns}
