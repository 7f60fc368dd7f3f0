"""The first pass: splitting recordings into blocks, processing those in batches, and regrouping them by recording."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from speechmc.audio.stream import INVALID_SAMPLES_MESSAGE, MAX_AMPLITUDE, Window
from speechmc.batching.batcher import Batcher, CrossFader, get_block_layout, get_block_size
from speechmc.batching.blocks import Block, OutputChunk, Recording, RecordingFailed, Tag, split_into_blocks
from speechmc.batching.transfers import defer_downloads
from speechmc.diarization.sampler import get_speaker_capacity
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.engine.block_processor import BatchOptions, BatchOutput, BlockProcessor
from speechmc.engine.synthesis import extract_masks, synthesize_tracks
from speechmc.engine.tracing import BlockTrace, compute_diagnostics, extract_traces
from speechmc.errors import AudioError
from speechmc.results import Diagnostic
from speechmc.speakers.prior import MAX_SPEAKER_COUNT
from speechmc.speakers.scores import ScoreFormat


class AudioOutput(Enum):
    """The form in which the first pass returns the enhanced audio."""

    NONE = auto()
    WAVEFORM = auto()  # as `OutputChunk` events
    MASK = auto()  # in `RecordingAnalysis.masks`


class BlockSummary(NamedTuple):
    """The sampler's diagnostics for one block."""

    speech_seconds: float
    monitored: tuple[str, ...]
    rhat_and_ess: list[float]  # the R-hat of each monitored quantity, then the effective sample size of each
    trace: BlockTrace | None
    block: Block


class BlockOutput(NamedTuple):
    """One block's part of a `BatchOutput`."""

    peak: float  # of the input samples
    stream_key: int  # of the first channel
    packed_scores: Tensor  # (step, column), without the step that the next block repeats
    score_format: ScoreFormat
    summary: BlockSummary
    audio: Tensor | None  # tracks or a mask, according to `AudioOutput`


class RecordingAnalysis(NamedTuple, Generic[Tag]):
    """The result of the first pass for one recording."""

    recording: Recording[Tag]
    duration_seconds: float
    speech_seconds: float
    stream_key: int  # of the first block; identifies the random streams of the later stages
    packed_scores: Tensor  # (step, column)
    score_format: ScoreFormat
    masks: list[Tensor]  # one for each block, with `AudioOutput.MASK`
    rhat: float | None  # the largest over the monitored quantities; the median of that over the blocks with speech
    diagnostics: dict[str, Diagnostic]  # of the block with the most speech
    trace: BlockTrace | None  # of that same block
    main_block: Block  # that block


FirstPassEvent = OutputChunk[Tag] | RecordingAnalysis[Tag] | RecordingFailed[Tag]


class RecordingAccumulator(Generic[Tag]):
    """Collects the block outputs of one recording. It keeps the draws of one block only, to bound its memory."""

    def __init__(self, recording: Recording[Tag], first_block: BlockOutput) -> None:
        self._recording = recording
        self._score_format = first_block.score_format
        self._stream_key = first_block.stream_key
        self._main_block = first_block.summary
        self._speech_seconds = 0.0
        self._scores = first_block.packed_scores  # (capacity, column), of which `_step_count` rows are in use
        self._step_count = 0
        self._rhats: list[float] = []
        self.masks: list[Tensor] = []

    def add_block(self, block: BlockOutput) -> None:
        """Append the scores and diagnostics of the next `block`."""
        summary = block.summary
        self._append_scores(block.packed_scores)
        self._speech_seconds += summary.speech_seconds
        if summary.monitored and summary.speech_seconds > STEP_SECONDS:
            self._rhats.append(max(summary.rhat_and_ess[: len(summary.monitored)]))
        if summary.speech_seconds > self._main_block.speech_seconds:
            self._main_block = summary

    def make_analysis(self, last_window: Window) -> RecordingAnalysis[Tag]:
        """Return the analysis of the recording that ends with `last_window`."""
        _, monitored, rhat_and_ess, trace, main_block = self._main_block
        diagnostics = map(Diagnostic, rhat_and_ess, rhat_and_ess[len(monitored) :])
        return RecordingAnalysis(
            recording=self._recording,
            duration_seconds=(last_window.start + last_window.samples.shape[1]) / last_window.sample_rate,
            speech_seconds=self._speech_seconds,
            packed_scores=self._scores[: self._step_count],
            stream_key=self._stream_key,
            score_format=self._score_format,
            masks=self.masks,
            rhat=statistics.median(self._rhats) if self._rhats else None,
            diagnostics=dict(zip(monitored, diagnostics)),
            trace=trace,
            main_block=main_block,
        )

    def _append_scores(self, scores: Tensor) -> None:
        """Copy `scores` into a buffer that doubles when it is full. A recording of one block needs no copy.

        A list of views would keep a small tensor of every batch alive, which fragments the heap.
        """
        start = self._step_count
        self._step_count += len(scores)
        if scores is self._scores:
            return
        if self._step_count > len(self._scores):
            buffer = scores.new_empty(2 * self._step_count, scores.shape[1])
            buffer[:start] = self._scores[:start]
            self._scores = buffer
        self._scores[start : self._step_count] = scores


