"""`task=sbc`: simulation-based calibration (Talts and others, 2018) of the built-in samplers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.device import resolve_device
from speechmc.batching.precision import use_inference_precision
from speechmc.config.compose import dump_settings, get_method_name
from speechmc.config.evaluation import Evaluation
from speechmc.errors import SettingsError
from speechmc.evaluation.output_marker import check_output_directory, mark_output_directory
from speechmc.files import write_atomically
from speechmc.gibbs.autoregressive import sbc as autoregressive_sbc
from speechmc.gibbs.collapsed import sbc as collapsed_sbc
from speechmc.inference.randomness import Randomness
from speechmc.pipeline.output_directory import Row
from speechmc.pipeline.tables import write_table
from speechmc.reporting.sbc_figures import RankHistogram, plot_rank_histograms
from speechmc.reporting.tensorboard_writer import TensorBoardWriter

COLUMNS = ("method", "quantity", "replications", "p_value", "adjusted_p_value")
TABLE_NAME = "sbc.csv"

_RANK_COLUMNS = ("method", "quantity", "replication", "rank")
_OUTPUT_NAMES = (TABLE_NAME, "ranks.csv", "config.yaml", "figures", "tensorboard")
_OUTPUT_KIND = "calibration"
_DEFAULT_BATCH_SIZE = 250  # replications; bounds the memory
_MAX_BIN_COUNT = 10
_NULL_SAMPLE_COUNT = 99_999  # the smallest p-value is 1e-5

RankFunction = Callable[[int, int, Randomness], dict[str, Tensor]]
Ranks = Mapping[str, NDArray[np.int64]]  # by quantity, each (replication,)

_RANK_FUNCTIONS: dict[str, RankFunction] = {
    "collapsed": collapsed_sbc.compute_sbc_ranks,
    "ar": autoregressive_sbc.compute_sbc_ranks,
}


def run_calibration(
    settings: Evaluation, output_directory: Path, on_progress: Callable[[float], None] = lambda fraction: None
) -> list[Row]:
    """Rank simulated true values among posterior draws, test the ranks for uniformity, and write the results.

    Args:
        settings: `methods` are the samplers, `repeats` the replications, and `samples` the draws of each.
        output_directory: Created if necessary. The outputs of an earlier calibration are overwritten.
        on_progress: Called after each batch with the finished fraction.

    Returns:
        The rows of sbc.csv.
    """
    methods = settings.methods or [get_method_name(settings.sampler) or "custom"]
    for method in methods:
        if method not in _RANK_FUNCTIONS:
            raise SettingsError(f"methods: task=sbc has no {method}; the choices are {', '.join(_RANK_FUNCTIONS)}")
    device = resolve_device(settings.device)
    check_output_directory(output_directory, _OUTPUT_KIND, _OUTPUT_NAMES)
    mark_output_directory(output_directory, _OUTPUT_KIND)

    test_rows: list[Row] = []
    rank_rows: list[Row] = []
    with closing(TensorBoardWriter(output_directory)) as writer:
        for method_index, method in enumerate(methods):
            for finished_count, ranks in _accumulate_ranks(_RANK_FUNCTIONS[method], settings, device):
                histograms = {name: compute_rank_histogram(values, settings.samples) for name, values in ranks.items()}
                for name, histogram in histograms.items():
                    figure = plot_rank_histograms({name: histogram}, method)
                    writer.trace_writer.log_figure(f"{method}/{name}", figure, finished_count)
                writer.trace_writer.writer.flush()
                on_progress((method_index + finished_count / settings.repeats) / len(methods))
            writer.write_figure_files(f"sbc_{method}", plot_rank_histograms(histograms, method))
            test_rows += _tabulate_tests(method, histograms)
            rank_rows += _tabulate_ranks(method, ranks)

    with write_atomically(output_directory / "config.yaml") as temporary_path:
        temporary_path.write_text(dump_settings(settings), "utf-8")
    with write_atomically(output_directory / "ranks.csv") as temporary_path:
        write_table(temporary_path, _RANK_COLUMNS, rank_rows)
    with write_atomically(output_directory / TABLE_NAME) as temporary_path:
        write_table(temporary_path, COLUMNS, test_rows)
    return test_rows


def compute_rank_histogram(ranks: NDArray[np.int64], draw_count: int) -> RankHistogram:
    """Bin `ranks`, which lie in 0, ..., `draw_count`, and test their uniformity by Pearson's statistic.

    The statistic's null distribution is simulated, so the p-value is valid for any number of ranks.
    """
    rank_count = draw_count + 1
    bin_count = min(_MAX_BIN_COUNT, rank_count)
    bin_edges = np.arange(bin_count + 1) * rank_count // bin_count
    counts = np.histogram(ranks, bin_edges)[0]
    bin_probabilities = np.diff(bin_edges) / rank_count
    expected_counts = len(ranks) * bin_probabilities
    null_counts = np.random.default_rng(0).multinomial(len(ranks), bin_probabilities, _NULL_SAMPLE_COUNT)
    statistics = ((np.vstack([counts, null_counts]) - expected_counts) ** 2 / expected_counts).sum(1)
    is_as_extreme = (statistics > statistics[0]) | np.isclose(statistics, statistics[0])
    return RankHistogram(bin_edges, counts, float(is_as_extreme.mean()))


def _accumulate_ranks(
    compute_ranks: RankFunction, settings: Evaluation, device: torch.device
) -> Iterator[tuple[int, Ranks]]:
    """After each batch, yield the number of finished replications and all their ranks."""
    randomness = Randomness(settings.seed, device)
    batch_size = settings.batch_trials or _DEFAULT_BATCH_SIZE
    batches = defaultdict(list)
    for start in range(0, settings.repeats, batch_size):
        end = min(start + batch_size, settings.repeats)
        with use_inference_precision(device):
            for name, ranks in compute_ranks(end - start, settings.samples, randomness).items():
                batches[name].append(ranks.cpu().numpy())
        yield end, {name: np.concatenate(ranks) for name, ranks in batches.items()}


def _tabulate_tests(method: str, histograms: Mapping[str, RankHistogram]) -> Iterator[Row]:
    for name, histogram in histograms.items():
        yield {
            "method": method,
            "quantity": name,
            "replications": int(histogram.counts.sum()),
            "p_value": histogram.p_value,
            "adjusted_p_value": min(1.0, histogram.p_value * len(histograms)),  # Bonferroni's correction
        }


def _tabulate_ranks(method: str, ranks: Ranks) -> Iterator[Row]:
    for name, values in ranks.items():
        for replication, rank in enumerate(values.tolist()):
            yield {"method": method, "quantity": name, "replication": replication, "rank": rank}
