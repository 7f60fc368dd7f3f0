"""The noise of each trial, gathered on the device from a pool that is transferred there once."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from speechmc.audio.find import find_audio_files
from speechmc.dsp.stft import RATE
from speechmc.errors import AudioError, SettingsError
from speechmc.evaluation.corpus import Clip, read_loudest_segment, read_mono

MAX_BABBLE_CLIPS = 128
_SYNTHETIC_SAMPLES = 2**21  # of white noise, and of pink noise
# A trial sums two segments of synthetic noise, so that no two trials get the same.
_SEGMENT_COUNTS = {"white": 2, "pink": 2, "babble": 6, "recorded": 1, "none": 2}
_PINK_CUTOFF_HZ = 20  # pink noise has no power below this
_MAX_RECORDED_SECONDS = 1800  # kept in memory, over all files
_MIN_SECONDS_PER_FILE = 4  # read from each file even if that exceeds the total
_SILENCE_BLOCK_SAMPLES = RATE // 4  # blocks of digital silence of this length are removed from recorded noise


class NoiseSegment(NamedTuple):
    """A read position in one of the pool's signals, which is looped. All fields count samples."""

    loop_start: int  # in the pool
    loop_length: int
    offset: int  # from `loop_start`


class NoisePool:
    """A pool of noise signals, concatenated in one tensor.

    Args:
        kinds: The values of the `noises` setting.
        directory: The recordings of the kind "recorded".
        clips: The utterances of the kind "babble".
        clip_samples: The maximum length of each utterance.
        seed: Of the synthetic noise.
    """

    def __init__(
        self, kinds: Sequence[str], directory: str | None, clips: Sequence[Clip], clip_samples: int, seed: int
    ) -> None:
        babble_clips = clips[:MAX_BABBLE_CLIPS]
        white_noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(_SYNTHETIC_SAMPLES, np.float32))
        signals = {"white": [white_noise]}
        if "pink" in kinds:
            signals["pink"] = [_make_pink_noise(white_noise)]
        if "babble" in kinds:
            signals["babble"] = [read_loudest_segment(clip.path, clip_samples) for clip in babble_clips]
        if "recorded" in kinds and directory:
            path = Path(directory).expanduser()
            recordings = read_recordings(path, "data.noise_folder", _MAX_RECORDED_SECONDS)
            signals["recorded"] = [_remove_silent_blocks(recording) for recording in recordings]

        self._loops: dict[str, list[tuple[int, int]]] = {kind: [] for kind in signals}  # (start, length)
        start = 0
        for kind, waveforms in signals.items():
            for waveform in waveforms:
                self._loops[kind].append((start, len(waveform)))
                start += len(waveform)
        self._host_pool = torch.cat([waveform for waveforms in signals.values() for waveform in waveforms])
        self._device_pools: dict[torch.device, Tensor] = {}
        self._babble_speakers = [clip.speaker for clip in babble_clips]

    def sample_segments(
        self, kind: str, random: Generator, length: int, target_speakers: set[str]
    ) -> list[NoiseSegment]:
        """Draw the segments whose sum is the noise of one trial.

        Args:
            kind: The kind of noise. "none" gets white noise, which its infinite SNR scales to zero.
            random: Draws the signals and the offsets.
            length: The trial's length in samples. A signal of more than twice this length does not wrap around.
            target_speakers: The speakers of the trial. Babble excludes them, unless that leaves no clip.
        """
        loops = self._loops.get(kind, self._loops["white"])
        if kind == "babble":
            other_loops = [loop for loop, name in zip(loops, self._babble_speakers) if name not in target_speakers]
            if other_loops:
                loops = other_loops
        segments = []
        for loop_fraction, offset_fraction in random.random((_SEGMENT_COUNTS[kind], 2)).tolist():
            loop_start, loop_length = loops[int(loop_fraction * len(loops))]
            offset_range = loop_length - length if loop_length > 2 * length else loop_length
            segments.append(NoiseSegment(loop_start, loop_length, int(offset_fraction * offset_range)))
        return segments

    def gather_segments(
        self, trial_segments: Sequence[list[NoiseSegment]], length: int, device: torch.device
    ) -> Tensor:
        """Return (trial, length) on `device`: the sum of each trial's segments."""
        if device not in self._device_pools:
            self._device_pools[device] = self._host_pool.to(device)
        pool = self._device_pools[device]
        noise = pool.new_zeros(len(trial_segments), length)
        time = torch.arange(length, device=device)
        for index in range(max(map(len, trial_segments))):
            table = [(row, *segments[index]) for row, segments in enumerate(trial_segments) if index < len(segments)]
            rows, loop_start, loop_length, offset = torch.tensor(table, device=device).T[..., None]  # each (trial, 1)
            noise.index_add_(0, rows[:, 0], pool[loop_start + (offset + time) % loop_length])
        return noise


def read_recordings(directory: Path, setting_name: str, max_seconds: int) -> list[Tensor]:
    """Read the start of each audio file in `directory` as (sample,). A silent file raises an `AudioError`.

    Args:
        directory: Searched for audio files.
        setting_name: The setting that gave `directory`, for error messages.
        max_seconds: The total duration, which is divided equally among the files.
    """
    files = find_audio_files(directory)
    if not files:
        raise SettingsError(f"{setting_name}: there are no audio files in {directory}")
    samples_per_file = max(_MIN_SECONDS_PER_FILE, max_seconds // len(files)) * RATE
    recordings = []
    for file in files:
        recording = read_mono(file)[:samples_per_file]
        if not any(map(_is_nonsilent, recording.split(_SILENCE_BLOCK_SAMPLES))):
            raise AudioError(f"the recording {file} is silent")
        recordings.append(recording)
    return recordings


def _remove_silent_blocks(recording: Tensor) -> Tensor:
    return torch.cat([block for block in recording.split(_SILENCE_BLOCK_SAMPLES) if _is_nonsilent(block)])


def _is_nonsilent(block: Tensor) -> bool:
    return bool(block.max() > block.min())


def _make_pink_noise(white_noise: Tensor) -> Tensor:
    frequencies = torch.fft.rfftfreq(len(white_noise), 1 / RATE)
    gain = torch.where(frequencies >= _PINK_CUTOFF_HZ, frequencies.rsqrt(), 0)
    return torch.fft.irfft(torch.fft.rfft(white_noise) * gain)
