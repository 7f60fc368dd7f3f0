"""Finding a command's input files, and naming them for the results."""

import os
import posixpath
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import NamedTuple

from speechmc.audio.find import find_audio_files
from speechmc.errors import SettingsError
from speechmc.files import normalize_name


class Input(NamedTuple):
    """One input file."""

    name: str  # the `file` column
    path: Path


def find_inputs(paths: Sequence[Path], is_excluded: Callable[[Path], bool] | None = None) -> list[Input]:
    """List the input files, each named by its path relative to the common directory of `paths`.

    Args:
        paths: Files, and directories to search recursively for audio files.
        is_excluded: Selects files to omit from the search. It does not apply to the files listed in `paths`.
    """
    files: dict[Path, None] = {}  # an ordered set
    directories = []
    for path in paths:
        absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 - unlike resolve(), this keeps the names of links
        if absolute_path.is_dir():
            for file in find_audio_files(absolute_path):
                if is_excluded is None or not is_excluded(file):
                    files[file] = None
            directories.append(absolute_path)
        elif os.path.lexists(absolute_path):
            files[absolute_path] = None
            directories.append(absolute_path.parent)
        else:
            raise SettingsError(f"there is no file or directory {path}")
    if not files:
        raise SettingsError(f"there are no audio files in {', '.join(map(str, paths))}")
    if len({directory.drive for directory in directories}) > 1:  # on Windows, two drives have no common directory
        return [Input(_make_name_with_drive(file), file) for file in files]
    root = os.path.commonpath(directories)
    return [Input(file.relative_to(root).as_posix(), file) for file in files]


def match_file_ids(inputs: Sequence[Input], file_ids: Container[str]) -> dict[str, str]:
    """Return, by input name, the RTTM file ID of each of `inputs` that has one among the normalized `file_ids`.

    An input's ID is the longest trailing part of its path, with or without the extension, that is not the name of
    another input.

    Raises:
        SettingsError: If two inputs have the same ID.
    """
    all_names = {form for item in inputs for form in _list_id_forms(item.name)}
    names_by_id: dict[str, str] = {}
    for name, path in inputs:
        own_names = _list_id_forms(name)
        suffixes = [
            form for start in range(len(path.parts)) for form in _list_id_forms(Path(*path.parts[start:]).as_posix())
        ]
        candidates = [form for form in (*suffixes, *own_names) if form in own_names or form not in all_names]
        file_id = next((candidate for candidate in candidates if candidate in file_ids), None)
        if file_id is not None and names_by_id.setdefault(file_id, name) != name:
            raise SettingsError(
                f"the RTTM file ID {file_id} is ambiguous: it matches {names_by_id[file_id]} and {name}"
            )
    return {name: file_id for file_id, name in names_by_id.items()}


def strip_suffix(name: str) -> str:
    """Return an input's `name` without its file extension."""
    return posixpath.splitext(name)[0]


def _list_id_forms(name: str) -> tuple[str, str]:
    return normalize_name(name), normalize_name(strip_suffix(name))


def _make_name_with_drive(file: Path) -> str:
    drive = file.drive.strip("\\:").replace("\\", "/")
    return "/".join([drive, *file.parts[1:]])
