"""The contract between the engine and a particle filter."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from speechmc.inference.randomness import Randomness
from speechmc.library import Library


class Separated(NamedTuple):
    """The output of a filter for a batch of two-speaker mixtures."""

    sources: Tensor  # (batch, 2, sample), in the order of `speakers`
    log_evidence: Tensor  # (batch,)
    history: Mapping[str, Tensor]  # each (batch, frame, ...); docs/separation.md lists the built-in filters' keys


class LazyHistory(Mapping[str, Tensor]):
    """A history that computes an entry when it is read, so that unread entries cost no time and no copy."""

    def __init__(self, **getters: Callable[[], Tensor]) -> None:
        self._getters = getters

    def __getitem__(self, name: str) -> Tensor:
        return self._getters[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._getters)

    def __len__(self) -> int:
        return len(self._getters)


class Filter(Protocol):
    """Separates mixtures of two known speakers."""

    def separate(self, audio: Tensor, speakers: Tensor, randomness: Randomness) -> Separated:
        """Split each mixture into its two sources.

        Args:
            audio: (batch, sample): mono at 16 kHz with mean power one, padded with zeros.
            speakers: (batch, 2): indices into the library that the filter was built with.
            randomness: The source of every random number. The first axis of a draw must be the batch axis.
        """


FilterFactory = Callable[[Library, torch.device], Filter]
