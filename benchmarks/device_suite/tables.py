"""The results as CSV, as a line of progress for each row, and as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

from device_suite.cases import DIARIZATION, Case, Mode, Workload
from device_suite.row import Row, Status
from speechmc.files import write_atomically
from speechmc.pipeline.tables import write_table

_FIGURE_FIELDS = [field.name for field in fields(Row) if field.name not in ("case", "status", "detail")]
_CSV_COLUMNS = ["workload", "size", "device", "mode", "status", *_FIGURE_FIELDS, "detail"]
_TIMED_TITLES = {
    "speed": "Times real time",
    "setup_seconds": "Set-up time, s",
    "peak_megabytes": "Peak memory, MB",
    "ess_per_second": "ESS per second",
}
_COUNTED_TITLES = {
    "launches": "Launches per call",
    "traffic_megabytes": "Memory traffic, MB per second of audio",
    "captures": "Captures",
    "compilations": "Compilations",
}


def get_series_label(case: Case) -> str:
    """Return the column or the curve that `case` belongs to."""
    if case.is_counted:
        return case.mode.capitalize()
    return f"GPU, {case.mode}" if case.device == "cuda" else "CPU"


def list_series_labels(rows: Iterable[Row]) -> list[str]:
    """Return the distinct series of `rows`: the CPU's, and then the GPU's in the order of `Mode`."""
    cases = sorted((row.case for row in rows), key=lambda case: (case.device, list(Mode).index(case.mode)))
    return list(dict.fromkeys(map(get_series_label, cases)))


def has_default_size(case: Case) -> bool:
    return case.size == case.workload.get_size(case.device)


def get_size_unit(workload: Workload) -> str:
    return "minutes" if workload.method == DIARIZATION else "files"


def format_row(row: Row) -> str:
    """Return `row` as one line."""
    figures = [
        f"{name}={_format_number(value)}" for name in _FIGURE_FIELDS if (value := getattr(row, name)) is not None
    ]
    status = [] if row.status is Status.OK else [f"{row.status}:"]
    return " ".join([f"{_describe_case(row.case):72}", *status, *figures, row.detail]).rstrip()


def write_csv(rows: Sequence[Row], path: Path) -> None:
    """Replace `path` with a table of `rows`."""
    records = [
        {**vars(row), **row.case._asdict(), "workload": row.case.workload.name, "device": _get_device_cell(row.case)}
        for row in rows
    ]
    with write_atomically(path) as temporary_path:
        write_table(temporary_path, _CSV_COLUMNS, records)


def write_markdown(rows: Sequence[Row], environment: str, path: Path) -> None:
    """Replace `path` with `environment`, a table for each figure at the default sizes, and the notes of `rows`."""
    timed_rows = [row for row in rows if not row.case.is_counted and has_default_size(row.case)]
    counted_rows = [row for row in rows if row.case.is_counted]
    tables = [_format_table(timed_rows, name, title) for name, title in _TIMED_TITLES.items()]
    tables += [_format_table(counted_rows, name, title) for name, title in _COUNTED_TITLES.items()]
    tables.append(_format_table(timed_rows, "size", "Files of 2 s; minutes of diarization"))
    noted_rows = [row for row in rows if row.detail and row.status is not Status.SKIPPED]
    notes = "\n".join(f"- {_describe_case(row.case)}: {row.status}. `{row.detail}`" for row in noted_rows)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n\n".join(filter(None, [environment, *tables, notes])) + "\n", "utf-8")


def _get_device_cell(case: Case) -> str:
    return "counted" if case.is_counted else case.device


def _describe_case(case: Case) -> str:
    return f"{case.workload.name}, {case.size} {get_size_unit(case.workload)}, {_get_device_cell(case)}, {case.mode}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 10 else f"{value:.2f}"


def _format_table(rows: Sequence[Row], field_name: str, title: str) -> str:
    """Return the figure `field_name` by workload and series, or nothing if no row has it. Speeds also show statuses."""
    cells: dict[str, dict[str, str]] = {}
    shown_rows = []
    for row in rows:
        value = row.case.size if field_name == "size" else getattr(row, field_name)
        if value is not None or field_name == "speed":
            cell = str(row.status) if value is None else _format_number(value)
            cells.setdefault(row.case.workload.name, {})[get_series_label(row.case)] = cell
            shown_rows.append(row)
    if not cells:
        return ""
    labels = list_series_labels(shown_rows)
    lines = [[name, *(values.get(label, "") for label in labels)] for name, values in cells.items()]
    header = [[title, *labels], ["---"] * (1 + len(labels))]
    return "\n".join(f"| {' | '.join(line)} |" for line in header + lines)
