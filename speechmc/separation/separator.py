"""The second pass of `separate`: a track holds the enhanced audio where one speaks, and the filter's where two do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.batcher import Batcher, CrossFader
from speechmc.batching.blocks import OutputChunk, RecordingCompleted, RecordingFailed, Tag
from speechmc.batching.postprocessing import limit_peaks, restore_format
from speechmc.batching.preprocessing import PreprocessedBatch, normalize_level
from speechmc.batching.transfers import collate_tensors, move_to_device
from speechmc.diarization.binarization import apply_min_durations, extract_segments
from speechmc.diarization.labeling import make_turn
from speechmc.dsp import stft
from speechmc.dsp.steps import SUBSTEP_SAMPLES, SUBSTEP_SECONDS
from speechmc.inference.streams import RowRandomness
from speechmc.library import Library, Speaker
from speechmc.particles.protocol import FilterFactory
from speechmc.results import Excerpt, Separation, Turn
from speechmc.separation.block_reader import BlockReader, MaskedBlock, SeparationInput, apply_stored_masks
from speechmc.separation.plan import SeparationPlan
from speechmc.separation.planning import SeparationPlanner
from speechmc.separation.routing import Mixture, apply_direct_gain, compute_routing, interpolate_gain

_ACTIVITY_THRESHOLD = 0.02  # a separated source is active where it has this fraction of the block's mean power
_REFERENCE_TRACK_COUNT = 2  # takes the memory of the first pass; with more tracks, batches are smaller


class _FilteredMixture(NamedTuple):
    sources: Tensor  # (2, sample), at the level of the mixture
    history: dict[str, Tensor]  # each (frame, ...); empty unless tracing


class _FilterTrace(NamedTuple):
    history: dict[str, NDArray[Any]]
    excerpt: Excerpt


class _SeparatedBlock(NamedTuple):
    tracks: Tensor  # (speaker + 1, channel, sample), with the residual last
    source_activity: NDArray[np.bool_] | None  # (2, substep): of the filter's outputs, if it ran on the batch
    trace: _FilterTrace | None  # of the block's first mixture


@dataclass(frozen=True, kw_only=True)
class Separator:
    """Plans the tracks of diarized recordings, and synthesizes them block by block."""

    library: Library
    reader: BlockReader
    make_filter: FilterFactory
    filter_batcher: Batcher
    seed: int
    trace: bool = False  # keep the filter's history in the first overlap of each recording

    def separate_recordings(
        self, inputs: Sequence[SeparationInput[Tag]]
    ) -> Iterator[OutputChunk[Tag] | RecordingCompleted[Tag, Separation] | RecordingFailed[Tag]]:
        """Yield the output chunks of each of `inputs` in order, followed by its result or its failure."""
        plans = SeparationPlanner(self.library, self.reader).plan_recordings(inputs)
        track_count = max([_REFERENCE_TRACK_COUNT, *(len(plan.speakers) for plan in plans.values())])
        reader = self.reader._replace(batcher=self.reader.batcher.scale_memory(track_count / _REFERENCE_TRACK_COUNT))

        cross_fader = CrossFader()
        accumulator: _SeparationAccumulator | None = None
        for item in reader.map_blocks(partial(self._separate_blocks, plans), inputs):
            if isinstance(item, RecordingFailed):
                accumulator = None
                yield item
                continue
            block, output = item
            recording, window = block.block
            accumulator = accumulator or _SeparationAccumulator(plans[block.source])
            accumulator.add_block(block.first_substep, output)
            yield OutputChunk(recording, cross_fader(window, output.tracks), window.sample_rate)
            if window.is_last:
                yield RecordingCompleted(recording, accumulator.make_separation(block.source))
                accumulator = None

    def _separate_blocks(
        self, plans: Mapping[SeparationInput[Tag], SeparationPlan], blocks: list[MaskedBlock[Tag]]
    ) -> list[_SeparatedBlock]:
        """Separate one batch of blocks."""
        block_plans = [plans[block.source] for block in blocks]
        noisy, enhanced = apply_stored_masks(blocks, self.reader.batcher.device)
        routing = compute_routing(block_plans, [block.first_substep for block in blocks], enhanced)
        tracks = apply_direct_gain(routing, enhanced)

        activity: Sequence[NDArray[np.bool_] | None] = [None] * len(blocks)
        traces: dict[int, _FilterTrace] = {}
        if routing.mixtures:
            filter_mixtures = partial(self._filter_mixtures, blocks, block_plans)
            filtered = self.filter_batcher.map_batches(
                filter_mixtures, routing.mixtures, lambda item: len(item.audio), pad_batches=True
            )
            sources = _scatter_sources(routing.mixtures, filtered, enhanced)
            filter_gain = interpolate_gain(routing.filter_gain, enhanced)
            tracks += (filter_gain[:, :, :, None] * restore_format(enhanced, sources)[:, None]).sum(2)
            source_power = F.avg_pool1d(sources.square(), SUBSTEP_SAMPLES, ceil_mode=True)
            activity = list((source_power > _ACTIVITY_THRESHOLD).cpu().numpy())
            if self.trace:
                traces = _extract_traces(blocks, block_plans, routing.mixtures, filtered, enhanced.scale)

        tracks = limit_peaks(tracks, noisy.peak, noisy.sample_rate)
        residual = noisy.original - tracks.sum(1)
        tracks = move_to_device(torch.cat([tracks, residual[:, None]], 1), blocks[0].block.window.samples.device)
        outputs = []
        for index, (block_tracks, plan, length) in enumerate(zip(tracks.unbind(), block_plans, noisy.lengths)):
            if len(plan.speakers) + 1 < len(block_tracks):
                block_tracks = torch.cat([block_tracks[: len(plan.speakers)], block_tracks[-1:]])
            outputs.append(_SeparatedBlock(block_tracks[..., :length], activity[index], traces.get(index)))
        return outputs

    def _filter_mixtures(
        self, blocks: list[MaskedBlock[Tag]], plans: Sequence[SeparationPlan], mixtures: list[Mixture]
    ) -> list[_FilteredMixture]:
        """Run the filter on one batch of `mixtures`, given their `blocks` and the `plans` of those."""
        device = self.filter_batcher.device
        pairs = [[plans[item.block_index].filter_speakers[track] for track in item.pair] for item in mixtures]
        library, speaker_indices = self._index_speakers(pairs)
        audio, level = normalize_level(collate_tensors([mixture.audio for mixture in mixtures], device))
        speakers = torch.tensor(speaker_indices, device=device)
        keys = [_compute_stream_key(blocks[mixture.block_index], mixture) for mixture in mixtures]
        randomness = RowRandomness(self.seed, torch.tensor(keys, dtype=torch.int32, device=device))
        separated = self.make_filter(library, device).separate(audio, speakers, randomness)

        history = separated.history if self.trace else {}
        outputs = []
        for index, (sources, mixture) in enumerate(zip(separated.sources * level[:, None], mixtures)):
            length = len(mixture.audio)
            frames = {name: values[index, : length // stft.HOP + 1] for name, values in history.items()}
            outputs.append(_FilteredMixture(sources[:, :length], frames))
        return outputs

    def _index_speakers(self, pairs: list[list[Speaker]]) -> tuple[Library, list[list[int]]]:
        """Return a library that has all speakers of `pairs`, and their indices in it.

        That is the user's library where possible, because it caches the filter that is built for it.
        """
        library = self.library
        indices = {id(library[name]): index for index, name in enumerate(library.names)}
        distinct_speakers = {id(speaker): speaker for pair in pairs for speaker in pair}
        if not distinct_speakers.keys() <= indices.keys():
            library = Library({str(index): speaker for index, speaker in enumerate(distinct_speakers.values())})
            indices = {key: index for index, key in enumerate(distinct_speakers)}
        return library, [[indices[id(speaker)] for speaker in pair] for pair in pairs]


class _SeparationAccumulator:
    """Collects the source activity and the first filter trace of one recording."""

    def __init__(self, plan: SeparationPlan) -> None:
        self._plan = plan
        self._activity = np.zeros_like(plan.speech_activity)
        self._trace: _FilterTrace | None = None

    def add_block(self, first_substep: int, block: _SeparatedBlock) -> None:
        if block.trace and (self._trace is None or block.trace.excerpt.start < self._trace.excerpt.start):
            self._trace = block.trace
        if self._plan.is_fully_overlapped and block.source_activity is not None:
            activity = self._activity[:, first_substep : first_substep + block.source_activity.shape[1]]
            activity |= block.source_activity[:, : activity.shape[1]]

    def make_separation(self, source: SeparationInput[Tag]) -> Separation:
        plan = self._plan
        is_diarized = source.recording.turns is None and not plan.is_fully_overlapped
        has_same_speakers = plan.speakers == source.labels.speakers
        return Separation(
            speakers=plan.speakers,
            turns=self._derive_turns(source.duration_seconds) if plan.is_fully_overlapped else plan.turns,
            history=self._trace.history if self._trace else None,
            excerpt=self._trace.excerpt if self._trace else None,
            conversation=source.labels.conversation if is_diarized and has_same_speakers else None,
        )

    def _derive_turns(self, duration_seconds: float) -> list[Turn]:
        """Return the intervals in which each separated source is active."""
        activity = apply_min_durations(torch.from_numpy(self._activity)[None].float())
        segments = extract_segments(activity, activity, torch.tensor([activity.shape[2]]))[0]
        speakers = self._plan.speakers
        probabilities = self._plan.pair_probabilities
        return [
            make_turn(segment, speakers[segment.cluster], probabilities[segment.cluster], duration_seconds)
            for segment in segments
        ]


def _compute_stream_key(block: MaskedBlock[Tag], mixture: Mixture) -> int:
    """Return an int32 that differs between recordings, and between the mixtures of one."""
    return block.source.stream_key ^ (block.first_substep + mixture.start)


def _scatter_sources(mixtures: list[Mixture], filtered: list[_FilteredMixture], batch: PreprocessedBatch) -> Tensor:
    """Return (block, 2, sample): the sources of each mixture at its position in `batch.audio`, and zeros elsewhere."""
    sources = batch.audio.new_zeros(len(batch.audio), 2, batch.audio.shape[1])
    for mixture, output in zip(mixtures, filtered):
        start = mixture.start * SUBSTEP_SAMPLES
        sources[mixture.block_index, :, start : start + len(mixture.audio)] = output.sources
    return sources


def _extract_traces(
    blocks: list[MaskedBlock[Tag]],
    plans: list[SeparationPlan],
    mixtures: list[Mixture],
    filtered: list[_FilteredMixture],
    scale: Tensor,
) -> dict[int, _FilterTrace]:
    """Copy the first mixture of each block to the host, with its sources, at their level `scale` (block, 1)."""
    traces = {}
    for mixture, output in zip(mixtures, filtered):
        index = mixture.block_index
        if index in traces:
            continue
        names = [plans[index].speakers[track] for track in mixture.pair]
        excerpt = Excerpt(
            start=(blocks[index].first_substep + mixture.start) * SUBSTEP_SECONDS,
            noisy=(mixture.audio * scale[index]).cpu().numpy(),
            tracks=dict(zip(names, (output.sources * scale[index]).cpu().numpy())),
        )
        history = {name: values.cpu().numpy().copy() for name, values in output.history.items()}
        traces[index] = _FilterTrace(history, excerpt)
    return traces
