"""Finds rows that say opposite things about the same text."""

from array import array

import numpy as np
import xxhash

from datamodules.prepared.dataset import TaskDataset
from datamodules.prepared.split import Split


def contradictions(split: Split, dataset: TaskDataset) -> str:
    """A warning that counts the rows whose verdict on something differs from an earlier row's, or else ""."""
    found = array("Q")
    for index in range(len(split)) if split.name != "predict" else ():
        for subject, verdict in dataset.inspect_verdicts(split.example(index)):
            hashes = xxhash.xxh3_64_intdigest(subject), xxhash.xxh3_64_intdigest(str(verdict).encode())
            found.extend((*hashes, int(split.sizes["row"][index])))
    subjects, verdicts, rows = np.array(found, np.uint64).reshape(-1, 3).T
    _, firsts, kinds = np.unique(subjects, return_index=True, return_inverse=True)
    if not len(later := np.flatnonzero(verdicts != verdicts[firsts[kinds]])):
        return ""
    first, second = (split.locate(int(rows[at])) for at in (firsts[kinds[later[0]]], later[0]))
    return (
        f"{len(np.unique(rows[later]))} rows contradict another label on the same text (first: {second} against "
        f"{first})."
    )
