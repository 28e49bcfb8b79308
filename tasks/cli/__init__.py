"""The `packlight` command."""

from tasks.cli.app import main

__all__ = ["main"]
