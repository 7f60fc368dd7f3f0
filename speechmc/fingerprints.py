"""Digests of user-supplied code, which tell whether results that it produced are still current."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from speechmc.files import hash_file

_MAX_DIRECTORY_ENTRIES = 1000  # bounds the search; a larger directory is taken to be a corpus and not a checkpoint
_MAX_HASHED_DIRECTORY_BYTES = 2**30  # bounds the time spent reading the files of one directory
_OUTPUT_MARKER_PREFIXES = (".sweep", ".speechmc")  # of the state that a run keeps in its output directory


def fingerprint_callable(target: Callable[..., object], config: Mapping[str, object] | None = None) -> str:
    """Return a digest of the module file that defines `target`, and of the files and directories in its arguments.

    It depends on the contents of those and not on their paths. It does not cover other modules that the target
    imports, or the values of its arguments, which are stored with the settings.

    Args:
        target: A function, a class or a callable instance, or a `functools.partial` of one, as Hydra builds from a
            `_target_`. The arguments of a partial are searched recursively for paths and for callables.
        config: The entry that `target` was built from. It is searched too, because Hydra replaces a nested `_target_`
            and its arguments by an instance.
    """
    paths = list(_find_dependencies(target))
    paths += [path for path in _find_dependencies(config) if path not in paths]
    digests: list[str] = []
    for path in paths:
        digests += _describe_directory(path) if path.is_dir() else [hash_file(path)]
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def _describe_directory(directory: Path) -> list[str]:
    """Return the name and digest of each file in `directory`. In a large one, size and time replace the digest."""
    statuses = {path: path.stat() for path in _list_checkpoint_files(directory)}
    is_large = sum(status.st_size for status in statuses.values()) > _MAX_HASHED_DIRECTORY_BYTES
    descriptions = []
    for path, status in statuses.items():
        version = f"{status.st_size} {status.st_mtime_ns}" if is_large else hash_file(path)
        descriptions.append(f"{path.relative_to(directory).as_posix()} {version}")
    return descriptions


def _list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the readable, non-hidden files under `directory`, or none if it is a corpus or may receive outputs."""
    if Path.cwd().is_relative_to(directory.resolve()):
        return []
    paths = []
    entry_count = 0
    for parent, directory_names, file_names in os.walk(directory):
        names = directory_names + file_names
        entry_count += len(names)
        if entry_count > _MAX_DIRECTORY_ENTRIES or any(name.startswith(_OUTPUT_MARKER_PREFIXES) for name in names):
            return []
        directory_names[:] = [name for name in directory_names if not name.startswith((".", "__pycache__"))]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if os.access(path, os.R_OK) and path.is_file())


def _find_dependencies(value: object) -> Iterator[Path]:
    """Yield the files and directories that `value` names or is defined in, in an order independent of key order."""
    if isinstance(value, partial):
        yield from _find_dependencies([value.func, value.args, value.keywords])
    elif isinstance(value, Mapping):
        yield from _find_dependencies([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_dependencies(item)
    elif isinstance(value, str | os.PathLike):
        # Unlike the methods of `Path`, these functions accept any text, such as an overlong name or an unknown `~user`.
        path = os.path.expanduser(value)  # noqa: PTH111
        if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
            yield Path(path)
    elif callable(value):
        yield from _find_dependencies(getattr(inspect.getmodule(value), "__file__", None))
