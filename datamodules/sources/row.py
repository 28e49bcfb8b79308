"""One row of input, read by field name and type. It remembers what was read, so that the rest can be reported."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.sources.cells import (
    NUMBER,
    TRUTH,
    brief,
    column_key,
    comparable,
    holds_value,
    is_blank,
    refuse_ambiguous,
)
from datamodules.sources.parsing import MAX_ROW_CHARS, TOO_LARGE, WrittenFloat, parse, python_as_json
from datamodules.sources.rules import Rules, matches

CORRECTED = "read_differently_by_the_first_release"
"""A note that is never shown. It tells why the data of a run that the first release began may have changed."""

_FLOAT32_MAX = 3.4e38
_NUMPY_PRINT = re.compile(r"""\barray\(\[|[}']\s+[{']""")
_NO_RULES = Rules()


class Row:
    """A row's fields. Where a method takes several names, they are alternatives and the first present is read.

    Every method that gives a value counts as reading its column, whereas `has` does not.
    """

    def __init__(
        self,
        text: str,
        columns: Mapping[str, str],
        from_table: bool = False,
        place: str = "",
        *,
        rules: Rules = _NO_RULES,
        class_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.place = place
        """The row's file and line, for a message."""
        self._columns, self._from_table, self._rules, self._class_names = columns, from_table, rules, class_names or {}
        self._notes: set[str] = set()
        if len(text) > MAX_ROW_CHARS:
            raise BadRow("", TOO_LARGE)
        data = parse(text, "", self.note)
        if not isinstance(data, dict):
            raise BadRow("", f"expected an object with named fields, found {brief(data)}.")
        self._open(data)

    def get(self, *fields: str) -> Any:
        """The value as it was stored, or None."""
        return self._find(fields)[1]

    def has(self, *fields: str) -> bool:
        """Whether any of the fields has a value. A blank string does not count as one."""
        return any(not is_blank(self._relabelled(f, self._peek(f))) for f in fields if self._may_have(f))

    def text(self, *fields: str) -> str:
        """A string. A number or boolean is taken as it was written."""
        return self.as_text(*self._require(fields))

    def number(self, *fields: str, default: float | None = None) -> float:
        """A finite number, also from `"4,5"` or `"TRUE"`. Without a `default`, the field is required."""
        if default is not None and not self.has(*fields):
            return default
        return self.as_number(*self._require(fields))

    def items(self, *fields: str) -> list[Any]:
        """A list, also from a cell that holds one as JSON."""
        field, value = self._require(fields)
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = self._relabelled(field, self._parse(value, field))
        if not isinstance(value, list):
            raise BadRow(field, f"expected a list, found {brief(value)}. In a cell, write it as JSON: [...].")
        return value

    def label(self, *fields: str) -> Any:
        """A required value or list of them. Where a `datasets.ClassLabel` stores indices, this gives their names."""
        field, column, value = self._locate(fields)
        self._require(fields)
        if isinstance(value, str) and value.lstrip().startswith("[") and not value.lstrip().startswith("[["):
            value = self._parse(value, field)
        if (named := self._named(column, value)) != value:
            self.note(CORRECTED)
            is_by_index = self._relabelled(field, named) == named and self._relabelled(field, value) != value
            value = value if is_by_index else named
        return self._relabelled(field, value)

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

    def note(self, name: str) -> None:
        """Records something that was done to this row. The log and `inspect` count the rows under each name."""
        self._notes.add(name)

    # What follows is for Packlight's own readers.

    def _open(self, data: dict[str, Any]) -> None:
        self._data = data
        self._names = {column_key(name): name for name in reversed(data)}
        self._fields = self._names.keys() | self._columns.keys() | self._rules.defaults.keys()
        self._read: set[str] = set()
        self._unread_keys: set[str] = set()
        self._inner: list[tuple[str, Row]] = []

    def _within(self, field: str, item: dict[str, Any]) -> "Row":
        """An object in one of the row's lists, as a row. `columns` may name its keys as `key` or as `list.key`."""
        prefix, rules = f"{self._columns.get(field, field)}.", self._rules
        columns = {name: column.removeprefix(prefix) for name, column in self._columns.items()}
        inner = Row("{}", columns, self._from_table, self.place, rules=Rules(rules.columns, relabel=rules.relabel))
        inner._notes = self._notes
        inner._open(item)
        self._inner.append((prefix, inner))
        return inner

    def _leave_unread(self, field: str, key: str) -> None:
        """Records a key inside a field, such as one of a message, that holds a value and means nothing to us."""
        name = field.partition("[")[0]
        self._unread_keys.add(f"{self._columns.get(name, name)}.{key}".lstrip("."))

    def _unread(self) -> Iterator[str]:
        """The columns, and the keys inside them, that hold values and have been neither read nor ignored on request."""
        own = (name for name, value in self._data.items() if name not in self._read and holds_value(value))
        inner = (prefix + name for prefix, row in self._inner for name in row._unread())
        return (name for name in (*own, *self._unread_keys, *inner) if column_key(name) not in self._rules.ignored)

    def _is_wanted(self) -> bool:
        """Whether the row meets every condition of `where`."""
        cells = {column: self._read_column(column) for column in self._rules.where}
        return all(
            matches(column, condition, cells[column]) or matches(column, condition, self._named(column, cells[column]))
            for column, condition in self._rules.where.items()
        )

    def _may_have(self, field: str) -> bool:
        return field in self._fields or "." in field or column_key(field) in self._fields

    def _peek(self, *fields: str) -> Any:
        """What `get` gives, for a reader that is only finding out the row's shape."""
        return self._locate(fields)[2]

    def _find(self, fields: tuple[str, ...]) -> tuple[str, Any]:
        field, column, value = self._locate(fields)
        if column:
            self._mark_read(column)
        return field, self._relabelled(field, value)

    def _locate(self, fields: tuple[str, ...]) -> tuple[str, str, Any]:
        """The first of the fields that has a value, its column, and that value. Those that `columns` maps come first.

        A table has a cell in every column, so there an empty cell counts only if no other field is filled.
        """
        present = [field for field in fields if self._may_have(field)]
        places = [(field, self._columns[field]) for field in present if field in self._columns]
        places += [(field, field) for field in present if column_key(field) not in self._rules.ignored]
        found = None
        for field, column in places:
            value = self._lookup(column)
            if self._from_table and value == "" and column == field:
                found = found or (field, column, value)
            elif value is not None or (column != field and self._has_column(column)):
                found = field, column, value
                break
        if self._rules.defaults and (found is None or not holds_value(found[2])):
            for field in (field for field in fields if field in self._rules.defaults):
                return field, "", self._rules.defaults[field]
        return found or (fields[0], "", None)

    def _read_column(self, column: str) -> Any:
        self._mark_read(column)
        return self._lookup(column)

    def _mark_read(self, column: str) -> None:
        self._read.add(self._own_name(column) or self._own_name(column.partition(".")[0]))

    def _own_name(self, column: str) -> str:
        """The column's name as this row spells it, or "" if it has no such column."""
        return column if column in self._data else self._names.get(column_key(column), "")

    def _named(self, column: str, value: Any) -> Any:
        names = self._class_names.get(column_key(column), ())
        if names and isinstance(value, list):
            return [self._named(column, item) for item in value]
        return names[value] if type(value) is int and 0 <= value < len(names) else value

    def _relabelled(self, field: str, value: Any) -> Any:
        if not (table := self._rules.translations.get(field)) or isinstance(value, dict):
            return value
        if isinstance(value, list):
            return [self._relabelled(field, item) for item in value]
        return table.get(comparable(value), value)

    def _has_column(self, column: str) -> bool:
        is_own = self._own_name(column) or self._own_name(column.partition(".")[0])
        return bool(is_own) or any(row._own_name(column) for _, row in self._inner)

    def _column_names(self) -> str:
        return ", ".join(name[:40] for name in list(self._data)[:30]) or "none"

    def _check_columns(self) -> None:
        for field, column in self._columns.items():
            if not self._has_column(column) and field not in self._rules.defaults:
                raise self._missing((field,))

    def _require(self, fields: tuple[str, ...]) -> tuple[str, Any]:
        field, value = self._find(fields)
        if value is None:
            raise self._missing(fields)
        return field, value

    def _missing(self, fields: tuple[str, ...]) -> BadRow:
        field = next((field for field in fields if field in self._columns), fields[0])
        column = self._columns.get(field, field)
        if column_key(column) in self._rules.ignored:
            return BadRow(field, "it is needed, but columns says to ignore it.")
        if self._own_name(column):
            return BadRow(field, "its value is null. Give it a value, or remove the row.")
        subject = "it is missing" if column == field else f"its column '{column}' is missing"
        return BadRow(
            field,
            f"{subject}. Columns found: {self._column_names()}. "
            f"If another column holds it, name that one with --data.columns '{{{field}: COLUMN}}'.",
        )

    def _lookup(self, column: str) -> Any:
        value = self._data.get(self._own_name(column) or column)
        if value is None and "." in column:
            value = self._data
            for part in column.split("."):
                if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                    value = self._parse(value, column)
                value = _child(value, part)
        return value

    def _parse(self, text: str, field: str) -> Any:
        """A cell's list or object, as JSON or as Python prints it."""
        try:
            return parse(text, field, self.note)
        except BadRow:
            if (converted := python_as_json(text)) is None:
                if _NUMPY_PRINT.search(text):
                    remedy = "Read the Parquet file or the DataFrame itself, or save it with to_json."
                    raise BadRow(field, f"not valid JSON, but an array as NumPy prints it. {remedy}") from None
                raise
        self.note(CORRECTED)
        return parse(converted, field, self.note)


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
