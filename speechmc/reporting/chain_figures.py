"""Trace plots and rank plots (Vehtari and others, 2021) that stay readable for any number of chains."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from speechmc.inference.mcmc import ChainRun
from speechmc.reporting.style import CARD_INCHES, Margins, label_speakers, make_fixed_subplots
from speechmc.results import Result

ACCEPTANCE_PREFIX = "acceptance_"

_MAX_CHAIN_LINES = 4  # more chains are drawn as quantile bands
_BAND_QUANTILES = (0.05, 0.25, 0.75, 0.95)
_MAX_PLOTTED_SWEEPS = 600  # about one per pixel; a longer trace is thinned
_MAX_PLOTTED_SPEAKERS = 6
_MAX_RANK_BIN_COUNT = 10
_MIN_DRAWS_PER_RANK_BIN = 8  # of one chain
_WARMUP_RANGE_FACTOR = 1.0  # the y axis shows the warm-up to this many ranges of the draws beyond them
_PANEL_WIDTH_RATIOS = (3.0, 1.0, 0.8)  # the trace, the ranks, and the labels of the next column
_MARGINS = Margins(left=0.8, right=0.1, top=0.75, bottom=0.48, between_rows=0.42, between_columns=0.12)
_TITLES = {
    "noise_power_db": "noise power (dB)",
    "floor_power_db": "floor power (dB)",
    "speech_level_db": "speech level (dB)",
    "channel_db": "channel (dB)",
    "noise_spectrum_db": "noise spectrum (dB)",
    "ar_coefficients": "AR coefficients",
    "noise_precision_db": "noise precision (dB)",
    "innovation_precision_db": "innov. precision (dB)",
}


class ChainTrace(NamedTuple):
    """The draws of one recording's chains, which may still be running."""

    draws: Mapping[str, NDArray[Any]]  # each (chain, draw, ...)
    warmup_draws: Mapping[str, NDArray[Any]]  # each (chain, warm-up sweep, ...); empty if none were kept
    diagnostics: Mapping[str, tuple[float, float]]  # R-hat and ESS
    speaker_names: Sequence[str]  # which `draws["speaker"]` indexes; any higher index is the unknown speaker
    converged: bool | None  # None if the chains have no targets
    is_running: bool = False

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """Return the trace of a finished recording."""
        names = list(result.posterior)
        return cls(result.draws or {}, result.warmup_draws or {}, result.diagnostics, names, result.converged)

    @classmethod
    def from_unfinished_run(cls, run: ChainRun, speaker_names: Sequence[str]) -> Self:
        """Return the trace of a `run` that `on_draws` has received."""
        draws = {name: values.numpy() for name, values in run.draws.items()}
        warmup_draws = {name: values.numpy() for name, values in run.warmup_draws.items()}
        return cls(draws, warmup_draws, run.diagnostics, speaker_names, run.converged, is_running=True)

    @property
    def quantities(self) -> list[str]:
        """The names of the scalar quantities other than acceptance rates, and of the diagnosed vectors."""
        return [
            name
            for name, values in self.draws.items()
            if name in self.diagnostics or (values.ndim == 2 and not name.startswith(ACCEPTANCE_PREFIX))
        ]

    @property
    def sweep_count(self) -> int:
        """The number of draws per chain, excluding the warm-up."""
        return max((self.draws[name].shape[1] for name in self.quantities), default=0)


def plot_chains(trace: ChainTrace, quantities: Sequence[str]) -> Figure:
    """Plot each of `quantities`: its trace with the warm-up shaded, and the ranks of each chain's draws.

    A vector is represented by the component on which the chains disagree most. One quantity fits a TensorBoard card.
    """
    is_card = len(quantities) == 1
    column_count = 1 if is_card else 2
    row_count = math.ceil(len(quantities) / column_count)
    width_ratios = (_PANEL_WIDTH_RATIOS * column_count)[:-1]
    height, width = (1.4, CARD_INCHES) if is_card else (0.95, 10.0)
    figure, axes = make_fixed_subplots(row_count, len(width_ratios), height, width, _MARGINS, width_ratios)
    unused_axes = set(axes)
    for index, name in enumerate(quantities):
        row, column = divmod(index, column_count)
        trace_axis, rank_axis, *_ = axes[row * len(width_ratios) + column * len(_PANEL_WIDTH_RATIOS) :]
        unused_axes -= {trace_axis, rank_axis}
        _draw_quantity(trace_axis, rank_axis, trace, name)
        is_bottom = index >= len(quantities) - column_count
        trace_axis.tick_params(labelbottom=is_bottom)
        rank_axis.set(xticks=[], yticks=[])
        if is_bottom:
            trace_axis.set_xlabel("sweep (warm-up shaded)" if trace.warmup_draws else "sweep")
            rank_axis.set_xlabel("frequency" if name == "speaker" else "ranks")
    for axis in unused_axes:
        axis.remove()
    _draw_status(figure, trace, chain_count=len(trace.draws[quantities[0]]))
    return figure


