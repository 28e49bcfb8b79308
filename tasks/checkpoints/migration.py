"""Brings checkpoints of earlier formats up to the present one. All code that serves only old checkpoints is here."""

from typing import Any

from datamodules.core.format_version import check_format


def migrate(saved: dict[str, Any]) -> None:
    """Updates Packlight's part of a checkpoint in memory. A checkpoint from a later release is refused."""
    check_format(saved["format_version"])
    if saved["format_version"] == 1:
        # Format 1 took every fixed model from the files that the run was loaded from.
        if "origin" in saved:
            saved["starts"] = dict.fromkeys(("first", "latest"), saved["origin"]["digest"])
        saved["format_version"] = 2
