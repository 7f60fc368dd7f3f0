"""Figures of a sweep's summary table."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from speechmc.reporting.style import CARD_INCHES, Margins, escape_label, make_fixed_subplots, make_subplots

_METRIC_LABELS = {  # in order of display
    "der": "diarization error rate",
    "accuracy": "accuracy",
    "si_sdr_gain_db": "SI-SDR gain (dB)",
    "stoi": "STOI",
    "pesq": "PESQ",
    "named": "correct-accept rate",
    "false_accept": "false-accept rate",
    "calibration_error": "calibration error",
    "brier": "Brier score",
    "posterior": "posterior of the true speaker",
    "output_snr_db": "output SNR (dB)",
    "si_sdr_db": "SI-SDR (dB)",
    "coverage": "coverage of the 90% band",
    "crps": "CRPS",
    "crps_ratio": "CRPS / mean absolute error",
    "missed": "missed speech",
    "false_alarm": "false alarm",
    "confused": "speaker confusion",
    "rhat": "median R-hat",
    "ess": "median ESS",
    "ess_per_second": "median ESS / s",
    "real_time": "speed (x real time)",
}
_UNMIXED_NOISE_TITLES = {"none": "no noise", "given": "as given"}  # conditions that have no SNR
_INPUT_METHOD = "input"  # the unprocessed audio
_MARKERS = "os^Dv"
_MAX_X_TICKS = 10
_MAX_SETTING_TICKS = 6
_MIN_LOG_AXIS_RATIO = 4  # of a setting's largest value to its smallest
_LEGEND_ROW_INCHES = 0.21
_MARGINS = Margins(left=0.8, right=0.2, top=0.32, bottom=0.5, between_rows=0.8, between_columns=1.05)
_MAX_TWO_COLUMN_NAME_LENGTH = 14  # of a method in the legend
_LEGEND_LINE_LENGTH = 36  # characters
# A confusion matrix grows between these speaker counts, and has no tick labels above the second.
_MAX_CARD_SPEAKERS = 12
_MAX_LABELLED_SPEAKERS = 40

Row = Mapping[str, Any]  # of the summary table


class Panel(NamedTuple):
    """What varies along one curve: the SNR, the level ratio if the SNR is constant, or a setting."""

    title: str  # also part of a TensorBoard tag
    x_column: str  # "snr_db", "ratio_db" or "setting_value"
    setting: str = ""  # the dotted key of that setting


Curves = dict[str, dict[Panel, dict[str, list[Row]]]]  # by metric, panel and method


def group_curves(rows: Sequence[Row]) -> Curves:
    """Group `rows` into curves. Each row gains a finite coordinate "x", by which its curve is sorted."""
    snrs_by_noise: defaultdict[str, set[float]] = defaultdict(set)
    for row in rows:
        snrs_by_noise[row["noise"]].add(row["snr_db"])
    curves: Curves = {metric: {} for metric in _METRIC_LABELS}
    for row in rows:
        panel = _make_panel(row, snr_varies=len(snrs_by_noise[row["noise"]]) > 1)
        x = row[panel.x_column]
        points = curves[row["metric"]].setdefault(panel, {}).setdefault(row["method"], [])
        points.append({**row, "x": x if math.isfinite(x) else 0.0})
        points.sort(key=lambda point: point["x"])
    return {metric: panels for metric, panels in curves.items() if panels}


def group_scaling_curves(rows: Sequence[Row]) -> dict[str, Curves]:
    """Group the `rows` of scaling.csv, which ascend in "setting_value", into the curves of each setting."""
    curves_by_setting: dict[str, Curves] = {}
    for metric in _METRIC_LABELS:
        for row in rows:
            if row["metric"] == metric:
                panel = Panel("all conditions", "setting_value", row["setting"])
                panels = curves_by_setting.setdefault(row["setting"], {}).setdefault(metric, {})
                panels.setdefault(panel, {}).setdefault(row["method"], []).append({**row, "x": row["setting_value"]})
    return curves_by_setting


def _make_panel(row: Row, snr_varies: bool) -> Panel:
    title = _UNMIXED_NOISE_TITLES.get(row["noise"], f"{row['noise']} noise")
    if row["channel"] != "none":
        title += f", {row['channel']}"
    if row["ratio_db"] is None:
        return Panel(title, "snr_db")
    if snr_varies:
        return Panel(f"{title}, voices {row['ratio_db']:g} dB apart", "snr_db")
    if math.isfinite(row["snr_db"]):
        title += f" at {row['snr_db']:g} dB"
    return Panel(title, "ratio_db")


def plot_curve_grid(curves: Curves, metrics: Sequence[str], methods: Sequence[str]) -> Figure:
    """Overlay the methods' curves and 95% intervals, with a row per panel and a column per metric.

    Args:
        curves: The result of `group_curves`.
        metrics: The keys of `curves` to plot.
        methods: All the methods of the sweep, whose order sets their colours and markers.
    """
    panels = list(dict.fromkeys(panel for metric in metrics for panel in curves[metric]))
    has_one_metric = len(metrics) == 1
    has_short_names = max(map(len, methods)) <= _MAX_TWO_COLUMN_NAME_LENGTH
    legend_columns = 2 if has_one_metric and has_short_names else len(metrics)
    labels = {method: _wrap_label(method) for method in methods}
    max_line_count = max(label.count("\n") + 1 for label in labels.values())
    legend_rows = max_line_count * math.ceil(len(methods) / legend_columns)
    margins = _MARGINS._replace(top=_MARGINS.top + _LEGEND_ROW_INCHES * legend_rows)
    width = CARD_INCHES * len(metrics) ** 0.85
    figure, axes = make_fixed_subplots(len(panels), len(metrics), 1.5, width, margins)
    if has_one_metric:
        for axis in axes[1:]:
            axis.sharey(axes[0])
    cells = [(panel, metric) for panel in panels for metric in metrics]
    handles = {}
    for axis, (panel, metric) in zip(axes, cells):
        for method, points in curves[metric].get(panel, {}).items():
            handles[method] = _draw_curve(axis, points, panel, method, methods)
        _label_panel(axis, panel, metric)
    legend_labels = [labels[method] for method in handles]
    figure.legend(
        handles.values(), legend_labels, loc="upper center", ncols=legend_columns, frameon=False, borderaxespad=0
    )
    return figure


def _wrap_label(method: str) -> str:
    """Break `method` into lines. It is never truncated, since the labels of two runs may differ only at the end."""
    return "\n".join(escape_label(line, _LEGEND_LINE_LENGTH) for line in textwrap.wrap(method, _LEGEND_LINE_LENGTH))


def _draw_curve(axis: Axes, points: list[Row], panel: Panel, method: str, methods: Sequence[str]) -> Line2D:
    """Draw one method's `points` with their intervals, and return the legend handle."""
    x, values, low, high = (np.array([point[key] for point in points], float) for key in ("x", "value", "low", "high"))
    has_finite_x = math.isfinite(points[0][panel.x_column])
    if len(x) == 1 and not has_finite_x:
        x = x + 0.1 * methods.index(method)  # separates the methods' error bars
    if method == _INPUT_METHOD:
        colour = "0.5"
        line_style = ":"
        marker = _MARKERS[0]
    else:
        style_index = [name for name in methods if name != _INPUT_METHOD].index(method)
        colour = f"C{style_index}"
        line_style = "-"
        marker = _MARKERS[style_index % len(_MARKERS)]
    (line,) = axis.plot(x, values, line_style, color=colour, marker=marker, markersize=4)
    if len(x) > 1:
        axis.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        axis.vlines(x, low, high, colour)
    if panel.setting:
        return line
    tick_stride = 1 if len(x) <= _MAX_X_TICKS and has_finite_x else max(1, len(x) // 5)
    axis.set_xticks(x[::tick_stride])
    return line


def _label_panel(axis: Axes, panel: Panel, metric: str) -> None:
    if panel.setting:
        _label_setting_axis(axis, panel.setting)
    elif panel.x_column == "ratio_db":
        axis.set_xlabel("level ratio (dB)")
    elif panel.title.startswith(tuple(_UNMIXED_NOISE_TITLES.values())):
        axis.set_xticks([])
        axis.margins(x=0.5)
    else:
        axis.set_xlabel("SNR (dB)")
    axis.set_ylabel(_METRIC_LABELS[metric])
    axis.set_title(panel.title, fontsize=10, y=1)
    axis.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.grid(alpha=0.25)


def _label_setting_axis(axis: Axes, setting: str) -> None:
    values = sorted({value for line in axis.lines for value in np.asarray(line.get_xdata()).tolist()})
    if values and 0 < values[0] * _MIN_LOG_AXIS_RATIO <= values[-1]:
        axis.set_xscale("log")
        axis.minorticks_off()
    ticks = values[:: max(1, math.ceil(len(values) / _MAX_SETTING_TICKS))]
    axis.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axis.set_xlabel(escape_label(setting, 40))


def plot_confusion_matrix(counts: Mapping[tuple[str, str | None], int], method: str) -> Figure:
    """Plot `counts` of trials by (true speaker, predicted speaker or None), normalized by row."""
    names = sorted({name for pair in counts for name in pair if name is not None})
    speaker_indices = {name: index for index, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names)))
    for (true_name, predicted_name), count in counts.items():
        if predicted_name is not None:
            matrix[speaker_indices[true_name], speaker_indices[predicted_name]] = count
    growth = max(0, len(names) - _MAX_CARD_SPEAKERS) / (_MAX_LABELLED_SPEAKERS - _MAX_CARD_SPEAKERS)
    width = CARD_INCHES + 3 * min(1, growth)
    figure, (axis,) = make_subplots(1, height=width - 1.2, width=width)
    image = axis.imshow(matrix / np.maximum(matrix.sum(1, keepdims=True), 1), cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MAX_LABELLED_SPEAKERS:
        axis.set_xticks(range(len(names)), map(escape_label, names), rotation=90, fontsize=8)
        axis.set_yticks(range(len(names)), map(escape_label, names), fontsize=8)
    axis.set(xlabel="predicted speaker", ylabel="true speaker", title=f"{escape_label(method)}, all conditions")
    figure.colorbar(image, label="fraction of the row's trials", shrink=0.8)
    return figure
