"""Reading and writing CSV in the forms that spreadsheets save and open."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from speechmc.errors import SettingsError

_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")


class NumberedLine(NamedTuple):
    """A line of a text file, without its terminator."""

    number: int  # from one
    text: str


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write the `columns` of `rows` to `path` as CSV. A missing value becomes an empty cell.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe, which this module's readers remove.
    """
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(columns)
        writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)


def read_text(path: Path) -> str:
    """Read the UTF-8 file at `path`, which may have a byte order mark. Raise `SettingsError` on failure."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)") from error


def read_lines(path: Path) -> list[NumberedLine]:
    """Return the non-blank lines of the file at `path`.

    A byte order mark also starts a line: it remains wherever files that have one were concatenated.
    """
    return [
        NumberedLine(number, text)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        for text in line.split(_BYTE_ORDER_MARK)
        if text.strip()
    ]


def strip_quotes(field: str) -> str:
    """Remove the double quotes that a user or a spreadsheet has put around a `field` of a format without quoting."""
    match = re.fullmatch(r'"([^"]*)"', field)
    return match[1] if match else field


def read_table(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of a file that `write_table` wrote to `path`."""
    for row in csv.DictReader(io.StringIO(read_text(path))):
        yield {column: _unescape_cell(str(cell or "")) for column, cell in row.items()}


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells in `columns` of each non-empty row of the user's table at `path`.

    The header may be on any line. It determines the delimiter and the order of the columns.
    """
    text = read_text(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = _find_header(reader, columns)
            if header is None:
                continue
            for column in columns:
                if header.count(column) > 1:
                    raise SettingsError(f"{path} has two columns called {column}")
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise SettingsError(f"{path}, line {reader.line_num}: there are more cells than columns")
                cells_by_column = dict(zip(header, row))
                cells = [_unescape_cell(cells_by_column.get(column, "").strip()) for column in columns]
                if any(cells):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise SettingsError(f"{path}, line {reader.line_num}: {error}") from error
        return
    raise SettingsError(f"{path} has no header with the columns {', '.join(columns)}")


def _find_header(rows: Iterator[list[str]], columns: Sequence[str]) -> list[str] | None:
    """Consume `rows` up to the first that contains all `columns`, and return it in snake case."""
    for row in rows:
        header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in row]
        if set(columns) <= set(header):
            return header
    return None


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and _FORMULA_PREFIX.match(value):
        return f"'{value}"
    return value


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell[1:]) else cell
