"""Finds a tool call's arguments that Arrow has visibly retyped.

Arrow gives an argument one type in all rows, so `"2031-03-04"` may become a timestamp, and `2` beside `2.5` a float.
A model would learn the changed values. The search follows Arrow's types, so it never enters JSON text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from datamodules.sources.cell_values import column_key

_CALL = re.compile(r"(tool|function)_?(calls?|use)")
"""Matches the key that holds a tool call, or the role or type of a message or part that is one."""
_ROLE_KEYS = ("role", "from", "speaker", "author", "type")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs")


@lru_cache(maxsize=256)
def may_hold_retyped(kind: pa.DataType, is_argument: bool = False) -> bool:
    if not kind.num_fields:
        return is_argument and (pa.types.is_floating(kind) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind))
    fields = map(kind.field, range(kind.num_fields))
    return any(may_hold_retyped(f.type, is_argument or column_key(f.name) in _ARGUMENT_KEYS) for f in fields)


def retyped_argument(row: dict[str, Any], columns: list[pa.Field]) -> str:
    """Returns an error message if Arrow has retyped a tool call's argument in these columns, or else ""."""
    for column in columns:
        for name, value in _arguments(row[column.name], column.type, is_call=False):
            if isinstance(value, str | int) or (isinstance(value, float) and not value.is_integer()):
                continue
            return (
                f"Arrow has retyped the argument '{name}' of a tool call in '{column.name}', which would be trained as "
                f"{value}. Store each call's arguments as JSON text."
            )
    return ""


def _children(value: Any, kind: pa.DataType) -> Iterator[tuple[str, Any, pa.DataType]]:
    """Yields the key, value and type of an object's members, or of a list's items, which have no key."""
    if pa.types.is_struct(kind) and isinstance(value, dict):
        yield from ((field.name, value[field.name], field.type) for field in kind if field.name in value)
    elif kind.num_fields and isinstance(value, list):
        yield from (("", item, kind.field(0).type) for item in value if item is not None)


def _arguments(value: Any, kind: pa.DataType, is_call: bool) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each argument of the tool calls in a value."""
    if isinstance(value, dict):
        roles = (item for key, item in value.items() if isinstance(item, str) and column_key(key) in _ROLE_KEYS)
        is_call = is_call or any(_CALL.fullmatch(column_key(role[:40])) for role in roles)
    for key, item, item_kind in _children(value, kind):
        if is_call and column_key(key) in _ARGUMENT_KEYS:
            yield from _leaves(item, item_kind, "")
        elif item_kind.num_fields:
            yield from _arguments(item, item_kind, is_call or bool(_CALL.fullmatch(column_key(key))))


def _leaves(value: Any, kind: pa.DataType, name: str) -> Iterator[tuple[str, Any]]:
    if kind.num_fields:
        for key, item, item_kind in _children(value, kind):
            yield from _leaves(item, item_kind, ".".join(filter(None, [name, key])))
    elif value is not None and may_hold_retyped(kind, is_argument=True):
        yield name, value
