"""How the user starts Packlight, for the commands that messages suggest."""

import os
import sys


def program() -> str:
    """The command as the user typed it."""
    if not sys.argv[0].endswith("train.py"):
        return "packlight"
    python = os.path.relpath(sys.executable)
    return f"{'python' if python.startswith('..') else python} {sys.argv[0]}"
