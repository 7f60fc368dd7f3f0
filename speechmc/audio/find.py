"""Discovery of audio files in a directory tree."""

import os
from collections.abc import Iterable
from pathlib import Path

from speechmc.errors import SettingsError
from speechmc.files import normalize_name

_EXTENSIONS = """
    3gp aac aif aifc aiff amr ape au avi caf flac m4a m4b mka mkv mov mp2 mp3 mp4 nist oga ogg opus rf64 snd sph spx
    w64 wav wave webm wma wv
"""
AUDIO_SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())


def find_audio_files(directory: Path) -> list[Path]:
    """Return the sorted paths below `directory` that have an audio suffix, skipping hidden files and directories."""
    paths: list[Path] = []
    visited: set[Path] = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        resolved_parent = Path(parent).resolve()
        if resolved_parent in visited:  # reached again through a symbolic link
            subdirectories.clear()
            continue
        visited.add(resolved_parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        visible_paths = (Path(parent, name) for name in file_names if not name.startswith("."))
        paths.extend(path for path in visible_paths if path.suffix.lower() in AUDIO_SUFFIXES)
    return sorted(paths)


def find_speaker_files(directory: Path) -> dict[str, list[Path]]:
    """Map the name of each subdirectory of `directory` to the audio files below it."""
    if not directory.is_dir():
        raise SettingsError(f"{directory} is not a directory")
    speaker_files: dict[str, list[Path]] = {}
    for path in find_audio_files(directory):
        parts = path.relative_to(directory).parts
        if len(parts) == 1:
            raise SettingsError(f"{path} is not in a speaker subdirectory; move it into one, or enroll it with a name")
        speaker_files.setdefault(parts[0], []).append(path)
    if not speaker_files:
        raise SettingsError(f"there are no audio files in {directory}")
    _check_distinct_names(speaker_files, directory)
    return speaker_files


def _check_distinct_names(names: Iterable[str], directory: Path) -> None:
    """Reject two subdirectory `names` that are equal after normalization."""
    spellings: dict[str, str] = {}
    for name in names:
        first_spelling = spellings.setdefault(normalize_name(name), name)
        if first_spelling != name:
            raise SettingsError(
                f"the subdirectories {first_spelling!a} and {name!a} of {directory} normalize to the same name;"
                " merge or rename them"
            )
