"""RTTM, the standard diarization format. Its fields cannot contain whitespace, so that is percent-encoded."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from speechmc.errors import SettingsError
from speechmc.files import normalize_name
from speechmc.pipeline.tables import NumberedLine, read_lines, strip_quotes

_MISSING_VALUE = "<NA>"
_LINE_FORMAT = "SPEAKER file channel start duration <NA> <NA> name <NA> <NA>"
_NAME_INDEX = 7
_MAX_TRAILING_FIELDS = 2  # the confidence and the lookahead time, which follow the name and are optional
_NON_NAME_PATTERN = re.compile(r"<NA>|[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
_CONFIDENCE_PATTERN = re.compile(r"[01][.,]\d{2,}")  # unlike a numeric speaker name, such as 1 or 1.0
_COMMENT_PREFIXES = (";", "#")
# The line types of NIST's Rich Transcription evaluations that are not speaker turns.
_IGNORED_TYPES = re.compile(
    "SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P|SPKR-INFO", re.IGNORECASE
)


class RttmSegment(NamedTuple):
    """One SPEAKER line."""

    file: str
    start: float  # seconds
    end: float  # seconds
    speaker: str | None
    probability: float | None = None


def format_rttm(segments: Iterable[RttmSegment]) -> str:
    """Return one SPEAKER line for each of `segments`."""
    return "".join(map(_format_segment, segments))


def read_rttm(path: Path) -> list[RttmSegment]:
    """Read the SPEAKER lines of `path`, without their probabilities."""
    segments = [segment for _, segment in parse_rttm(path, read_lines(path))]
    if not segments:
        raise SettingsError(f"{path} has no SPEAKER lines")
    return segments


def parse_rttm(path: Path, lines: Iterable[NumberedLine]) -> Iterator[tuple[int, RttmSegment]]:
    """Yield the line number and the segment of each SPEAKER line among `lines`, which are from the file `path`.

    Raises:
        SettingsError: If a line is neither a valid SPEAKER line, nor of another RTTM type, nor a comment.
    """
    for line_number, text in lines:
        fields = text.split()
        if fields[0].startswith(_COMMENT_PREFIXES) or _IGNORED_TYPES.fullmatch(fields[0]):
            continue
        try:
            yield line_number, _parse_segment(fields)
        except ValueError as error:
            raise SettingsError(f"{path}, line {line_number}: {error}; expected {_LINE_FORMAT}") from None


def is_speaker_line(text: str) -> bool:
    """Return whether the non-blank line `text` has the type SPEAKER."""
    return text.split()[0].upper() == "SPEAKER"


def parse_seconds(text: str) -> float:
    """Parse `text`, which may have a decimal comma. Raise `ValueError` unless it is finite and non-negative."""
    with suppress(ValueError):
        seconds = float(text.replace(",", "."))
        if 0 <= seconds < math.inf:
            return seconds
    raise ValueError(f"{text!r} is not a non-negative number of seconds")


def _parse_segment(fields: list[str]) -> RttmSegment:
    if not is_speaker_line(fields[0]):
        raise ValueError(f"the line starts with {fields[0]!r}")
    if len(fields) <= _NAME_INDEX:
        raise ValueError(f"the line has only {len(fields)} fields")
    _, file_id, _, start_field, duration_field, _, subtype = fields[:_NAME_INDEX]
    start = parse_seconds(start_field)
    duration = parse_seconds(duration_field)
    if subtype != _MISSING_VALUE and _NON_NAME_PATTERN.fullmatch(fields[_NAME_INDEX]):
        raise ValueError(f"a field is missing before {subtype!r}")
    speaker = _parse_speaker(fields[_NAME_INDEX:])
    return RttmSegment(file=unquote(file_id), start=start, end=start + duration, speaker=speaker)


def _parse_speaker(fields: list[str]) -> str | None:
    """Return the name at the start of `fields`. One that was typed with spaces extends to the trailing fields."""
    word_count = len(fields)
    while word_count > max(1, len(fields) - _MAX_TRAILING_FIELDS) and _NON_NAME_PATTERN.fullmatch(
        fields[word_count - 1]
    ):
        word_count -= 1
    name = " ".join(fields[:word_count])
    if name == _MISSING_VALUE:
        return None
    if _MISSING_VALUE in name:
        raise ValueError("the line has extra fields")
    _check_name_is_unambiguous(name, fields[word_count:])
    return normalize_name(unquote(strip_quotes(name))) or None


def _check_name_is_unambiguous(name: str, trailing_fields: list[str]) -> None:
    """Raise `ValueError` if `name` may be the confidence, or if the confidence may be the last word of `name`."""
    if _CONFIDENCE_PATTERN.fullmatch(name) and len(trailing_fields) < _MAX_TRAILING_FIELDS:
        raise ValueError(f"the name is missing before the confidence {name}")
    if not trailing_fields or not trailing_fields[0].isdecimal():
        return
    number = trailing_fields[0]
    if int(number) > 1:
        raise ValueError(f"{number} is not a confidence from 0 to 1, and may be part of the name")
    is_name_complete = name[-1].isdecimal() or strip_quotes(name) != name
    if not is_name_complete:
        raise ValueError(f"{number} may be the confidence or part of the name; put the name in double quotes")


def _format_segment(segment: RttmSegment) -> str:
    file_id = _quote_field(segment.file)
    duration = segment.end - segment.start
    speaker = _MISSING_VALUE if segment.speaker is None else _quote_field(segment.speaker)
    probability = _MISSING_VALUE if segment.probability is None else f"{segment.probability:.3f}"
    return f"SPEAKER {file_id} 1 {segment.start:.3f} {duration:.3f} <NA> <NA> {speaker} {probability} <NA>\n"


def _quote_field(text: str) -> str:
    return re.sub(r'[\s%<"\ufeff]', lambda match: quote(match[0]), text)
