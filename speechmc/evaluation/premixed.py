"""Trials from a corpus that is already mixed, such as VoiceBank-DEMAND or LibriMix, or recorded, such as meetings."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from speechmc.batching.transfers import collate_tensors
from speechmc.config.evaluation import Data
from speechmc.dsp.stft import RATE
from speechmc.errors import AudioError, SettingsError
from speechmc.evaluation.corpus import Clip, check_readable, read_mono
from speechmc.evaluation.trials import Condition, MixedBatch, Trial
from speechmc.files import normalize_name
from speechmc.pipeline.enrollment import group_segments_by_input
from speechmc.pipeline.inputs import find_inputs, strip_suffix
from speechmc.pipeline.processes import ProcessGroup
from speechmc.pipeline.rttm import read_rttm
from speechmc.results import Turn

_PREMIXED_CONDITION = Condition(noise="given", snr_db=math.inf, ratio_db=None, channel="none")
_MAX_LENGTH_MISMATCH_SECONDS = 0.1  # a codec may lengthen one file of a pair by this much


class PremixedDataset:
    """A `TrialSet` of one trial per file of `data.noisy`, whole, with the references that share its name."""

    example_index = 0

    def __init__(self, data: Data) -> None:
        self.root = Path(data.noisy or "").expanduser().resolve()
        if not self.root.is_dir():
            raise SettingsError(f"data.noisy: {self.root} is not a directory")
        inputs = find_inputs([self.root])
        input_names = [item.name for item in inputs]
        reference_directories = [data.clean] if data.clean else data.sources
        references = [_find_references(input_names, directory) for directory in reference_directories]
        # For each trial: the mixture, and then its references.
        self.files: list[tuple[Path, ...]] = list(zip([item.path for item in inputs], *references))
        self.turns: list[list[Turn]] = [[] for _ in inputs]
        if data.rttm:
            segments_by_input = group_segments_by_input(inputs, read_rttm(Path(data.rttm).expanduser()))
            self.turns = [
                [Turn(segment.start, segment.end, segment.speaker or "<NA>") for segment in segments]
                for segments in segments_by_input
            ]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> Trial:
        clip = Clip(self.files[number][0], speaker="", enrolled=False)
        return Trial(number=number, scene=number, clips=(clip,), condition=_PREMIXED_CONDITION)

    def check_files(self, processes: ProcessGroup) -> None:
        """See `TrialSet.check_files`. A reference whose length differs from its mixture's is unusable too."""
        check_readable(_read_aligned_files, self.files, processes)

    def mix_trials(self, trials: Sequence[Trial], device: torch.device) -> MixedBatch:
        """Read the mixtures and the references of `trials` into a batch on `device`."""
        with ThreadPoolExecutor() as executor:
            trial_signals = list(executor.map(_read_aligned_files, [self.files[trial.number] for trial in trials]))
        padded = collate_tensors(trial_signals, device)  # (trial, 1 + source, sample)
        return MixedBatch(
            audio=padded[:, 0],
            sources=padded[:, 1:],
            lengths=[signals.shape[1] for signals in trial_signals],
            turns=[self.turns[trial.number] for trial in trials],
        )


def _find_references(input_names: Sequence[str], directory: str) -> list[Path]:
    """Return the file in `directory` that has each of `input_names`, with any suffix."""
    candidates = find_inputs([Path(directory).expanduser()])
    paths_by_stem = {normalize_name(strip_suffix(item.name)): item.path for item in candidates}
    references = []
    for name in input_names:
        stem = normalize_name(strip_suffix(name))
        if stem not in paths_by_stem:
            raise SettingsError(f"{directory} has no reference for {name} of data.noisy")
        references.append(paths_by_stem[stem])
    return references


def _read_aligned_files(files: Sequence[Path]) -> Tensor:
    """Return (file, sample), trimmed to the shortest of `files`."""
    waveforms = [read_mono(file) for file in files]
    min_length = min(map(len, waveforms))
    mismatch = max(map(len, waveforms)) - min_length
    if mismatch > _MAX_LENGTH_MISMATCH_SECONDS * RATE:
        raise AudioError(f"{files[0]} and its reference differ in length by {mismatch / RATE:.2f} s")
    return torch.stack([waveform[:min_length] for waveform in waveforms])
