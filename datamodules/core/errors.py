"""The error that users see, and the two ways in which a task turns a row down."""

import re
from collections.abc import Collection

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class PacklightError(ValueError):
    """A mistake in the data, the options or the machine. The message says what to do about it."""


class UnreadableRow(PacklightError):
    """A `BadRow` that has stopped the run. The message has its file and line."""


class BadRow(PacklightError):
    """A malformed row. The base adds the file and line, and stops or skips as `bad_rows` says."""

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
            advice: It is logged once, after the count of the rows.
            is_ordinary: Whether a sound file may be mostly such rows, so that `most_dropped` does not count them.
            prompt: The row's `Example.prompt`, if that is known. An evaluated row then still keeps it out of training.
        """
        super().__init__(*args)
        self.advice, self.is_ordinary, self.prompt = advice, is_ordinary, prompt


class TooLong(DropRow):
    """A row that truncation would leave with nothing to train. It is dropped, unless `overlong` is `error`."""


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raises `PacklightError` unless the option's value is one of the choices."""
    if value not in choices:
        raise PacklightError(f"{option} is {value!r}; choose one of: {', '.join(choices)}.")


def check_at_least(minimum: float, **options: float | None) -> None:
    """Raises `PacklightError` if one of the options is set to less than `minimum`."""
    for option, value in options.items():
        if value is not None and not value >= minimum:
            raise PacklightError(f"{option} is {value}; it must be at least {minimum}.")


def first_line(error: BaseException) -> str:
    """The first line of a library's error, which is the part worth quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: str) -> str:
    """Spells out control characters, so that a user's data cannot send commands to the terminal that shows it."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
