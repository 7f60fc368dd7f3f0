"""The trials of a sweep. Each is determined by its number and the seed, in any process and in any batch."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from speechmc.audio.stream import Samples
from speechmc.batching.transfers import collate_tensors, make_length_mask
from speechmc.config.evaluation import CHANNELS, NOISES, Evaluation
from speechmc.dsp.stft import RATE
from speechmc.errors import AudioError, SettingsError
from speechmc.evaluation import channels, conversations
from speechmc.evaluation.corpus import Clip, Corpus, check_readable, read_loudest_segment, read_mono
from speechmc.evaluation.noises import MAX_BABBLE_CLIPS, NoisePool, read_recordings
from speechmc.pipeline.processes import ProcessGroup
from speechmc.results import Turn

_ENROLLED_SPEAKER_COUNTS = (2, 2, 3, 4)  # of successive conversations, cyclically
_UNKNOWN_SPEAKER_PERIOD = 3  # every third conversation also has an unknown speaker, if the corpus has any
_MAX_IMPULSE_RESPONSE_SECONDS = 600  # over all files
_ROOM_CHANNELS = ("room", "recorded")

# A scene's random streams are seeded by (seed, scene, stream). Each kind of noise and of channel has its own.
_CONVERSATION_STREAM = 0
_FIRST_NOISE_STREAM = 1
_FIRST_CHANNEL_STREAM = 100


class Condition(NamedTuple):
    """A point on the axes of a sweep."""

    noise: str
    snr_db: float
    ratio_db: float | None  # of the first source to the second, in separation
    channel: str


class Trial(NamedTuple):
    """A scene in one condition."""

    number: int
    scene: int  # the trials of a scene differ only in their condition, which makes the curves smooth
    clips: tuple[Clip, ...]  # one per speaker
    condition: Condition


class MixedBatch(NamedTuple):
    """The mixtures of a batch of trials, and their references."""

    audio: Tensor  # (trial, sample), padded with zeros
    sources: Tensor  # (trial, source, sample); the source axis may be empty
    lengths: list[int]
    turns: Sequence[list[Turn]] = ()  # the reference diarization of each conversation


class TrialSet(Protocol):
    """The trials of a sweep, indexed by number."""

    root: Path  # the file names in trials.csv are relative to it
    example_index: int  # the number of the trial to trace

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Trial: ...

    def check_files(self, processes: ProcessGroup) -> None:
        """Decode every test file, sharded over `processes`, and raise an `AudioError` that names the unusable ones."""

    def mix_trials(self, trials: Sequence[Trial], device: torch.device) -> MixedBatch:
        """Return the audio of `trials` on `device`."""


def mix_at_levels(signals: Tensor, rows: list[int], levels_db: Tensor, is_pair: bool) -> tuple[Tensor, Tensor]:
    """Scale and sum the sources and the noise of each trial.

    Args:
        signals: (scene, source + 1, sample), with the noise last.
        rows: The index in `signals` of each trial.
        levels_db: (trial, 3): the levels of two sources, and of the noise relative to the sum of all sources.
        is_pair: Whether to equalize two sources and apply their levels. Otherwise the sources are not scaled.

    Returns:
        The mixtures (trial, sample) and their sources (trial, source, sample).
    """
    signals = signals[rows]
    gains = 10 ** (levels_db[..., None] / 20)
    energy = signals.square().sum(-1, keepdim=True)
    sources = signals[:, :-1]
    if is_pair:
        equalizing_gain = (energy[:, :1] / energy[:, :-1].clamp_min(1e-12)).sqrt()
        sources = sources * equalizing_gain * gains[:, :2]
    speech = sources.sum(1)
    noise_scale = (speech.square().sum(-1, keepdim=True) / energy[:, -1].clamp_min(1e-12)).sqrt()
    return speech + signals[:, -1] * noise_scale * gains[:, -1], sources


class ClipTrials:
    """A `TrialSet` of each test clip of `corpus` in every condition. For separation, each gets an interfering clip."""

    def __init__(self, settings: Evaluation, corpus: Corpus) -> None:
        data = settings.data
        self.root = corpus.root
        self._seed = settings.seed
        self._repeat_count = settings.repeats
        self._clip_samples = round(data.clip_seconds * RATE)
        self._is_pair = settings.task == "separate"
        clips = [clip for clip in corpus.clips if clip.enrolled or not self._is_pair]
        # Shuffling makes the first batches of a sweep representative.
        self._clips = [clips[index] for index in np.random.default_rng(self._seed).permutation(len(clips))]
        _check_speaker_count(self._clips if self._is_pair else self._clips[:MAX_BABBLE_CLIPS], settings)
        self._scene_count = len(self._clips)
        self._conditions = _list_conditions(settings)
        self._noises = NoisePool(settings.noises, data.noise_folder, self._clips, self._clip_samples, self._seed)
        self._impulse_responses: list[Tensor] = []
        if data.impulse_responses and "recorded" in settings.channels:
            self._impulse_responses = read_recordings(
                Path(data.impulse_responses).expanduser(), "data.impulse_responses", _MAX_IMPULSE_RESPONSE_SECONDS
            )
        example_scene = next(index for index, clip in enumerate(self._clips) if clip.enrolled)
        self.example_index = example_scene * len(self._conditions) + _find_example_condition(self._conditions)

    def __len__(self) -> int:
        return self._repeat_count * self._scene_count * len(self._conditions)

    def __getitem__(self, number: int) -> Trial:
        scene, condition_index = divmod(number, len(self._conditions))
        condition = self._conditions[condition_index]
        return Trial(number=number, scene=scene, clips=self._select_clips(scene), condition=condition)

    def check_files(self, processes: ProcessGroup) -> None:
        """See `TrialSet.check_files`."""
        check_readable(lambda clip: read_loudest_segment(clip.path, self._clip_samples), self._clips, processes)

    def mix_trials(self, trials: Sequence[Trial], device: torch.device) -> MixedBatch:
        """Mix `trials` on `device`. Those that differ only in their levels share one transfer of their signals."""
        keys = [(trial.scene, trial.condition.noise, trial.condition.channel) for trial in trials]
        trials_by_key = dict(zip(keys, trials))
        rows_by_key = {key: row for row, key in enumerate(trials_by_key)}
        rows = [rows_by_key[key] for key in keys]
        distinct_trials = list(trials_by_key.values())

        speech, turns = zip(*self._load_sources(distinct_trials))
        lengths = [sources.shape[1] for sources in speech]
        noise = self._sample_noise(distinct_trials, lengths, device)
        source_count = max(map(len, speech))
        padded_speech = [_pad_sources(sources, source_count) for sources in speech]
        signals = torch.cat([collate_tensors(padded_speech, device), noise[:, None]], 1)
        if any(trial.condition.channel != "none" for trial in distinct_trials):
            signals = self._apply_channels(signals.cpu(), distinct_trials, lengths).to(device)

        levels_db = [[0.0, -(trial.condition.ratio_db or 0.0), -trial.condition.snr_db] for trial in trials]
        audio, sources = mix_at_levels(signals, rows, torch.tensor(levels_db, device=device), self._is_pair)
        return MixedBatch(
            audio=audio, sources=sources, lengths=[lengths[row] for row in rows], turns=[turns[row] for row in rows]
        )

    def _select_clips(self, scene: int) -> tuple[Clip, ...]:
        target = self._clips[scene % len(self._clips)]
        if not self._is_pair:
            return (target,)
        random = np.random.default_rng([self._seed, scene])
        while True:
            interferer = self._clips[random.integers(len(self._clips))]
            if interferer.speaker != target.speaker:
                return target, interferer

    def _load_sources(self, trials: Sequence[Trial]) -> list[tuple[Tensor, list[Turn]]]:
        """Return each trial's clean sources (source, sample) and its reference turns."""
        paths = list(dict.fromkeys(clip.path for trial in trials for clip in trial.clips))
        with ThreadPoolExecutor() as executor:
            segments = executor.map(lambda path: read_loudest_segment(path, self._clip_samples), paths)
            segments_by_path = dict(zip(paths, segments))
        return [(_stack_sources([segments_by_path[clip.path] for clip in trial.clips]), []) for trial in trials]

    def _sample_noise(self, trials: Sequence[Trial], lengths: list[int], device: torch.device) -> Tensor:
        """Return unscaled noise (trial, sample), which is zero past each of `lengths`."""
        trial_segments = []
        for trial, length in zip(trials, lengths):
            kind = trial.condition.noise
            random = np.random.default_rng([self._seed, trial.scene, _FIRST_NOISE_STREAM + NOISES.index(kind)])
            speakers = {clip.speaker for clip in trial.clips}
            trial_segments.append(self._noises.sample_segments(kind, random, length, speakers))
        noise = self._noises.gather_segments(trial_segments, max(lengths), device)
        return noise * make_length_mask(torch.tensor(lengths, device=device), max(lengths))

    def _apply_channels(self, signals: Tensor, trials: Sequence[Trial], lengths: list[int]) -> Tensor:
        """Filter `signals` (trial, source + 1, sample) in place, on the host.

        In a room each source has its own impulse response, and the noise has none. A microphone, a telephone line or
        a codec is shared by the sources and the noise.
        """
        for trial_signals, trial, length in zip(signals.numpy(), trials, lengths):
            kind = trial.condition.channel
            if kind == "none":
                continue
            is_room = kind in _ROOM_CHANNELS
            stream = _FIRST_CHANNEL_STREAM + CHANNELS.index(kind)
            for index, waveform in enumerate(trial_signals[:-1] if is_room else trial_signals):
                random = np.random.default_rng([self._seed, trial.scene, stream, index if is_room else 0])
                waveform[:length] = self._apply_channel(waveform[:length], kind, random)
        return signals

    def _apply_channel(self, waveform: Samples, kind: str, random: np.random.Generator) -> Samples:
        if kind != "recorded":
            return channels.CHANNELS[kind](waveform, random)
        response = self._impulse_responses[random.integers(len(self._impulse_responses))]
        return channels.apply_impulse_response(waveform, (response / response.norm()).numpy())


