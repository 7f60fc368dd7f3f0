"""Matching inputs against an output directory's journal, and naming their outputs."""

import hashlib
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import NamedTuple

from speechmc.audio.write import get_suffix
from speechmc.config.compose import dump_settings
from speechmc.files import hash_file
from speechmc.fingerprints import fingerprint_callable
from speechmc.pipeline.file_names import NameAllocator
from speechmc.pipeline.inputs import Input, strip_suffix
from speechmc.pipeline.output_directory import LABEL_DIRECTORY, STATE_DIRECTORY, JournalEntry, OutputDirectory
from speechmc.pipeline.reports import REPORT_NAMES
from speechmc.pipeline.tasks import Task
from speechmc.speakers.pretrained import HUB_MODELS, fingerprint_encoder, get_enrolled_encoder_name

_LABEL_SUFFIXES = (".txt", ".vtt", ".png")
_RESERVED_NAMES = (*REPORT_NAMES, STATE_DIRECTORY)  # at the top level of an output directory


class OutputPlan(NamedTuple):
    """The state of one input before processing, and the names of its outputs."""

    item: Input
    entry: JournalEntry
    is_up_to_date: bool = False  # if so, `entry` is that of an earlier run and its outputs are intact
    output_name: str = ""  # the enhanced file, or the directory of separated tracks
    label_stem: str = ""  # the name of the label files without their suffixes


class OutputPlanner:
    """Decides which inputs need processing, and gives their outputs names that overwrite nothing else.

    Args:
        task: The command and its options.
        inputs: The inputs of all processes.
        directory: The locked output directory, or None if nothing is written.
    """

    def __init__(self, task: Task, inputs: Sequence[Input], directory: OutputDirectory | None) -> None:
        self.task = task
        self.directory = directory
        self.input_paths = {os.path.realpath(item.path) for item in inputs}
        if task.options.label_path is not None:
            self.input_paths.add(os.path.realpath(task.options.label_path))
        self._inputs = inputs
        self._config_digest = "" if directory is None else _compute_config_digest(task)
        self._owner_keys = {} if directory is None else _index_output_owners(directory.entries.values())

    def plan_outputs(self, pool: Executor) -> list[OutputPlan]:
        """Return a plan for each input, hashing files in `pool`.

        An input matches an earlier entry only if both its name and its bytes do. Any other input gets new outputs.
        """
        plans = {item.name: OutputPlan(item, self._make_entry(item)) for item in self._inputs}
        if self.directory is None:
            return list(plans.values())

        entries_by_name: defaultdict[str, list[JournalEntry]] = defaultdict(list)
        for entry in self.directory.entries.values():
            entries_by_name[entry["row"]["file"]].append(entry)
        matches = {
            name: pool.submit(self._match_entries, plan, entries_by_name[name])
            for name, plan in plans.items()
            if name in entries_by_name
        }
        plans |= {name: match.result() for name, match in matches.items()}

        allocator = NameAllocator()
        for name in sorted(plans, key=lambda name: not name.endswith(".wav")):  # x.wav, not x.mp3, gets the name x.wav
            plans[name] = self._allocate_names(plans[name], allocator)
        return list(plans.values())

    def add_digests(self, entry: JournalEntry, item: Input) -> JournalEntry:
        """Return `entry` with the digests of `item`, or unchanged if the file cannot be read."""
        file_digest = _hash_input(item)
        return entry if file_digest is None else self._set_digests(entry, file_digest)

    def is_file_available(self, key: str, name: str) -> bool:
        """Return whether the entry with `key` may write the file `name`."""
        assert self.directory is not None
        is_input = f"{self.directory.root}{os.sep}{os.path.normpath(name)}" in self.input_paths
        return not is_input and not self._has_other_owner(key, name) and self.directory.is_writable(name)

    def _is_directory_available(self, key: str, name: str) -> bool:
        assert self.directory is not None
        path = self.directory.root / name
        is_usable = not os.path.lexists(path) or (path.is_dir() and not path.is_symlink())
        return is_usable and not self._has_other_owner(key, name)

    def _are_labels_available(self, key: str, prefix: str) -> bool:
        assert self.directory is not None
        names = [prefix.removesuffix(".") + suffix for suffix in _LABEL_SUFFIXES]
        root = self.directory.root
        return all(self.is_file_available(key, name) or self.task.is_label_source(root / name) for name in names)

    def _has_other_owner(self, key: str, name: str) -> bool:
        return self._owner_keys.get(name, key) != key

    def _make_entry(self, item: Input) -> JournalEntry:
        return {
            "key": secrets.token_hex(8),
            "command": self.task.command,
            "source": str(item.path),
            "audio": "",
            "recipe": self._config_digest,
            "content": "",
            "row": {"file": item.name, "error": None},
            "turns": [],
            "outputs": {},
        }

    def _set_digests(self, entry: JournalEntry, file_digest: str) -> JournalEntry:
        return {
            **entry,
            "audio": _hash_values(file_digest, self.task.options.only_speaker),
            "content": _hash_values(file_digest, self.task.list_option_values(entry["row"]["file"])),
        }

    def _match_entries(self, plan: OutputPlan, candidates: Sequence[JournalEntry]) -> OutputPlan:
        """Return `plan` with the key of the candidate that has the same audio, or with all of it if up to date."""
        assert self.directory is not None
        file_digest = _hash_input(plan.item)
        if file_digest is None:
            return plan
        entry = self._set_digests(plan.entry, file_digest)
        for candidate in reversed(candidates):
            has_same_audio = candidate["audio"] == entry["audio"] or self._matches_legacy_entry(candidate, file_digest)
            if has_same_audio and candidate["command"] == entry["command"]:
                has_same_config = candidate["recipe"] == entry["recipe"] and candidate["content"] == entry["content"]
                if has_same_config and self.directory.is_intact(candidate):
                    return OutputPlan(plan.item, candidate, is_up_to_date=True)
                return OutputPlan(plan.item, {**entry, "key": candidate["key"]})
        return OutputPlan(plan.item, entry)

    def _matches_legacy_entry(self, entry: JournalEntry, file_digest: str) -> bool:
        """Return whether version 0.1 wrote `entry` for the same file, with `--pairs`, `--prior` or named speakers.

        That version stored one digest of the file and of those options together, so each plausible value is tried.
        """
        if self.task.options.only_speaker:
            return False
        row = entry["row"]
        pair = [row.get("speaker_a"), row.get("speaker_b")]
        option_values = [pair, pair[::-1], {row.get("closest"): 1.0}, self.task.options.priors.get(row["file"])]
        return any(entry["audio"] == _hash_values(file_digest, value) for value in option_values)

    def _allocate_names(self, plan: OutputPlan, allocator: NameAllocator) -> OutputPlan:
        key = plan.entry["key"]
        stem = strip_suffix(plan.item.name)
        output_name = ""
        if self.task.command == "separate":
            is_available = partial(self._is_directory_available, key)
            output_name = allocator.allocate_name(_avoid_reserved_names(stem, ""), "", is_available)
        elif self.task.command == "enhance":
            suffix = get_suffix(self.task.settings.output_format)
            is_available = partial(self.is_file_available, key)
            output_name = allocator.allocate_name(_avoid_reserved_names(stem, suffix), suffix, is_available)
        # The trailing dot distinguishes the label files from a track directory with the same stem.
        label_prefix = allocator.allocate_name(
            f"{LABEL_DIRECTORY}/{stem}", ".", partial(self._are_labels_available, key)
        )
        return plan._replace(output_name=output_name, label_stem=label_prefix.removesuffix("."))


