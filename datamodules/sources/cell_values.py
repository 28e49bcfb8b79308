"""Parses a row's values within size and depth limits, and reads them as names, numbers and booleans."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any, NamedTuple, Self

from datamodules.core.errors import BadRow

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_OPPOSITES = (
    *(("true", "false"), ("t", "f"), ("1", "0"), ("1.0", "0.0"), ("1,0", "0,0"), ("yes", "no"), ("y", "n")),
    *(("good", "bad"), ("positive", "negative"), ("desirable", "undesirable"), ("like", "dislike")),
    *(("up", "down"), ("thumbs_up", "thumbs_down"), ("thumb_up", "thumb_down"), ("\U0001f44d", "\U0001f44e")),
    ("correct", "incorrect"),
)
BOOLEANS = {word: meaning for words in _OPPOSITES for word, meaning in zip(words, (True, False), strict=True)}
TRUTH = {"true": 1, "false": 0}
_YAML_TRUTH = {**TRUTH, "yes": 1, "no": 0, "on": 1, "off": 0}
"""On the command line and in a config, YAML turns all of these words into booleans."""
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WITH_ZEROS = re.compile(r"0\d+(\.\d+)?|\d+\.\d*[1-9]0+")
MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters. Shorten or split it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_PYTHON_LITERAL_CHARS = 1_000_000
"""Python's parser needs far more memory than JSON's, so it gets a lower limit."""


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalizes a column's name, so that `' Response A'` and `'response_a'` name the same column."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def brief(value: Any) -> str:
    """Returns the value's repr, shortened so that an error message can quote it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def holds_value(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]", "{}")


def as_boolean(field: str, value: Any) -> bool:
    meaning = BOOLEANS.get(column_key(str(value)[:20]))
    if meaning is None:
        raise BadRow(field, f"expected true or false, found {brief(value)}. 1 and 0, or yes and no, work too.")
    return meaning


def refuse_ambiguous(field: str, text: str) -> None:
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise BadRow(field, f"{text!r} is ambiguous: the comma may mark thousands or decimals. Use a point.")


def comparable(value: Any) -> Decimal | str:
    """Normalizes a cell, so that 1, 1.0, "1" and true are equal, and letter case and outer spaces do not count."""
    text = "" if value is None else str(value).strip().casefold().replace("\u2212", "-")
    try:
        return Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else Decimal(_YAML_TRUTH[text])
    except (KeyError, InvalidOperation):
        return text


def as_name(value: Any) -> Decimal | str:
    """Normalizes a name as `comparable` does, but keeps zeros: `3.10` is not `3.1`, and `010` is not `10`."""
    text = written(value).strip()
    return text if is_spelled_number(text) else comparable(value)


def is_spelled_number(value: Any) -> bool:
    """Whether the value is a number as text, with leading or trailing zeros that parsing would lose."""
    return isinstance(value, str) and bool(_WITH_ZEROS.fullmatch(value.strip()))


def written(value: Any) -> str:
    return value.spelling if isinstance(value, WrittenFloat) else str(value)


def as_json(value: Any) -> str:
    """Returns the value as JSON, as `json.dumps` does, but with every number as it was written."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_json(str(key))}: {as_json(item)}' for key, item in value.items())}}}"
    if isinstance(value, list) and not {int, str}.issuperset(map(type, value)):
        return f"[{', '.join(map(as_json, value))}]"
    return value.spelling if isinstance(value, WrittenFloat) else _ENCODER.encode(value)


class Record(NamedTuple):
    """One row as JSON text, with its line or row number and any problem found while reading it."""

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


_ENCODER = json.JSONEncoder(ensure_ascii=False)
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
    """Converts a list or dict as Python prints it, which is how pandas saves one in a cell, to JSON. Runs no code."""
    if len(text) > _MAX_PYTHON_LITERAL_CHARS:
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
