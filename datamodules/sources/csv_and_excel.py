"""Reads the rows of a CSV, TSV or Excel table as records, below a header that may have a title above it."""

import csv
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, time
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from datamodules.sources.cell_values import MAX_ROW_CHARS, NUMBER, TOO_LARGE, Record, Unreadable, column_key
from datamodules.sources.decompression_limits import (
    MAX_MERGED_CELLS,
    MAX_UNPACKED_EXCEL,
    BlankLineCounter,
    check_unpacked,
)
from packlight.errors import PacklightError, first_line

_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_HEADER_SEARCH_LINES = 30
TOTALS = ("total", "totals", "grand_total", "subtotal", "sum", "average", "mean")
"""What a spreadsheet calls a row that sums up the others."""

Cells = Iterator[tuple[int, list[str]]]
"""The rows of a table that are not empty, each with its line number."""


def text_table(lines: Iterator[str], known_columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    if not top:
        return

    def header_score(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        return _header_score(
            next(csv.reader([top[index]], delimiter=separator, skipinitialspace=True), []), index, known_columns
        )

    skipped, separator = max(
        ((index, separator) for index in range(len(top)) for separator in ",;\t|"), key=header_score
    )
    # A cell's leading space is part of its text, unless the header shows that one follows every separator.
    is_spaced = top[skipped].count(separator) == top[skipped].count(f"{separator} ") > 0
    remedy = f"Give each column a cell, and put cells that contain {separator!r} in double quotes."
    yield from _records(_cells(chain(top[skipped:], lines), separator, is_spaced, skipped), known_columns, remedy)


def excel_table(path: Path, name: str, sheet: str | None, known_columns: Collection[str]) -> Iterator[Record]:
    if find_spec("openpyxl") is None:
        raise PacklightError(
            f'{name}: reading Excel files needs an extra. Install it with: pip install "packlight[excel]"'
        )
    from openpyxl import load_workbook

    try:
        _check_workbook(path)
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and the like.
            book = load_workbook(path, data_only=True)
    except Exception as error:  # A damaged archive, and the XML in it, raise many unrelated types.
        raise PacklightError(f"{name} cannot be read as an Excel file: {first_line(error)}") from None
    filled = [page.title for page in book.worksheets if any(c.value is not None for c in _stored_cells(page))]
    if (sheet is None and len(filled) > 1) or (sheet is not None and str(sheet) not in book.sheetnames):
        names = filled or book.sheetnames
        raise PacklightError(
            f"{name} has the sheets {', '.join(names)}. Choose one with '{{path: {name}, sheet: {names[0]}}}'."
        )
    names = filled if sheet is None else [str(sheet)]
    rows = _sheet_rows(book[names[0]]) if names else []
    top = [_padded(cells, 0) for _, cells in rows[:_HEADER_SEARCH_LINES]]
    skipped = max(range(len(top)), key=lambda index: _header_score(top[index], index, known_columns), default=0)
    width = max(map(len, top), default=0)
    padded = ((line, _padded(cells, width)) for line, cells in rows[skipped:])
    yield from _records(padded, known_columns, "Give each column a heading.")


def _check_workbook(path: Path) -> None:
    """Refuses a workbook that is too large. openpyxl holds it all in memory, with an object for each merged cell."""
    from openpyxl.worksheet.cell_range import CellRange

    with ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        check_unpacked("it", path.stat().st_size, unpacked, MAX_UNPACKED_EXCEL, "Save it as CSV.")
        merged = (found for member in archive.infolist() for found in _MERGED_RANGE.findall(archive.read(member)))
        sizes = (CellRange(found.decode()).size for found in merged)
        if sum(size["rows"] * size["columns"] for size in sizes) > MAX_MERGED_CELLS:
            raise ValueError(f"it has more than the limit of {MAX_MERGED_CELLS:,} merged cells. Unmerge them.")


def _stored_cells(sheet: Any) -> Iterable[Any]:
    """Returns only the stored cells. `iter_rows` creates every empty cell up to the last: up to 17 billion."""
    return sheet._cells.values()


def _padded(cells: dict[int, str], width: int) -> list[str]:
    return [cells.get(column, "") for column in range(1, max(width, *cells) + 1)]


class _FormulaError(str):
    """The text of a cell whose formula has failed, such as `#N/A`."""


def _sheet_rows(sheet: Any) -> list[tuple[int, dict[int, str]]]:
    """Returns the rows that are not empty, by column. A cell merged over several rows is repeated in each."""
    rows: dict[int, dict[int, str]] = {}
    for cell in _stored_cells(sheet):
        if cell.value is not None and (text := _cell_text(cell)):
            rows.setdefault(cell.row, {})[cell.column] = text
    for merged in sheet.merged_cells.ranges:
        for line in range(merged.min_row + 1, merged.max_row + 1):
            if line in rows and merged.min_row in rows:
                rows[line][merged.min_col] = rows[merged.min_row].get(merged.min_col, "")
    return sorted(rows.items())


def _cell_text(cell: Any) -> str:
    """Returns a cell's text as it was entered. Excel keeps every number as a float, every date with a time,
    and control characters escaped."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return _FormulaError(value)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(int(value)) if isinstance(value, float) and value.is_integer() else unescape(str(value))


def _header_score(cells: list[str], index: int, known_columns: Collection[str]) -> tuple[int, bool, int, int]:
    """Scores a line as the header: by its known column names, then by having several cells, then by coming first."""
    keys = {column_key(cell) for cell in cells} - {""}
    return len(keys.intersection(known_columns)), len(keys) > 1, -index, len(keys)


def _records(rows: Cells, known_columns: Collection[str], remedy: str) -> Iterator[Record]:
    line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    keys = [column_key(name) for name in names]
    for key in known_columns:
        if keys.count(key) > 1:
            raise Unreadable(line, f"two columns are named '{key}'. Rename or remove one.")
    # Columns with no name, or with that of an earlier one, get names by which they can be reported as unread.
    names = [
        name if name and name not in names[:at] else f"{name} (column {at + 1})".strip()
        for at, name in enumerate(names)
    ]
    for line, cells in rows:
        if sum(map(len, cells)) > MAX_ROW_CHARS:  # Excel stores a text once, however many cells hold it.
            yield Record(line, "{}", TOO_LARGE)
            continue
        problem = ""
        if any(keys[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
            problem = f"the row has {len(cells)} cells and the header has {len(header)}. {remedy}"
        elif cells == header:
            problem = "the header is repeated here. Remove this line."
        elif _is_total(cells):
            problem = "this looks like a spreadsheet's row of totals. Remove it."
        elif failed := [
            (k, c) for k, c in zip(keys, cells, strict=False) if type(c) is _FormulaError and k in known_columns
        ]:
            problem = "the column '{}' holds Excel's error {}. Mend the cell, or remove the row.".format(*failed[0])
        named = {name: cell for name, key, cell in zip(names, keys, cells, strict=False) if key or cell.strip()}
        yield Record(line, json.dumps(named), problem)


def _is_total(cells: list[str]) -> bool:
    """Whether a row has a word such as "Total", then only numbers, and an empty cell where other rows have text."""
    word, *rest = [cell.strip() for cell in cells if cell.strip()] or [""]
    is_named = column_key(word[:20].rstrip(":")) in TOTALS
    return is_named and 0 < len(rest) < len(cells) - 1 and all(map(NUMBER.fullmatch, rest))


def _cells(lines: Iterable[str], separator: str, is_spaced: bool, skipped: int) -> Cells:
    line, row_chars, blanks = skipped + 1, 0, BlankLineCounter()

    def within_limit() -> Iterator[str]:
        """Yields lines, and refuses a row that is too large. csv's limit is for one cell, and other libraries
        raise it for the whole process."""
        nonlocal row_chars
        for text in lines:
            if (row_chars := row_chars + len(text)) > MAX_ROW_CHARS:
                raise Unreadable(line, TOO_LARGE)
            yield text

    reader = csv.reader(within_limit(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                blanks.allow(row_chars)
                yield line, cells
            else:
                blanks.skip(line, skipped + reader.line_num + 1 - line, row_chars)
            line, row_chars = skipped + reader.line_num + 1, 0
    except csv.Error:
        remedy = 'Put the cell in double quotes, and write a quote inside it as "".'
        raise Unreadable(line, f"a cell's quotes are not balanced. {remedy}") from None
