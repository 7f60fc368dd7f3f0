"""Printing a sweep's summary."""

import math
from collections.abc import Sequence
from typing import Any

from speechmc.cli.terminal import print_table

PRINTED_METRICS = ("accuracy", "false_accept", "si_sdr_gain_db", "stoi", "pesq", "coverage", "crps_ratio", "der")
_CONDITION_DEFAULTS = {"snr_db": math.inf, "ratio_db": None, "channel": "none"}  # omitted if every row has the default


def print_summary(rows: Sequence[dict[str, Any]]) -> None:
    """Print the `rows` of summary.csv with one line per method and condition, and one column per metric."""
    key_columns = ["method", "noise"]
    for column, default in _CONDITION_DEFAULTS.items():
        if any(row[column] != default for row in rows):
            key_columns.append(column)
    metrics = [metric for metric in PRINTED_METRICS if any(row["metric"] == metric for row in rows)]
    methods = list(dict.fromkeys(row["method"] for row in rows))

    values_by_key: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in sorted(rows, key=lambda row: methods.index(row["method"])):
        key = tuple(row[column] for column in key_columns)
        values_by_key.setdefault(key, {})[row["metric"]] = row["value"]
    table_rows = [[*key, *map(values.get, metrics)] for key, values in values_by_key.items()]
    print_table([*key_columns, *metrics], table_rows)
