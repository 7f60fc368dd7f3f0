"""Comparing runs of `speechmc evaluate`: a joint summary, joint plots and paired differences."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from speechmc.errors import SettingsError
from speechmc.evaluation import intervals, scaling, summary
from speechmc.evaluation.identity import Config, normalize_settings
from speechmc.evaluation.method_selection import INPUT_METHOD
from speechmc.evaluation.output_marker import check_output_directory, mark_output_directory
from speechmc.files import write_atomically
from speechmc.pipeline.output_directory import Row
from speechmc.pipeline.tables import read_table, read_text, write_table
from speechmc.reporting.tensorboard_writer import TensorBoardWriter, flatten_config

DIFFERENCE_COLUMNS = (
    *("method", "against", "noise", "snr_db", "metric"),
    *("difference", "low", "high", "n", "ratio_db", "channel"),
)
_OUTPUT_NAMES = ("summary.csv", "differences.csv", "scaling.csv", "figures", "tensorboard")
_OUTPUT_KIND = "comparison"
_TEXT_COLUMNS = {
    *("method", "noise", "channel", "metric"),
    *("file", "truth", "other_file", "other_truth", "closest", "speaker"),
}
_COLUMN_DEFAULTS: Row = {"ratio_db": None, "channel": "none", "speaker": None, "truth": None}  # if empty or absent
_ALL_CONDITIONS = ("all", None, None, None)

ConditionKey = tuple[str | float | None, ...]  # the values of `summary.CONDITION_COLUMNS`


class TrialKey(NamedTuple):
    """Identifies a trial across runs, in which its number may differ."""

    condition: ConditionKey
    file: str
    other_file: str | None
    repeat: int


class Measurement(NamedTuple):
    """A metric's value in one trial, and the trial's weight in the metric's mean."""

    value: float
    weight: float


TrialMetrics = dict[TrialKey, dict[str, Measurement]]


class Run(NamedTuple):
    """The tables of a finished sweep."""

    label: str
    summary_rows: list[Row]
    pooled_rows: list[Row]  # the summary over all conditions
    metrics_by_method: dict[str, TrialMetrics]

    @property
    def methods(self) -> list[str]:
        """The names of its methods, without the unprocessed input."""
        return [method for method in self.metrics_by_method if method != INPUT_METHOD]


class Pairing(NamedTuple):
    """Two series whose paired differences are reported, and how many of their trials are in both."""

    series: str
    reference_series: str
    paired_count: int
    trial_count: int
    reference_trial_count: int


