"""The collection of enrolled speakers."""

import difflib
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from filelock import FileLock

from speechmc.errors import LibraryError, SettingsError
from speechmc.files import normalize_name
from speechmc.library import storage
from speechmc.library.fitting import ModelSpec, fit_missing_models
from speechmc.library.model_cache import ModelCache
from speechmc.library.speaker import Arrays, Speaker

MAX_SPEAKERS = 2000

CachedT = TypeVar("CachedT")


def is_guest_label(name: str) -> bool:
    """Return whether `name` has the form `guest-N`, which is reserved for unknown speakers."""
    return bool(re.fullmatch(r"guest-\d+", normalize_name(name), re.IGNORECASE))


class _CacheEntry(NamedTuple):
    identity: object
    value: Any


class Library:
    """Speakers by name, in enrollment order. `names` lists them; `library[name].speech()` is the enrollment speech.

    Example:
        >>> library.names, "ana" in library
        (['ana', 'ben'], True)
    """

    def __init__(self, speakers: Mapping[str, Speaker] | None = None) -> None:
        self._speakers = {} if speakers is None else dict(speakers)
        self._cache: dict[str, _CacheEntry] = {}
        self._model_cache: ModelCache | None = None
        self._loaded_names: set[str] = set()  # of the speakers whose speech is that of the loaded file

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Library":
        """Open the library file at `path`. Loading executes no code, and speech is read lazily.

        A model that the file lacks is fitted when it is first needed, and kept in the user's cache directory.
        """
        return cls._read_file(Path(path), ModelCache(Path(path)))

    @classmethod
    def _read_file(cls, path: Path, model_cache: ModelCache) -> "Library":
        library = cls(storage.read_speakers(path))
        library._model_cache = model_cache
        library._loaded_names = set(library.names)
        return library

    def save(self, path: str | PathLike[str]) -> None:
        """Write the library, replacing `path` atomically."""
        with _lock_file(Path(path)) as resolved_path:
            self._write_file(resolved_path)

    @classmethod
    @contextmanager
    def editing(cls, path: str | PathLike[str]) -> Iterator["Library"]:
        """Load or create the library at `path`, and save it on exit. A file lock serializes concurrent writers."""
        with _lock_file(Path(path)) as resolved_path:
            model_cache = ModelCache(resolved_path, is_writable=False)  # new models are saved in the library itself
            library = cls._read_file(resolved_path, model_cache) if resolved_path.exists() else cls()
            yield library
            library._write_file(resolved_path)

    def _write_file(self, path: Path) -> None:
        storage.write_speakers(path, self._speakers)
        ModelCache(path).delete_file()

    @property
    def names(self) -> list[str]:
        return list(self._speakers)

    def __len__(self) -> int:
        return len(self._speakers)

    def __repr__(self) -> str:
        return f"Library({self.names})"

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._speakers

    def __getitem__(self, name: str) -> Speaker:
        return self._speakers[self.get_stored_name(name)]

    def __setitem__(self, name: str, speaker: Speaker) -> None:
        if not name.strip():
            raise SettingsError("a speaker name cannot be empty")
        if name not in self and is_guest_label(name):
            raise SettingsError(f"{name!r} is reserved as the label of a guest; choose another speaker name")
        if name not in self and len(self) >= MAX_SPEAKERS:
            raise LibraryError(f"a library holds at most {MAX_SPEAKERS:,} speakers")
        self._speakers[normalize_name(name)] = speaker
        self._loaded_names.discard(normalize_name(name))
        self._cache.clear()

    def remove(self, name: str) -> None:
        """Delete the enrollment speech and the models of the speaker `name`."""
        del self._speakers[self.get_stored_name(name)]
        self._cache.clear()

    def get_stored_name(self, name: str) -> str:
        """Return the normalized form of `name`, which must be enrolled."""
        return self.names[self.index(name)]

    def index(self, name: str) -> int:
        if not isinstance(name, str):
            raise SettingsError(f"a speaker name must be text, such as {str(name)!r}, not {type(name).__name__}")
        if name not in self:
            matches = difflib.get_close_matches(name, self.names, 1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            raise LibraryError(f"no speaker named {name!r} is enrolled{suggestion}")
        return self.names.index(normalize_name(name))

    def fit_models(self, specs: Sequence[ModelSpec], device: torch.device) -> None:
        """Fit, on `device` and from the stored speech, every model in `specs` that a speaker does not have yet."""
        keys = {spec.key for spec in specs}
        loaded_speakers = [speaker for name, speaker in self._speakers.items() if name in self._loaded_names]
        if self._model_cache and not all(keys.issubset(speaker.models) for speaker in loaded_speakers):
            with self._model_cache.synchronize_models(loaded_speakers, keys):
                fit_missing_models(loaded_speakers, specs, device)
        fit_missing_models(list(self._speakers.values()), specs, device)

    def get_models(self, spec: ModelSpec, device: torch.device) -> Arrays:
        """Return the arrays (speaker, ...) of the model `spec`, first fitting any missing ones on `device`."""
        self.fit_models([spec], device)
        models = [speaker.models[spec.key] for speaker in self._speakers.values()]
        return {name: np.stack([model[name] for model in models]) for name in models[0]}

    def get_model_keys(self) -> set[str]:
        return {key for speaker in self._speakers.values() for key in speaker.models}

    def remove_models(self, keys: set[str]) -> None:
        """Delete the models with these `keys` from every speaker."""
        for speaker in self._speakers.values():
            speaker.models = {key: arrays for key, arrays in speaker.models.items() if key not in keys}
        self._cache.clear()

    def get_cached(self, role: str, identity: object, build: Callable[[], CachedT]) -> CachedT:
        """Return a cached object derived from the speakers. Changing a speaker or removing models clears the cache.

        Args:
            role: The cache key. One object is stored for each role.
            identity: The object is rebuilt if this differs from its value at the previous call.
            build: Creates the object on a cache miss.
        """
        if role not in self._cache or self._cache[role].identity != identity:
            self._cache[role] = _CacheEntry(identity, build())
        return self._cache[role].value

    def compute_fingerprint(self) -> str:
        """Return a digest of the speaker names and their enrollment speech."""
        content = [(name, speaker.length, speaker.digests) for name, speaker in self._speakers.items()]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


@contextmanager
def _lock_file(path: Path) -> Iterator[Path]:
    """Hold the writer lock of the library at `path`, and yield that path with symbolic links resolved."""
    resolved_path = path.resolve()
    try:
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(resolved_path.with_name(f".{resolved_path.name}.lock")).acquire()
    except OSError as error:
        raise LibraryError(f"cannot write the library {path}: {error.strerror}") from error
    with lock:
        yield resolved_path
