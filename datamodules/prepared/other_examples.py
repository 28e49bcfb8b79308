"""The second pass for a task whose training examples each borrow from another one, as KTO's mismatched replies do."""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.prepared.cache import Bundle
from datamodules.prepared.dataset import TaskDataset
from datamodules.prepared.split import Split
from datamodules.prepared.store import Chunk, Share


def next_with_other_prompt(split: Split) -> NDArray[np.int64] | None:
    """For each example, the next that has another prompt, going round from the last to the first. None if none has."""
    prompts = split.store.rows["prompt"][split.sizes["row"]]
    changes = np.flatnonzero(prompts != np.roll(prompts, 1))
    if not len(changes):
        return None
    return changes[np.searchsorted(changes, np.arange(len(prompts)), "right") % len(changes)]


def revised_chunk(split: Split, dataset: TaskDataset, others: NDArray[np.int64], bundles: list[Bundle]) -> Any:
    """The rows as they were, with the examples that the task's `with_other_example` gives, as a sealed `Chunk`."""
    assert dataset.with_other_example is not None
    chunk, first_rows = Chunk(), split.sizes["row"]
    for (entry,) in bundles:
        row, share = split.position(entry.number), Share()
        for index in range(bisect_left(first_rows, row), bisect_left(first_rows, row + 1)):
            example = dataset.with_other_example(split.example(index), split.example(others[index]))
            number = chunk.add_example(example, dataset.weight(example))
            if share.prompt is None:
                share = Share(number, range(len(example.sequences)), split.store.rows["is_cut"][row], example.prompt)
        chunk.add_row(entry, split.remark(row), share)
    return chunk.sealed()
