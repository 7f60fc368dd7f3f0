"""A hidden file that identifies a directory whose outputs a later run of the same kind may overwrite."""

from collections.abc import Iterable
from pathlib import Path

from speechmc.errors import SettingsError


def check_output_directory(directory: Path, kind: str, output_names: Iterable[str]) -> None:
    """Raise `SettingsError` if `directory` has one of `output_names`, and is not marked with `kind`."""
    if (directory / f".{kind}").exists():
        return
    for name in output_names:
        if (directory / name).exists():
            raise SettingsError(f"{directory} contains a {name} that no {kind} wrote; choose another directory")


def mark_output_directory(directory: Path, kind: str) -> None:
    """Create `directory` if necessary, and mark it with `kind`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f".{kind}").touch()
