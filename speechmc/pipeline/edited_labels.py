"""Turning a file of labels that the user has edited into the turns of `separate`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from os import PathLike
from pathlib import Path

from speechmc.errors import SettingsError
from speechmc.files import normalize_name
from speechmc.pipeline.inputs import Input, match_file_ids
from speechmc.pipeline.labels import read_labels
from speechmc.results import Turn
from speechmc.separation.turns import normalize_turns

_MAX_LISTED_NAMES = 3  # in a message


def read_turns(path: str | PathLike[str], file_id: str | None = None) -> list[Turn]:
    """Read one recording's turns from RTTM or Audacity labels, for the `turns` argument of `separate`.

    Args:
        path: The label file.
        file_id: The recording, as the second field of RTTM names it. Required if the file has several.
    """
    label_path = Path(path)
    turns_by_id = _read_turns_by_id(label_path, file_id or label_path.stem, ())
    if file_id is None and len(turns_by_id) == 1:
        return next(iter(turns_by_id.values()))
    if file_id is None or normalize_name(file_id) not in turns_by_id:
        raise SettingsError(f"file_id must name a recording of {path} ({_list_names(turns_by_id)}), got {file_id!r}")
    return turns_by_id[normalize_name(file_id)]


def read_input_turns(
    path: Path, inputs: Sequence[Input], enrolled_names: Collection[str], on_warning: Callable[[str], None]
) -> dict[str, list[Turn]]:
    """Return the turns of each labelled input, by its name.

    Args:
        path: RTTM, or the Audacity labels of the only input or of the input with the same stem.
        inputs: At least one must have labels.
        enrolled_names: The speakers of the library.
        on_warning: Receives a message if some inputs have no labels, and if some labels have no input.
    """
    turns_by_id = _read_turns_by_id(path, inputs[0].name if len(inputs) == 1 else path.stem, enrolled_names)
    file_ids = match_file_ids(inputs, turns_by_id)
    if not file_ids:
        input_names = _list_names([item.name for item in inputs])
        raise SettingsError(f"{path} has labels of {_list_names(turns_by_id)}, and none of {input_names}")
    if unlabelled_names := [item.name for item in inputs if item.name not in file_ids]:
        on_warning(f"{path}: warning: inputs without labels are diarized: {_list_names(unlabelled_names)}")
    if unused_ids := sorted(turns_by_id.keys() - file_ids.values()):
        on_warning(f"{path}: warning: no input matches the labels of {_list_names(unused_ids)}")
    return {name: turns_by_id[file_id] for name, file_id in file_ids.items()}


def _read_turns_by_id(path: Path, default_id: str, enrolled_names: Collection[str]) -> dict[str, list[Turn]]:
    segments_by_id: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for segment in read_labels(path, default_id, enrolled_names, require_names=True):
        if segment.speaker and segment.start < segment.end:
            segments_by_id[normalize_name(segment.file)].append((segment.start, segment.end, segment.speaker))
    if not segments_by_id:
        raise SettingsError(f"{path} has only point labels; a turn needs a start and a later end")
    turns_by_id = {}
    for file_id, segments in segments_by_id.items():
        try:
            turns_by_id[file_id] = normalize_turns(segments)
        except SettingsError as error:
            raise SettingsError(f"{path}, recording {file_id}: {error}") from None
    return turns_by_id


def _list_names(names: Collection[str]) -> str:
    listing = ", ".join(list(names)[:_MAX_LISTED_NAMES])
    return f"{listing} and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else listing
