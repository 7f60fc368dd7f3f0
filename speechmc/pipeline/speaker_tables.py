"""The per-file speaker tables of `--prior` and `--pairs`."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from speechmc.errors import SettingsError, SpeechMCError
from speechmc.library import Library
from speechmc.pipeline.inputs import Input
from speechmc.pipeline.tables import read_columns

_MAX_LISTED_ROWS = 5  # in the warning about unmatched rows


class _MatchedRow(NamedTuple):
    location: str  # the table's path and the line number, for error messages
    input_name: str
    cells: list[str]  # without the `file` column


def read_priors(
    path: Path, inputs: Sequence[Input], library: Library, on_warning: Callable[[str], None]
) -> dict[str, dict[str, float]]:
    """Read a table of `file,speaker,probability`.

    Args:
        path: The table.
        inputs: The inputs that the `file` column refers to, by name or by any unambiguous suffix of the path.
        library: Resolves the speaker names.
        on_warning: Receives a message if some rows match no input.

    Returns:
        The probabilities by input name and speaker name.
    """
    priors: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for location, input_name, cells in _match_rows(path, ("file", "speaker", "probability"), inputs, on_warning):
        name, probability_text = cells
        probability = _parse_probability(location, probability_text)
        speaker = _resolve_speaker(location, name, library)
        if priors[input_name].setdefault(speaker, probability) != probability:
            raise SettingsError(f"{location}: {name} already has another probability for {input_name}")
    return dict(priors)


def read_pairs(
    path: Path, inputs: Sequence[Input], library: Library, on_warning: Callable[[str], None]
) -> dict[str, tuple[str, str]]:
    """Read a table of `file,speaker_a,speaker_b` into pairs by input name. The arguments are as in `read_priors`."""
    pairs: dict[str, tuple[str, str]] = {}
    for location, input_name, names in _match_rows(path, ("file", "speaker_a", "speaker_b"), inputs, on_warning):
        speaker_a, speaker_b = (_resolve_speaker(location, name, library) for name in names)
        if speaker_a == speaker_b:
            raise SettingsError(f"{location}: speaker_a and speaker_b are both {speaker_a}")
        stored_pair = pairs.setdefault(input_name, (speaker_a, speaker_b))
        if set(stored_pair) != {speaker_a, speaker_b}:
            raise SettingsError(f"{location}: {input_name} already has another pair")
    return pairs


def _parse_probability(location: str, text: str) -> float:
    message = f"{location}: the probability {text!r} is not a number from 0 to 1, or a percentage"
    try:
        probability = float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        raise SettingsError(message) from None
    if text.endswith("%"):
        probability /= 100
    if not 0 <= probability <= 1:
        raise SettingsError(message)
    return probability


def _resolve_speaker(location: str, name: str, library: Library) -> str:
    try:
        return library.get_stored_name(name)
    except SpeechMCError as error:
        raise SettingsError(f"{location}: {error}") from error


def _match_rows(
    path: Path, columns: Sequence[str], inputs: Sequence[Input], on_warning: Callable[[str], None]
) -> Iterator[_MatchedRow]:
    """Yield the rows whose first column refers to one of `inputs`."""
    names_by_path = _index_inputs(inputs)
    has_match = False
    unmatched_lines: dict[str, int] = {}
    for line_number, cells in read_columns(path, columns):
        location = f"{path}, line {line_number}"
        if "" in cells:
            raise SettingsError(f"{location}: {columns[cells.index('')]} is empty")
        file = cells[0]
        respaced_file = file.replace("\N{NO-BREAK SPACE}", " ")  # as in text that is pasted from a web page
        names = names_by_path.get(_normalize_path(file)) or names_by_path.get(_normalize_path(respaced_file), [])
        if len(names) > 1:
            raise SettingsError(f"{location}: {file} could be {names[0]} or {names[1]}; specify more of its path")
        if names:
            has_match = True
            yield _MatchedRow(location, names[0], cells[1:])
        else:
            unmatched_lines[file] = line_number
    if not has_match:
        raise SettingsError(f"{path} names none of the inputs; expected a file column such as {inputs[0].name}")
    if unmatched_lines:
        on_warning(f"{path}: warning: no input matches {_format_unmatched_rows(unmatched_lines)}")


def _index_inputs(inputs: Sequence[Input]) -> dict[PurePosixPath, list[str]]:
    """Map every suffix of every input's path to the matching input names. An exact name takes precedence."""
    names_by_path: dict[PurePosixPath, list[str]] = {}
    for item in inputs:
        parts = _normalize_path(item.path.as_posix()).parts
        for start in range(len(parts)):
            names_by_path.setdefault(PurePosixPath(*parts[start:]), []).append(item.name)
    return names_by_path | {_normalize_path(item.name): [item.name] for item in inputs}


def _format_unmatched_rows(line_numbers: dict[str, int]) -> str:
    descriptions = [f"{file} (line {line_number})" for file, line_number in line_numbers.items()]
    text = ", ".join(descriptions[:_MAX_LISTED_ROWS])
    if len(descriptions) > _MAX_LISTED_ROWS:
        text += f", or {len(descriptions) - _MAX_LISTED_ROWS} more"
    return text


def _normalize_path(text: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/"))
