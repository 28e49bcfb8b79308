"""Finds the command that started Packlight, so that messages can suggest commands in the same form."""

import os
import sys


def program() -> str:
    """The command as the user typed it."""
    if not sys.argv[0].endswith("train.py"):
        return "packlight"
    python = os.path.relpath(sys.executable)
    return f"{'python' if python.startswith('..') else python} {sys.argv[0]}"
