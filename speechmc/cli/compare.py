"""`speechmc compare`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from speechmc.cli.summaries import PRINTED_METRICS, print_summary
from speechmc.cli.terminal import print_message, print_table, print_warning
from speechmc.errors import SettingsError
from speechmc.evaluation.comparison import compare_runs, find_runs

_DIFFERENCE_COLUMNS = ("method", "against", "metric", "difference", "low", "high", "n")


def run_command(arguments: Namespace) -> int:
    """Compare the runs in `arguments.inputs`, and return the exit status."""
    if arguments.overrides:  # this command has no settings, so the argument is a missing path that contains "="
        raise SettingsError(f"there is no directory {arguments.overrides[0]}")
    report_comparison(arguments.inputs, arguments.out)
    return 0


def report_comparison(run_paths: Sequence[Path], output_directory: Path) -> None:
    """Compare the runs below `run_paths`, write the comparison to `output_directory`, and print its summary."""
    comparison = compare_runs(find_runs(run_paths), output_directory)
    print_summary(comparison.summary_rows)
    overall_differences = [
        [row[column] for column in _DIFFERENCE_COLUMNS]
        for row in comparison.difference_rows
        if row["noise"] == "all" and row["metric"] in PRINTED_METRICS
    ]
    if overall_differences:
        print_message("\nPaired differences over all conditions, with 95% intervals:\n")
        print_table(_DIFFERENCE_COLUMNS, overall_differences, decimals=3)
    for pairing in comparison.pairings:
        if pairing.paired_count < max(pairing.trial_count, pairing.reference_trial_count):
            print_warning(
                f"warning: {pairing.series} has {pairing.trial_count} trials and {pairing.reference_series} has"
                f" {pairing.reference_trial_count}; their differences use the {pairing.paired_count} that both have,"
                " but the summary and the figures use all"
            )
    print_message(f"\nsummary.csv, differences.csv, scaling.csv and figures/ are in {output_directory}")
    print_message(f"To see the curves: tensorboard --logdir {output_directory / 'tensorboard'}")
