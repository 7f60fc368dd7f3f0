"""The library file: safetensors with JSON metadata. docs/library.md describes the format."""

import json
import os
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from speechmc.errors import LibraryError
from speechmc.files import write_atomically
from speechmc.library.speaker import Arrays, Speaker

FORMAT_VERSION = 1
_METADATA_KEY = "speechmc"
_OWNER_ONLY_MODE = 0o600
_MAPPED_FILES_ARE_LOCKED = os.name == "nt"  # Windows cannot replace a file while it is memory-mapped


def read_speakers(path: Path) -> dict[str, Speaker]:
    """Load the library file at `path`, and verify the checksum of every model."""
    if not path.is_file():
        raise LibraryError(f"there is no library at {path}; create one with `speechmc enroll`")
    try:
        tensor_file = safe_open(path, "numpy")
        metadata = tensor_file.metadata() or {}
        header = json.loads(metadata[_METADATA_KEY])
        if header["version"] > FORMAT_VERSION:
            raise LibraryError(f"{path} has format version {header['version']}; upgrade speechmc to read it")
        speakers: dict[str, Speaker] = {}
        for index, entry in enumerate(header["speakers"]):
            name = entry["name"]
            if name in speakers:
                raise LibraryError(f"{path} is damaged: it lists the speaker {name!r} twice")
            speakers[name] = _read_speaker(path, tensor_file, index, entry)
        return speakers
    except OSError as error:
        raise LibraryError(f"cannot read the library {path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise LibraryError(f"{path} is damaged, or is not a speechmc library") from error


def _read_speaker(path: Path, tensor_file: safe_open, index: int, entry: dict[str, Any]) -> Speaker:
    """Load speaker number `index`, which the header describes in `entry`."""
    read_flac = partial(tensor_file.get_tensor, f"{index}/speech")
    speaker = Speaker(read_flac=read_flac, length=entry["length"], digests=entry["digests"])
    if _MAPPED_FILES_ARE_LOCKED:
        speaker.read_flac = read_flac().copy().view
    for key, model in entry["models"].items():
        arrays = {name: tensor_file.get_tensor(f"{index}/{key}/{name}") for name in model["arrays"]}
        if _compute_checksum(arrays) != model["crc32"]:
            raise LibraryError(f"{path} is damaged: the model of {entry['name']} fails its checksum")
        speaker.models[key] = arrays
    return speaker


def write_speakers(path: Path, speakers: dict[str, Speaker]) -> None:
    """Atomically replace `path` with a library file of `speakers` that only its owner can read."""
    tensors: Arrays = {}
    entries = []
    for index, (name, speaker) in enumerate(speakers.items()):
        flac_bytes = speaker.read_flac()
        speaker.read_flac = flac_bytes.view  # releases the file that is about to be replaced
        tensors[f"{index}/speech"] = flac_bytes
        models = {}
        for key, arrays in speaker.models.items():
            tensors |= {f"{index}/{key}/{field}": np.ascontiguousarray(array) for field, array in arrays.items()}
            models[key] = {"arrays": list(arrays), "crc32": _compute_checksum(arrays)}
        entries.append({"name": name, "length": speaker.length, "digests": speaker.digests, "models": models})
    header = {"version": FORMAT_VERSION, "speakers": entries}
    try:
        with write_atomically(path, exclusive=True) as temporary_path:
            temporary_path.touch(_OWNER_ONLY_MODE)
            save_file(tensors, temporary_path, {_METADATA_KEY: json.dumps(header)})
            temporary_path.chmod(_OWNER_ONLY_MODE)
    except (OSError, SafetensorError) as error:
        raise LibraryError(f"cannot write the library {path}, which is unchanged: {error}") from error


def _compute_checksum(arrays: Arrays) -> int:
    checksum = 0
    for array in arrays.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
