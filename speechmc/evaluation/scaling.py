"""The metrics of compared runs against each numeric setting of a method that differs between them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from speechmc.evaluation import summary
from speechmc.pipeline.output_directory import Row

COLUMNS = ("method", "setting", "setting_value", "metric", "value", "low", "high", "n")

_METHOD_GROUPS = ("sampler.", "filter.", "define.")  # other numbers, such as the seed, are not a method's size
_POOLED_CONDITION = dict.fromkeys(summary.CONDITION_COLUMNS)


class PooledRun(NamedTuple):
    """A run's metrics over all its conditions."""

    settings: Mapping[str, Any]  # by dotted key: those that differ between the compared runs
    rows: list[Row]  # of a summary with one condition


class PooledSummary(summary.SummaryAccumulator):
    """Summarizes each method over all conditions."""

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Accumulate `rows` of trials.csv."""
        super().add_rows(row | _POOLED_CONDITION for row in rows)


def compute_scaling_rows(runs: Sequence[PooledRun]) -> list[Row]:
    """Return the rows of scaling.csv. A curve joins the runs that differ in `setting` only."""
    keys = [key for key in runs[0].settings if key.startswith(_METHOD_GROUPS)]
    return [row for key in keys for row in _compute_curves(runs, key)]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return `settings` as the overrides that select them."""
    return " ".join(f"{key.removesuffix('.method')}={value}" for key, value in settings.items())


def _compute_curves(runs: Sequence[PooledRun], key: str) -> Iterator[Row]:
    curves: defaultdict[str, dict[float, PooledRun]] = defaultdict(dict)  # by the other settings and by value
    for run in runs:
        value = run.settings[key]
        if isinstance(value, int | float) and not isinstance(value, bool):
            other_settings = {name: other for name, other in run.settings.items() if name != key}
            curves[format_settings(other_settings)].setdefault(value, run)
    for label, runs_by_value in curves.items():
        if len(runs_by_value) < 2:
            continue
        for value in sorted(runs_by_value):
            for row in runs_by_value[value].rows:
                method = f"{row['method']}, {label}" if label else row["method"]
                yield row | {"method": method, "setting": key, "setting_value": value}