@dataclass(frozen=True)
class FirstPass:
    """Runs a `BlockProcessor` over recordings of any length, sample rate and number, in bounded memory."""

    processor: BlockProcessor
    batcher: Batcher
    audio_output: AudioOutput = AudioOutput.NONE
    draw_count: int = 0  # posterior draws of the clean waveform, with `AudioOutput.WAVEFORM`
    trace: bool = False

    def process_recordings(self, recordings: Iterable[Recording[Tag]]) -> Iterator[list[FirstPassEvent[Tag]]]:
        """Yield the events of each group of blocks that is batched together, in the order of `recordings`.

        A recording's events are its output chunks, if any, and then its analysis or its failure.
        """
        cross_fader = CrossFader()
        accumulator: RecordingAccumulator[Tag] | None = None
        failed_recording: Recording[Tag] | None = None
        for group in self.batcher.group_blocks(split_into_blocks(recordings, self.processor.settings.block_seconds)):
            events: list[FirstPassEvent[Tag]] = []
            for block, output in zip(group, self._process_group(group)):
                recording = block.recording
                if recording is failed_recording:
                    continue
                if isinstance(output, AudioError):
                    events.append(RecordingFailed(recording, output))
                    accumulator = None
                    failed_recording = recording
                    continue

                assert isinstance(block, Block)
                window = block.window
                accumulator = accumulator or RecordingAccumulator(recording, output)
                accumulator.add_block(output)
                if output.audio is not None and self.audio_output is AudioOutput.MASK:
                    accumulator.masks.append(output.audio)
                elif output.audio is not None:
                    events.append(OutputChunk(recording, cross_fader(window, output.audio), window.sample_rate))
                if window.is_last:
                    events.append(accumulator.make_analysis(window))
                    accumulator = None
            yield events

    def _process_group(self, group: list[Block | RecordingFailed[Tag]]) -> list[BlockOutput | AudioError]:
        """Return the output of each item of `group`, or the error that invalidates its recording."""
        blocks = [item for item in group if isinstance(item, Block)]
        with defer_downloads():  # of the tracks, which `_process_blocks` only slices
            outputs = iter(
                self.batcher.map_batches(
                    self._process_blocks, blocks, get_block_size, get_block_layout, pad_batches=True
                )
            )
        results: list[BlockOutput | AudioError] = []
        for item in group:
            if isinstance(item, Block):
                output = next(outputs)
                results.append(output if output.peak <= MAX_AMPLITUDE else AudioError(INVALID_SAMPLES_MESSAGE))
            else:
                results.append(item.error)
        return results

    def _process_blocks(self, blocks: list[Block]) -> list[BlockOutput]:
        """Process one batch, and split its output by block with a single read of scalars from the device."""
        enhance = self.audio_output is not AudioOutput.NONE
        output = self.processor.process_batch(blocks, BatchOptions(enhance, self.draw_count, _may_need_turns(blocks)))
        speech_seconds = output.scores.speech_fraction.sum(1) * STEP_SECONDS
        first_rows = output.batch.row_index[:, 0]
        diagnostics = compute_diagnostics(output.sampler_output)[first_rows]
        stream_keys = output.batch.stream_keys[first_rows].double()  # exact, unlike float32
        scalars = torch.column_stack([output.batch.peak, stream_keys, speech_seconds, diagnostics]).tolist()
        packed_scores = output.scores.pack_columns().unbind()
        audio = self._make_audio(blocks, output)
        traces = extract_traces(blocks, output, enhance=enhance) if self.trace else [None] * len(blocks)

        block_outputs = []
        monitored = output.sampler_output.monitored
        for index, (peak, stream_key, block_speech_seconds, *rhat_and_ess) in enumerate(scalars):
            summary = BlockSummary(block_speech_seconds, monitored, rhat_and_ess, traces[index], blocks[index])
            scores = packed_scores[index][: blocks[index].step_count]
            block_outputs.append(BlockOutput(peak, int(stream_key), scores, output.score_format, summary, audio[index]))
        return block_outputs

    def _make_audio(self, blocks: list[Block], output: BatchOutput) -> list[Tensor] | list[None]:
        match self.audio_output:
            case AudioOutput.WAVEFORM:
                return synthesize_tracks(blocks, output, self.processor.settings, self.draw_count)
            case AudioOutput.MASK:
                return extract_masks(output)
            case AudioOutput.NONE:
                return [None] * len(blocks)


def _may_need_turns(blocks: list[Block]) -> bool:
    """Return whether any of `blocks` belongs to a recording that is long enough to have several speakers."""
    windows = [block.window for block in blocks]
    if max([window.start + window.end_overlap for window in windows]) > 0:
        return True
    max_seconds = max([window.samples.shape[1] for window in windows]) / windows[0].sample_rate
    min_speakers = max([block.recording.prior.min_speakers for block in blocks])
    return get_speaker_capacity(max_seconds, min_speakers, MAX_SPEAKER_COUNT) > 1