def _draw_status(figure: Figure, trace: ChainTrace, chain_count: int) -> None:
    if trace.is_running:
        status, colour = "running", "C1"
    elif trace.converged is None:
        status, colour = "fixed length", "0.3"
    elif trace.converged:
        status, colour = "converged", "C2"
    else:
        status, colour = "not converged", "C3"
    size = f"{chain_count} chain{'s' if chain_count > 1 else ''}, {trace.sweep_count:,} sweeps"
    top = 1 - 0.08 / figure.get_figheight()
    figure.text(0.02, top, status, color=colour, weight="bold", va="top", fontsize=11)
    figure.text(0.98, top, size, ha="right", va="top", fontsize=11)
    if chain_count > _MAX_CHAIN_LINES:
        legend = "bands: 50 and 90% of chains; line: most atypical"
        figure.text(0.98, 1 - 0.29 / figure.get_figheight(), legend, ha="right", va="top", fontsize=9, color="0.3")


def _draw_quantity(trace_axis: Axes, rank_axis: Axes, trace: ChainTrace, name: str) -> None:
    draws = trace.draws[name]
    warmup_draws = trace.warmup_draws.get(name, draws[:, :0])
    title = _TITLES.get(name, name.replace("_", " "))
    if draws.ndim > 2:
        component_count = math.prod(draws.shape[2:])
        component_index = _find_worst_component(draws.reshape(*draws.shape[:2], component_count))
        draws = draws.reshape(*draws.shape[:2], component_count)[..., component_index]
        warmup_draws = warmup_draws.reshape(*warmup_draws.shape[:2], component_count)[..., component_index]
        title += f" [{component_index}]"

    warmup_count = warmup_draws.shape[1]
    values = np.concatenate([warmup_draws, draws], 1)
    stride = math.ceil(values.shape[1] / _MAX_PLOTTED_SWEEPS)
    sweeps = np.arange(-warmup_count, draws.shape[1])[::stride]
    if name == "speaker":
        _draw_speakers(trace_axis, rank_axis, sweeps, values[:, ::stride], draws, trace.speaker_names)
    else:
        _draw_scalar(trace_axis, rank_axis, sweeps, values[:, ::stride], draws)
    if warmup_count:
        trace_axis.axvspan(-warmup_count - 0.5, -0.5, color="black", alpha=0.1, linewidth=0, zorder=3)
    trace_axis.set_xlim(-warmup_count - 0.5, draws.shape[1] - 0.5)
    trace_axis.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))

    title_offset = 0.06 - _MARGINS.left  # inches
    trace_axis.annotate(title, (0, 1), (72 * title_offset, 6), xycoords="axes fraction", textcoords="offset points")
    if name in trace.diagnostics:
        rhat, ess = trace.diagnostics[name]
        text = f"R-hat {rhat:.3f}, ESS {ess:,.0f}"
        rank_axis.annotate(text, (1, 1), (0, 6), xycoords="axes fraction", textcoords="offset points", ha="right")


def _find_worst_component(draws: NDArray[Any]) -> int:
    """Return the component of `draws` (chain, draw, component) with the largest variance between half chains."""
    half_chain_means = np.concatenate([half.mean(1) for half in np.array_split(draws, min(2, draws.shape[1]), 1)])
    is_constant = np.ptp(draws, axis=(0, 1)) == 0
    variance_fraction = half_chain_means.var(0) / np.where(is_constant, np.inf, draws.var((0, 1)) + 1e-30)
    return int(variance_fraction.argmax())


