"""A sweep's TensorBoard events, and its PDF and PNG figures."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, count, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import hparams, scalar

from speechmc.files import write_atomically
from speechmc.reporting.curves import (
    Curves,
    Panel,
    Row,
    group_curves,
    group_scaling_curves,
    plot_confusion_matrix,
    plot_curve_grid,
)
from speechmc.reporting.traces import TraceWriter

_FIGURE_RUN_NAME = "figures"
_STEPS_PER_DB = 10  # a curve's TensorBoard step is its SNR or level ratio
_MIN_STEP = -100 * _STEPS_PER_DB
_OVERVIEW_METRIC_COUNT = 3
_EFFICIENCY_METRICS = ("ess", "ess_per_second", "real_time")  # plotted against a setting, after the quality metrics
_SCALING_QUALITY_METRIC_COUNT = 2
_POINTS_PER_SEGMENT = 50  # between two values of a setting
_MAX_FILE_NAME_LENGTH = 120


class TensorBoardWriter:
    """Writes `figures/` and `tensorboard/` in `directory`. Each method is a run, so that their curves share a chart.

    Event files are only ever appended to: TensorBoard's Python loader stops following a run whose file is deleted.
    A restart event replaces the earlier values in that loader, and a repeated step does so in the fast one.
    """

    def __init__(self, directory: Path) -> None:
        self._figure_directory = directory / "figures"
        self._event_directory = directory / "tensorboard"
        self._run_writers: dict[str, FileWriter] = {}  # by method
        self._run_names = {_FIGURE_RUN_NAME}  # in lower case, since a file system may ignore case
        self.trace_writer = TraceWriter(self._event_directory / _FIGURE_RUN_NAME)
        # A resumed sweep logs its figures again. The loader ignores a run's first restart, and version 0.2 wrote none.
        for _ in range(2):
            _log_restart(self.trace_writer.writer._get_file_writer())

    def close(self) -> None:
        """Flush and close the event files."""
        with ExitStack() as stack:
            stack.callback(self.trace_writer.writer.close)
            for writer in self._run_writers.values():
                stack.callback(writer.close)

    def update_curves(self, rows: Sequence[Row], step: int) -> None:
        """Replace the curves with those of the summary `rows` so far, and log the overview images at `step`."""
        curves = group_curves(rows)
        methods = _list_methods(rows)
        self._log_overview(curves, methods, step)
        self.trace_writer.writer.flush()
        for method in methods:
            self._replace_run(method, curves).flush()

    def write_final_results(
        self,
        rows: Sequence[Row],
        confusion: Mapping[str, Mapping[Any, int]],
        config: Mapping[str, Any] | None,
        step: int,
    ) -> None:
        """Write every figure, curve and hyperparameter.

        Args:
            rows: The summary table.
            confusion: By method, the trial counts for `plot_confusion_matrix`.
            config: The nested settings, which are logged as hyperparameters.
            step: The TensorBoard step of the images.
        """
        curves = group_curves(rows)
        methods = _list_methods(rows)
        self.write_figure_files("overview", plot_curve_grid(curves, list(curves)[:_OVERVIEW_METRIC_COUNT], methods))
        for metric in curves:
            self.write_figure_files(metric, plot_curve_grid(curves, [metric], methods))
        self._log_overview(curves, methods, step)
        for method, counts in confusion.items():
            figure = plot_confusion_matrix(counts, method)
            self.write_figure_files(f"confusion_{method}", figure)
            self.trace_writer.log_figure(f"confusion/{method}", figure, step)
        self.trace_writer.writer.flush()
        for method in methods:
            writer = self._replace_run(method, curves)
            mean_metrics = _average_metrics(rows, method)
            # `SummaryWriter.add_hparams` would start a second event file, which may sort before this one.
            for summary in hparams(dict(flatten_config({"method": method, **(config or {})})), mean_metrics):
                writer.add_summary(summary)
            for tag, value in mean_metrics.items():
                writer.add_summary(scalar(tag, value))
            writer.flush()

    def write_comparison(self, rows: Sequence[Row], scaling_rows: Sequence[Row], *, has_condition_curves: bool) -> None:
        """Write the figures and curves of compared runs.

        Args:
            rows: The summary table.
            scaling_rows: The rows of scaling.csv.
            has_condition_curves: Whether to plot `rows` against the SNR or the level ratio.
        """
        if has_condition_curves:
            self.write_final_results(rows, {}, None, 0)
        curves_by_setting = group_scaling_curves(scaling_rows)
        all_curves: Curves = defaultdict(dict)
        for setting, curves in curves_by_setting.items():
            self._write_scaling_figures(setting, curves)
            for metric, panels in curves.items():
                all_curves[metric] |= panels
        for method in _list_methods(scaling_rows):
            self._replace_run(method, all_curves).flush()

    def write_figure_files(self, name: str, figure: Figure) -> None:
        """Write `figure` to `name`.pdf and `name`.png in figures/."""
        for file_format in ("pdf", "png"):
            content = io.BytesIO()  # on a full disk, the PDF backend would raise an AttributeError
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs
                figure.savefig(content, format=file_format, dpi=150)
            with write_atomically(self._figure_directory / f"{_sanitize_name(name)}.{file_format}") as temporary_path:
                temporary_path.write_bytes(content.getvalue())
            figure.set_layout_engine("none")  # reuses the layout, which is most of the cost

    def _write_scaling_figures(self, setting: str, curves: Curves) -> None:
        methods = list(dict.fromkeys(name for panels in curves.values() for lines in panels.values() for name in lines))
        quality_metrics = [metric for metric in curves if metric not in _EFFICIENCY_METRICS]
        metrics = quality_metrics[:_SCALING_QUALITY_METRIC_COUNT] + [
            name for name in _EFFICIENCY_METRICS if name in curves
        ]
        self.write_figure_files(f"by_{setting}", plot_curve_grid(curves, metrics, methods))
        for metric in metrics:
            self.trace_writer.log_figure(f"0 by {setting}/{metric}", plot_curve_grid(curves, [metric], methods))

    def _log_overview(self, curves: Curves, methods: list[str], step: int) -> None:
        """Log the main metrics as images, since TensorBoard's own charts cannot show intervals."""
        for metric in list(curves)[:_OVERVIEW_METRIC_COUNT]:
            for panel, points_by_method in curves[metric].items():
                figure = plot_curve_grid({metric: {panel: points_by_method}}, [metric], methods)
                self.trace_writer.log_figure(f"0 overview/{metric}, {panel.title}", figure, step)

    def _replace_run(self, method: str, curves: Curves) -> FileWriter:
        """Supersede the events of `method` with its `curves`, and return its writer."""
        if method not in self._run_writers:
            run_directory = self._event_directory / self._reserve_run_name(method)
            self._run_writers[method] = FileWriter(str(run_directory), max_queue=10_000)
        writer = self._run_writers[method]
        _log_restart(writer)
        scalars_by_step = _interpolate_curves(curves, method)
        for step in sorted(scalars_by_step):
            writer.add_summary(Summary(value=scalars_by_step[step]), step)
        return writer

    def _reserve_run_name(self, method: str) -> str:
        """Return an unused directory name for `method`, since sanitizing may make two names equal."""
        base_name = _sanitize_name(method)
        candidates = chain([base_name], (f"{base_name} ({number})" for number in count(2)))
        name = next(candidate for candidate in candidates if candidate.lower() not in self._run_names)
        self._run_names.add(name.lower())
        return name


