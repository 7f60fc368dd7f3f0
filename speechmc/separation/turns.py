"""Speaker turns that the user supplies instead of a diarization."""

import math
from collections.abc import Iterable
from numbers import Real
from os import PathLike
from typing import Any

from speechmc.errors import SettingsError
from speechmc.files import normalize_name
from speechmc.results import Turn
from speechmc.speakers.prior import MAX_SPEAKER_COUNT

_TIME_DECIMALS = 3  # label files have milliseconds; rounding makes start + duration equal the end of another format


def normalize_turns(turns: Iterable[Any]) -> list[Turn]:
    """Validate `turns`, and return them in a form that does not depend on their order or on how they are split.

    Turns of one speaker that touch or overlap are merged, empty ones are dropped, and every probability is one.

    Args:
        turns: Each a `Turn`, or a tuple of a start and an end in seconds and a speaker name.

    Raises:
        SettingsError: If a turn is malformed, or there are more than `MAX_SPEAKER_COUNT` speakers.
    """
    if isinstance(turns, str | PathLike):
        raise SettingsError(f"turns must be a list of turns, got {turns!r}; read a file with speechmc.read_turns")
    merged: list[Turn] = []
    last_indices: dict[str, int] = {}  # by speaker: the index in `merged` of the latest turn
    for turn in sorted(map(_parse_turn, turns)):
        index = last_indices.get(turn.speaker)
        if index is not None and turn.start <= merged[index].end:
            merged[index] = merged[index]._replace(end=max(turn.end, merged[index].end))
        elif turn.start < turn.end:
            last_indices[turn.speaker] = len(merged)
            merged.append(turn)
    if len(last_indices) > MAX_SPEAKER_COUNT:
        raise SettingsError(f"the turns have {len(last_indices)} speakers, and the limit is {MAX_SPEAKER_COUNT}")
    return sorted(merged)


def clip_turns(turns: Iterable[Turn], duration_seconds: float) -> list[Turn]:
    """Return the parts of `turns` before `duration_seconds`."""
    return [turn._replace(end=min(turn.end, duration_seconds)) for turn in turns if turn.start < duration_seconds]


def _parse_turn(turn: Any) -> Turn:
    match turn:
        case (Real(), Real(), str() as speaker, *_) if 0 <= turn[0] <= turn[1] < math.inf and speaker.strip():
            start, end = (round(float(seconds), _TIME_DECIMALS) for seconds in turn[:2])
            return Turn(start, end, normalize_name(speaker))
    raise SettingsError(f"a turn must be (start, end, speaker) with 0 <= start <= end and a name, got {turn!r}")