def compute_rank_histograms(draws: NDArray[Any]) -> NDArray[Any]:
    """Return the density (chain, bin) of each chain's ranks among all `draws` (chain, draw); 1 is uniform.

    Ties are broken at random, with a fixed seed.
    """
    chain_count, draw_count = draws.shape
    bin_count = min(_MAX_RANK_BIN_COUNT, max(2, draw_count // _MIN_DRAWS_PER_RANK_BIN))
    shuffled_indices = np.random.default_rng(0).permutation(draws.size)
    sorted_indices = shuffled_indices[draws.ravel()[shuffled_indices].argsort(kind="stable")]
    chain_indices = sorted_indices // draw_count
    bin_indices = np.arange(draws.size) * bin_count // draws.size
    counts = np.bincount(chain_indices * bin_count + bin_indices, minlength=chain_count * bin_count)
    return counts.reshape(chain_count, bin_count) * bin_count / draw_count


def _draw_scalar(
    trace_axis: Axes, rank_axis: Axes, sweeps: NDArray[Any], values: NDArray[Any], draws: NDArray[Any]
) -> None:
    """Draw `values` (chain, point) against `sweeps` (point,), and the rank histograms of `draws` (chain, draw)."""
    histograms = compute_rank_histograms(draws)
    atypical_index = int(histograms.var(1).argmax())
    _draw_lines_or_bands(trace_axis, sweeps, values, atypical_index)
    trace_axis.yaxis.set_major_locator(MaxNLocator(3))
    trace_axis.ticklabel_format(axis="y", useOffset=False, style="plain")
    finite_draws = draws[np.isfinite(draws)]
    if finite_draws.size and np.ptp(finite_draws) > 0:
        margin = _WARMUP_RANGE_FACTOR * np.ptp(finite_draws)
        low, high = trace_axis.get_ylim()
        trace_axis.set_ylim(max(low, finite_draws.min() - margin), min(high, finite_draws.max() + margin))

    bin_edges = np.linspace(0, 1, histograms.shape[1] + 1)
    _draw_lines_or_bands(rank_axis, bin_edges.repeat(2)[1:-1], histograms.repeat(2, 1), atypical_index)
    rank_axis.axhline(1, color="black", linestyle=":", linewidth=1)
    rank_axis.set(xlim=(0, 1), ylim=(0, max(2, 1.05 * histograms.max())))


def _draw_lines_or_bands(axis: Axes, x: NDArray[Any], values: NDArray[Any], atypical_index: int) -> None:
    """Draw `values` (chain, point) as a line per chain, or as quantile bands with the chain `atypical_index`."""
    if len(values) <= _MAX_CHAIN_LINES:
        axis.plot(x, values.T, linewidth=1, alpha=0.85)
        return
    outer_low, inner_low, inner_high, outer_high = np.quantile(values, _BAND_QUANTILES, axis=0)
    axis.fill_between(x, outer_low, outer_high, color="C0", alpha=0.3, linewidth=0)
    axis.fill_between(x, inner_low, inner_high, color="C0", alpha=0.6, linewidth=0)
    axis.plot(x, values[atypical_index], color="C1", linewidth=0.8)


def _draw_speakers(
    trace_axis: Axes,
    frequency_axis: Axes,
    sweeps: NDArray[Any],
    values: NDArray[Any],
    draws: NDArray[Any],
    speaker_names: Sequence[str],
) -> None:
    """Draw a row per visited speaker, whose height is the fraction of the chains of `values` (chain, point) there."""
    visited_indices, visit_counts = np.unique(np.concatenate([values, draws], 1), return_counts=True)
    speaker_indices = visited_indices[np.argsort(-visit_counts, kind="stable")][:_MAX_PLOTTED_SPEAKERS].astype(int)
    for row, speaker_index in enumerate(speaker_indices):
        baseline = 0.4 + row
        chain_fraction = (values == speaker_index).mean(0)
        trace_axis.fill_between(sweeps, baseline, baseline - 0.8 * chain_fraction, step="mid", color="C0", linewidth=0)
        frequency = (draws == speaker_index).mean()
        frequency_axis.barh(row, frequency, color="C0", alpha=0.4)
        frequency_axis.text(0.05, row, f"{frequency:.2f}", va="center", fontsize=9)
    names = [speaker_names[index] if index < len(speaker_names) else None for index in speaker_indices]
    row_limits = (max(2, len(names)) - 0.5, -0.5)
    trace_axis.set_yticks(range(len(names)), label_speakers(names, 9), fontsize=9)
    trace_axis.set_ylim(row_limits)
    frequency_axis.set(xlim=(0, 1), ylim=row_limits)
