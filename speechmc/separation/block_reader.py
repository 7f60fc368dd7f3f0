"""Reading recordings again after the first pass, and enhancing them with the masks that it stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.batcher import Batcher, get_block_layout, get_block_size
from speechmc.batching.blocks import Block, Recording, RecordingFailed, Tag, split_into_blocks
from speechmc.batching.postprocessing import restore_format
from speechmc.batching.preprocessing import PreprocessedBatch, preprocess_batch, preprocess_windows
from speechmc.batching.transfers import collate_tensors
from speechmc.diarization.diarizer import Diarization
from speechmc.diarization.labeling import SpeakerLabels
from speechmc.dsp import stft
from speechmc.dsp.bands import apply_mask
from speechmc.dsp.steps import SUBSTEPS_PER_STEP
from speechmc.errors import AudioError

Output = TypeVar("Output")

_MASK_LEVELS = 255  # a stored mask is its square root in one byte: 22 MB per hour and channel


@dataclass(frozen=True, eq=False)
class SeparationInput(Generic[Tag]):
    """A recording after the first pass and diarization. It is hashed by identity."""

    recording: Recording[Tag]
    duration_seconds: float
    stream_key: int  # identifies its random streams
    masks: Sequence[Tensor]  # one for each block, from `quantize_masks`
    diarization: Diarization
    labels: SpeakerLabels

    @property
    def has_distinct_channels(self) -> bool:
        """False if the first pass found the same signal in all channels of every block."""
        return any(len(mask) > 1 for mask in self.masks)


class MaskedBlock(NamedTuple, Generic[Tag]):
    """A block that was read again, with its stored mask."""

    source: SeparationInput[Tag]
    block: Block
    mask: Tensor  # (channel, frame, band)

    @property
    def first_substep(self) -> int:
        return self.block.first_step * SUBSTEPS_PER_STEP


class EnhancedBatch(NamedTuple):
    """A batch of blocks before and after their masks are applied."""

    noisy: PreprocessedBatch
    enhanced: PreprocessedBatch  # with one row for each block


class BlockReader(NamedTuple):
    """Splits recordings into the same blocks as the first pass, and maps a function over batches of them."""

    batcher: Batcher
    block_seconds: float

    def map_blocks(
        self, function: Callable[[list[MaskedBlock[Tag]]], Sequence[Output]], inputs: Sequence[SeparationInput[Tag]]
    ) -> Iterator[tuple[MaskedBlock[Tag], Output] | RecordingFailed[Tag]]:
        """Yield each block of `inputs` in order with its output from `function`, or the failure of its recording."""
        pending = {item.recording: (item, iter(item.masks)) for item in inputs}
        for group in self.batcher.group_blocks(split_into_blocks(list(pending), self.block_seconds)):
            items: list[MaskedBlock[Tag] | RecordingFailed[Tag]] = []
            for block in group:
                if block.recording not in pending:
                    continue
                source, masks = pending[block.recording]
                items.append(_attach_mask(source, block, next(masks, None)))
                if isinstance(items[-1], RecordingFailed):
                    del pending[block.recording]

            outputs = self.batcher.map_batches(
                function,
                [item for item in items if isinstance(item, MaskedBlock)],
                lambda item: get_block_size(item.block),
                lambda item: get_block_layout(item.block),
            )
            remaining_outputs = iter(outputs)
            for item in items:
                yield (item, next(remaining_outputs)) if isinstance(item, MaskedBlock) else item

    def map_readable_blocks(
        self, function: Callable[[list[MaskedBlock[Tag]]], Sequence[Output]], inputs: Sequence[SeparationInput[Tag]]
    ) -> Iterator[tuple[MaskedBlock[Tag], Output]]:
        """As `map_blocks`, without the failures. The final pass over `inputs` reports those."""
        return (item for item in self.map_blocks(function, inputs) if not isinstance(item, RecordingFailed))


def quantize_masks(masks: Tensor, batch: PreprocessedBatch) -> list[Tensor]:
    """Convert `masks` (row, frame, band) to one uint8 mask (channel, frame, band) for each block of `batch`.

    If every block has one row, the channel axis has length one.
    """
    quantized = (masks.sqrt() * _MASK_LEVELS).round_().to(torch.uint8)
    by_block = quantized[:, None] if len(quantized) == len(batch.lengths) else quantized[batch.row_index]
    frame_counts = [length // stft.HOP + stft.OVERLAP for length in batch.resampled_lengths]
    return [mask[:, :frame_count] for mask, frame_count in zip(by_block.unbind(), frame_counts)]


def apply_stored_masks(blocks: Sequence[MaskedBlock[Tag]], device: torch.device) -> EnhancedBatch:
    """Enhance `blocks`, which share a sample rate and a channel count, on `device`."""
    noisy = preprocess_windows([item.block.window for item in blocks], device)
    channel_count = noisy.row_index.shape[1]
    frame_count = -(-noisy.audio.shape[1] // stft.HOP) + 1
    quantized = collate_tensors([item.mask.expand(channel_count, -1, -1) for item in blocks], device, 1)
    mask = (noisy.gather_rows(quantized) / _MASK_LEVELS).square_()
    mask = F.pad(mask, (0, 0, 0, frame_count - mask.shape[1]))
    speech = restore_format(noisy, apply_mask(noisy.audio, mask)[:, None], denoise_high_band=True)[:, 0]
    return EnhancedBatch(noisy, preprocess_batch(speech, noisy.sample_rate, noisy.lengths, split_channels=False))


def _attach_mask(
    source: SeparationInput[Tag], block: Block | RecordingFailed[Tag], mask: Tensor | None
) -> MaskedBlock[Tag] | RecordingFailed[Tag]:
    if isinstance(block, RecordingFailed):
        return block
    if mask is None:
        return RecordingFailed(source.recording, AudioError("the file changed while it was being read"))
    return MaskedBlock(source, block, mask)
