"""Aggregating the rows of trials.csv into those of summary.csv."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from speechmc.evaluation import intervals
from speechmc.evaluation.intervals import Estimate, Labels, Values
from speechmc.pipeline.output_directory import Row

COLUMNS = ("method", "noise", "snr_db", "metric", "value", "low", "high", "n", "missing", "ratio_db", "channel")
CONDITION_COLUMNS = ("noise", "snr_db", "ratio_db", "channel")
POOLED_METRICS = ("der", "missed", "false_alarm", "confused")  # fractions of a trial's `speech_seconds`
MEDIAN_METRICS = ("rhat", "ess", "ess_per_second", "real_time")
_GROUP_COLUMNS = ("method", *CONDITION_COLUMNS)
_ESTIMATORS: dict[str, Callable[[Values, Labels], Estimate]] = {
    "accuracy": intervals.estimate_proportion,
    "named": intervals.estimate_proportion,
    "false_accept": intervals.estimate_proportion,
    "posterior": intervals.estimate_mean,
    "output_snr_db": intervals.estimate_mean,
    "si_sdr_db": intervals.estimate_mean,
    "si_sdr_gain_db": intervals.estimate_mean,
    "stoi": intervals.estimate_mean,
    "pesq": intervals.estimate_mean,
    "coverage": intervals.estimate_mean,
    "crps": intervals.estimate_mean,
    "crps_ratio": intervals.estimate_mean,
    **dict.fromkeys(POOLED_METRICS, intervals.estimate_mean),
    **dict.fromkeys(MEDIAN_METRICS, intervals.estimate_median),
}


class _MetricSummary(NamedTuple):
    metric: str
    estimate: Estimate
    trial_count: int
    missing_count: int = 0  # trials whose value is NaN


@dataclass
class _GroupSamples:
    """The trials of one method in one condition, in flat arrays."""

    # By metric: (value, weight, clip id) for each trial.
    metrics: "defaultdict[str, array[float]]" = field(default_factory=lambda: defaultdict(lambda: array("d")))
    # (probability, correct, enrolled, clip id) for each trial that has a probability.
    calibration: "array[float]" = field(default_factory=lambda: array("d"))


def extract_metrics(row: Row) -> dict[str, float]:
    """Return the value of each metric that applies to a `row` of trials.csv."""
    values = {metric: row[metric] for metric in _ESTIMATORS if row.get(metric) is not None}
    if row.get("seconds"):
        values["real_time"] = row["audio_seconds"] / row["seconds"]
        if "ess" in values:
            values["ess_per_second"] = values["ess"] / row["seconds"]
    if "closest" in row and row["enrolled"]:
        values["accuracy"] = row["closest"] == row["truth"]
    if row.get("probability") is not None:
        if row["enrolled"]:
            values["named"] = row["speaker"] == row["truth"]
        else:
            values["false_accept"] = bool(row["speaker"])
    return values


def get_weight(row: Row, metric: str) -> float:
    """Return the weight of `row` in the mean of `metric`. Diarization errors are pooled over seconds, as by NIST."""
    return row["speech_seconds"] if metric in POOLED_METRICS else 1.0


class SummaryAccumulator:
    """Collects the metrics of trials without keeping their rows.

    Args:
        unknown_speaker_prior: The total weight of the unknown speakers' trials in the calibration metrics.

    Attributes:
        confusion: By method, the number of trials with each (true speaker, closest speaker).
    """

    def __init__(self, unknown_speaker_prior: float) -> None:
        self.confusion: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
        self._unknown_speaker_prior = unknown_speaker_prior
        self._clip_ids: dict[str, int] = {}
        self._groups: defaultdict[tuple[object, ...], _GroupSamples] = defaultdict(_GroupSamples)

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Accumulate `rows` of trials.csv."""
        for row in rows:
            group = self._groups[tuple(row[column] for column in _GROUP_COLUMNS)]
            clip_id = self._clip_ids.setdefault(row["file"], len(self._clip_ids))
            if row.get("probability") is not None:
                group.calibration.extend((row["probability"], row["closest"] == row["truth"], row["enrolled"], clip_id))
            if "closest" in row and row["enrolled"]:
                self.confusion[row["method"]][row["truth"], row["closest"]] += 1
            for metric, value in extract_metrics(row).items():
                group.metrics[metric].extend((value, get_weight(row, metric), clip_id))

    def compute_rows(self) -> list[Row]:
        """Return the rows of summary.csv: one per method, condition and metric."""
        return [
            {
                **dict(zip(_GROUP_COLUMNS, key)),
                "metric": summary.metric,
                "value": summary.estimate.value,
                "low": summary.estimate.low,
                "high": summary.estimate.high,
                "n": summary.trial_count,
                "missing": summary.missing_count,
            }
            for key, group in self._groups.items()
            for summary in (*_summarize_metrics(group), *_summarize_calibration(group, self._unknown_speaker_prior))
        ]


def _summarize_metrics(group: _GroupSamples) -> Iterator[_MetricSummary]:
    for metric, estimator in _ESTIMATORS.items():
        if metric not in group.metrics:
            continue
        samples = np.array(group.metrics[metric]).reshape(-1, 3)
        values, weights, clip_ids = samples[~np.isnan(samples[:, 0])].T
        if not len(values):
            estimate = Estimate(math.nan, math.nan, math.nan)
        elif metric in POOLED_METRICS:
            estimate = intervals.estimate_mean(values, clip_ids.astype(int), weights)
        else:
            estimate = estimator(values, clip_ids.astype(int))
        yield _MetricSummary(metric, estimate, len(values), missing_count=len(samples) - len(values))


def _summarize_calibration(group: _GroupSamples, unknown_speaker_prior: float) -> Iterator[_MetricSummary]:
    """Weight unknown speakers by the prior that the probabilities assume, not by their fraction of the corpus."""
    if not group.calibration:
        return
    probability, correct, enrolled, clip_ids = np.array(group.calibration).reshape(-1, 4).T
    clip_ids = clip_ids.astype(int)
    enrolled_fraction = enrolled.mean()
    weight = np.ones_like(correct)
    if 0 < enrolled_fraction < 1:
        enrolled_weight = (1 - unknown_speaker_prior) / enrolled_fraction
        unknown_weight = unknown_speaker_prior / (1 - enrolled_fraction)
        weight = np.where(enrolled, enrolled_weight, unknown_weight)
    calibration_error = intervals.estimate_calibration_error(probability, correct, weight, clip_ids)
    yield _MetricSummary("calibration_error", calibration_error, len(clip_ids))
    brier_score = intervals.estimate_mean(weight * (correct - probability) ** 2, clip_ids)
    yield _MetricSummary("brier", brier_score, len(clip_ids))
