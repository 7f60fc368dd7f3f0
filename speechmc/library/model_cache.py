"""Models that a library file lacks, kept in the user's cache directory, so that reading a library never rewrites it."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from speechmc.errors import LibraryError
from speechmc.library import storage
from speechmc.library.speaker import Speaker

CACHE_DIRECTORY_VARIABLE = "SPEECHMC_CACHE_DIRECTORY"
_PATH_DIGEST_LENGTH = 32  # hexadecimal digits

_logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return `$SPEECHMC_CACHE_DIRECTORY`, `$XDG_CACHE_HOME/speechmc` or `~/.cache/speechmc`, as torch's hub does."""
    if directory := os.environ.get(CACHE_DIRECTORY_VARIABLE):
        return Path(directory)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "speechmc")
    except RuntimeError as error:
        raise OSError("the user has no home directory") from error


class ModelCache:
    """The cache of one library file.

    It has the library's format, with no speech, and names each speaker by a digest of the stored speech. A missing or
    damaged cache is empty.

    Args:
        library_path: The library file.
        is_writable: Whether to store new models.
    """

    def __init__(self, library_path: Path, *, is_writable: bool = True) -> None:
        self._library_path = library_path.resolve()
        self._is_writable = is_writable

    @contextmanager
    def synchronize_models(self, speakers: Sequence[Speaker], keys: set[str]) -> Iterator[None]:
        """Give `speakers` their cached models with these `keys`, and cache those that the block fits.

        If any is missing, the block runs under a lock, so concurrent processes wait for one of them to fit it.
        """
        speakers_by_digest = [(_hash_speech(speaker), speaker) for speaker in speakers]
        self._restore_models(speakers_by_digest, keys)
        with ExitStack() as stack:
            if self._is_writable and not all(keys.issubset(speaker.models) for speaker in speakers):
                with self._warn_on_failure():
                    stack.enter_context(self._make_lock())
                    self._restore_models(speakers_by_digest, keys)
                    if not all(keys.issubset(speaker.models) for speaker in speakers):
                        stack.callback(self._store_models, speakers_by_digest, keys)  # also after an interruption
            yield

    def delete_file(self) -> None:
        """Delete the cache, which may hold the models of speakers who have been removed from the library."""
        with suppress(OSError):
            self._get_path().unlink()

    def _get_path(self) -> Path:
        digest = hashlib.sha256(os.fsencode(self._library_path)).hexdigest()[:_PATH_DIGEST_LENGTH]
        return get_cache_directory() / f"models-{digest}.safetensors"

    def _make_lock(self) -> FileLock:
        path = self._get_path()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        return FileLock(path.with_suffix(".lock"))

    def _read_entries(self) -> dict[str, Speaker]:
        try:
            return storage.read_speakers(self._get_path())
        except (LibraryError, OSError):
            return {}

    def _restore_models(self, speakers_by_digest: Sequence[tuple[str, Speaker]], keys: set[str]) -> None:
        entries = self._read_entries()
        for digest, speaker in speakers_by_digest:
            if digest in entries:
                for key in keys.intersection(entries[digest].models):
                    speaker.models.setdefault(key, entries[digest].models[key])

    def _store_models(self, speakers_by_digest: Sequence[tuple[str, Speaker]], keys: set[str]) -> None:
        stored_entries = self._read_entries()
        entries = {}
        for digest, speaker in speakers_by_digest:
            stored_models = stored_entries[digest].models if digest in stored_entries else {}
            models = stored_models | {key: speaker.models[key] for key in keys.intersection(speaker.models)}
            entries[digest] = Speaker(read_flac=np.empty(0, np.uint8).view, length=0, digests=[], models=models)
        with self._warn_on_failure():
            storage.write_speakers(self._get_path(), entries)

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (LibraryError, OSError) as error:
            self._is_writable = False
            _logger.warning(
                "speechmc: warning: cannot cache the models that %s lacks, so each run fits them (%s); set %s",
                self._library_path,
                error,
                CACHE_DIRECTORY_VARIABLE,
            )


def _hash_speech(speaker: Speaker) -> str:
    return hashlib.sha256(speaker.read_flac().data).hexdigest()
