"""Fitting the models that speakers lack, from their stored speech."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.errors import SetupError
from speechmc.inference.memory import is_out_of_memory
from speechmc.library.speaker import Arrays, Speaker

_BATCH_SIZE = 8  # speakers


class ModelSpec(NamedTuple):
    """A type of speaker model. The key identifies its layout and settings, and must change when either does."""

    key: str
    fit: Callable[[list[Tensor]], list[Arrays]]  # takes each speaker's speech (sample,) at 16 kHz, on the device


def fit_missing_models(speakers: Sequence[Speaker], specs: Sequence[ModelSpec], device: torch.device) -> None:
    """Fit, on `device`, every model in `specs` that one of `speakers` does not have yet."""
    unfitted = [speaker for speaker in speakers if any(spec.key not in speaker.models for spec in specs)]
    with report_out_of_memory("fitting the speaker models", device):
        for start in range(0, len(unfitted), _BATCH_SIZE):
            _fit_batch(unfitted[start : start + _BATCH_SIZE], specs, device)


@contextmanager
def report_out_of_memory(action: str, device: torch.device) -> Iterator[None]:
    """Raise a failed allocation in the block as a one-line `SetupError` that names `action` and `device`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "free some, or set device=cpu" if device.type == "cuda" else "free some, and run this again"
        raise SetupError(f"{action} on {device} ran out of memory; {remedy}") from error


def _fit_batch(speakers: Sequence[Speaker], specs: Sequence[ModelSpec], device: torch.device) -> None:
    """Fit one batch of `speakers`, decoding their speech once for all `specs`."""
    waveforms = [torch.from_numpy(speaker.speech()).to(device) for speaker in speakers]
    for key, fit in specs:
        indices = [index for index, speaker in enumerate(speakers) if key not in speaker.models]
        if not indices:
            continue
        models = fit([waveforms[index] for index in indices])
        for index, arrays in zip(indices, models, strict=True):
            speakers[index].models[key] = arrays
