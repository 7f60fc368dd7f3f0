"""Rank histograms of simulation-based calibration."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import binom

from speechmc.reporting.style import CARD_INCHES, Margins, make_fixed_subplots

_BAND_PROBABILITY = 0.99
_MAX_COLUMN_COUNT = 3
_MARGINS = Margins(left=0.7, right=0.15, top=0.65, bottom=0.5, between_rows=0.6, between_columns=0.5)


class RankHistogram(NamedTuple):
    """The ranks of one quantity's true values, and the test of their uniformity."""

    bin_edges: NDArray[Any]  # (bin + 1,): integers from 0 to the number of possible ranks
    counts: NDArray[Any]  # (bin,)
    p_value: float


def plot_rank_histograms(histograms: Mapping[str, RankHistogram], method: str) -> Figure:
    """Plot `histograms`, by quantity, over the pointwise 99% band of uniform ranks."""
    column_count = min(_MAX_COLUMN_COUNT, len(histograms))
    row_count = math.ceil(len(histograms) / column_count)
    width = CARD_INCHES + 2.8 * (column_count - 1)
    figure, axes = make_fixed_subplots(row_count, column_count, 1.45, width, _MARGINS)
    for unused_axis in axes[len(histograms) :]:
        unused_axis.remove()
    for index, (axis, (name, (bin_edges, counts, p_value))) in enumerate(zip(axes, histograms.items())):
        bin_probabilities = np.diff(bin_edges) / bin_edges[-1]
        low, high = binom.interval(_BAND_PROBABILITY, counts.sum(), bin_probabilities)
        axis.stairs(high, bin_edges, baseline=low, fill=True, color="0.85")
        axis.stairs(counts, bin_edges, baseline=None, color="C0", linewidth=2)
        axis.set(xlim=(0, bin_edges[-1]), ylim=(0, None), xticks=bin_edges[[0, len(counts) // 2, -1]])
        axis.set_title(f"{name}, p = {p_value:.2g}", loc="left", fontsize=10, y=1)
        if index % column_count == 0:
            axis.set_ylabel("replications")
        if index >= len(histograms) - column_count:
            axis.set_xlabel("rank of the true value")
    title = f"{method}; grey: {_BAND_PROBABILITY:.0%} band if uniform"
    figure.suptitle(title, y=1 - 0.08 / figure.get_figheight(), fontsize=11)
    return figure
