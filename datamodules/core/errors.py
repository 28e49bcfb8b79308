"""Defines the exceptions with which a task rejects a row."""

from packlight.errors import PacklightError


class UnreadableRow(PacklightError):
    """A `BadRow` that has stopped the run. The message has its file and line."""


class BadRow(PacklightError):
    """A malformed row. `BaseDM` adds the file and line, and stops or skips as `bad_rows` says."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)

    def __str__(self) -> str:
        field, problem = self.args
        return f"field '{field}': {problem}" if field else problem


class DropRow(Exception):
    """A well-formed row that teaches nothing. It is left out and counted under the reason given."""

    advice, is_ordinary, prompt = "", False, ""

    def __init__(self, *args: object, advice: str = "", is_ordinary: bool = False, prompt: str = "") -> None:
        """
        Args:
            advice: What the user can do. It is logged once, after the count of dropped rows.
            is_ordinary: Whether such rows may be most of a valid file, so that `most_dropped` does not count them.
            prompt: The row's `Example.prompt`, if known. A dropped evaluation row then still keeps it out of training.
        """
        super().__init__(*args)
        self.advice, self.is_ordinary, self.prompt = advice, is_ordinary, prompt


class TooLong(DropRow):
    """A row that truncation would leave with nothing to train. It is dropped, unless `overlong` is `error`."""
