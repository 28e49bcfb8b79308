"""Reads JSON files and tables as records.

Nothing here guesses a type. A table's cells stay strings, and JSON stays as it was written.
"""

import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from datamodules.core.urls import RemoteFile
from datamodules.sources.cell_values import (
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    Record,
    Unreadable,
    WrittenFloat,
    as_json,
    column_key,
)
from datamodules.sources.csv_and_excel import excel_table, text_table
from datamodules.sources.decompression_limits import BlankLineCounter
from packlight.errors import PacklightError

EXCEL_SUFFIX = ".xlsx"
TABLE_SUFFIXES = (".csv", ".tsv", EXCEL_SUFFIX)
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLE_SUFFIXES)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_BLOCK = 1 << 20
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_INDENTED = re.compile(r"\{[ \t]*\n")
_CHAT_ON_A_LINE = re.compile(r'\[ *\{("(content|value)": *"(\\.|[^"\\\n])*", *)?"(role|from)":')
_WHOLE_TABLE = " If it holds all the rows, save them as JSON lines, one row on each."


def data_suffix(path: Path | RemoteFile) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def read_text_file(path: Path, name: str, known_columns: Collection[str], sheet: str | None = None) -> Iterator[Record]:
    """Yields the rows of a JSON file or table. `known_columns` tell a header from a title, and a row from a wrapper."""
    suffix = data_suffix(path)
    try:
        if suffix == EXCEL_SUFFIX:
            yield from excel_table(path, name, sheet, known_columns)
            return
        with _opened(path) as file:
            start = file.read(4096).lstrip()
        with _opened(path) as file:
            if suffix in TABLE_SUFFIXES:
                yield from text_table(_lines(file), known_columns)
            else:
                yield from _rows_of_json(file, start, suffix == ".json", known_columns)
    except Unreadable as fault:
        raise PacklightError(f"{name}, line {fault.args[0]}: {fault.args[1]}") from None
    except OSError as error:
        if "too much memory for decoding" in str(error):
            raise PacklightError(
                f"{name} was compressed with a window above 128 MiB, as by `zstd --long=31`, and cannot be read. "
                f"Recompress it: zstd -dc --long=31 OLD{suffix}.zst | zstd -o NEW{suffix}.zst"
            ) from None
        raise PacklightError(f"{name} cannot be read: {error}.") from None


def _opened(path: Path) -> TextIO:
    compression = COMPRESSIONS.get(path.suffix.lower())
    stream = pa.input_stream(path, compression) if compression else path.open("rb")
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")


def _checked(text: str, line: int) -> str:
    if (not text.isascii() or "\x00" in text) and (match := _UNDECODABLE.search(text)):
        line += text.count("\n", 0, match.start())
        cause = "the text is not UTF-8" + ", or holds a stray NUL character" * (match[0] == "\x00")
        raise Unreadable(line, f"{cause}. Save the file as plain text with the UTF-8 encoding (in Excel: CSV UTF-8).")
    return text


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise Unreadable(number, TOO_LARGE)
        yield _checked(line, number)


def _json_lines(file: TextIO) -> Iterator[Record]:
    blanks = BlankLineCounter()
    for number, line in enumerate(_lines(file), 1):
        if line.isspace():
            blanks.skip(number, 1, len(line))
        else:
            blanks.allow(len(line))
            yield Record(number, line)


def _json_values(file: TextIO, is_array: bool) -> Iterator[Record]:
    """Streams the items of an array, or values that follow one another, holding one block at a time."""
    decoder, blanks = json.JSONDecoder(parse_int=str), BlankLineCounter()
    text, at, line = _checked(file.read(_BLOCK), 1), 0, 1
    if is_array:
        text = text.replace("[", " ", 1)
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        blanks.skip(line, breaks := text.count("\n", at, start), start - at)
        line, at = line + breaks, start
        if is_array and text.startswith("]", at):
            is_array, at = False, at + 1
            continue
        try:
            end = decoder.raw_decode(text, at)[1]
        except RecursionError:
            raise Unreadable(line, TOO_DEEP) from None
        except json.JSONDecodeError as error:
            buffered = len(text) - at
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if cut_short and buffered > MAX_ROW_CHARS:
                raise Unreadable(line, TOO_LARGE + _WHOLE_TABLE * (line == 1 and not is_array)) from None
            if cut_short and (more := file.read(max(_BLOCK, buffered))):
                text, at = _checked(text[at:] + more, line), 0
                continue
            if buffered:
                line += text.count("\n", at, error.pos)
                raise Unreadable(line, f"not valid JSON ({error.msg}). Mend the file at that line.") from None
            if is_array:
                raise Unreadable(line, "the file ends before its closing ']'. It may be incomplete.") from None
            return
        blanks.allow(end - at)
        yield Record(line, text[at:end])
        line, at = line + text.count("\n", at, end), end


def _rows_of_json(file: TextIO, start: str, is_json: bool, known_columns: Collection[str]) -> Iterator[Record]:
    """Tells apart an array of rows, rows that follow one another, and one object that holds a whole table."""
    holds_chats = "messages" in known_columns and "role" not in known_columns
    is_array = start.startswith("[") and not (holds_chats and _CHAT_ON_A_LINE.match(start))
    is_by_line = not (is_array or is_json or _INDENTED.match(start))
    records = _json_lines(file) if is_by_line else _json_values(file, is_array)
    first = list(islice(records, 1 if is_array else 2))
    if len(first) == 1 and not is_array and (rows := _rows_in_object(first[0].text, known_columns)):
        first = [Record(first[0].line, as_json(row).encode(errors="backslashreplace").decode()) for row in rows]
    for record in chain(first, records):
        is_chat = holds_chats and record.text.lstrip().startswith("[")
        yield record._replace(text=f'{{"messages": {record.text}}}') if is_chat else record


def _rows_in_object(text: str, known_columns: Collection[str]) -> list[Any]:
    """Returns the rows in a file's only object: a list, or pandas' columns. Returns [] if the object is one row."""
    try:
        whole = json.loads(text, parse_float=WrittenFloat)
    except (ValueError, RecursionError):
        return []
    if not isinstance(whole, dict) or not whole:
        return []
    if all(isinstance(cells, dict) and cells and all(map(str.isdigit, cells)) for cells in whole.values()):
        numbers = dict.fromkeys(number for cells in whole.values() for number in cells)
        return [{name: cells.get(number) for name, cells in whole.items()} for number in numbers]
    if not known_columns or any(column_key(name) in known_columns for name in whole):
        return []
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [
            dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"] if isinstance(row, list)
        ]
    if all(map(str.isdigit, whole)):
        return list(whole.values())
    lists = {
        name: rows for name, rows in whole.items() if rows and isinstance(rows, list) and isinstance(rows[0], dict)
    }
    lists = {name: rows for name, rows in lists.items() if any(column_key(key) in known_columns for key in rows[0])}
    lists = {name: rows for name, rows in lists.items() if not rows[0].keys() & {"role", "from"}}
    if len(lists) > 1:
        raise Unreadable(
            1, f"the file is one object with several lists of rows ({', '.join(lists)}). Save each by itself."
        )
    return next(iter(lists.values()), [])