def _log_restart(writer: FileWriter) -> None:
    """Tell TensorBoard to discard all the earlier values of the run."""
    writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), _MIN_STEP)


def _interpolate_curves(curves: Curves, method: str) -> dict[int, list[Summary.Value]]:
    """Return the scalars of `method` by step, interpolated linearly.

    TensorBoard's smoothing averages over points, so it barely changes a dense curve.
    """
    scalars_by_step: defaultdict[int, list[Summary.Value]] = defaultdict(list)
    for metric, panels in curves.items():
        for panel, points_by_method in panels.items():
            points = [point for point in points_by_method.get(method, []) if math.isfinite(point["value"])]
            if not points:
                continue
            measured_steps, steps = _choose_steps(panel, [point["x"] for point in points])
            if not steps:
                continue
            values = np.interp(steps, measured_steps, [point["value"] for point in points])
            x_name = panel.setting or f"{'SNR' if panel.x_column == 'snr_db' else 'level ratio'} in 0.1 dB"
            tag = f"{metric}/{panel.title}, by {x_name}"
            for step, value in zip(steps, values):
                scalars_by_step[step].append(Summary.Value(tag=tag, simple_value=value))
    return scalars_by_step


def _choose_steps(panel: Panel, x_values: Sequence[float]) -> tuple[list[int], Sequence[int]]:
    """Return the step of each of `x_values`, and the steps to log. A setting has none unless it is an integer."""
    if not panel.setting:
        measured_steps = [round(x * _STEPS_PER_DB) for x in x_values]
        return measured_steps, range(measured_steps[0], measured_steps[-1] + 1)
    measured_steps = [round(x) for x in x_values]
    if measured_steps != list(x_values):
        return [], []
    segments = (np.linspace(start, end, _POINTS_PER_SEGMENT) for start, end in pairwise(measured_steps))
    return measured_steps, sorted({round(step) for segment in segments for step in segment.tolist()})


def _average_metrics(rows: Sequence[Row], method: str) -> dict[str, float]:
    """Return the mean of each metric's finite values for `method`, by TensorBoard tag."""
    values_by_metric = defaultdict(list)
    for row in rows:
        if row["method"] == method and math.isfinite(row["value"]):
            values_by_metric[row["metric"]].append(row["value"])
    return {f"mean over conditions/{metric}": fmean(values) for metric, values in values_by_metric.items()}


def _list_methods(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row["method"] for row in rows))


def _sanitize_name(name: str) -> str:
    """Return `name` as a portable file name."""
    return re.sub(r"[^\w=,. -]|^[. ]|[. ]$", "_", name)[:_MAX_FILE_NAME_LENGTH]


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `config` as (`prefix` + dotted key, value). Values other than numbers become strings."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, int | float) else str(value)