class Comparison(NamedTuple):
    """The tables of a comparison."""

    summary_rows: list[Row]
    difference_rows: list[Row]
    pairings: list[Pairing]


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Return the distinct run directories in `paths`, each of which is a run or the directory of a multirun."""
    run_directories = []
    for path in paths:
        if (path / "trials.csv").is_file():
            run_directories.append(path)
            continue
        job_directories = [file.parent for file in path.glob("*/trials.csv")]
        if not job_directories:
            raise SettingsError(f"{path} contains no finished run of speechmc evaluate")
        run_directories += sorted(job_directories, key=lambda job: (len(job.name), job.name))  # in numeric order
    return list({directory.resolve(): directory for directory in run_directories}.values())


def compare_runs(run_directories: Sequence[Path], output_directory: Path) -> Comparison:
    """Write the tables, figures and TensorBoard events that compare finished runs.

    Args:
        run_directories: The runs. The first is the reference of the paired differences.
        output_directory: Created if necessary. The outputs of an earlier comparison are overwritten.
    """
    check_output_directory(output_directory, _OUTPUT_KIND, _OUTPUT_NAMES)
    differing_settings = _find_differing_settings(run_directories)
    labels = _make_run_labels(run_directories, differing_settings)
    runs = [_read_run(directory, label) for directory, label in zip(run_directories, labels)]
    summary_rows = []
    plotted_rows = []
    for run in runs:
        for row in run.summary_rows:
            summary_rows.append(row | {"method": _make_series_name(run, row["method"], runs)})
            if row["method"] != INPUT_METHOD:
                plotted_rows.append(summary_rows[-1])
    pairings = []
    difference_rows = []
    for pairing, rows in _pair_methods(runs):
        pairings.append(pairing)
        difference_rows += [{"method": pairing.series, "against": pairing.reference_series, **row} for row in rows]
    pooled_runs = [scaling.PooledRun(settings, run.pooled_rows) for settings, run in zip(differing_settings, runs)]
    scaling_rows = scaling.compute_scaling_rows(pooled_runs)

    mark_output_directory(output_directory, _OUTPUT_KIND)
    with write_atomically(output_directory / "summary.csv") as temporary_path:
        write_table(temporary_path, summary.COLUMNS, summary_rows)
    with write_atomically(output_directory / "differences.csv") as temporary_path:
        write_table(temporary_path, DIFFERENCE_COLUMNS, difference_rows)
    with write_atomically(output_directory / "scaling.csv") as temporary_path:
        write_table(temporary_path, scaling.COLUMNS, scaling_rows)
    condition_count = len({tuple(row[column] for column in summary.CONDITION_COLUMNS) for row in plotted_rows})
    with closing(TensorBoardWriter(output_directory)) as writer:
        has_condition_curves = condition_count > 1 or not scaling_rows  # else every run would be at the same x
        writer.write_comparison(plotted_rows, scaling_rows, has_condition_curves=has_condition_curves)
    return Comparison(summary_rows, difference_rows, pairings)


def _find_differing_settings(directories: Sequence[Path]) -> list[dict[str, Any]]:
    """Return each run's value of the settings that differ between runs, by dotted key."""
    stored_configs = [_read_config(directory) for directory in directories]
    written_configs = [dict(flatten_config(config)) for config in stored_configs]
    configs = [dict(flatten_config(config | normalize_settings(config))) for config in stored_configs]
    shared_keys = [key for key in configs[0] if key != "cache" and all(key in config for config in configs)]
    # Releases may write one value in two ways, and an unset value may follow another setting: neither is a label.
    differing_keys = [
        key
        for key in shared_keys
        if len({config[key] for config in configs}) > 1
        and len({config.get(key, str(None)) for config in written_configs}) > 1
    ]
    # Where the method of a group differs, it stands for the group's other settings.
    method_keys = [key for key in differing_keys if key.endswith(".method")]
    label_keys = [
        key for key in differing_keys if key in method_keys or f"{key.rpartition('.')[0]}.method" not in method_keys
    ]
    return [{key: config[key] for key in label_keys} for config in configs]


def _make_run_labels(directories: Sequence[Path], differing_settings: Sequence[dict[str, Any]]) -> list[str]:
    """Label each run with its `differing_settings`, and with its directory if that is ambiguous."""
    labels = [scaling.format_settings(settings) for settings in differing_settings]
    names = [directory.resolve().name for directory in directories]
    if len(set(names)) < len(names):
        names = [str(directory) for directory in directories]
    return [label if labels.count(label) == 1 else f"{label} {name}".strip() for label, name in zip(labels, names)]


def _make_series_name(run: Run, method: str, runs: Sequence[Run]) -> str:
    """Join `method` and the label of `run`. The label alone suffices if each of `runs` has one method."""
    if run.label and method != INPUT_METHOD and all(len(other.methods) == 1 for other in runs):
        return run.label
    return f"{method}, {run.label}".removesuffix(", ")