def _compute_config_digest(task: Task) -> str:
    """Return a digest of everything but the input and its speaker options that determines the results of `task`."""
    settings = task.settings
    values = [version("speechmc"), dump_settings(settings), task.library.compute_fingerprint()]
    encoder = settings.encoder
    if encoder is None and (enrolled_name := get_enrolled_encoder_name(task.library)) in HUB_MODELS:
        encoder = enrolled_name
    if encoder_digest := fingerprint_encoder(encoder):
        values.append(encoder_digest)
    values += [fingerprint_callable(method) for method in (settings.sampler, settings.filter) if callable(method)]
    return _hash_values(*values)


def _hash_input(item: Input) -> str | None:
    try:
        return hash_file(item.path)
    except OSError:  # the decoder reports the cause
        return None


def _avoid_reserved_names(stem: str, suffix: str) -> str:
    """Return `stem`, with its first component numbered if that of `stem` + `suffix` is in `_RESERVED_NAMES`."""
    top_level_name, _, _ = (stem + suffix).partition("/")
    if top_level_name.casefold() not in _RESERVED_NAMES:
        return stem
    return f"{top_level_name}-2{stem.removeprefix(top_level_name)}"


def _index_output_owners(entries: Iterable[JournalEntry]) -> dict[str, str]:
    """Map each output file and each directory of separated tracks to the key of its entry."""
    owner_keys = {}
    for entry in entries:
        for name in entry["outputs"]:
            owner_keys[name] = entry["key"]
            if entry["command"] == "separate" and not name.endswith(_LABEL_SUFFIXES):
                owner_keys[str(PurePosixPath(name).parent)] = entry["key"]
    return owner_keys


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
