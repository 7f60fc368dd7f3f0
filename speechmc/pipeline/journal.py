"""An append-only log of completed work, which stays readable if the process is killed at any moment."""

import json
import re
import zlib
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

# A line's first member is the checksum of the rest of the line. Records of versions before 0.3 have none.
_CHECKSUM_KEY = "crc32"
_CHECKSUM_PATTERN = re.compile(rf'\{{"{_CHECKSUM_KEY}": (\d+), (.*)'.encode())


class RecordLocation(NamedTuple):
    """The position of one record in the journal."""

    path: Path
    offset: int  # bytes


class Journal:
    """JSON objects, one per line, from which output directories and sweeps resume.

    A damaged record is skipped, so the work that it describes is done again.

    Args:
        directory: Holds one file per process.
        rank: The process that appends through this object.
        required_keys: A record that lacks any of these counts as damaged.

    Attributes:
        damaged_paths: The files in which a line was skipped, including one that another process was still writing.
    """

    def __init__(self, directory: Path, rank: int = 0, required_keys: Set[str] = frozenset()) -> None:
        self.directory = directory
        self.damaged_paths: set[Path] = set()
        self._append_path = directory / f"{rank}.jsonl"
        self._required_keys = required_keys
        self._read_offsets: dict[Path, int] = {}

    def read_new_records(self) -> Iterator[tuple[RecordLocation, Any]]:
        """Yield the location and value of each record that any process has appended since the last call."""
        for path in sorted(self.directory.glob("*.jsonl")):
            with path.open("rb") as stream:
                offset = stream.seek(self._read_offsets.get(path, 0))
                for line in stream:
                    record = _decode_record(line)
                    if record and record.keys() >= self._required_keys:
                        self._read_offsets[path] = offset + len(line)
                        yield RecordLocation(path, offset), record
                    elif line.strip():
                        self.damaged_paths.add(path)
                    offset += len(line)

    def read_record(self, location: RecordLocation) -> Any:
        """Return the record at a `location` from `read_new_records`."""
        with location.path.open("rb") as stream:
            stream.seek(location.offset)
            return _decode_record(stream.readline())

    def append_record(self, record: dict[str, Any]) -> None:
        """Append the non-empty, JSON-serializable `record` to this process's file."""
        members = json.dumps(record).removeprefix("{")
        checksum = zlib.crc32(members.encode())
        with self._append_path.open("a", encoding="ascii") as stream:
            # The leading newline terminates any truncated line.
            stream.write(f'\n{{"{_CHECKSUM_KEY}": {checksum}, {members}')


def _decode_record(line: bytes) -> dict[str, Any] | None:
    """Return the object on `line`, or None if it is damaged."""
    line = line.rstrip(b"\0\r\n")  # after a power failure, a file system may return zeros for the last append
    checksum_match = _CHECKSUM_PATTERN.match(line)
    try:
        if checksum_match and int(checksum_match[1]) != zlib.crc32(checksum_match[2]):
            return None
        record = json.loads(line.decode())
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    record.pop(_CHECKSUM_KEY, None)
    return record
