"""The diarization timeline of a recording."""

import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator

from speechmc.reporting.style import escape_label, quote_if_equal
from speechmc.results import Turn, compute_talk_time

_MIN_HISTOGRAM_SECONDS = 900  # from this duration, speech activity is binned
_HISTOGRAM_BIN_COUNT = 180
_TIME_LABEL_INTERVALS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 36_000)  # seconds
_MAX_TIME_LABELS = 10
_RENDER_LOCK = threading.Lock()  # matplotlib's fonts are not thread-safe

_OVERLAP_LABEL = "(overlap)"
_LEGEND = "solid part of a bar: probability"
_OVERLAP_COLOUR = (0.15, 0.15, 0.15)
_BAR_HEIGHT = 0.7  # of a row, at probability one
_AXES_RIGHT = 0.8  # of the figure's width
_COLUMN_POSITIONS = {"time": 0.86, "share": 0.915, "probability": 0.99}  # right edges, as fractions of that width

_Colour = tuple[float, float, float]


def plot_timeline(turns: list[Turn], title: str, subtitle: str = "") -> Figure:
    """Plot a row of `turns` per speaker, in descending order of speaking time, and a row of overlapped speech.

    The solid part of a bar shows the turn's probability. A table on the right has each speaker's time, share of the
    speech, and mean turn probability.

    Args:
        turns: At least one.
        title: The recording's name.
        subtitle: Shown above the right end of the rows.
    """
    seconds_by_speaker = compute_talk_time(turns)
    total_seconds = sum(seconds_by_speaker.values())
    duration = max(turn.end for turn in turns)
    labels = [*(escape_label(quote_if_equal(name, _OVERLAP_LABEL)) for name in seconds_by_speaker), _OVERLAP_LABEL]
    height = 1.0 + 0.42 * len(labels)
    left_margin = 0.03 + 0.0085 * max(map(len, labels))
    figure = Figure((12, height), dpi=100)
    axis = figure.add_axes((left_margin, 0.55 / height, _AXES_RIGHT - left_margin, 1 - 0.95 / height))

    _write_cells(axis, -0.8, list(_COLUMN_POSITIONS), "dimgrey")
    for row_index, (name, seconds) in enumerate(seconds_by_speaker.items()):
        speaker_turns = [turn for turn in turns if turn.speaker == name]
        probability = sum(turn.probability * (turn.end - turn.start) for turn in speaker_turns) / (seconds or 1)
        _draw_row(axis, speaker_turns, row_index, to_rgb(f"C{row_index % 10}"), duration)
        _write_cells(axis, row_index, [_format_time(seconds), f"{seconds / total_seconds:.0%}", f"{probability:.2f}"])

    overlaps = find_overlaps(turns)
    overlap_seconds = sum(overlap.end - overlap.start for overlap in overlaps)
    _draw_row(axis, overlaps, len(labels) - 1, _OVERLAP_COLOUR, duration)
    _write_cells(axis, len(labels) - 1, [_format_time(overlap_seconds)])
    if duration < _MIN_HISTOGRAM_SECONDS:
        spans = [(overlap.start, overlap.end - overlap.start) for overlap in overlaps]
        axis.broken_barh(spans, (-0.5, len(labels)), facecolors=(*_OVERLAP_COLOUR, 0.15), zorder=0)

    _configure_time_axis(axis, duration)
    figure.text(_AXES_RIGHT, 0.1 / height, _LEGEND, ha="right", fontsize=9, color="dimgrey")
    axis.set_ylim(len(labels) - 0.5, -0.5)
    axis.set_yticks(range(len(labels)), labels, fontsize=11)
    axis.set_title(escape_label(title, 50), loc="left", fontsize=11)
    axis.set_title(subtitle, loc="right", fontsize=10, color="dimgrey")
    axis.spines[["top", "right", "left"]].set_visible(False)
    axis.tick_params(left=False)
    return figure


def save_timeline(path: Path, turns: list[Turn], title: str, subtitle: str = "") -> None:
    """Write the figure of `plot_timeline` to `path` as a PNG. Safe to call from several threads."""
    with _RENDER_LOCK, warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs
        plot_timeline(turns, title, subtitle).savefig(path, format="png")


def find_overlaps(turns: Sequence[Turn]) -> list[Turn]:
    """Return the disjoint intervals that at least two of `turns` cover, in order."""
    overlaps: list[Turn] = []
    latest_end = 0.0
    for turn in sorted(turns):
        start = max(turn.start, overlaps[-1].end) if overlaps else turn.start
        end = min(turn.end, latest_end)
        if start < end:
            overlaps.append(Turn(start, end, _OVERLAP_LABEL))
        latest_end = max(latest_end, turn.end)
    return overlaps


def _write_cells(axis: Axes, row_position: float, cells: Sequence[str], colour: str = "black") -> None:
    """Write one row of the table to the right of `axis`."""
    bounds = axis.get_position()
    for figure_position, text in zip(_COLUMN_POSITIONS.values(), cells):
        position = (figure_position - bounds.x0) / bounds.width
        transform = axis.get_yaxis_transform()
        axis.text(position, row_position, text, transform=transform, ha="right", va="center", fontsize=10, color=colour)


def _draw_row(axis: Axes, turns: list[Turn], row_index: int, colour: _Colour, duration: float) -> None:
    """Draw `turns` as a pale shape, and over it a solid one whose height is scaled by their probability."""
    starts = np.array([turn.start for turn in turns])
    ends = np.array([turn.end for turn in turns])
    probabilities = np.array([turn.probability for turn in turns])
    if duration < _MIN_HISTOGRAM_SECONDS:
        edges = np.unique(np.r_[0, starts, ends, duration])
    else:
        edges = np.linspace(0, duration, _HISTOGRAM_BIN_COUNT + 1)
    cumulative_seconds = (edges[:, None] - starts).clip(0, ends - starts)  # (edge, turn)
    coverage = np.diff(cumulative_seconds, axis=0) / np.diff(edges)[:, None]  # (bin, turn)
    baseline = row_index + _BAR_HEIGHT / 2
    for fraction, opacity in ((coverage.sum(1), 0.3), (coverage @ probabilities, 1.0)):
        top = baseline - _BAR_HEIGHT * fraction
        axis.stairs(top, edges, baseline=baseline, fill=True, color=(*colour, opacity), linewidth=0)


def _configure_time_axis(axis: Axes, duration: float) -> None:
    intervals = (interval for interval in _TIME_LABEL_INTERVALS if duration / interval <= _MAX_TIME_LABELS)
    axis.set(xlim=(0, duration), xlabel="time (h:mm:ss)" if duration >= 3600 else "time (m:ss)")
    axis.xaxis.set_major_locator(MultipleLocator(next(intervals, duration / 5)))
    axis.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: _format_time(seconds)))


def _format_time(total_seconds: float) -> str:
    """Format as m:ss, or as h:mm:ss from one hour."""
    total_minutes, seconds = divmod(round(total_seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"
