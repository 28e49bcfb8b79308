"""Reads text files as records: one JSON object for each row, with the line on which it starts.

Nothing here guesses a type. CSV cells stay strings, and JSON stays as it was written.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from datamodules.core.errors import PacklightError
from datamodules.reading.row import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, column_key

TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLE_SUFFIXES)
_HEADER_SEARCH_LINES = 30
_BLOCK = 1 << 20
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")


class Record(NamedTuple):
    line: int
    text: str
    problem: str = ""


class _Unreadable(Exception):
    """A fault, as (line, problem), after which the rest of the file cannot be trusted."""


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_file(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    """The rows of a JSONL, JSON, CSV or TSV file. `known_columns` tell a table's header from a title above it."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            if data_suffix(path) in TABLE_SUFFIXES:
                yield from _table(_lines(file), known_columns)
                return
            is_array = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            if is_array or data_suffix(path) == ".json":
                yield from _json_values(file, is_array)
            else:
                yield from (Record(number, line) for number, line in enumerate(_lines(file), 1) if line.strip())
    except _Unreadable as fault:
        raise PacklightError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise PacklightError(f"{path} cannot be read: {error}.") from None


def _checked(text: str, line: int) -> str:
    if (not text.isascii() or "\x00" in text) and (match := _UNDECODABLE.search(text)):
        line += text.count("\n", 0, match.start())
        cause = "the text is not UTF-8" + ", or holds a stray NUL character" * (match[0] == "\x00")
        raise _Unreadable(line, f"{cause}. Save the file as plain text with the UTF-8 encoding.")
    return text


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise _Unreadable(number, TOO_LARGE)
        yield _checked(line, number)


def _json_values(file: TextIO, is_array: bool) -> Iterator[Record]:
    """Streams the items of an array, or values that follow one another, holding one block at a time."""
    decoder = json.JSONDecoder(parse_int=str)
    text, at, line = _checked(file.read(_BLOCK), 1), 0, 1
    if is_array:
        text = text.replace("[", " ", 1)
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if is_array and text.startswith("]", at):
            is_array, at = False, at + 1
            continue
        try:
            end = decoder.raw_decode(text, at)[1]
        except RecursionError:
            raise _Unreadable(line, TOO_DEEP) from None
        except json.JSONDecodeError as error:
            held = len(text) - at
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if cut_short and held > MAX_ROW_CHARS:
                raise _Unreadable(line, TOO_LARGE) from None
            if cut_short and (more := file.read(max(_BLOCK, held))):
                text, at = _checked(text[at:] + more, line), 0
                continue
            if held:
                line += text.count("\n", at, error.pos)
                raise _Unreadable(line, f"not valid JSON ({error.msg}). Mend the file at that line.") from None
            if is_array:
                raise _Unreadable(line, "the file ends before its closing ']'. It may be incomplete.") from None
            return
        yield Record(line, text[at:end])
        line, at = line + text.count("\n", at, end), end


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """Finds the header and separator: those that give the most known names, then the most cells, then the first."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        reader = csv.reader([lines[index]], delimiter=separator, skipinitialspace=True)
        cells = {column_key(cell) for cell in next(reader, [])} - {""}
        return len(cells.intersection(known_columns)), len(cells) > 1, -index, len(cells)

    return max(((index, separator) for index in range(len(lines)) for separator in ",;\t|"), key=merit)


def _table(lines: Iterator[str], known_columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    if not top:
        return
    skipped, separator = _find_header(top, known_columns)
    # A cell's leading space is part of its text, unless the header shows that one follows every separator.
    is_spaced = top[skipped].count(separator) == top[skipped].count(f"{separator} ") > 0
    rows = _cells(chain(top[skipped:], lines), separator, is_spaced, skipped)
    line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    keys = [column_key(name) for name in names]
    for key in known_columns:
        if keys.count(key) > 1:
            raise _Unreadable(line, f"two columns are named '{key}'. Rename or remove one.")
    for line, cells in rows:
        problem = ""
        if any(keys[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
            problem = (
                f"the row has {len(cells)} cells and the header has {len(header)}. "
                f"Give each column a cell, and put cells that contain {separator!r} in double quotes."
            )
        elif cells == header:
            problem = "the header is repeated here. Remove this line."
        yield Record(line, json.dumps({name: cell for name, cell in zip(names, cells, strict=False) if name}), problem)


def _cells(lines: Iterable[str], separator: str, is_spaced: bool, skipped: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        remedy = 'Put the cell in double quotes, and write a quote inside it as "".'
        problem = TOO_LARGE if "field limit" in str(error) else f"a cell's quotes are not balanced. {remedy}"
        raise _Unreadable(line, problem) from None
