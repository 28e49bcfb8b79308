"""The record that every reader of files gives for a row, and its parsing within limits of size and depth."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from datamodules.core.errors import BadRow

MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters. Shorten or split it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_CHARS = 1_000_000
"""Python's parser needs far more memory than JSON's, so it gets a lower limit."""


class Record(NamedTuple):
    line: int
    text: str
    problem: str = ""


class Unreadable(Exception):
    """A fault, as (line, problem), after which the rest of the file cannot be trusted."""


class WrittenFloat(float):
    """A float that remembers its spelling, so that `1.10` is still "1.10" where text is expected."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None)


def parse(text: str, field: str, note: Callable[[str], None]) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(field, TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRow(field, f"not valid JSON ({cause}). JSON has double quotes, null, true and false.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH or _ESCAPED_SURROGATE.search(text):
        value = _clean(value, field, MAX_DEPTH, note)
    return value


def python_as_json(text: str) -> str | None:
    """A list or dict as Python prints it, which is how pandas saves one in a cell, as JSON. No code is run."""
    if len(text) > _PYTHON_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
        # NumPy prints no commas between an array's strings, and Python would silently join them.
        return json.dumps(value) if _quotes(repr(value)) == _quotes(text) else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _quotes(text: str) -> int:
    return text.count("'") + text.count('"')


def _clean(value: Any, field: str, depth: int, note: Callable[[str], None]) -> Any:
    if depth < 0:
        raise BadRow(field, TOO_DEEP)
    if isinstance(value, str) and _SURROGATE.search(value):
        note("lone_surrogate_replaced")
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_clean(item, field, depth - 1, note) for item in value]
    if isinstance(value, dict):
        return {_clean(key, field, 0, note): _clean(item, field, depth - 1, note) for key, item in value.items()}
    return value
