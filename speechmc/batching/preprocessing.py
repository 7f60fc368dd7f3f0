"""Conversion of recordings to the input of inference: mono, 16 kHz and unit mean power."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.audio.stream import MAX_AMPLITUDE, Chunk, Window, check_peak
from speechmc.batching.transfers import collate_tensors, make_length_mask, move_to_device
from speechmc.dsp import stft
from speechmc.dsp.resample import get_resampled_length, resample
from speechmc.inference.acceleration import get_padded_size
from speechmc.inference.streams import compute_stream_keys

_MIN_ENVELOPE_CORRELATION = 0.85  # above this, two channels carry the same source, even from distant microphones
_SILENT_POWER_RATIO = 1e-6  # relative to the strongest channel; at or below this, a channel counts as silent
_ENVELOPE_SECONDS = 0.032


class PreprocessedBatch(NamedTuple):
    """A batch of blocks. Each group of channels that carry the same source is downmixed to one *row*."""

    original: Tensor  # (block, channel, sample), zero-padded
    sample_rate: int
    lengths: list[int]  # of each block, without padding
    peak: Tensor  # (block,): of the input; a block over `MAX_AMPLITUDE` is replaced by silence
    audio: Tensor  # (row, sample): 16 kHz, unit mean power, followed by at least two hops of zeros
    scale: Tensor  # (row, 1): the factor that restores the original level
    row_index: Tensor  # (block, channel): the row that contains each channel
    block_index: Tensor  # (row,)
    stream_keys: Tensor  # (row,): identifies the random stream of each row by its content

    @property
    def is_native_format(self) -> bool:
        """Whether the input is already 16 kHz mono."""
        return self.sample_rate == stft.RATE and self.original.shape[1] == 1

    @property
    def resampled_lengths(self) -> list[int]:
        """The unpadded length of each block at 16 kHz."""
        return [get_resampled_length(length, self.sample_rate, stft.RATE) for length in self.lengths]

    def get_row_lengths(self) -> list[int]:
        """Return the unpadded length of each row of `audio`."""
        lengths = self.resampled_lengths
        if len(self.audio) == len(lengths):
            return lengths
        return [lengths[index] for index in self.block_index.tolist()]

    def gather_rows(self, values: Tensor) -> Tensor:
        """Rearrange `values` (block, channel, ...) as (row, ...). Of channels that share a row, the first is used."""
        if values.shape[1] == 1:
            return values[:, 0]
        rows = torch.arange(len(self.audio), device=values.device)
        is_member = self.row_index[self.block_index] == rows[:, None]  # (row, channel)
        return values[self.block_index, is_member.int().argmax(1)]


class _Downmix(NamedTuple):
    audio: Tensor  # (row, sample)
    row_index: Tensor  # (block, channel)
    block_index: Tensor  # (row,)


def preprocess_windows(
    windows: Sequence[Window], device: torch.device, *, bucket_length: bool = False
) -> PreprocessedBatch:
    """Collate and preprocess `windows`, which share a sample rate and a channel count, on `device`.

    With `bucket_length`, they are padded beyond the longest one, to `get_padded_size`.
    """
    original = collate_tensors([window.samples for window in windows], device)
    length = max(1, original.shape[2])
    padding = (get_padded_size(length) if bucket_length else length) - original.shape[2]
    if padding:
        original = F.pad(original, (0, padding))
    lengths = [window.samples.shape[1] for window in windows]
    return preprocess_batch(original, windows[0].sample_rate, lengths)


def preprocess_batch(
    original: Tensor, sample_rate: int, lengths: list[int], *, split_channels: bool = True
) -> PreprocessedBatch:
    """Downmix, resample and normalize a batch.

    Args:
        original: Zero-padded audio (block, channel, sample).
        sample_rate: Of `original`, in Hz.
        lengths: The unpadded length of each block.
        split_channels: Give channels with different sources their own rows. Otherwise each block is one row.
    """
    peak = original.abs().amax((1, 2))
    original = original.where(peak[:, None, None] <= MAX_AMPLITUDE, 0)
    peak_scale = peak.nan_to_num(1).clamp(1e-30, MAX_AMPLITUDE)  # dividing by this first keeps squares in range
    downmix = _downmix_channels(original / peak_scale[:, None, None], sample_rate, split_channels=split_channels)

    audio = resample(downmix.audio, sample_rate, stft.RATE)
    if sample_rate != stft.RATE:  # the resampling filter rings into the padding
        resampled_lengths = [get_resampled_length(length, sample_rate, stft.RATE) for length in lengths]
        row_lengths = move_to_device(torch.tensor(resampled_lengths), original.device)[downmix.block_index]
        audio = audio * make_length_mask(row_lengths, audio.shape[1])
    audio, rms = normalize_level(audio)
    return PreprocessedBatch(
        original=original,
        sample_rate=sample_rate,
        lengths=lengths,
        peak=peak,
        audio=audio,
        scale=rms * peak_scale[downmix.block_index, None],
        row_index=downmix.row_index,
        block_index=downmix.block_index,
        stream_keys=compute_stream_keys(audio),
    )


def normalize_level(audio: Tensor) -> tuple[Tensor, Tensor]:
    """Scale `audio` (row, sample) to unit mean power over its nonzero samples, and pad it for the STFT.

    Returns:
        The audio in the format of `PreprocessedBatch.audio`, and its original RMS (row, 1).
    """
    nonzero_count = torch.count_nonzero(audio, 1)[:, None].clamp_min(1)
    norm = torch.linalg.vector_norm(audio, dim=1, keepdim=True)
    rms = (norm * nonzero_count.rsqrt()).clamp_min(1e-15)
    padding = max(2 * stft.HOP, 2 * stft.WINDOW - audio.shape[1])
    return F.pad(audio / rms, (0, padding)), rms


def convert_to_mono(chunk: Chunk, device: torch.device | None = None) -> Tensor:
    """Return `chunk` as a 16 kHz waveform (sample,) at its original level, on `device` if one is given."""
    samples = chunk.samples if device is None else chunk.samples.to(device)
    if samples.numel():
        check_peak(float(samples.abs().max()))
    downmix = _downmix_channels(samples[None], chunk.sample_rate, split_channels=False)
    return resample(downmix.audio[0], chunk.sample_rate, stft.RATE)


def _downmix_channels(audio: Tensor, sample_rate: int, *, split_channels: bool) -> _Downmix:
    """Average each group of channels of `audio` (block, channel, sample), correcting any inverted polarity."""
    block_count, channel_count, _ = audio.shape
    block_range = torch.arange(block_count, device=audio.device)
    if channel_count == 1:
        return _Downmix(audio[:, 0], block_range[:, None], block_range)
    gram = audio @ audio.mT  # (block, channel, channel)
    power = gram.diagonal(0, 1, 2)
    if split_channels:
        is_similar = _find_similar_channels(audio, power, sample_rate)
    else:
        is_similar = torch.ones_like(gram, dtype=torch.bool)
    # A channel's group is identified by the strongest channel that is similar to it.
    reference_channel = torch.where(is_similar, power[:, None], -1).argmax(2)  # (block, channel)
    reference_product = gram.gather(2, reference_channel[..., None])[..., 0]
    polarity = torch.where(reference_product < 0, -1.0, 1.0)
    group_ids, row_index = (block_range[:, None] * channel_count + reference_channel).unique(return_inverse=True)
    block_index = group_ids // channel_count
    row_count = len(group_ids)
    is_member = row_index[block_index] == torch.arange(row_count, device=audio.device)[:, None]  # (row, channel)
    weights = is_member * polarity[block_index] / is_member.sum(1, keepdim=True)
    row_channels = audio if row_count == block_count else audio[block_index]
    return _Downmix((weights[:, None] @ row_channels)[:, 0], row_index, block_index)


def _find_similar_channels(audio: Tensor, power: Tensor, sample_rate: int) -> Tensor:
    """Return a mask (block, channel, channel) of the pairs with the same source. A silent channel matches all."""
    frame_length = round(_ENVELOPE_SECONDS * sample_rate)
    frames = F.pad(audio, (0, -audio.shape[2] % frame_length)).unflatten(2, (-1, frame_length))
    envelope = torch.linalg.vector_norm(frames, dim=3)  # (block, channel, frame)
    nonsilent_mask = envelope.amax(1, keepdim=True) > 0
    mean = envelope.sum(2, keepdim=True) / nonsilent_mask.sum(2, keepdim=True).clamp_min(1)
    standardized = F.normalize((envelope - mean) * nonsilent_mask, dim=2, eps=1e-20)
    is_correlated = standardized @ standardized.mT > _MIN_ENVELOPE_CORRELATION
    is_silent = power <= _SILENT_POWER_RATIO * power.amax(1, keepdim=True)
    is_same_channel = torch.eye(power.shape[1], device=power.device).bool()
    return is_correlated | is_silent[..., None] | is_same_channel
