"""Validating and converting the arguments that the Python functions and `Stream` share."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from speechmc.config.settings import Settings
from speechmc.errors import LibraryError, SettingsError
from speechmc.library import Library

Waveform = Tensor | NDArray[np.floating]

_EMPTY_LIBRARY = Library()  # shared, so that the generic speaker model stays loaded between calls


def validate_library(library: Library | None) -> Library:
    """Return `library`, or for None a shared empty library that must not be modified."""
    if library is None:
        return _EMPTY_LIBRARY
    if not isinstance(library, Library):
        raise LibraryError(f"library must be a Library, got {type(library).__name__}; open a file with Library.load")
    return library


def validate_settings(settings: Settings | None) -> Settings:
    """Return a validated copy of `settings`, or for None the defaults."""
    if settings is None:
        return Settings()
    if not isinstance(settings, Settings):
        raise SettingsError(f"settings must be a Settings, got {type(settings).__name__}; pass Settings(**values)")
    return replace(settings)


def convert_like(reference: Waveform, tracks: Tensor) -> Any:
    """Give `tracks` (track, channel, sample) the type and dtype of `reference`, and no channel axis if it has none."""
    converted: Waveform
    if isinstance(reference, Tensor):
        converted = tracks.to(reference.dtype, copy=True)  # a copy, because inference tensors are immutable
    else:
        converted = tracks.numpy().astype(reference.dtype, copy=False)
    return converted[:, 0] if reference.ndim == 1 else converted
