"""`PacklightError`, the error that users see, with helpers that check options and format messages."""

import re
from collections.abc import Collection

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class PacklightError(ValueError):
    """A mistake in the data, the options or the machine. The message says what to do about it."""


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
