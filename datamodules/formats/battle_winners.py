"""Reads which of an arena battle's two responses won, and suggests a `relabel` if the winner is a number."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats.column_names import WINNERS, Spellings
from datamodules.sources.cell_values import brief, column_key, comparable
from datamodules.sources.row import Row

_A, _B, _TIE = "model_a", "model_b", "tie"
_MAX_LISTED_VALUES = 12
_NUMBERED = {"response_a": ("response1", "response_1"), "response_b": ("response2", "response_2")}


class UnknownWinner(BadRow):
    """A winner that is not recognized. One value cannot show the encoding, so `with_advice` takes the whole column."""

    def __init__(self, row: Row, value: Any) -> None:
        super().__init__("winner", f"found {brief(value)}. Use {_A}, {_B} or {_TIE}, or translate it with relabel.")
        self._value, self._first_column = value, row.column_of("response_a")

    def with_advice(self, values: Collection[Any]) -> str:
        """Returns the error message, with a `relabel` option for each common meaning of the column's values."""
        cells = {comparable(value) for value in values if _winner_class(value) is None}
        listed = ", ".join(sorted(map(str, cells))[:_MAX_LISTED_VALUES])
        found = f"field 'winner': found {brief(self._value)}, and the values that are not known are: {listed:.300}."
        numbers = sorted(int(cell) for cell in cells if isinstance(cell, Decimal) and cell % 1 == 0)
        encodings = (
            _likely_encodings(numbers, self._first_column) if len(numbers) == len(cells) <= _MAX_LISTED_VALUES else {}
        )
        if not encodings:
            return (
                f"{found} Translate each to {_A}, {_B} or {_TIE}, as in --data.relabel '{{winner: {{VALUE: {_A}}}}}'."
            )
        advice = (
            f"If {meaning}, give --data.relabel '{{winner: {{{', '.join(f'{n}: {table[n]}' for n in numbers)}}}}}'."
            for meaning, table in encodings.items()
        )
        return " ".join([found, *advice])


def _likely_encodings(numbers: list[int], first_column: str) -> dict[str, dict[int, str]]:
    """Returns the common encodings of a winner that cover all the numbers, each under its description."""
    by_sign = {number: _A if number < 0 else _B if number else _TIE for number in numbers}
    encodings = {
        "the responses are numbered from 0": {0: _A, 1: _B, 2: _TIE, -1: _TIE},
        "the responses are numbered from 1": {1: _A, 2: _B, 3: _TIE, 0: _TIE, -1: _TIE},
        "1 says that the first response has won": {1: _A, 0: _B},
    }
    if min(numbers, default=0) < 0:
        encodings = {
            "a number below 0 favours the first response": by_sign,
            "a number above 0 favours the first response": {n: {_A: _B, _B: _A}.get(w, w) for n, w in by_sign.items()},
        } | encodings
    fitting = {
        meaning: table
        for meaning, table in encodings.items()
        if table.keys() >= {*numbers} and {_A, _B} <= {*map(table.get, numbers)}
    } or {meaning: table for meaning, table in encodings.items() if table.keys() >= {*numbers}}
    # Columns such as `response_0` and `response_1` show how the responses are numbered.
    named = f"the responses are numbered from {first_column[-1:]}"
    return {named: fitting[named]} if named in fitting and min(numbers) >= 0 else fitting


def _winner_class(value: Any) -> int | None:
    return WINNERS.get(re.sub(r"[\s_()\[\]-]", "", str(value).lower()))


def with_numbered_responses(row: Row) -> None:
    """Maps HelpSteer's `response1` and `response2` to A and B. Its preference is below 0 if the first is better."""
    if row.mentions(*Spellings.SIGNED_PREFERENCE):
        for field, columns in _NUMBERED.items():
            if not row.maps(field) and not row.mentions(field) and row.mentions(*columns):
                row.read_from(field, next(filter(row.mentions, columns)))


def has_winner(row: Row) -> bool:
    return row.has("winner", *Spellings.WINNER_SHARES) or (_is_numbered(row) and row.has(*Spellings.SIGNED_PREFERENCE))


def _is_numbered(row: Row) -> bool:
    return column_key(row.column_of("response_a")) in _NUMBERED["response_a"]


def read_winner(row: Row) -> list[float]:
    """Returns the probabilities that A wins, that B wins, and of a tie."""
    if not row.has("winner") and any(row.get(column) is not None for column in Spellings.WINNER_SHARES):
        shares = [row.number(column, default=0.0) for column in Spellings.WINNER_SHARES]
        if min(shares) < 0 or abs(sum(shares) - 1) > 0.02:
            raise BadRow(
                ", ".join(Spellings.WINNER_SHARES), f"found {shares}. Mark one winner, or give shares that add up to 1."
            )
        return [share / sum(shares) for share in shares]
    fields = ("winner",) if row.has("winner") or not has_winner(row) else Spellings.SIGNED_PREFERENCE
    given = row.label(*fields)
    if (winner := _winner_class(given)) is None:
        field, column, _ = row.locate(*fields)
        if not _is_numbered(row) or (field == "winner" and column_key(column) not in Spellings.SIGNED_PREFERENCE):
            raise UnknownWinner(row, given)
        strength = row.as_number(field, given)
        if strength < 0 or row.mentions("context"):
            row.signs.add("signed preferences")
        row.doubt(
            f"no {column} is below 0, so it may number the responses, or say how strongly the second is preferred. "
            f"Translate each value to {_A}, {_B} or {_TIE}, as in --data.relabel '{{{field}: {{VALUE: {_B}}}}}'.",
            unless="signed preferences",
        )
        winner = 0 if strength < 0 else 1 if strength else 2
    return [float(index == winner) for index in range(3)]
