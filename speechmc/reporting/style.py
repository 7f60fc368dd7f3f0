"""Layout and label helpers for all figures. No figure uses pyplot state, so none needs a display."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

CARD_PIXELS = (330, 215)  # the image area of a TensorBoard card
CARD_INCHES = 4.0  # text stays legible in a card on a figure of this width and two thirds of this height
WIDE_CARD_INCHES = 4.8  # the width of a card with several rows, whose text is smaller
_MARGIN_INCHES = 0.6
_DPI = 140
_X_LABEL_OFFSET_INCHES = 0.28  # below the axes
_Y_LABEL_PADDING_INCHES = 0.08  # from the left edge of the margin
_UNKNOWN_SPEAKER_LABEL = "(unknown)"


class Margins(NamedTuple):
    """The space around and between the axes of a figure, in inches."""

    left: float
    right: float
    top: float
    bottom: float
    between_rows: float = 0.0
    between_columns: float = 0.0


def make_subplots(
    row_count: int, column_count: int = 1, height: float = 1.3, width: float = CARD_INCHES, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order.

    Args:
        row_count: The number of rows of axes.
        column_count: The number of columns of axes.
        height: Of each row, in inches.
        width: Of the figure, in inches.
        subplot_options: Passed to `Figure.subplots`.
    """
    figure = Figure((width, _MARGIN_INCHES + row_count * height), dpi=_DPI, layout="constrained")
    return figure, _add_axes(figure, row_count, column_count, **subplot_options)


def make_fixed_subplots(
    row_count: int,
    column_count: int,
    height: float,
    width: float,
    margins: Margins,
    width_ratios: Sequence[float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """As `make_subplots`, for labels of bounded size. It needs no layout engine, which costs more than drawing.

    Args:
        row_count: The number of rows of axes.
        column_count: The number of columns of axes.
        height: Of each axes, in inches.
        width: Of the figure, in inches.
        margins: The space for the labels.
        width_ratios: The relative width of each column.
    """
    figure_height = margins.top + row_count * height + (row_count - 1) * margins.between_rows + margins.bottom
    total_axes_width = width - margins.left - margins.right - (column_count - 1) * margins.between_columns
    grid_options = {
        "left": margins.left / width,
        "right": 1 - margins.right / width,
        "top": 1 - margins.top / figure_height,
        "bottom": margins.bottom / figure_height,
        "hspace": margins.between_rows / height,
        "wspace": margins.between_columns * column_count / total_axes_width,
    }
    figure = Figure((width, figure_height), dpi=_DPI)
    axes = _add_axes(figure, row_count, column_count, gridspec_kw=grid_options, width_ratios=width_ratios)
    for axis in axes:  # automatic label positions would measure every tick label
        axis.set_title("", y=1)
        axis.xaxis.set_label_coords(0.5, -_X_LABEL_OFFSET_INCHES / height)
        axis.yaxis.set_label_coords((_Y_LABEL_PADDING_INCHES - margins.left) / (axis.get_position().width * width), 0.5)
        axis.yaxis.label.set_verticalalignment("top")
    return figure, axes


def _add_axes(figure: Figure, row_count: int, column_count: int, **subplot_options: Any) -> list[Axes]:
    axes = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return axes


def label_speakers(names: Iterable[str | None], max_length: int) -> list[str]:
    """Return a label for each of the enrolled `names`, and for None, which is the unknown speaker."""
    return [
        _UNKNOWN_SPEAKER_LABEL
        if name is None
        else escape_label(quote_if_equal(name, _UNKNOWN_SPEAKER_LABEL), max_length)
        for name in names
    ]


def quote_if_equal(name: str, reserved_name: str) -> str:
    """Return the user's `name`, in quotes if it could be mistaken for `reserved_name`."""
    return f'"{name}"' if name.strip('"') == reserved_name else name


def escape_label(text: str, max_length: int = 24) -> str:
    """Return user-supplied `text` as one line of at most `max_length` characters that is not parsed as TeX."""
    text = " ".join(text.encode(errors="replace").decode().split())
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")
