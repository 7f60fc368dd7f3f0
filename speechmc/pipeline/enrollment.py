"""Collecting enrollment speech from audio files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from speechmc.audio.read import AudioFile
from speechmc.audio.stream import Chunk
from speechmc.engine.enrollment import EnrollmentBuffer
from speechmc.errors import AudioError, SettingsError
from speechmc.files import normalize_name
from speechmc.pipeline.inputs import Input, match_file_ids
from speechmc.pipeline.rttm import RttmSegment


class EnrollmentSource(NamedTuple):
    """An audio file, and a reader of the parts of it to enroll."""

    file: AudioFile
    read_chunks: Callable[[], Iterable[Chunk]]


def make_file_sources(speakers: Mapping[str, Sequence[Path]]) -> dict[str, list[EnrollmentSource]]:
    """Return, by speaker name, a source for the full length of each path in `speakers`."""
    return {
        name: [EnrollmentSource(file, file.read_chunks) for file in map(AudioFile, paths)]
        for name, paths in speakers.items()
    }


def make_segment_sources(inputs: Sequence[Input], segments: Sequence[RttmSegment]) -> dict[str, list[EnrollmentSource]]:
    """Return, by speaker name, sources for that speaker's `segments` of `inputs`, without overlapped speech."""
    sources: defaultdict[str, list[EnrollmentSource]] = defaultdict(list)
    for item, file_segments in zip(inputs, group_segments_by_input(inputs, segments)):
        for speaker in dict.fromkeys(segment.speaker for segment in file_segments):
            if speaker:
                file = AudioFile(item.path)
                read_chunks = partial(_read_exclusive_speech, file, file_segments, speaker)
                sources[speaker].append(EnrollmentSource(file, read_chunks))
    return dict(sources)


def group_segments_by_input(inputs: Sequence[Input], segments: Sequence[RttmSegment]) -> list[list[RttmSegment]]:
    """Return the `segments` of each of `inputs`. A file ID is a relative path or file name; the suffix is optional."""
    segments_by_id: defaultdict[str, list[RttmSegment]] = defaultdict(list)
    for segment in segments:
        segments_by_id[normalize_name(segment.file)].append(segment)

    file_ids = match_file_ids(inputs, segments_by_id)
    for name, _ in inputs:
        if name not in file_ids:
            example_id = next(iter(segments_by_id), None)
            raise SettingsError(f"the labels have no segment of {name}; their file IDs include {example_id!r}")
    return [segments_by_id[file_ids[name]] for name, _ in inputs]


def read_enrollment_sources(
    sources: Iterable[EnrollmentSource],
    device: torch.device,
    on_error: Callable[[str], None],
    on_warning: Callable[[str], None],
) -> EnrollmentBuffer:
    """Read the speech of one speaker into a buffer.

    Args:
        sources: The speaker's recordings.
        device: The device that preprocesses the audio.
        on_error: Receives a message for each file that cannot be read. The remaining files are still read.
        on_warning: Receives each warning of the decoder.
    """
    buffer = EnrollmentBuffer(device)
    for file, read_chunks in sources:
        try:
            buffer.add_recording(read_chunks())
        except AudioError as error:
            on_error(f"{file.path}: {error}")
        for warning in file.warnings:
            on_warning(f"{file.path}: warning: {warning}")
    return buffer


def _read_exclusive_speech(file: AudioFile, segments: Sequence[RttmSegment], speaker: str) -> Iterator[Chunk]:
    """Yield the samples of `file` at which `speaker` is the only active speaker."""
    bounds_seconds = np.array([(segment.start, segment.end) for segment in segments])  # (segment, 2)
    is_target = np.array([segment.speaker == speaker for segment in segments])
    offset = 0
    for samples, sample_rate in file.read_chunks():
        sample_count = samples.shape[1]
        bounds = (bounds_seconds * sample_rate - offset).round().clip(0, sample_count).astype(int)
        is_in_chunk = bounds[:, 0] < bounds[:, 1]
        mask = np.zeros(sample_count, bool)
        for start, end in bounds[is_target & is_in_chunk]:
            mask[start:end] = True
        for start, end in bounds[~is_target & is_in_chunk]:
            mask[start:end] = False
        offset += sample_count
        yield Chunk(samples[:, torch.from_numpy(mask)], sample_rate)
