"""Limits that keep a small compressed file from taking all memory or time. Row limits are in `cell_values`."""

from datamodules.sources.cell_values import Unreadable

MAX_BLANK_LINES, MAX_BLANK_CHARS = 2_000_000, 250_000_000
"""A spreadsheet has at most 1,048,576 rows, so an export stays below both limits even with over 200 empty columns."""
MAX_UNPACKED_ARROW, MAX_UNPACKED_EXCEL, MAX_COMPRESSION = 1 << 30, 1 << 28, 100
MAX_MERGED_CELLS = 2_000_000


class BlankLineCounter:
    """Counts a file's blank lines. Each character of a row allows one more, so a double-spaced file has no limit."""

    def __init__(self) -> None:
        self._lines = self._chars = self._allowed = 0

    def allow(self, row_chars: int) -> None:
        self._allowed += row_chars

    def skip(self, line: int, lines: int, chars: int) -> None:
        self._lines += lines
        self._chars += chars
        if self._lines - self._allowed > MAX_BLANK_LINES or self._chars - self._allowed > MAX_BLANK_CHARS:
            raise Unreadable(
                line,
                f"the file has more blank lines than the limit of {MAX_BLANK_LINES:,}, or more than "
                f"{MAX_BLANK_CHARS:,} characters in them. Remove the blank lines.",
            )


def check_unpacked(what: str, stored: int, unpacked: int, limit: int, remedy: str) -> None:
    """Raises `ValueError` for data that is unpacked in one piece, if it is large and also highly compressed."""
    if unpacked > max(limit, MAX_COMPRESSION * stored):
        raise ValueError(
            f"{what} unpacks to {unpacked >> 20:,} MiB, which is above the limit of {limit >> 20:,} MiB and over "
            f"{MAX_COMPRESSION} times its stored size. {remedy}"
        )
