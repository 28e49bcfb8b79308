"""One row of input, read by field name and type. Whatever does not fit raises `BadRow`."""

import copy
import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

from datamodules.core.errors import BadRow

MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters. Shorten or split it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

_FLOAT32_MAX = 3.4e38
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_BOOLEANS = {"true": 1.0, "false": 0.0}


class _WrittenFloat(float):
    """A float that remembers its spelling, so that `1.10` is still "1.10" where text is expected."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat, parse_constant=lambda _: None)


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`' Response A'` and `'response_a'` name the same column."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def brief(value: Any) -> str:
    """The value, shortened so that a message can quote it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


class Row:
    """A row's fields. Where a method takes several names, they are alternatives and the first present is read."""

    def __init__(self, text: str, columns: Mapping[str, str], from_table: bool = False, place: str = "") -> None:
        self.place = place
        """The row's file and line, for a message."""
        self._columns = columns
        self._from_table = from_table
        self._notes: set[str] = set()
        self._inner_keys: set[str] = set()
        if len(text) > MAX_ROW_CHARS:
            raise BadRow("", TOO_LARGE)
        self._data = self._parse(text, "")
        if not isinstance(self._data, dict):
            raise BadRow("", f"expected an object with named fields, found {brief(self._data)}.")

    def get(self, *fields: str) -> Any:
        """The value as it was stored, or None."""
        return self._find(fields)[1]

    def has(self, *fields: str) -> bool:
        """Whether any of the fields has a value. A blank string does not count as one."""
        return any(not _is_blank(self.get(field)) for field in fields)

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
            value = self._parse(value, field)
        if not isinstance(value, list):
            raise BadRow(field, f"expected a list, found {brief(value)}. In a cell, write it as JSON: [...].")
        return value

    def as_text(self, field: str, value: Any) -> str:
        """Reads a value from inside a field, such as an item of a list, as `text` would."""
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise BadRow(field, f"expected text, found {brief(value)}. Make it a string.")
        self.note("number_read_as_text")
        return value.spelling if isinstance(value, _WrittenFloat) else json.dumps(value)

    def as_number(self, field: str, value: Any) -> float:
        """Reads a value from inside a field, such as an item of a list, as `number` would."""
        if isinstance(value, str):
            text = value.strip().lower().replace("\u2212", "-")
            if _THOUSANDS_OR_DECIMAL.fullmatch(text):
                raise BadRow(field, f"{value!r} is ambiguous: the comma may mark thousands or decimals. Use a point.")
            value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text, value)
        if not isinstance(value, int | float) or abs(value) > _FLOAT32_MAX or math.isnan(value):
            raise BadRow(field, f"expected a number, found {brief(value)}. Write it like 3 or -0.5.")
        return float(value)

    def note(self, name: str) -> None:
        """Records something that was done to this row. The log and `inspect` count the rows under each name."""
        self._notes.add(name)

    def _find(self, fields: tuple[str, ...]) -> tuple[str, Any]:
        """The first of the fields that has a value, and that value. Those that `columns` maps are tried first.

        A table has a cell in every column, so there an empty cell counts only if no other field is filled.
        """
        mapped = [(field, self._columns[field]) for field in fields if field in self._columns]
        blank = None
        for field, column in [*mapped, *((field, field) for field in fields)]:
            value = self._lookup(column)
            if self._from_table and value == "" and column == field:
                blank = blank or (field, value)
            elif value is not None or (column != field and self._has_column(column)):
                return field, value
        return blank or (fields[0], None)

    def _within(self, field: str, item: dict[str, Any]) -> "Row":
        """An object in one of the row's lists, as a row. `columns` may name its keys as `key` or as `list.key`."""
        inner, prefix = copy.copy(self), f"{self._columns.get(field, field)}."
        inner._data, inner._inner_keys = item, set()
        inner._columns = {name: column.removeprefix(prefix) for name, column in self._columns.items()}
        self._inner_keys.update(item)
        return inner

    def _has_column(self, column: str) -> bool:
        keys = column_key(column), column_key(column.split(".")[0])
        return any(column_key(name) in keys for name in (*self._data, *self._inner_keys))

    def _has_own_column(self, column: str) -> bool:
        return column_key(column) in map(column_key, self._data)

    def _column_names(self) -> str:
        return ", ".join(name[:40] for name in list(self._data)[:30]) or "none"

    def _check_columns(self) -> None:
        for field, column in self._columns.items():
            if not self._has_column(column):
                raise self._missing((field,))

    def _require(self, fields: tuple[str, ...]) -> tuple[str, Any]:
        field, value = self._find(fields)
        if value is None:
            raise self._missing(fields)
        return field, value

    def _missing(self, fields: tuple[str, ...]) -> BadRow:
        field = next((field for field in fields if field in self._columns), fields[0])
        column = self._columns.get(field, field)
        if self._has_own_column(column):
            return BadRow(field, "its value is null. Give it a value, or remove the row.")
        subject = "it is missing" if column == field else f"its column '{column}' is missing"
        return BadRow(
            field,
            f"{subject}. Columns found: {self._column_names()}. "
            f"If another column holds it, name that one with --data.columns '{{{field}: COLUMN}}'.",
        )

    def _lookup(self, column: str) -> Any:
        value = _child(self._data, column)
        if value is None and "." in column:
            value = self._data
            for part in column.split("."):
                if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                    value = self._parse(value, column)
                value = _child(value, part)
        return value

    def _parse(self, text: str, field: str) -> Any:
        try:
            value = _DECODER.decode(text)
        except RecursionError:
            raise BadRow(field, TOO_DEEP) from None
        except ValueError as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise BadRow(field, f"not valid JSON ({cause}). JSON has double quotes, null, true and false.") from None
        if text.count("[") + text.count("{") > MAX_DEPTH or _ESCAPED_SURROGATE.search(text):
            value = self._clean(value, field, MAX_DEPTH)
        return value

    def _clean(self, value: Any, field: str, depth: int) -> Any:
        if depth < 0:
            raise BadRow(field, TOO_DEEP)
        if isinstance(value, str) and _SURROGATE.search(value):
            self.note("lone_surrogate_replaced")
            return _SURROGATE.sub("\ufffd", value)
        if isinstance(value, list):
            return [self._clean(item, field, depth - 1) for item in value]
        if isinstance(value, dict):
            return {self._clean(key, field, 0): self._clean(item, field, depth - 1) for key, item in value.items()}
        return value


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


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
