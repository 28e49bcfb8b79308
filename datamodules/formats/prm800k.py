"""Reads OpenAI's nested PRM800K format: a problem, and rated candidates for each step of its solution."""

from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.sources.row import Row


class Completion(NamedTuple):
    """A candidate for one step of a solution, with its rating."""

    text: str
    rating: float | None
    """-1, 0 or 1; None if it was not rated."""


class Step(NamedTuple):
    """One step of a solution: its candidates, and the one that was taken."""

    candidates: list[Completion]
    taken: Completion | None
    """The step with which the solution went on, or None if it ended here."""


def read_prm800k(row: Row) -> tuple[str, list[Step]] | None:
    """Returns the problem and its steps, or None for another format. A step that a labeller wrote is rated 1."""
    if not isinstance(row.peek("label"), dict):
        return None
    steps = []
    for index in range(len(row.items("label.steps"))):
        step = f"label.steps.{index}"
        count = len(row.items(f"{step}.completions")) if row.has(f"{step}.completions") else 0
        candidates = [_completion(row, f"{step}.completions.{number}") for number in range(count)]
        taken = None
        if row.has(f"{step}.chosen_completion"):
            chosen = row.number(f"{step}.chosen_completion")
            if chosen not in range(count):
                raise BadRow(f"{step}.chosen_completion", f"there is no completion {chosen:g}. Give its index, from 0.")
            taken = candidates[int(chosen)]
        elif row.has(f"{step}.human_completion"):
            taken = Completion(row.text(f"{step}.human_completion.text", f"{step}.human_completion"), 1)
        steps.append(Step(candidates, taken))
        if taken is None:
            break
    return row.text("question.problem"), steps


def _completion(row: Row, field: str) -> Completion:
    return Completion(row.text(f"{field}.text"), row.number(f"{field}.rating") if row.has(f"{field}.rating") else None)
