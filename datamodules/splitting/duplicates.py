"""Finds the rows that give the same examples as another, for the `deduplicate` option."""

from bisect import bisect_left

import numpy as np
import xxhash

from datamodules.store.row_report import DUPLICATE
from datamodules.store.split import Split


def without_duplicates(split: Split) -> Split:
    """The split without duplicates. Of rows with equal tokens, targets and labels, the first of top weight stays."""
    rows, digests = split.sizes["row"], split.sizes["digest"]
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    seen, is_duplicate = set(), np.zeros(len(split.row_status), np.bool_)
    candidates = np.flatnonzero(counts[kinds] > 1)  # Only rows whose ids occur twice have to be read.
    for row in dict.fromkeys(rows[candidates[np.argsort(-split.sizes["weight"][candidates], kind="stable")]].tolist()):
        digest = xxhash.xxh3_128()
        for example in map(split.example, range(bisect_left(rows, row), bisect_left(rows, row + 1))):
            arrays = [array for tokens in example.sequences for array in (tokens.ids, tokens.supervised)]
            for array in map(np.asarray, (*arrays, *example.values.values())):
                digest.update(f"{array.shape}".encode() + array.tobytes())
        is_duplicate[row] = digest.intdigest() in seen
        seen.add(digest.intdigest())
    return split.without(is_duplicate, DUPLICATE)
