"""Name normalization, file hashes and atomic writes."""

import hashlib
import os
import secrets
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def normalize_name(name: str) -> str:
    """Strip `name` and convert it to NFC: macOS decomposes accents in file names, and keyboards compose them."""
    return unicodedata.normalize("NFC", name.strip())


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the regular file at `path`."""
    if not path.is_file():  # opening a named pipe would block indefinitely
        raise FileNotFoundError(0, "the path is not a regular file", str(path))
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def make_temporary_path(directory: Path) -> Path:
    """Return a hidden, random path in `directory`."""
    return directory / f".speechmc-{secrets.token_hex(8)}.part"


@contextmanager
def write_atomically(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success, or deleted on failure.

    Args:
        path: The destination. Missing parent directories are created.
        exclusive: The caller is the only writer of `path`. The staging directory then has a fixed name, so that the
            next write removes what a killed process left in it, including other packages' temporary files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = path.with_name(f".{path.name}.part") if exclusive else make_temporary_path(path.parent)
    if staging_directory.is_dir():
        shutil.rmtree(staging_directory)
    staging_directory.unlink(missing_ok=True)
    staging_directory.mkdir(0o700)
    temporary_path = staging_directory / "contents"
    try:
        yield temporary_path
        with temporary_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
