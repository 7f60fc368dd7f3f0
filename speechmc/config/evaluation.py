"""Settings of `speechmc evaluate`."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from speechmc.config.checks import ValidatedSettings, bounded_field, choice_field
from speechmc.config.settings import Settings
from speechmc.errors import SettingsError

NOISES = ("white", "pink", "babble", "recorded", "none")
CHANNELS = ("none", "room", "telephone", "mp3", "microphone", "recorded")

_MAX_LEVEL_DB = 100  # bounds the magnitude of `snrs` and `ratios`
_REFERENCE_SETTING_BY_TASK = {"enhance": "clean", "separate": "sources", "converse": "rttm"}


@dataclass(kw_only=True)
class Data(ValidatedSettings):
    """The corpus, its split, and the trials that are made from it."""

    group: ClassVar[str] = "data."

    root: str | None = None  # a directory per speaker, or enroll/, test/ and strangers/; default: the bundled corpus
    noise_folder: str | None = None  # a directory of noise recordings, for noises=[recorded]
    speakers: list[str] = field(default_factory=list)  # enroll only these
    max_speakers: int = bounded_field(2000, 1, 2000)  # the maximum number to enroll, selected by split_seed
    split_seed: int = bounded_field(0, 0, 2**32 - 1)
    test_utterances: int = bounded_field(8, 1, 100_000)  # the maximum per speaker
    enroll_seconds: float = bounded_field(60.0, 5.0, 3600.0)  # per speaker, if the corpus has no predefined split
    stranger_share: float = bounded_field(0.2, 0.0, 0.9)  # the fraction of its speakers left unenrolled, rounded down
    clip_seconds: float = bounded_field(2.0, 0.5, 30.0)  # trial length; the loudest segment of an utterance is used
    impulse_responses: str | None = None  # a directory of impulse responses, for channels=[recorded]
    noisy: str | None = None  # a directory of premixed inputs, which are scored at full length
    clean: str | None = None  # their references for task=enhance, with the same file names
    sources: list[str] = field(default_factory=list)  # their references for task=separate: a directory per source
    rttm: str | None = None  # their reference diarization for task=converse
    talks: int = bounded_field(12, 1, 100_000)  # the number of simulated conversations for task=converse
    talk_seconds: float = bounded_field(60.0, 5.0, 3600.0)  # their maximum duration; less if the test speech runs out
    overlap: float = bounded_field(0.3, 0.0, 1.0)  # the fraction of their turns that overlap the previous turn


@dataclass(kw_only=True)
class Evaluation(Settings):
    """The task, methods, conditions and metrics of a sweep."""

    data: Data = field(default_factory=Data)
    task: str = choice_field("enhance", "identify", "separate", "converse", "sbc")
    methods: list[str] = field(default_factory=list)  # default: the configured sampler or filter, and its baseline
    define: dict[str, Any] = field(default_factory=dict)  # more methods: {method: ar, order: 8}, or a _target_
    snrs: list[float] = field(default_factory=lambda: [-5.0, 0.0, 5.0, 10.0, 20.0])
    noises: list[str] = field(default_factory=lambda: ["white"])
    channels: list[str] = field(default_factory=lambda: ["none"])  # transmission channels to simulate
    ratios: list[float] = field(default_factory=lambda: [0.0])  # source-to-source ratios in dB, for task=separate
    repeats: int = bounded_field(1, 1, 1_000_000)  # noise realizations per clip; the replications of task=sbc
    stoi: bool = True
    pesq: bool = False  # requires the `pesq` extra
    samples: int = bounded_field(0, 0, 1024)  # posterior draws of each clean waveform, or of each SBC replication
    particle_ess: bool = False  # record a filter's mean ESS; this traces every trial, which takes time
    collar: float = bounded_field(0.1, 0.0, 10.0)  # unscored seconds on each side of a turn boundary, in task=converse
    batch_trials: int = bounded_field(0, 0, 100_000)  # trials per saved batch; 0 selects a size for the device
    cache: str = "runs/cache"  # the directory of cached corpus libraries

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_levels("snrs", self.snrs)
        self._check_levels("ratios", self.ratios)
        self._check_choices("noises", self.noises, NOISES)
        if "recorded" in self.noises and not self.data.noise_folder:
            self.raise_invalid_value("data.noise_folder", "a directory of recordings for noises=[recorded]", None)
        self._check_choices("channels", self.channels, CHANNELS)
        if "recorded" in self.channels and not self.data.impulse_responses:
            self.raise_invalid_value("data.impulse_responses", "a directory for channels=[recorded]", None)
        self._check_premixed_data()
        if self.task == "sbc" and not self.samples:
            self.raise_invalid_value("samples", "at least 1 for task=sbc; experiment=sbc sets it", self.samples)

    def _check_levels(self, name: str, levels_db: list[float]) -> None:
        is_distinct_list = bool(levels_db) and len(set(levels_db)) == len(levels_db)
        if not is_distinct_list or not all(math.fabs(level) <= _MAX_LEVEL_DB for level in levels_db):
            expected = f"a list of distinct numbers from {-_MAX_LEVEL_DB} to {_MAX_LEVEL_DB}"
            self.raise_invalid_value(name, expected, levels_db)

    def _check_choices(self, name: str, values: list[str], choices: tuple[str, ...]) -> None:
        if not values or len(set(values) & set(choices)) < len(values):
            self.raise_invalid_value(name, f"a list of distinct values from {', '.join(choices)}", values)

    def _check_premixed_data(self) -> None:
        """Check that `data.noisy` has exactly the reference setting that the task needs."""
        data = self.data
        references = [name for name in _REFERENCE_SETTING_BY_TASK.values() if getattr(data, name)]
        if references and not data.noisy:
            self.raise_invalid_value("data.noisy", f"the directory of the inputs for data.{references[0]}", None)
        if data.noisy and references != [_REFERENCE_SETTING_BY_TASK.get(self.task)]:
            raise SettingsError(
                "data.noisy requires data.clean for task=enhance, data.sources for task=separate,"
                " or data.rttm for task=converse"
            )
        if data.sources and len(data.sources) != 2:
            self.raise_invalid_value("data.sources", "two directories", data.sources)
