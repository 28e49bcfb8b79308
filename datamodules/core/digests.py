"""Fingerprints of content, for cache keys and for knowing that a resumed run has the same data."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from datamodules.core.errors import PacklightError


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    except OSError as error:
        raise PacklightError(f"{path} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


def digest_of(parts: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(f"{part}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()
