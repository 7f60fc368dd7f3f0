"""The journal of a sweep's finished batches, from which it resumes and from which its tables are built."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from speechmc.errors import SettingsError
from speechmc.evaluation.identity import Config
from speechmc.files import write_atomically
from speechmc.pipeline.journal import Journal, RecordLocation
from speechmc.pipeline.output_directory import Row

_OUTPUT_NAMES = ("config.yaml", "trials.csv", "summary.csv", "figures", "tensorboard", "progress.log")
_FORMAT_VERSION = 3  # adds "fingerprints" to the header, and "release" to each batch
# Formats 1 and 2 do not record the release that computed a batch.
_FORMAT_1_RELEASE = "0.1"
_FORMAT_2_RELEASE = "0.2"


class SweepHeader(NamedTuple):
    """The content of sweep.json."""

    identity: Config  # the settings and the digests of the data
    batch_size: int  # trials per batch, which a resumed sweep keeps
    fingerprints: dict[str, str] | None  # of the user's code and models, by setting; None before format 3
    format_version: int = _FORMAT_VERSION


class SweepStore:
    """The state of the sweep in `directory`. Each process appends to the journal under its own `rank`."""

    def __init__(self, directory: Path, rank: int = 0) -> None:
        self.directory = directory
        self.release = version("speechmc")
        self._state_directory = directory / ".sweep"
        self._header_path = self._state_directory / "sweep.json"
        self._journal = Journal(self._state_directory, rank, required_keys={"batch", "rows"})
        self._locations: dict[int, RecordLocation] = {}  # by batch index
        self._releases: dict[int, str] = {}  # by batch index

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other sweeps from the directory. Only the main process of a sweep calls this."""
        self._check_no_foreign_outputs()
        self._state_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._state_directory / "lock").acquire(timeout=0)
        except Timeout:
            raise SettingsError(f"another sweep is running in {self.directory}") from None
        with lock:
            yield

    def read_header(self) -> SweepHeader | None:
        """Return the stored header, or None for a new sweep."""
        if not self._header_path.exists():
            return None
        try:
            content = json.loads(self._header_path.read_bytes())
            header = SweepHeader(
                identity=dict(content["identity"]),
                batch_size=int(content["batch_trials"]),
                fingerprints=content.get("fingerprints"),
                format_version=int(content.get("version", 1)),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise SettingsError(f"{self._header_path} is damaged; restore it, or choose a new directory") from error
        if header.format_version > _FORMAT_VERSION:
            raise SettingsError(f"{self._header_path} has format {header.format_version}; upgrade speechmc to read it")
        return header

    def write_header(self, header: SweepHeader) -> None:
        """Replace sweep.json."""
        content = {
            "version": header.format_version,
            "identity": header.identity,
            "batch_trials": header.batch_size,
            "fingerprints": header.fingerprints,
        }
        with write_atomically(self._header_path) as temporary_path:
            temporary_path.write_text(json.dumps(content))

    def import_legacy_batches(self) -> None:
        """Copy the batches of format 1, which has one file per batch, into the journal."""
        finished_batches = set(self.list_finished_batches())
        for path in self._list_legacy_batch_files():
            batch_index = int(path.stem)
            if batch_index in finished_batches:
                continue
            try:
                rows = [row | {"channel": "none"} for row in json.loads(path.read_bytes())]
            except (ValueError, TypeError) as error:
                raise SettingsError(f"{path} is damaged; delete it to recompute that batch") from error
            self._journal.append_record({"batch": batch_index, "release": _FORMAT_1_RELEASE, "rows": rows})

    def list_finished_batches(self) -> list[int]:
        """Return the sorted indices of the batches that any process has saved."""
        for location, record in self._journal.read_new_records():
            self._locations[record["batch"]] = location
            self._releases[record["batch"]] = record.get("release", _FORMAT_2_RELEASE)
        return sorted(self._locations)

    def count_batches_by_release(self) -> Counter[str]:
        """Return how many of the batches from `list_finished_batches` each release of speechmc computed."""
        # Version 0.2 imported the batches of version 0.1 without marking them.
        legacy_releases = {int(path.stem): _FORMAT_1_RELEASE for path in self._list_legacy_batch_files()}
        return Counter((self._releases | legacy_releases).values())

    def save_batch(self, batch_index: int, rows: list[Row]) -> None:
        """Append a batch's rows of trials.csv to the journal."""
        self._journal.append_record({"batch": batch_index, "release": self.release, "rows": rows})

    def load_batch(self, batch_index: int) -> list[Row]:
        """Read the rows of a batch that `list_finished_batches` has returned."""
        return self._journal.read_record(self._locations[batch_index])["rows"]

    def _list_legacy_batch_files(self) -> list[Path]:
        return sorted(self._state_directory.glob("[0-9]*.json"))

    def _check_no_foreign_outputs(self) -> None:
        # A concurrent sweep writes its header before its outputs, so this order of checks has no race.
        existing_names = [name for name in _OUTPUT_NAMES if (self.directory / name).exists()]
        if existing_names and not self._header_path.exists():
            raise SettingsError(
                f"{self.directory} contains a {existing_names[0]} that no sweep wrote; choose another directory"
            )
