"""Hashes content, for cache keys and for checking that a resumed run has the same data."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import xxhash

from packlight.errors import PacklightError


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise PacklightError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None


def digest_of(parts: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(f"{part}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()
