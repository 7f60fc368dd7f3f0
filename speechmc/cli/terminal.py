"""Tables, messages and progress bars."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], decimals: int = 2) -> None:
    """Print aligned columns. No cell is truncated or wrapped, so the output can be searched.

    Args:
        header: The column titles.
        rows: One value per column in each row. A column that contains a number is right-aligned.
        decimals: The precision of floats.
    """
    rows = list(rows)
    is_numeric = [any(isinstance(row[index], int | float) for row in rows) for index in range(len(header))]
    formatted_rows = [[format_value(value, decimals) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*formatted_rows)]
    for row in formatted_rows:
        print_message("  ".join(map(_pad_cell, row, widths, is_numeric)).rstrip())


def print_message(message: str = "") -> None:
    """Print `message` to standard output, escaping the characters that its encoding lacks."""
    _print_line(message, sys.stdout)


def print_warning(message: str) -> None:
    """Print `message` to standard error as one line."""
    _print_line(f"speechmc: {format_value(message)}", sys.stderr)


@contextmanager
def show_progress(title: str, *, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that sets the completed fraction. The bar appears if `enabled`, and only on a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (enabled and console.is_terminal)) as progress:
        task_id = progress.add_task(title, total=1.0)
        yield lambda fraction: progress.update(task_id, completed=fraction)


def format_value(value: Any, decimals: int = 2) -> str:
    """Format `value` for a terminal: a float with `decimals` digits, None as "-", and text with controls escaped."""
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    if value is None:
        return "-"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def _print_line(text: str, stream: TextIO | None) -> None:
    """Print `text`, or discard it if `stream` is closed, so that the command still finishes with its own status."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # the reader, such as head, has exited; later writes and the final flush must not fail
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, stream.fileno())
        os.close(null_descriptor)


def _pad_cell(cell: str, width: int, is_right_aligned: bool) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if is_right_aligned else cell + padding
