"""The engine's inputs (recordings and their blocks) and its output events."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from speechmc.audio.stream import Chunk, Window, concatenate_samples, split_into_windows
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.errors import AudioError
from speechmc.results import Turn
from speechmc.speakers.prior import SpeakerPrior

Tag = TypeVar("Tag")
ResultT = TypeVar("ResultT")

_NO_TRACKS = torch.empty(0, 0, 0)
_STEP_TOLERANCE = 1e-3  # a remainder below this fraction of a step does not count as another step


@dataclass(eq=False, slots=True)
class Recording(Generic[Tag]):
    """One input of the engine. Recordings compare and hash by identity."""

    read_chunks: Callable[[], Iterable[Chunk]]  # called once per pass
    prior: SpeakerPrior
    tag: Tag  # opaque to the engine; identifies the recording to the caller
    turns: Sequence[Turn] | None = None  # the user's labels, from which `separate` makes the tracks


@dataclass(slots=True)
class OutputChunk(Generic[Tag]):
    """The next segment of a recording's output, on the device of its input."""

    recording: Recording[Tag]
    tracks: Tensor  # (track, channel, sample)
    sample_rate: int


@dataclass(slots=True)
class RecordingCompleted(Generic[Tag, ResultT]):
    """The last event of a recording that succeeded."""

    recording: Recording[Tag]
    result: ResultT


@dataclass(slots=True)
class RecordingFailed(Generic[Tag]):
    """The last event of a recording that failed. Its earlier output chunks must be discarded."""

    recording: Recording[Tag]
    error: AudioError


class Block(NamedTuple):
    """A window of a recording: the unit of batching."""

    recording: Recording[Any]
    window: Window

    @property
    def first_step(self) -> int:
        """The index of the block's first step in the recording."""
        return round(self.window.start / self.window.sample_rate / STEP_SECONDS)

    @property
    def step_count(self) -> int:
        """The number of steps, at least 1, excluding the overlap with the next block."""
        seconds = (self.window.samples.shape[1] - self.window.end_overlap) / self.window.sample_rate
        return max(1, math.ceil(seconds / STEP_SECONDS - _STEP_TOLERANCE))


def split_into_blocks(
    recordings: Iterable[Recording[Tag]], block_seconds: float
) -> Iterator[Block | RecordingFailed[Tag]]:
    """Split `recordings` into blocks of `block_seconds`, rounded to whole steps.

    Each block overlaps the next by one step, which is the refiner's lookahead.
    """
    hop_seconds = round(block_seconds / STEP_SECONDS) * STEP_SECONDS
    for recording in recordings:
        try:
            for window in split_into_windows(recording.read_chunks(), hop_seconds, STEP_SECONDS):
                yield Block(recording, window)
        except AudioError as error:
            yield RecordingFailed(recording, error)


def collect_results(
    events: Iterable[OutputChunk[Any] | RecordingCompleted[Any, ResultT] | RecordingFailed[Any]],
) -> Iterator[tuple[ResultT, Tensor]]:
    """Yield each recording's result and complete tracks (track, channel, sample), and raise the first failure."""
    segments: list[Tensor] = []
    for event in events:
        match event:
            case OutputChunk():
                segments.append(event.tracks)
            case RecordingCompleted():
                yield event.result, concatenate_samples(segments) if segments else _NO_TRACKS
                segments = []
            case RecordingFailed():
                raise event.error
