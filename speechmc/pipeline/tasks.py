"""The parts of file processing that differ between identify, enhance and separate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from speechmc.batching.blocks import OutputChunk, Recording, RecordingCompleted, RecordingFailed, Tag
from speechmc.config.settings import Settings
from speechmc.engine.engine import Engine
from speechmc.library import Library
from speechmc.pipeline.output_directory import Row
from speechmc.results import Result, Separation, Turn, compute_talk_time
from speechmc.speakers.prior import SpeakerPrior, make_speaker_prior

EngineEvent = OutputChunk[Tag] | RecordingCompleted[Tag, Any] | RecordingFailed[Tag]

_IDENTIFICATION_COLUMNS = ("speaker", "closest", "probability", "snr_db", "rhat")  # also fields of `Result`
_PAIR_COLUMNS = ("speaker_a", "speaker_b")
RESULT_COLUMNS = {
    "identify": ("file", *_IDENTIFICATION_COLUMNS, "error", "warning", "speakers"),
    "enhance": ("file", *_IDENTIFICATION_COLUMNS, "error", "output", "warning", "speakers"),
    "separate": ("file", *_PAIR_COLUMNS, "error", "output_a", "output_b", "output_residual", "warning", "speakers"),
}


class SpeakerOptions(NamedTuple):
    """The command-line options that describe the speakers in the inputs."""

    closed_set: bool
    speaker_count: int | None
    speakers: Sequence[str]  # of every input
    pairs: Mapping[str, Sequence[str]]  # by input name
    priors: Mapping[str, Mapping[str, float]]  # by input name
    only_speaker: str | None  # if set, only this speaker's track is written
    turns: Mapping[str, Sequence[Turn]]  # by input name: the user's labels
    label_path: Path | None  # the file of `turns`, which is never replaced or deleted


class Task:
    """A command with its configuration.

    Args:
        command: "identify", "enhance" or "separate".
        library: The enrolled speakers.
        settings: The engine's settings.
        options: The speaker options. Those that apply to every input are validated here.
    """

    def __init__(self, command: str, library: Library, settings: Settings, options: SpeakerOptions) -> None:
        self.command = command
        self.library = library
        self.settings = settings
        self.options = options
        self._default_prior = self._make_prior(options.speakers, None)

    def list_option_values(self, input_name: str) -> list[object]:
        """Return the speaker options that apply to `input_name`. Journals store their digest, so the order is fixed."""
        options = self.options
        table_row = options.pairs.get(input_name, options.priors.get(input_name))
        values: list[object] = [
            table_row,
            options.closed_set,
            options.speaker_count,
            list(options.speakers),
            options.only_speaker,
        ]
        if input_name in options.turns:
            values.append(options.turns[input_name])
        return values

    def is_label_source(self, path: Path) -> bool:
        """Return whether `path` is the file of `--rttm`."""
        label_path = self.options.label_path
        return label_path is not None and path.exists() and path.samefile(label_path)

    def get_speaker_prior(self, input_name: str) -> SpeakerPrior:
        """Return the prior for `input_name`: from its rows in `--pairs` or `--prior`, or else the default."""
        if input_name in self.options.pairs or input_name in self.options.priors:
            return self._make_prior(self.options.pairs.get(input_name, ()), self.options.priors.get(input_name))
        return self._default_prior

    def run_engine(self, engine: Engine, recordings: Iterable[Recording[Tag]]) -> Iterator[EngineEvent[Tag]]:
        """Return the events of `recordings`. If `engine` does not support the command, raise before iteration."""
        if self.command == "separate":
            return engine.separate(recordings)
        if self.command == "enhance":
            return engine.enhance(recordings)
        return engine.identify(recordings)

    def make_row(self, result: Result | Separation) -> Row:
        """Return the cells of results.csv that derive from `result`."""
        speakers_by_talk_time = list(compute_talk_time(result.turns))
        row: Row = {"speakers": "; ".join(speakers_by_talk_time) or None}
        if isinstance(result, Result):
            return row | {column: getattr(result, column) for column in _IDENTIFICATION_COLUMNS}
        ranked_speakers = list(dict.fromkeys([*speakers_by_talk_time, *result.speakers]))
        main_speakers = sorted(ranked_speakers[: len(_PAIR_COLUMNS)], key=result.speakers.index)
        return row | dict(zip_longest(_PAIR_COLUMNS, main_speakers))

    def _make_prior(self, speakers: Sequence[str], probabilities: Mapping[str, float] | None) -> SpeakerPrior:
        return make_speaker_prior(
            self.library,
            self.settings.stranger_prior,
            closed_set=self.options.closed_set,
            prior=probabilities,
            speakers=speakers,
            count=self.options.speaker_count,
        )
