"""Imports of optional test dependencies."""

import importlib

import pytest


def import_torchaudio():
    """Return torchaudio, or skip the calling module. A build for another CUDA version raises `OSError` on import."""
    try:
        return importlib.import_module("torchaudio")
    except (ImportError, OSError) as error:
        pytest.skip(f"torchaudio cannot be imported: {error}", allow_module_level=True)
