"""Defines `Row`: one input row, read by field name and type. It tracks what was read, to report the rest."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.sources.cell_values import (
    MAX_ROW_CHARS,
    NUMBER,
    TOO_LARGE,
    TRUTH,
    WrittenFloat,
    brief,
    column_key,
    comparable,
    holds_value,
    is_blank,
    parse,
    python_as_json,
    refuse_ambiguous,
)
from datamodules.sources.column_options import Rules, matches

RELABELLED = "relabelled "
"""The prefix of an entry in `Row.signs`. The key of a `relabel` rule that was applied follows it."""
_FLOAT32_MAX = 3.4e38
_NUMPY_PRINT = re.compile(r"""\barray\(\[|[}']\s+[{']""")
_NO_RULES = Rules()


class Row:
    """A row's fields. Where a method takes several names, they are alternatives and the first present is read.

    A method that gives a field's value counts as reading its column, whereas `has` and those that peek do not.
    """

    _read: set[str]

    def __init__(
        self,
        text: str,
        rules: Rules = _NO_RULES,
        is_from_table: bool = False,
        place: str = "",
        class_names: Mapping[str, Sequence[str]] | None = None,
        folder: Path | None = None,
    ) -> None:
        self.place = place
        """The row's file and line, for error messages."""
        self.rules = rules
        """The `columns`, `where`, `relabel` and `defaults` of the row's source."""
        self.is_from_table = is_from_table
        """Whether the row is from a CSV, TSV or Excel table, in which every cell is a string."""
        self.notes: set[str] = set()
        """The names that `note` has been given."""
        self.signs: set[str] = set()
        """Facts that this row shows about its file, for checks that need all rows. `doubt` can refer to them."""
        self.assumed: set[str] = set()
        """The fields that `assume` has given a value."""
        self.folder = folder
        """The folder in which the row's relative paths begin, or None for a row from a URL."""
        self.cache: Path | None = None
        """The folder to which images that are embedded in the row are written."""
        self.image_files: dict[str, tuple[int, ...]] = {}
        """For each image that has been read, by its location: its key, and its file's size and time of change."""
        self._mapped, self._class_names = rules.mapped, class_names or {}
        if len(text) > MAX_ROW_CHARS:
            raise BadRow("", TOO_LARGE)
        cells = parse(text, "", self.note)
        if not isinstance(cells, dict):
            raise BadRow("", f"expected an object with named fields, found {brief(cells)}.")
        self._open(cells)

    # Reading a field.

    def get(self, *fields: str) -> Any:
        """Returns the value as it was stored, or None."""
        return self._find(fields)[1]

    def has(self, *fields: str) -> bool:
        """Whether any of the fields has a value. A blank string does not count as one."""
        return any(not is_blank(self._relabelled(f, self.peek(f))) for f in fields if self._may_have(f))

    def text(self, *fields: str) -> str:
        """Reads a required string. A number or boolean is taken as it was written."""
        return self.as_text(*self.require(*fields))

    def number(self, *fields: str, default: float | None = None) -> float:
        """Reads a finite number, also from `"4,5"` or `"TRUE"`. Without a `default`, the field is required."""
        if default is not None and not self.has(*fields):
            return default
        return self.as_number(*self.require(*fields))

    def items(self, *fields: str) -> list[Any]:
        """Reads a required list, also from a cell that holds one as JSON."""
        field, value = self.require(*fields)
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = self._relabelled(field, self.parse(value, field))
        if not isinstance(value, list):
            raise BadRow(field, f"expected a list, found {brief(value)}. In a cell, write it as JSON: [...].")
        return value

    def label(self, *fields: str) -> Any:
        """Reads a required label or list of labels. Indices of a `datasets.ClassLabel` become their names."""
        field, column, value = self.locate(*fields)
        self.require(*fields)
        if isinstance(value, str) and value.lstrip().startswith("[") and not value.lstrip().startswith("[["):
            value = self.parse(value, field)
        if (named := self._with_class_names(column, value)) != value:
            is_by_index = self._relabelled(field, named) == named and self._relabelled(field, value) != value
            value = value if is_by_index else named
        return self._relabelled(field, value)

    def require(self, *fields: str) -> tuple[str, Any]:
        """Returns the first of the fields that has a value, and that value. Raises `BadRow` if none has one."""
        field, value = self._find(fields)
        if value is None:
            raise self._missing(fields)
        return field, value

    def within(self, field: str, item: dict[str, Any]) -> "Row":
        """Returns an object in one of the row's lists as a `Row`. `columns` may name its keys `key` or `list.key`."""
        if known := next((row for _, row in self._inner if row.cells is item), None):
            return known
        prefix, rules = (
            f"{self.column_of(field)}.",
            replace(self.rules, where={}, defaults={}),
        )
        inner = Row("{}", rules, self.is_from_table, self.place, folder=self.folder)
        inner._mapped = {name: column.removeprefix(prefix) for name, column in self._mapped.items()}
        inner.notes, inner.signs, inner.image_files, inner.cache = self.notes, self.signs, self.image_files, self.cache
        inner._open(item)
        self._inner.append((prefix, inner))
        return inner

    # Reading a value from inside a field.

    def as_text(self, field: str, value: Any) -> str:
        """Reads a value from inside a field, such as an item of a list, as `text` would."""
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise BadRow(field, f"expected text, found {brief(value)}. Make it a string.")
        self.note("number_read_as_text")
        return value.spelling if isinstance(value, WrittenFloat) else json.dumps(value)

    def as_number(self, field: str, value: Any) -> float:
        """Reads a value from inside a field, such as an item of a list, as `number` would."""
        if isinstance(value, str):
            text = value.strip().lower().replace("\u2212", "-")
            refuse_ambiguous(field, text)
            value = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else TRUTH.get(text, value)
        if not isinstance(value, int | float) or abs(value) > _FLOAT32_MAX or math.isnan(value):
            raise BadRow(field, f"expected a number, found {brief(value)}. Write it like 3 or -0.5.")
        return float(value)

    def parse(self, text: str, field: str) -> Any:
        """Parses a cell's list or object, written as JSON or as Python prints it."""
        try:
            return parse(text, field, self.note)
        except BadRow:
            if (converted := python_as_json(text)) is None:
                if _NUMPY_PRINT.search(text):
                    remedy = "Read the Parquet file or the DataFrame itself, or save it with to_json."
                    raise BadRow(field, f"not valid JSON, but an array as NumPy prints it. {remedy}") from None
                raise
        return parse(converted, field, self.note)

    # Finding out the row's shape. None of this counts as reading.

    def peek(self, *fields: str) -> Any:
        """Returns what `get` would before any `relabel`, without marking the column as read."""
        return self.locate(*fields)[2]

    def peek_label(self, field: str) -> Any:
        """Returns what `label` would for a single value, or None, without marking the column as read."""
        _, column, value = self.locate(field)
        return self._relabelled(field, self._with_class_names(column, value))

    def locate(self, *fields: str) -> tuple[str, str, Any]:
        """Returns the first field that has a value, its column, and the value. Fields in `columns` come first.

        A table has a cell in every column, so there an empty cell counts only if no other field is filled. The column
        is "" if the value is a default.
        """
        present = [field for field in fields if self._may_have(field)]
        places = [(field, self._mapped[field]) for field in present if field in self._mapped]
        places += [(field, field) for field in present if column_key(field) not in self.rules.ignored]
        found = None
        for field, column in places:
            value = self.peek_cell(column)
            if self.is_from_table and value == "" and column == field:
                found = found or (field, column, value)
            elif value is not None or (column != field and self.has_column(column)):
                found = field, column, value
                break
        if self.rules.defaults and (found is None or not holds_value(found[2])):
            for field in (field for field in fields if field in self.rules.defaults):
                return field, "", self.rules.defaults[field]
        return found or (fields[0], "", None)

    def optional(self, *fields: str) -> tuple[str, Any]:
        """Returns the first field that holds a value and whose column serves no other field, and its value or None.

        If `columns` says to ignore the first field, all are ignored.
        """
        taken = {column_key(column) for field, column in self._mapped.items() if field not in fields}
        ignores_all = fields[0] in self.rules.ignored
        free = [f for f in fields if f in self._fields and (self.maps(f) or (f not in taken and not ignores_all))]
        filled = tuple(field for field in free if holds_value(self._relabelled(field, self.peek(field))))
        if ignores_all and fields[0] in self.rules.defaults:
            filled = fields[:1]
        if not filled:
            for field in (field for field in free if field in self.rules.translations):
                self.get(field)  # A cell that `relabel` has emptied has been read.
            return fields[0], None
        field, _, value = self.locate(*filled)
        return field, self._relabelled(field, value)

    def mentions(self, *fields: str) -> bool:
        """Whether a column or an option names any of the fields. This is much faster than `has`."""
        return not self._fields.isdisjoint(fields)

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """What is read in this block does not count as read."""
        before = set(self._read)
        yield
        self._read = before

    # Columns by their own names, and what the `columns` option says of them.

    def cell(self, column: str) -> Any:
        """Reads a column's value. Dots reach into nested values."""
        self._mark_read(column)
        return self.peek_cell(column)

    def peek_cell(self, column: str, named: bool = False) -> Any:
        """Returns a column's value without marking it as read. With `named`, a `ClassLabel` gives its name."""
        value = self.cells.get(self.spelling(column) or column)
        if value is None and "." in column:
            value = self.cells
            for part in column.split("."):
                if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                    value = self.parse(value, column)
                value = _child(value, part)
        return self._with_class_names(column, value) if named else value

    def has_column(self, column: str) -> bool:
        """Whether there is such a column, even an empty one, here or in an object that `within` has opened."""
        is_here = self.spelling(column) or self.spelling(column.partition(".")[0])
        return bool(is_here) or any(row.spelling(column) for _, row in self._inner)

    def spelling(self, column: str) -> str:
        """Returns the column's name as this row spells it, or "" if the row has no such column."""
        return column if column in self.cells else self._names.get(column_key(column), "")

    def column_names(self) -> str:
        """Returns the row's column names as one string, for error messages."""
        return ", ".join(name[:40] for name in list(self.cells)[:30]) or "none"

    def maps(self, *fields: str) -> bool:
        """Whether `columns` names a column for any of the fields."""
        return not self._mapped.keys().isdisjoint(fields)

    def column_of(self, field: str) -> str:
        """Returns the column that `columns` names for the field, or else the field itself."""
        return self._mapped.get(field, field)

    def ignores(self, column: str) -> bool:
        """Whether `columns` says to ignore a column, or a key inside one."""
        return column_key(column) in self.rules.ignored

    def read_from(self, field: str, column: str) -> None:
        """Reads a field from this column from now on, as if `columns` said so."""
        self._mapped = {**self._mapped, field: column}
        self._fields.add(field)

    def unmap(self, *fields: str) -> None:
        """Reads these fields under their own names from now on, whatever `columns` says."""
        self._mapped = {field: column for field, column in self._mapped.items() if field not in fields}

    def assume(self, field: str, value: Any) -> None:
        """Gives a field that the row lacks a value, as the `defaults` option does."""
        self.rules = replace(self.rules, defaults={**self.rules.defaults, field: value})
        self._fields.add(field)
        self.assumed.add(field)

    def check_columns(self) -> None:
        """Raises `BadRow` if `columns` names a column that the row lacks."""
        for field, column in self._mapped.items():
            if not self.has_column(column) and field not in self.rules.defaults:
                raise self._missing((field,))

    def is_wanted(self) -> bool:
        """Whether the row meets every condition of `where`."""
        cells = {column: self.cell(column) for column in self.rules.where}
        return all(
            matches(column, condition, cells[column], self.is_from_table)
            or matches(column, condition, self._with_class_names(column, cells[column]), self.is_from_table)
            for column, condition in self.rules.where.items()
        )

    # What is reported about the row: notes, ambiguities and unread columns.

    def note(self, name: str) -> None:
        """Records something that was done to this row. The log and `inspect` count the rows under each name."""
        self.notes.add(name)

    def doubt(self, problem: str, unless: str = "", rows: int = 1, beside: str = "") -> None:
        """Flags an ambiguity. The file is refused if at least `rows` rows have this `problem`.

        The file is accepted if any row has `unless` in its `signs`. With `beside`, it is refused only if some row
        has that in its `signs`.
        """
        self.signs.add(json.dumps([problem, unless, rows, beside]))

    def was_read(self, *fields: str) -> bool:
        """Whether the column of the first present field has been read."""
        column = self.locate(*fields)[1]
        return bool(column) and self.spelling(column) in self._read

    def leave_unread(self, field: str, key: str) -> None:
        """Records a key inside a field, such as one of a message, that holds a value and means nothing to the task."""
        self._unread_keys.add(f"{self.column_of(field.partition('[')[0])}.{key}".lstrip("."))

    def unread(self) -> Iterator[str]:
        """Yields the columns and nested keys that hold values and have been neither read nor ignored on request."""
        outer = (name for name, value in self.cells.items() if name not in self._read and holds_value(value))
        inner = (prefix + name for prefix, row in self._inner for name in row.unread())
        return (name for name in (*outer, *self._unread_keys, *inner) if column_key(name) not in self.rules.ignored)

    def _open(self, cells: dict[str, Any]) -> None:
        self.cells = cells
        """The row as it was stored, by column. Looking here does not count as reading."""
        self._names = {column_key(name): name for name in reversed(cells)}
        self._fields = self._names.keys() | self._mapped.keys() | self.rules.defaults.keys()
        self._read = set()
        self._unread_keys: set[str] = set()
        self._inner: list[tuple[str, Row]] = []

    def _may_have(self, field: str) -> bool:
        return field in self._fields or "." in field or column_key(field) in self._fields

    def _find(self, fields: tuple[str, ...]) -> tuple[str, Any]:
        field, column, value = self.locate(*fields)
        if column:
            self._mark_read(column)
        return field, self._relabelled(field, value)

    def _mark_read(self, column: str) -> None:
        self._read.add(self.spelling(column) or self.spelling(column.partition(".")[0]))

    def _with_class_names(self, column: str, value: Any) -> Any:
        names = self._class_names.get(column_key(column), ())
        if names and isinstance(value, list):
            return [self._with_class_names(column, item) for item in value]
        return names[value] if type(value) is int and 0 <= value < len(names) else value

    def _relabelled(self, field: str, value: Any) -> Any:
        if field not in self.rules.translations or isinstance(value, dict):
            return value
        if isinstance(value, list):
            return [self._relabelled(field, item) for item in value]
        key, table = self.rules.translations[field]
        if (cell := comparable(value)) not in table:
            return value
        self.signs.add(RELABELLED + key)
        return table[cell]

    def _missing(self, fields: tuple[str, ...]) -> BadRow:
        field = next(filter(self.maps, fields), fields[0])
        column = self.column_of(field)
        if column_key(column) in self.rules.ignored:
            return BadRow(field, "it is needed, but columns says to ignore it. Remove it from --data.columns.")
        if self.spelling(column):
            return BadRow(field, "its value is null. Give it a value, or remove the row.")
        subject = "it is missing" if column == field else f"its column '{column}' is missing"
        return BadRow(
            field,
            f"{subject}. Columns found: {self.column_names()}. "
            f"If another column holds it, name that one with --data.columns '{{{field}: COLUMN}}'.",
        )


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list):
        in_range = re.fullmatch(r"-?\d+", name) and -len(value) <= int(name) < len(value)
        return value[int(name)] if in_range else None
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    key = column_key(name)
    return next((item for column, item in value.items() if column_key(column) == key), None)
