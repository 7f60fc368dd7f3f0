"""An example and the worst trial at each SNR of a sweep, as captioned figures and audio in TensorBoard."""

import math
from collections.abc import Iterable, Iterator
from itertools import takewhile

import torch

from speechmc.dsp.stft import RATE
from speechmc.evaluation import summary
from speechmc.evaluation.methods import Method
from speechmc.evaluation.trials import TrialSet
from speechmc.pipeline.output_directory import Row
from speechmc.reporting.traces import TraceWriter
from speechmc.reporting.trial_figures import plot_trial_spectrograms, plot_trial_turns

# The first of these that a trial has ranks it. The sign makes a lower score a worse one.
_RANKING_SIGNS = {"der": -1, "si_sdr_gain_db": 1, "si_sdr_db": 1, "posterior": 1, "accuracy": 1}
_CAPTION_FORMATS = {"der": "DER {:.1%}", "si_sdr_gain_db": "SI-SDR gain {:.1f} dB", "stoi": "STOI {:.2f}"}
_MAX_EXCERPT_SAMPLES = 30 * RATE
_MAX_PLOTTED_WAVEFORMS = 3  # that fit a card


class TrialSelector:
    """Selects an example and the worst trial of `method_name` at each SNR. All examples are of the same clip."""

    def __init__(self, trial_set: TrialSet, method_name: str) -> None:
        self._method_name = method_name
        self._example_numbers = _list_example_numbers(trial_set)
        self._examples: dict[float, Row] = {}  # by SNR
        self._worst_trials: dict[float, tuple[tuple[int, float], Row]] = {}  # by SNR: the score and the row

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Consider `rows` of trials.csv."""
        for row in rows:
            if row["method"] != self._method_name:
                continue
            snr_db = row["snr_db"]
            if row["trial"] in self._example_numbers:
                self._examples.setdefault(snr_db, row)
            score = _score_trial(row)
            if score and (snr_db not in self._worst_trials or score < self._worst_trials[snr_db][0]):
                self._worst_trials[snr_db] = (score, row)

    def get_selection(self) -> Iterator[tuple[str, Row]]:
        """Yield the TensorBoard group and the row of each selected trial."""
        for snr_db, row in self._examples.items():
            yield f"{_format_snr(snr_db)}, example", row
        for snr_db, (_, row) in self._worst_trials.items():
            yield f"{_format_snr(snr_db)}, worst trial", row


def log_trial(
    group: str, row: Row, method: Method, trial_set: TrialSet, device: torch.device, trace_writer: TraceWriter
) -> None:
    """Run `method` again on the trial of `row`, without tracing, and log its figure and audio under `group`."""
    trial = trial_set[row["trial"]]
    batch = trial_set.mix_trials([trial], device)
    predictions = method.predict_batch([trial], batch)
    signals = {"input": batch.audio[0]}
    if predictions.estimates is not None:
        signals |= _name_sources(f"{row['method']} output", predictions.estimates[0])
    signals |= _name_sources("reference", batch.sources[0])
    waveforms = {name: signal[:_MAX_EXCERPT_SAMPLES].cpu().numpy() for name, signal in signals.items()}
    caption = _make_caption(row)
    if batch.turns and predictions.turns:
        diarizations = {"reference": batch.turns[0], f"{row['method']} output": predictions.turns[0]}
        figure = plot_trial_turns(caption, diarizations, row["audio_seconds"])
    else:
        figure = plot_trial_spectrograms(caption, dict(list(waveforms.items())[:_MAX_PLOTTED_WAVEFORMS]))
    trace_writer.log_figure(f"{group}/trial", figure)
    trace_writer.log_audio(group, waveforms)


def _list_example_numbers(trial_set: TrialSet) -> set[int]:
    """Return the numbers of the trials in the scene of `trial_set.example_index`, which are consecutive."""
    index = trial_set.example_index
    scene = trial_set[index].scene
    directions = (range(index, -1, -1), range(index, len(trial_set)))
    return {number for numbers in directions for number in takewhile(lambda n: trial_set[n].scene == scene, numbers)}


def _score_trial(row: Row) -> tuple[int, float] | None:
    """Return a key that is lowest for the worst trial, or None if `row` has no ranking metric."""
    metrics = summary.extract_metrics(row)
    for priority, (metric, sign) in enumerate(_RANKING_SIGNS.items()):
        if not math.isnan(metrics.get(metric, math.nan)):
            return priority, sign * metrics[metric]
    return None


def _name_sources(name: str, sources: torch.Tensor) -> dict[str, torch.Tensor]:
    if len(sources) == 1:
        return {name: sources[0]}
    return {f"{name} {number}": source for number, source in enumerate(sources, 1)}


def _format_snr(snr_db: float) -> str:
    return f"SNR {snr_db:g} dB" if math.isfinite(snr_db) else "no added noise"


def _make_caption(row: Row) -> list[str]:
    """Return a line each for the trial and its condition, its files, and any scores and identification."""
    condition = [f"trial {row['trial']}"]
    if math.isfinite(row["snr_db"]):
        condition.append(f"{row['noise']} noise at {row['snr_db']:g} dB")
    if row["ratio_db"]:
        condition.append(f"ratio {row['ratio_db']:g} dB")
    if row["channel"] != "none":
        condition.append(row["channel"])

    source = " + ".join(filter(None, (row["file"], row.get("other_file"))))
    results = [
        text.format(row[name]) for name, text in _CAPTION_FORMATS.items() if math.isfinite(row.get(name, math.nan))
    ]
    lines = [", ".join(condition), source, ", ".join(results)]
    if "closest" in row:
        truth = row["truth"] if row["enrolled"] else "not enrolled"
        probability = "" if row.get("probability") is None else f" (probability {row['probability']:.2f})"
        lines.append(f"true: {truth}; closest: {row['closest'] or 'none'}{probability}")
    return [line for line in lines if line]
