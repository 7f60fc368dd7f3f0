"""A short, denoised sample of each unknown speaker, by which the user can recognize and name them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.api import enhance
from speechmc.audio.stream import Chunk
from speechmc.config.settings import Settings
from speechmc.errors import AudioError
from speechmc.pipeline.output_directory import LABEL_DIRECTORY, STATE_DIRECTORY
from speechmc.results import Turn, compute_talk_time

MAX_SAMPLE_SECONDS = 5.0
_MIN_SAMPLE_SECONDS = 3.0  # a shorter sample is extended by another interval
_MIN_INTERVAL_SECONDS = 0.2  # about a syllable
_GUARD_SECONDS = 0.3  # kept from other speakers' turns where possible, since a boundary may be off by a step
_MIN_MONOLOGUE_SECONDS = 15.0  # a single speaker's recording with less speech is its own sample
_FADE_SECONDS = 0.02
_SAMPLE_STEM_PATTERN = re.compile(r".+\.guest-\d+(-\d+)?")


class Interval(NamedTuple):
    """A part of a recording, in seconds."""

    start: float
    end: float


def needs_samples(turns: list[Turn]) -> bool:
    """Return whether a recording with `turns` has several speakers, or one who speaks for long."""
    talk_time = compute_talk_time(turns)
    return len(talk_time) > 1 or sum(talk_time.values()) >= _MIN_MONOLOGUE_SECONDS


def is_guest_sample(path: Path) -> bool:
    """Return whether `path` has the name and the location of a sample in some output directory."""
    return bool(_SAMPLE_STEM_PATTERN.fullmatch(path.stem)) and any(
        parent.name == LABEL_DIRECTORY and (parent.parent / STATE_DIRECTORY).is_dir() for parent in path.parents
    )


def select_sample_intervals(turns: Sequence[Turn], speaker: str) -> list[Interval]:
    """Return, in order, the longest and most probable intervals in which only `speaker` speaks; there may be none."""
    candidates = _find_solo_speech(turns, speaker, _GUARD_SECONDS) or _find_solo_speech(turns, speaker, 0.0)
    candidates.sort(key=lambda turn: turn.probability * min(turn.end - turn.start, MAX_SAMPLE_SECONDS), reverse=True)
    intervals = []
    total_seconds = 0.0
    for start, end, *_ in candidates:
        if total_seconds >= _MIN_SAMPLE_SECONDS:
            break
        seconds = min(end - start, MAX_SAMPLE_SECONDS - total_seconds)
        intervals.append(Interval((start + end - seconds) / 2, (start + end + seconds) / 2))
        total_seconds += seconds
    return sorted(intervals)


def extract_samples(chunks: Iterable[Chunk], intervals: Mapping[str, Sequence[Interval]]) -> dict[str, Chunk]:
    """Cut each speaker's `intervals` from the `chunks` of a recording, denoise them, and join them with fades.

    The denoiser runs on the CPU, because the caller is a writer thread and the device is busy with later inputs.
    """
    all_intervals = [interval for speaker_intervals in intervals.values() for interval in speaker_intervals]
    clips, sample_rate = _read_intervals(chunks, all_intervals)
    results = iter(enhance(clips, sample_rate, count=1, settings=Settings(device="cpu")))
    return {
        speaker: Chunk(
            torch.cat([_fade_edges(next(results).audio, sample_rate) for _ in speaker_intervals], 1), sample_rate
        )
        for speaker, speaker_intervals in intervals.items()
    }


def _find_solo_speech(turns: Sequence[Turn], speaker: str, guard_seconds: float) -> list[Turn]:
    """Return the parts of the turns of `speaker` that are `guard_seconds` away from all others. `turns` are sorted."""
    blocked = [(turn.start - guard_seconds, turn.end + guard_seconds) for turn in turns if turn.speaker != speaker]
    parts = []
    index = 0
    blocked_until = 0.0
    for turn in turns:
        if turn.speaker != speaker:
            continue
        while index < len(blocked) and blocked[index][0] < turn.end:
            parts.append(turn._replace(start=max(turn.start, blocked_until), end=blocked[index][0]))
            blocked_until = max(blocked_until, blocked[index][1])
            index += 1
        parts.append(turn._replace(start=max(turn.start, blocked_until)))
    return [part for part in parts if part.end - part.start >= _MIN_INTERVAL_SECONDS]


def _read_intervals(chunks: Iterable[Chunk], intervals: Sequence[Interval]) -> tuple[list[Tensor], int]:
    """Return the audio (channel, sample) of each of `intervals`, and its rate. Decoding stops after the last one."""
    parts: list[list[Tensor]] = [[] for _ in intervals]
    last_end = max(interval.end for interval in intervals)
    offset = 0
    for samples, sample_rate in chunks:
        for interval, interval_parts in zip(intervals, parts):
            start, end = (max(0, round(seconds * sample_rate) - offset) for seconds in interval)
            if start < min(end, samples.shape[1]):
                interval_parts.append(samples[:, start:end])
        offset += samples.shape[1]
        if offset >= last_end * sample_rate:
            break
    if not all(parts):
        raise AudioError("the file changed while it was being read")
    return [torch.cat(interval_parts, 1) for interval_parts in parts], sample_rate


def _fade_edges(audio: Tensor, sample_rate: int) -> Tensor:
    ramp = (torch.arange(audio.shape[1]) / (_FADE_SECONDS * sample_rate)).clamp_max(1)
    return audio * ramp * ramp.flip(0)
