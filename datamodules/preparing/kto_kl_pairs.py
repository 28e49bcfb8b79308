"""A second pass over the training set, which pairs each example with another one, as for KTO's mismatched replies."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from datamodules.store.memory_mapped import Bundle, Chunk, Contribution, Sealed
from datamodules.store.split import Split
from datamodules.store.task_dataset import TaskDataset, columns_of


def next_with_other_prompt(split: Split) -> NDArray[np.int64] | None:
    """For each example, the index of the next one with another prompt, wrapping around. None if all share a prompt."""
    prompts = split.row_prompts[split.sizes["row"]]
    changes = np.flatnonzero(prompts != np.roll(prompts, 1))
    if not len(changes):
        return None
    return changes[np.searchsorted(changes, np.arange(len(prompts)), "right") % len(changes)]


def revised_chunk(split: Split, dataset: TaskDataset, others: NDArray[np.int64], bundles: list[Bundle]) -> Sealed:
    """A chunk of the same rows, with the examples that the task's `with_other_example` gives."""
    assert dataset.with_other_example is not None
    chunk, first_rows = Chunk(columns_of(dataset)), split.sizes["row"]
    for (entry,) in bundles:
        row, contribution = split.position(entry.number), Contribution()
        for index in range(bisect_left(first_rows, row), bisect_left(first_rows, row + 1)):
            example = dataset.with_other_example(split.example(index), split.example(others[index]))
            number = chunk.add_example(example, dataset.weight(example), split.sizes["weight"][index])
            if contribution.prompt is None:
                contribution = Contribution(
                    number, range(len(example.sequences)), split.stored_row(row).is_cut, example.prompt
                )
        chunk.add_row(entry, split.row_report.remark(row), contribution)
    return chunk.sealed()
