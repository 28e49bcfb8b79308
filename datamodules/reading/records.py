"""What every reader of files gives: one JSON object for each row, with the line on which it starts."""

from typing import NamedTuple


class Record(NamedTuple):
    line: int
    text: str
    problem: str = ""


class Unreadable(Exception):
    """A fault, as (line, problem), after which the rest of the file cannot be trusted."""
