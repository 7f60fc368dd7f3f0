"""Deriving safe, unique file names from user-supplied text."""

import re
import unicodedata
from collections.abc import Callable

_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[. ]|[. ]$')
_WINDOWS_DEVICE_NAMES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 200  # leaves room for a number and a suffix within the common limit of 255


def sanitize_file_name(text: str) -> str:
    """Return `text` as a single, non-hidden path component that every common file system accepts."""
    encoded = _UNSAFE_CHARACTERS.sub("_", text).encode()
    stem = encoded[:_MAX_STEM_BYTES].decode(errors="ignore")
    if not stem or _WINDOWS_DEVICE_NAMES.match(stem):
        return "_" + stem
    return stem


class NameAllocator:
    """Allocates names that stay distinct on file systems that ignore case and Unicode normalization."""

    def __init__(self) -> None:
        self._allocated: set[str] = set()

    def allocate_name(self, stem: str, suffix: str, is_available: Callable[[str], bool]) -> str:
        """Reserve and return the first free name among `stem` + `suffix`, `stem`-2 + `suffix`, and so on.

        A name is free if it has not been allocated and `is_available` accepts it.
        """
        name = stem + suffix
        number = 1
        while _fold_name(name) in self._allocated or not is_available(name):
            number += 1
            name = f"{stem}-{number}{suffix}"
        self._allocated.add(_fold_name(name))
        return name


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
