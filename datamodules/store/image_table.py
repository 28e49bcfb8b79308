"""Lists a store's images. The cache keeps their keys and paths, and a prepared folder keeps the files too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.image_files import state_of

DTYPE = np.dtype([("key", "u8"), ("size", "i8"), ("changed", "i8"), ("path_bytes", "i4")])
"""One entry for each image file. A file that could not be read has the key 0."""


@dataclass
class ImageTable:
    """The key, path, size and modification time of each image file that a store's rows use."""

    entries: NDArray[Any]
    paths: NDArray[np.uint8]
    folder: Path | None = None
    """In a prepared folder, the subfolder that has each image under its key."""

    def __bool__(self) -> bool:
        return bool(self.entries["key"].any())

    def location(self, key: int) -> str:
        if self.folder:
            return str(self.folder / f"{key:x}")
        return self._path(self._order[self.entries["key"].searchsorted(np.uint64(key), sorter=self._order)])

    def keys(self) -> Iterator[int]:
        return filter(None, map(int, np.unique(self.entries["key"])))

    @property
    def is_current(self) -> bool:
        """Whether every file is still as it was when its row was prepared."""
        states = zip(self.entries["size"], self.entries["changed"], strict=True)
        return all(state_of(self._path(at)) == state for at, state in enumerate(states))

    def _path(self, at: int) -> str:
        return self.paths[self._ends[at] - self.entries["path_bytes"][at] : self._ends[at]].tobytes().decode()

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return self.entries["path_bytes"].cumsum(dtype=np.int64)

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        return self.entries["key"].argsort()