class ConversationTrials(ClipTrials):
    """A `TrialSet` of conversations of two to five speakers, simulated from all the test clips of each."""

    def __init__(self, settings: Evaluation, corpus: Corpus) -> None:
        super().__init__(settings, corpus)
        self.example_index = _find_example_condition(self._conditions)  # in the first scene
        self._scene_count = settings.data.talks
        self._data = settings.data
        self._clips_by_speaker: dict[str, list[Clip]] = {}
        for clip in corpus.clips:
            self._clips_by_speaker.setdefault(clip.speaker, []).append(clip)

    def _select_clips(self, scene: int) -> tuple[Clip, ...]:
        """Draw the speakers of `scene`, each represented by their first clip."""
        first_clips = [clips[0] for clips in self._clips_by_speaker.values()]
        random = np.random.default_rng([self._seed, scene])
        shuffled = [first_clips[index] for index in random.permutation(len(first_clips))]
        enrolled_count = _ENROLLED_SPEAKER_COUNTS[scene % len(_ENROLLED_SPEAKER_COUNTS)]
        selected = [clip for clip in shuffled if clip.enrolled][:enrolled_count]
        if (scene + 1) % _UNKNOWN_SPEAKER_PERIOD == 0 or len(selected) < 2:
            selected += [clip for clip in shuffled if not clip.enrolled][:1]
        return tuple(selected)

    def _load_sources(self, trials: Sequence[Trial]) -> list[tuple[Tensor, list[Turn]]]:
        sources_and_turns = []
        for trial in trials:
            monologues = {clip.speaker: self._read_monologue(clip.speaker) for clip in trial.clips}
            random = np.random.default_rng([self._seed, trial.scene, _CONVERSATION_STREAM])
            tracks, turns = conversations.simulate_conversation(
                monologues, random, self._data.talk_seconds, self._data.overlap
            )
            if not tracks:
                raise AudioError(f"the test speech of {' and '.join(monologues)} is too short for task=converse")
            sources_and_turns.append((torch.from_numpy(np.stack(list(tracks.values()))), turns))
        return sources_and_turns

    def _read_monologue(self, speaker: str) -> Samples:
        return torch.cat([read_mono(clip.path) for clip in self._clips_by_speaker[speaker]]).numpy()


