"""Keeps the part of an export's record that must not be published, in the private cache of the user who exported it.

That part has the hashes of the training rows, with which a stranger could test what was trained on, and local paths.
"""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from datamodules.core.atomic_writes import replacing
from datamodules.preparing.cache import cache_folder
from datamodules.splitting.overlap import remembered_together
from packlight.errors import PacklightError

_HASHES = ("trained_on", "trained_conversations")


def write(fingerprint: str, fields: dict[str, Any]) -> None:
    """Stores the private fields. If the same weights have been exported before, the rows of both runs are kept."""
    earlier = read(fingerprint)
    hashes = {name: remembered_together(fields.get(name, b""), earlier.get(name, b"")) for name in _HASHES}
    fields = fields | {name: base64.b64encode(value).decode() for name, value in hashes.items()}
    if held_out := fields.get("held_out"):
        fields["held_out"] = held_out | {"rows": base64.b64encode(held_out["rows"]).decode()}
    with replacing(_file(fingerprint), "w", encoding="utf-8") as file:
        os.chmod(file.name, 0o600)
        json.dump(fields, file, default=str)


def read(fingerprint: Any) -> dict[str, Any]:
    """The record's private fields, or nothing if this machine does not have them."""
    if not (isinstance(fingerprint, str) and re.fullmatch("[0-9a-f]+", fingerprint)):
        return {}
    try:
        fields = json.loads(_file(fingerprint).read_bytes())
        if held_out := fields.get("held_out"):
            held_out["rows"] = base64.b64decode(held_out["rows"])
        return fields | {name: base64.b64decode(fields[name]) for name in _HASHES}
    except (OSError, ValueError, KeyError, PacklightError):
        return {}


def _file(fingerprint: str) -> Path:
    """The path of a private record. It ignores `cache_dir`, because that folder may be shared."""
    return cache_folder(None) / "exports" / f"{fingerprint}.json"
