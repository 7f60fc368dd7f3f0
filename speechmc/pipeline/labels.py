"""Speaker turns as Audacity labels and as WebVTT."""

import html
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from speechmc.errors import SettingsError
from speechmc.files import normalize_name
from speechmc.pipeline.rttm import RttmSegment, is_speaker_line, parse_rttm, parse_seconds
from speechmc.pipeline.tables import NumberedLine, read_lines, strip_quotes
from speechmc.results import Turn

_WEBVTT_HEADER = "WEBVTT"


def format_audacity(turns: Iterable[Turn]) -> str:
    """Return an Audacity label track with one label for each of `turns`."""
    return "".join(f"{turn.start:.3f}\t{turn.end:.3f}\t{_collapse_whitespace(turn.speaker)}\n" for turn in turns)


def format_webvtt(turns: Iterable[Turn]) -> str:
    """Return a WebVTT document with one cue for each of `turns`."""
    cues = []
    for turn in turns:
        name = html.escape(_collapse_whitespace(turn.speaker), quote=False)
        cues.append(f"\n{_format_timestamp(turn.start)} --> {_format_timestamp(turn.end)}\n<v {name}>{name}\n")
    return f"{_WEBVTT_HEADER}\n" + "".join(cues)


def read_labels(
    path: Path, file_id: str, enrolled_names: Collection[str] = (), *, require_names: bool = False
) -> list[RttmSegment]:
    """Read the RTTM or Audacity labels at `path`.

    Args:
        path: The file, which a user may have edited.
        file_id: The recording of Audacity labels, which name none.
        enrolled_names: The speakers of the library.
        require_names: Reject a label that has a duration and no name.

    Raises:
        SettingsError: If there is no label, a line is malformed, or a new name differs only in case or spacing from
            an earlier one or from one of `enrolled_names`.
    """
    lines = read_lines(path)
    if lines and lines[0].text.startswith(_WEBVTT_HEADER):
        raise SettingsError(f"{path} is WebVTT, which is only written; pass RTTM, or Audacity labels (.txt)")
    is_rttm = path.suffix.lower() == ".rttm" or any(is_speaker_line(line.text) for line in lines)
    numbered_segments = list(parse_rttm(path, lines) if is_rttm else _parse_audacity(path, lines, file_id))
    if not numbered_segments:
        raise SettingsError(f"{path} has no labels")
    for line_number, segment in numbered_segments:
        if require_names and segment.speaker is None and segment.start < segment.end:
            raise SettingsError(f"{path}, line {line_number}: the label has no name; name its speaker, or delete it")
    _check_new_names(path, numbered_segments, enrolled_names)
    return [segment for _, segment in numbered_segments]


def _parse_audacity(path: Path, lines: Iterable[NumberedLine], file_id: str) -> Iterator[tuple[int, RttmSegment]]:
    for line_number, text in lines:
        if text.startswith("\\"):  # the previous label's frequency range
            continue
        try:
            yield line_number, _parse_audacity_label(text, file_id)
        except ValueError as error:
            raise SettingsError(
                f"{path}, line {line_number}: {error}; expected a start, an end and a name, separated by tabs"
            ) from None


def _parse_audacity_label(text: str, file_id: str) -> RttmSegment:
    fields = [strip_quotes(field) for field in text.rstrip().split("\t")]
    if len(fields) not in (2, 3):  # an unnamed label has two
        raise ValueError(f"the field count is {len(fields)}")
    start = parse_seconds(fields[0])
    end = parse_seconds(fields[1])
    if end < start:
        raise ValueError(f"the end {end:g} precedes the start {start:g}")
    name = normalize_name(fields[2]) if len(fields) == 3 else ""
    return RttmSegment(file=file_id, start=start, end=end, speaker=name or None)


def _check_new_names(
    path: Path, numbered_segments: Iterable[tuple[int, RttmSegment]], enrolled_names: Collection[str]
) -> None:
    spellings = {_fold_name(name): (name, "in the library") for name in enrolled_names}
    for line_number, segment in numbered_segments:
        name = segment.speaker
        if name is None or name in enrolled_names:
            continue
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise SettingsError(f"{path}, line {line_number}: the name {name!r} contains a control character")
        spelling, location = spellings.setdefault(_fold_name(name), (name, f"on line {line_number}"))
        if spelling != name:
            raise SettingsError(
                f"{path}, line {line_number}: {name!r} differs only in case or spacing from {spelling!r} {location};"
                " use one spelling for one speaker, or distinct names for two"
            )


def _fold_name(name: str) -> str:
    return _collapse_whitespace(name).casefold()


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _format_timestamp(seconds: float) -> str:
    total_minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{milliseconds / 1000:06.3f}"
