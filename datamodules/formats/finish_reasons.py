"""Reads why a generated answer ended: its finish reason, and any stop string or stop token."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.column_names import CUT_OFF, FINISHED, Spellings
from datamodules.sources.cell_values import BOOLEANS, NUMBER, as_boolean, brief, column_key, is_blank
from datamodules.sources.row import Row

_IS_CUT_OFF = {word.replace("_", ""): word in CUT_OFF for word in (*FINISHED, *CUT_OFF)}
_WORDS = re.compile(r"[^\W\d_][\w.-]*|\w\S*( +\S+)+(?<!:)")
"""Matches text that could be a finish reason or a remark, but not a stop string like `</answer>` or `Observation:`."""
_NULLS = ("none", "null", "nan")


class Stop(NamedTuple):
    """What a row records about where generation stopped."""

    at: str = ""
    """The stop string, or the digits of the stop token's id."""
    has_finished: bool = False
    """Whether a finish reason says that the answer came to its end."""
    may_be_reason: bool = False
    """Whether `at` may be an unknown finish reason. It is a stop string only if the answer's tokens spell it."""


def unfinished_field(row: Row) -> str:
    """Returns the field that says whether the row's answers were cut off, or "" if the row has none."""
    if not row.mentions(*Spellings.UNFINISHED):
        return ""
    # In Packlight's own output, `truncated` says that max_length has cut the row.
    is_user_column = row.maps("truncated") or not row.has_column("row")
    present = [field for field in Spellings.UNFINISHED if row.has(field) and (field != "truncated" or is_user_column)]
    return row.locate(*present)[0] if present else ""


def is_listed(row: Row, field: str) -> bool:
    """Whether the field has an entry for each answer. A stop string such as `[END]` only looks like a list."""
    cell = row.peek(field)
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(BadRow):
            cell = row.parse(cell, field)
    return isinstance(cell, list)


def is_cut_off(row: Row, field: str, cell: Any) -> bool:
    """Whether an answer's entry in the `unfinished_field` says it was cut off. An unknown reason raises `BadRow`."""
    reason = _reason(row, field, cell)
    if (meaning := meaning_of(reason)) is not None:
        return meaning
    if is_blank(reason):
        return False
    if field not in Spellings.FINISH_REASON:
        return as_boolean(field, cell) if field == "unfinished" else BOOLEANS.get(column_key(str(cell)[:40]), False)
    is_stop = field == "stop_reason" and (row.has(*Spellings.SAMPLED_IDS) or not _WORDS.fullmatch(str(reason)))
    if is_stop or str(reason).lower() in _NULLS:
        return False
    raise unknown_reason(field, reason)


def unknown_reason(field: str, reason: Any) -> BadRow:
    word = json.dumps(str(reason), ensure_ascii=False)
    word = word if len(word) <= 60 and "'" not in word else "VALUE"
    return BadRow(
        field,
        f"{brief(reason)} is not a known finish reason, so the answer may have been cut off. If it was, give "
        f"--data.relabel '{{{field}: {{{word}: length}}}}', or `stop` in place of `length` if it was not. If the "
        f"column does not say why a model stopped, give --data.columns '{{{field}: null}}'.",
    )


def read_stops(row: Row, count: int) -> list[Stop]:
    """Returns a `Stop` for each of the row's `count` samples."""
    with row.peeking():
        field = unfinished_field(row)
        reasons = _entries(row, field, count) if field in Spellings.FINISH_REASON else [None] * count
    named = [_entries(row, name, count) for name in Spellings.STOP if row.mentions(name)]
    stops = []
    for number, cell in enumerate(reasons):
        meaning = meaning_of(_reason(row, field, cell))
        given = [cell.get("matched")] if isinstance(cell, dict) else []
        given += [entries[number] for entries in named]
        at = next((_stop_as_text(stop) for stop in given if stop not in (None, "")), "")
        if field == "stop_reason" and meaning is not None and at == cell:  # A finish reason, such as `end_turn`.
            at = next((_stop_as_text(stop) for stop in given if stop not in (None, "", cell)), "")
        is_word = bool(_WORDS.fullmatch(at)) and at.lower() not in _NULLS
        stops.append(Stop(at, meaning is False, field == "stop_reason" and at == cell and is_word))
    return stops


def _entries(row: Row, field: str, count: int) -> list[Any]:
    entries = row.items(field) if is_listed(row, field) else [row.get(field)] * count
    return entries if len(entries) == count else [None] * count


def _stop_as_text(stop: Any) -> str:
    """Returns a stop string or token id as text. A table with empty cells may have written the id 2 as `2.0`."""
    return str(stop).removesuffix(".0") if NUMBER.fullmatch(str(stop)) else str(stop)


def _reason(row: Row, field: str, cell: Any) -> Any:
    """Returns the finish reason in a cell. SGLang gives an object, and `relabel` applies to its `type` too."""
    if not isinstance(cell, dict) or "type" not in cell:
        return cell
    return row.within(field, {field: cell["type"]}).get(field)


def meaning_of(reason: Any) -> bool | None:
    """Whether a known finish reason says that the answer was cut off. `END_TURN` and `endTurn` are one reason."""
    word = column_key(str(reason)[:60]).replace("_", "")
    return _IS_CUT_OFF.get(word.removeprefix("finishreason").removeprefix("."))
