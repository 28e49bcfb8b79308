"""The `packlight` command."""

import sys

from tasks.cli.top_level_help import overview

__all__ = ["main"]


def main(args: list[str] | None = None) -> None:
    words = sys.argv[1:] if args is None else list(args)
    if words[:1] in ([], ["-h"], ["--help"], ["--help-all"]):
        print(overview())
        sys.exit(0)
    from tasks.cli.app import run  # This takes seconds, as it loads torch, transformers and Lightning.

    run(words)
