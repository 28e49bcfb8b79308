"""Keeps computed log-probs: in the cache for any run, and in the checkpoints of the run that trains on them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from datamodules import PacklightError
from datamodules.core.writing import replacing

Floats = NDArray[np.float32]


def read_cached(cache: Path, name: str, count: int) -> Floats | None:
    """So many log-probs, or None if their file is missing or damaged. It may be in any folder of the cache."""
    for path in cache.glob(f"*/logprobs-{name}.npy"):
        with suppress(Exception), path.open("rb") as file:  # A damaged header can fail in any way.
            logprobs = np.load(file)
            if logprobs.shape == (count,) and file.read() in (b"", xxhash.xxh3_128_digest(logprobs.tobytes())):
                return logprobs
    return None


def write_cached(cache: Path, name: str, logprobs: Floats) -> None:
    """The file is NumPy's, followed by a checksum. No prepared split owns it, so it outlasts a change of our code."""
    with replacing(cache / "reference" / f"logprobs-{name}.npy") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(logprobs))
        file.write(logprobs.tobytes() + xxhash.xxh3_128_digest(logprobs.tobytes()))


class KeptLogprobs:
    """The log-probs of a `fit`. Its checkpoints hold them, as the weights that gave them may not exist for long."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._known = state
        self.used: dict[str, Any] = {}
        """Those that have been asked for, in the form that a checkpoint holds."""

    def get(self, name: str, arithmetic: str, compute: Callable[[], Floats]) -> Floats:
        """Those of another precision serve only if the weights cannot be had."""
        kept = self._known.get(name)
        if kept is None or kept["arithmetic"] != arithmetic:
            try:
                kept = {"arithmetic": arithmetic, "logprobs": torch.from_numpy(compute())}
            except PacklightError:
                if kept is None:
                    raise
        self.used[name] = kept
        return kept["logprobs"].cpu().numpy()
