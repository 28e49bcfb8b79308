"""Single values of a row: their names, their numbers, and how a message quotes them."""

import re
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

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
"""On the command line and in a config, YAML turns all of these into booleans."""
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`' Response A'` and `'response_a'` name the same column."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def brief(value: Any) -> str:
    """The value, shortened so that a message can quote it."""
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
    """A cell in a form in which 1, 1.0, "1" and true are equal, and letter case and outer spaces do not count."""
    text = "" if value is None else str(value).strip().casefold().replace("\u2212", "-")
    try:
        return Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else Decimal(_YAML_TRUTH[text])
    except (KeyError, InvalidOperation):
        return text
