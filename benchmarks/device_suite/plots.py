"""The speeds as figures and as TensorBoard curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from device_suite.cases import MAIN_WORKLOADS, Mode
from device_suite.row import Row
from device_suite.tables import get_series_label, get_size_unit, has_default_size, list_series_labels
from speechmc.reporting.style import make_subplots
from speechmc.reporting.traces import TraceWriter

_SERIES_LABELS = ("CPU", *(f"GPU, {mode}" for mode in Mode))
_MARKERS = "os^vDx"
# A method, the parameter that is varied, and the other parameters.
_PARAMETER_PANELS: tuple[tuple[str, str, dict[str, int]], ...] = (
    ("collapsed", "chains", {"sweeps": 64}),
    ("adapted", "particles", {}),
    ("paper filter", "particles", {}),
)
_PANEL_GRID = (2, 5)
_TICK_FORMAT = "{x:,.7g}"
_SPEED_LABEL = "times real time"


class _Panel(NamedTuple):
    title: str
    x_label: str
    curves: dict[str, dict[int, float]]  # speeds by series and by x value


def write_plots(rows: Sequence[Row], environment: str, output_directory: Path) -> None:
    """Write devices.png, scaling.png and TensorBoard curves of the speeds in `rows`, titled with `environment`."""
    rows = [row for row in rows if row.speed]
    if not rows:
        return
    panels = _make_panels(rows)
    for name, figure in (("devices", _plot_overview(rows)), ("scaling", _plot_panels(panels))):
        figure.suptitle(environment, fontsize=9)
        handles = {label: handle for axis in figure.axes for handle, label in zip(*axis.get_legend_handles_labels())}
        labels = [label for label in _SERIES_LABELS if label in handles]
        figure.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(output_directory / f"{name}.png")
    with TraceWriter(output_directory / "tensorboard") as trace_writer:
        for panel in panels:
            for label, curve in panel.curves.items():
                for step, speed in sorted(curve.items()):
                    trace_writer.writer.add_scalar(f"{panel.title}, by {panel.x_label}/{label}", speed, step)


def _get_style(label: str) -> dict[str, Any]:
    index = _SERIES_LABELS.index(label)
    return {"label": label, "color": f"C{index}", "marker": _MARKERS[index], "markersize": 5}


def _make_panels(rows: Sequence[Row]) -> list[_Panel]:
    panels = []
    for workload in MAIN_WORKLOADS:
        points = [(row, row.case.size) for row in rows if row.case.workload == workload]
        panels.append(_Panel(workload.name, get_size_unit(workload), _group_by_series(points)))
    for method, parameter, other_parameters in _PARAMETER_PANELS:
        points = [
            (row, row.case.workload.parameters[parameter])
            for row in rows
            if row.case.workload.method == method
            and row.case.workload.parameters.keys() == {parameter, *other_parameters}
            and has_default_size(row.case)
        ]
        title = " ".join([method, *(f"{name}={value}" for name, value in other_parameters.items())])
        panels.append(_Panel(title, parameter, _group_by_series(points)))
    return [panel for panel in panels if panel.curves]


def _group_by_series(points: Sequence[tuple[Row, int]]) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {}
    for row, x_value in points:
        assert row.speed is not None
        curves.setdefault(get_series_label(row.case), {})[x_value] = row.speed
    return curves


def _plot_overview(rows: Sequence[Row]) -> Figure:
    rows = [row for row in rows if has_default_size(row.case)]
    names = list(dict.fromkeys(row.case.workload.name for row in rows))
    figure, (axis,) = make_subplots(1, height=1 + 0.24 * len(names), width=8.5)
    for label in list_series_labels(rows):
        series = [row for row in rows if get_series_label(row.case) == label]
        positions = [names.index(row.case.workload.name) for row in series]
        axis.plot([row.speed or 0 for row in series], positions, linestyle="", **_get_style(label))
    axis.set(xscale="log", xlabel=_SPEED_LABEL, ylim=(len(names), -1))
    axis.set_yticks(range(len(names)), names)
    axis.xaxis.set_major_formatter(StrMethodFormatter(_TICK_FORMAT))
    axis.grid(alpha=0.3)
    return figure


def _plot_panels(panels: Sequence[_Panel]) -> Figure:
    figure, axes = make_subplots(*_PANEL_GRID, height=2.8, width=14, sharey=True)
    for axis, panel in zip(axes, panels):
        _plot_panel(axis, panel)
    for axis in axes[len(panels) :]:
        axis.set_visible(False)
    figure.supylabel(_SPEED_LABEL, fontsize=10)
    return figure


def _plot_panel(axis: Axes, panel: _Panel) -> None:
    for label, curve in panel.curves.items():
        axis.loglog(*zip(*sorted(curve.items())), **_get_style(label))
    axis.set_title(panel.title, fontsize=10)
    axis.set_xlabel(panel.x_label)
    axis.xaxis.set_major_locator(LogLocator(base=4))
    for scale in (axis.xaxis, axis.yaxis):
        scale.set_major_formatter(StrMethodFormatter(_TICK_FORMAT))
        scale.set_minor_formatter(NullFormatter())
    axis.tick_params(axis="x", which="minor", bottom=False)
    axis.grid(alpha=0.3)
