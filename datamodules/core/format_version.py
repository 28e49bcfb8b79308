"""The version of the checkpoint format. Both the DataModule's state and the model's carry it."""

from datamodules.core.errors import PacklightError

FORMAT_VERSION = 3
KEY = "packlight"
"""Where a checkpoint has the description of its run."""


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise PacklightError(
            f"This checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade packlight."
        )