def _check_speaker_count(clips: Sequence[Clip], settings: Evaluation) -> None:
    speaker_count = len({clip.speaker for clip in clips})
    required_count = 2 if settings.task in ("separate", "converse") else 1
    if "babble" in settings.noises:
        required_count += 1
    if speaker_count < required_count:
        raise SettingsError(
            f"the corpus has too few speakers: task={settings.task} with noises=[{','.join(settings.noises)}]"
            f" needs {required_count}, got {speaker_count}"
        )


def _list_conditions(settings: Evaluation) -> list[Condition]:
    ratios: Sequence[float | None] = settings.ratios if settings.task == "separate" else [None]
    return [
        Condition(noise=noise, snr_db=snr_db, ratio_db=ratio_db, channel=channel)
        for channel, noise in product(settings.channels, settings.noises)
        for snr_db, ratio_db in product([math.inf] if noise == "none" else sorted(settings.snrs), ratios)
    ]


def _find_example_condition(conditions: Sequence[Condition]) -> int:
    """Return the index of the middle SNR of the first noise and channel."""
    first = conditions[0]
    level_count = sum(other.noise == first.noise and other.channel == first.channel for other in conditions)
    return (level_count - 1) // 2


def _stack_sources(waveforms: Sequence[Tensor]) -> Tensor:
    """Return (source, sample), trimmed to the shortest of `waveforms`. A single waveform is not copied."""
    if len(waveforms) == 1:
        return waveforms[0][None]
    length = min(map(len, waveforms))
    return torch.stack([waveform[:length] for waveform in waveforms])


def _pad_sources(sources: Tensor, source_count: int) -> Tensor:
    """Append silent sources to `sources` (source, sample) until it has `source_count`."""
    if len(sources) == source_count:
        return sources
    return torch.cat([sources, sources.new_zeros(source_count - len(sources), sources.shape[1])])
