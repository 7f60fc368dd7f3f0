"""Batching the blocks of many recordings by length, and cross-fading their outputs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from speechmc.audio.stream import Window
from speechmc.batching.blocks import Block, RecordingFailed
from speechmc.batching.device import get_batch_samples
from speechmc.batching.precision import use_inference_precision
from speechmc.dsp.stft import RATE
from speechmc.errors import SetupError
from speechmc.inference.acceleration import Accelerator, get_padded_size, round_down_to_bucket, use_accelerator
from speechmc.inference.memory import is_out_of_memory

_BATCHES_PER_GROUP = 2  # blocks are sorted by length within a group of this many batches
_MAX_PADDING_FRACTION = 0.25  # of the longest item in a batch
_SMALL_BATCH_SAMPLES = 2**18  # up to this size, dispatch dominates the cost of a batch, so padding is not limited
_ITEM_OVERHEAD_SAMPLES = 4000  # added to the size of every item
_ORIGINAL_SAMPLES_PER_UNIT = 8  # this many samples of the original take the memory of one preprocessed sample

ItemT = TypeVar("ItemT")
OutputT = TypeVar("OutputT")


def get_block_size(block: Block) -> int:
    """Return the memory cost of `block`, in samples of 16 kHz mono audio."""
    channel_count, length = block.window.samples.shape
    resampled_length = length * RATE // block.window.sample_rate
    return resampled_length + channel_count * length // _ORIGINAL_SAMPLES_PER_UNIT


def get_block_layout(block: Block) -> Hashable:
    """Return the sample rate, channel count and device, which all blocks of a batch must share."""
    return block.window.sample_rate, block.window.samples.shape[0], block.window.samples.device


class Batcher:
    """Forms batches that fit in device memory. After an out-of-memory error, that batch and later ones are halved.

    Args:
        device: Where the batches are processed.
        memory_factor: The memory use per sample, relative to the default sampler's.
        accelerator: Runs the steps of every batch. By default they run eagerly.
    """

    def __init__(self, device: torch.device, memory_factor: float = 1, accelerator: Accelerator | None = None) -> None:
        self.device = device
        self.accelerator = accelerator or Accelerator(device, compile=False, cuda_graph=False)
        self.capacity_samples = round(get_batch_samples(device) / memory_factor)  # the capacity of a batch

    def scale_memory(self, memory_factor: float, accelerator: Accelerator | None = None) -> "Batcher":
        """Return a batcher for work that takes `memory_factor` times the memory, with `accelerator` if given."""
        current_factor = get_batch_samples(self.device) / self.capacity_samples
        return Batcher(self.device, current_factor * memory_factor, accelerator or self.accelerator)

    def group_blocks(
        self, blocks: Iterable[Block | RecordingFailed[Any]]
    ) -> Iterator[list[Block | RecordingFailed[Any]]]:
        """Yield consecutive groups of `blocks`, each of which is buffered and sorted by length as a whole."""
        group: list[Block | RecordingFailed[Any]] = []
        group_samples = 0
        for block in blocks:
            group.append(block)
            group_samples += _ITEM_OVERHEAD_SAMPLES
            if type(block) is Block:
                group_samples += get_block_size(block)
            if group_samples >= _BATCHES_PER_GROUP * self.capacity_samples:
                yield group
                group = []
                group_samples = 0
        if group:
            yield group

    def map_batches(
        self,
        process_batch: Callable[[list[ItemT]], Sequence[OutputT]],
        items: Sequence[ItemT],
        get_size: Callable[[ItemT], int],
        get_key: Callable[[ItemT], Hashable] = lambda item: None,
        *,
        pad_batches: bool = False,
    ) -> list[OutputT]:
        """Process `items` in batches of similar size, and return the outputs in the order of `items`.

        Args:
            process_batch: Returns one output per item. It is called again with fewer items if it runs out of memory.
            items: The inputs.
            get_size: Returns the memory cost of an item, in samples of 16 kHz mono audio.
            get_key: Only items with equal keys share a batch.
            pad_batches: Repeat the last item of a batch up to `get_padded_size`, and discard those outputs.
        """
        sizes = [get_size(item) + _ITEM_OVERHEAD_SAMPLES for item in items]
        queues: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index in sorted(range(len(items)), key=sizes.__getitem__, reverse=True):
            queues[get_key(items[index])].append(index)
        outputs: dict[int, OutputT] = {}
        for queue in queues.values():
            while queue:
                indices = self._select_batch(queue, sizes)
                try:
                    with use_inference_precision(self.device), use_accelerator(self.accelerator):
                        batch = [items[index] for index in indices]
                        if pad_batches:
                            batch += batch[-1:] * (get_padded_size(len(batch)) - len(batch))
                        outputs.update(zip(indices, process_batch(batch)[: len(indices)], strict=True))
                    del queue[: len(indices)]
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    self._reduce_memory_use(len(indices), sizes[indices[0]])
        return [outputs[index] for index in range(len(items))]

    def _reduce_memory_use(self, item_count: int, item_size: int) -> None:
        """Prepare to retry a batch that ran out of memory: halve it, or run a single item without graphs."""
        had_graphs = self.accelerator.release_memory()
        if item_count > 1:
            self.capacity_samples = item_count // 2 * item_size
        elif had_graphs:
            self.accelerator.disable("a single block and the buffers of its steps exhaust the GPU memory")
        else:
            raise SetupError(
                "a single block exhausts the GPU memory; lower sampler.chains or filter.particles"
            ) from None

    def _select_batch(self, queue: list[int], sizes: Sequence[int]) -> list[int]:
        """Return the prefix of `queue`, item indices by decreasing size, that forms the next batch."""
        max_size = sizes[queue[0]]
        max_count = max(1, self.capacity_samples // max_size)
        if self.accelerator.is_enabled:  # so that padding cannot exceed the capacity
            max_count = round_down_to_bucket(max_count)
        candidates = queue[:max_count]
        small_batch_count = _SMALL_BATCH_SAMPLES // max_size
        min_size = max_size * (1 - _MAX_PADDING_FRACTION)
        similar_indices = [index for index in candidates[small_batch_count:] if sizes[index] >= min_size]
        return candidates[:small_batch_count] + similar_indices


@lru_cache(maxsize=8)
def _get_fade_out(length: int, device: torch.device) -> Tensor:
    """Return a squared-cosine ramp (length,) from 1 to 0."""
    positions = torch.arange(length, dtype=torch.float32, device=device) + 0.5
    return (torch.pi / 2 * positions / length).cos().square()


def cross_fade(previous_tail: Tensor, audio: Tensor) -> Tensor:
    """Return `audio` (..., sample) with its start faded in from `previous_tail` (..., overlap)."""
    overlap = previous_tail.shape[-1]
    faded = audio[..., :overlap].lerp(previous_tail, _get_fade_out(overlap, audio.device))
    return torch.cat([faded, audio[..., overlap:]], -1)


class CrossFader:
    """Cross-fades the outputs of the consecutive blocks of one recording."""

    def __init__(self) -> None:
        self._tail = torch.empty(0)

    def __call__(self, window: Window, tracks: Tensor) -> Tensor:
        """Return the final samples of `tracks` (..., sample), the output for `window`, and buffer its end overlap."""
        if window.start_overlap:
            tracks = cross_fade(self._tail, tracks)
        if window.end_overlap:
            self._tail = tracks[..., -window.end_overlap :]
            tracks = tracks[..., : -window.end_overlap]
        return tracks
