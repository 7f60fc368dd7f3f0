"""Resolving the `encoder` setting: an ONNX file, the name of a Hugging Face Hub model, or a callable."""

import hashlib
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from speechmc.errors import SettingsError, SetupError
from speechmc.files import hash_file
from speechmc.library import Library
from speechmc.speakers.encoder import Encoder, validate_encoder
from speechmc.speakers.onnx_encoder import MISSING_EXTRA_MESSAGE, OnnxModel, describe_error

ENCODER_KEY_PREFIX = "encoder-1-"
_KEY_DIGEST_LENGTH = 16  # hexadecimal digits; libraries store these keys
_EXTERNAL_DATA_SUFFIXES = (".data", "_data")  # torch.onnx and Optimum write the weights to such a second file


class HubModel(NamedTuple):
    """An ONNX file in its authors' Hub repository, pinned to a commit."""

    repository: str
    file: str
    revision: str


HUB_MODELS = {
    "wespeaker": HubModel(
        repository="Wespeaker/wespeaker-voxceleb-resnet34-LM",
        file="voxceleb_resnet34_LM.onnx",
        revision="f0c48c298fd835726c27956a5d617bad7115627e",
    )
}


def get_enrolled_encoder_name(library: Library) -> str | None:
    """Return the `HUB_MODELS` name of the encoder that `library` was enrolled with, or `file`. No path is stored."""
    for key in sorted(library.get_model_keys()):
        if key.startswith(ENCODER_KEY_PREFIX):
            return key.removeprefix(ENCODER_KEY_PREFIX).split("-")[0]
    return None


def fingerprint_encoder(setting: Any) -> str | None:
    """Return a string that changes whenever the weights that `setting`, a value of `Settings.encoder`, selects do.

    Returns:
        The name of a Hub model, whose revision is pinned, or a SHA-256 digest of an ONNX file and its external
        weights. None if there is no encoder, and for a callable, which has no stable identity.

    Raises:
        SettingsError: If `setting` is none of these.
    """
    if setting is None or setting == "none" or callable(setting):
        return None
    if isinstance(setting, str) and setting in HUB_MODELS:
        return setting
    path = _resolve_model_path(setting)
    digest = hash_file(path)
    for suffix in _EXTERNAL_DATA_SUFFIXES:
        data_path = path.with_name(path.name + suffix)
        if data_path.is_file():
            digest = hashlib.sha256((digest + hash_file(data_path)).encode()).hexdigest()
    return digest


def open_encoder(setting: Any, library: Library, device: torch.device) -> Encoder | None:
    """Return the encoder that `setting` selects, if any.

    Args:
        setting: The value of `Settings.encoder`.
        library: If `setting` is None, the Hub model that this library was enrolled with is used.
        device: Where an ONNX model runs, if onnxruntime supports that device.
    """
    if setting is None:
        enrolled_name = get_enrolled_encoder_name(library)
        if enrolled_name not in HUB_MODELS:
            return None
        setting = enrolled_name
    if callable(setting):
        return Encoder(setting, None)
    fingerprint = fingerprint_encoder(setting)
    if fingerprint is None:
        return None
    if fingerprint in HUB_MODELS:
        return _load_onnx_encoder(_download_model(HUB_MODELS[fingerprint]), ENCODER_KEY_PREFIX + fingerprint, device)
    key = f"{ENCODER_KEY_PREFIX}file-{fingerprint[:_KEY_DIGEST_LENGTH]}"
    return _load_onnx_encoder(_resolve_model_path(setting), key, device)


def _resolve_model_path(setting: Any) -> Path:
    path = Path(setting).expanduser() if isinstance(setting, str | PathLike) else None
    if path is None or not path.is_file():
        raise SettingsError(f"encoder must be an ONNX file, {', '.join(HUB_MODELS)} or none; there is no {setting}")
    return path.resolve()


@lru_cache(maxsize=4)
def _download_model(model: HubModel) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise SetupError(MISSING_EXTRA_MESSAGE) from error
    try:
        return Path(hf_hub_download(model.repository, model.file, revision=model.revision))
    except Exception as error:  # the client propagates the errors of its HTTP library, which varies by version
        # After a refused request, the client reports a cache miss, whose cause is the HTTP error.
        cause = describe_error(error.__cause__ or error)
        raise SetupError(
            f"cannot download {model.file} from {model.repository} ({cause}); set encoder=FILE.onnx or encoder=none"
        ) from error


@lru_cache(maxsize=2)
def _load_onnx_encoder(path: Path, key: str, device: torch.device) -> Encoder:
    """Load and validate the model at `path`. `key` holds its fingerprint, so a changed file is reloaded."""
    encoder = Encoder(OnnxModel(path, device), key)
    try:
        validate_encoder(encoder, str(path))
    except torch.OutOfMemoryError as error:
        raise SetupError(f"there is not enough memory to run {path}: {error}") from error
    return encoder
