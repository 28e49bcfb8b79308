"""Keeps computed log-probs: in the cache for any run, and in the checkpoints of the run that trains on them."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from datamodules import PacklightError
from datamodules.core.atomic_writes import replacing
from datamodules.core.ranks import from_first_rank, gathered, together

Floats = NDArray[np.float32]
_BLOCK_BYTES = 1 << 24


def read_cached(cache: Path, name: str, count: int) -> NDArray[Any] | None:
    """Memory-maps `count` entries from a file in any folder of the cache. Returns None if it is missing or damaged."""
    for path in cache.glob(f"*/logprobs-{name}.npy"):
        with suppress(Exception), path.open("rb") as file:  # A damaged header can fail in any way.
            entries, digest = np.load(path, mmap_mode="r"), xxhash.xxh3_128()
            file.seek(entries.offset)
            for block in blocks_of(entries):  # Pages that are read through the map would count as memory.
                digest.update(file.read(block.nbytes))
            if entries.shape == (count,) and file.read() in (b"", digest.digest()):
                return np.asarray(entries)
    return None


def write_cached(cache: Path, name: str, blocks: Iterable[NDArray[Any]], dtype: np.dtype[Any], count: int) -> None:
    """Writes a .npy file and a checksum. It belongs to no prepared split, so it outlasts a change of our code."""
    header, digest = np.lib.format.header_data_from_array_1_0(np.zeros(0, dtype)), xxhash.xxh3_128()
    with replacing(cache / "reference" / f"logprobs-{name}.npy") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (int(count),)})
        for data in (block.tobytes() for block in blocks):
            file.write(data)
            digest.update(data)
        file.write(digest.digest())


def broadcast_cached(cache: Path, name: str, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """Returns on every rank the entries that rank 0 has cached. A rank with a separate cache gets a copy."""
    entries = read_cached(cache, name, count)
    if not all(gathered(entries is not None)):
        source = np.broadcast_to(np.zeros((), dtype), count) if entries is None else entries
        blocks = map(from_first_rank, blocks_of(source))
        with together():
            try:
                if entries is None:
                    write_cached(cache, name, blocks, dtype, count)
            finally:
                deque(blocks, maxlen=0)  # Every rank takes part in every broadcast, whether it writes or not.
        entries = read_cached(cache, name, count)
    assert entries is not None
    return entries


def blocks_of(entries: NDArray[Any]) -> list[NDArray[Any]]:
    size = max(1, _BLOCK_BYTES // entries.itemsize)
    return [entries[at : at + size] for at in range(0, len(entries), size)]


class KeptLogprobs:
    """The log-probs of a `fit`. Its checkpoints hold them, as the weights that gave them may not exist for long."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._known = state
        self.used: dict[str, Any] = {}
        """The log-probs and digests that this run has asked for, in the form that a checkpoint holds."""

    @property
    def digests(self) -> list[str]:
        """The file digests of the named models whose top-k tokens the stored run trained on."""
        return [value for value in self._known.values() if isinstance(value, str)]

    def of_other_weights(self, weights: str, sequences: str) -> list[Floats]:
        """The stored run's log-probs of these sequences from other weights. Empty if it has them from `weights`."""
        if f"{weights} {sequences}" in self._known:
            return []
        return [kept["logprobs"].cpu().numpy() for name, kept in self._known.items() if name.endswith(f" {sequences}")]

    def digest(self, name: str, compute: Callable[[], str]) -> str:
        """The digest of a named model's files or, if they are gone, the stored one. The cache may have its results."""
        try:
            self.used[name] = compute()
        except PacklightError:
            if name not in self._known:
                raise
            self.used[name] = self._known[name]
        return str(self.used[name])

    def get(self, name: str, arithmetic: str, compute: Callable[[], Floats]) -> Floats:
        """Returns stored or newly computed log-probs. Ones of another precision serve only if the weights are gone."""
        kept = self._known.get(name)
        if kept is None or kept["arithmetic"] != arithmetic:
            try:
                kept = {"arithmetic": arithmetic, "logprobs": torch.tensor(compute(), device="cpu")}
            except PacklightError:
                if kept is None:
                    raise
        self.used[name] = kept
        return kept["logprobs"].cpu().numpy()
