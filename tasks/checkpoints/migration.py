"""Brings checkpoints of earlier formats up to the present one. All code that serves only old checkpoints is here."""

from dataclasses import asdict, dataclass
from typing import Any

from datamodules.core.format_version import check_format

_COMMIT_DIGITS = 40
"""Format 1 identified a hub model by its commit, and a folder by a shorter digest."""


@dataclass(frozen=True)
class Conventions:
    """Defaults that have changed between releases. A run keeps those that it began with, so checkpoints record them."""

    lean_lora: bool = True
    """Under LoRA in half precision, frozen weights have the compute dtype and trained ones are float32."""
    tokenwise_route: bool = True
    """`packing="auto"` takes a flat layout for models that need the token-wise route too."""
    gathers_in_half: bool = True
    """Under FSDP in mixed precision, weights cross the ranks in the compute dtype."""
    dithered_rounding: bool = True
    """The remainders of `bf16-true` weights start at random, and not at zero."""


def migrate(saved: dict[str, Any]) -> None:
    """Updates Packlight's part of a checkpoint in memory. A checkpoint from a later release is refused."""
    check_format(saved["format_version"])
    if saved["format_version"] == 1:
        # Format 1 took every fixed model from the files that the run was loaded from.
        if "origin" in saved:
            saved["starts"] = dict.fromkeys(("first", "latest"), saved["origin"]["digest"])
            saved["conventions"], saved["quantized"] = dict.fromkeys(asdict(Conventions()), False), False
        saved["format_version"] = 2
    if saved["format_version"] == 2:
        saved.get("conventions", {}).pop("splits_batches", None)  # The limit changes no result, so every run has one.
        saved["format_version"] = 3
    if "origin" in saved:
        saved.setdefault("tokens", {})
        saved.setdefault("weight_seed", saved["seed"])
        name, digest = saved["model"]["init_args"].get("model_name"), saved["origin"]["model"]
        saved.setdefault("commits", {name: digest} if name and len(digest) == _COMMIT_DIGITS else {})