def _read_run(directory: Path, label: str) -> Run:
    metrics_by_method: defaultdict[str, TrialMetrics] = defaultdict(dict)
    repeat_counts: Counter[tuple[str, TrialKey]] = Counter()
    diarization_summary = summary.SummaryAccumulator(unknown_speaker_prior=0.0)
    pooled_summary = scaling.PooledSummary(_read_config(directory)["stranger_prior"])
    for row in _read_typed_rows(directory / "trials.csv"):
        method = row["method"]
        condition = tuple(row[column] for column in summary.CONDITION_COLUMNS)
        first_key = TrialKey(condition=condition, file=row["file"], other_file=row.get("other_file"), repeat=0)
        key = first_key._replace(repeat=repeat_counts[method, first_key])
        repeat_counts[method, first_key] += 1
        if "probability" in row:
            row.setdefault("closest", None)  # the method identifies speakers, so an empty cell is a miss
        metrics_by_method[method][key] = {
            metric: Measurement(value, summary.get_weight(row, metric))
            for metric, value in summary.extract_metrics(row).items()
        }
        if method != INPUT_METHOD:
            pooled_summary.add_rows([row])
        if "der" in row:
            diarization_summary.add_rows([row])
    # The summary.csv of version 0.2 has the mean DER over files, so diarization is pooled again from its trials.
    summary_rows = diarization_summary.compute_rows() or list(_read_typed_rows(directory / "summary.csv"))
    return Run(label, summary_rows, pooled_summary.compute_rows(), dict(metrics_by_method))


def _read_config(directory: Path) -> Config:
    return yaml.safe_load(read_text(directory / "config.yaml"))


def _read_typed_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a CSV file with numeric cells parsed, and empty cells omitted or set to their default."""
    for row in read_table(path):
        try:
            values = {column: cell if column in _TEXT_COLUMNS else float(cell) for column, cell in row.items() if cell}
        except ValueError as error:
            raise SettingsError(f"{path} is not in the format that speechmc evaluate writes: {error}") from error
        yield _COLUMN_DEFAULTS | values


def _pair_methods(runs: Sequence[Run]) -> Iterator[tuple[Pairing, Iterator[Row]]]:
    """Compare each method with the method of the same name in the first run, or else with that run's first method."""
    reference_run = runs[0]
    for run in runs:
        for method in run.methods:
            has_counterpart = run is not reference_run and method in reference_run.methods
            reference_method = method if has_counterpart else reference_run.methods[0]
            if run is reference_run and method == reference_method:
                continue
            metrics = run.metrics_by_method[method]
            reference_metrics = reference_run.metrics_by_method[reference_method]
            pairing = Pairing(
                series=_make_series_name(run, method, runs),
                reference_series=_make_series_name(reference_run, reference_method, runs),
                paired_count=len(metrics.keys() & reference_metrics.keys()),
                trial_count=len(metrics),
                reference_trial_count=len(reference_metrics),
            )
            yield pairing, _estimate_paired_differences(metrics, reference_metrics)


def _estimate_paired_differences(metrics: TrialMetrics, reference_metrics: TrialMetrics) -> Iterator[Row]:
    """Yield the mean difference of each metric over the shared trials, per condition and pooled over conditions."""
    samples: defaultdict[tuple[str, ConditionKey], list[tuple[float, float, str]]] = defaultdict(list)
    for key, measurements in metrics.items():
        references = reference_metrics.get(key, {})
        for metric, measurement in measurements.items():
            if metric in summary.MEDIAN_METRICS or metric not in references:
                continue
            difference = measurement.value - references[metric].value
            weight = (measurement.weight + references[metric].weight) / 2  # they differ only if `collar` does
            if not math.isnan(difference):
                samples[metric, key.condition].append((difference, weight, key.file))
                samples[metric, _ALL_CONDITIONS].append((difference, weight, key.file))

    for (metric, condition), pairs in samples.items():
        differences, weights, files = zip(*pairs)
        clip_ids = np.unique(files, return_inverse=True)[1]
        estimate = intervals.estimate_mean(np.array(differences, float), clip_ids, np.array(weights))
        yield {
            **dict(zip(summary.CONDITION_COLUMNS, condition)),
            "metric": metric,
            "difference": estimate.value,
            "low": estimate.low,
            "high": estimate.high,
            "n": len(differences),
        }
