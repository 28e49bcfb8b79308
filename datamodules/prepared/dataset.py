"""The base of each task's dataset class."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import ClassVar

from torch.utils.data import Dataset

from datamodules.core.example import Example, PreparedExample
from datamodules.prepared.split import Split
from datamodules.reading.row import Row
from datamodules.text.encoder import TextEncoder


class TaskDataset(Dataset[Example]):
    """Turns a task's rows into examples and, once they are cached, serves them by index.

    A subclass lists its `fields` and writes `examples`. The result is cached under the source's content, the
    tokenizer, the options and the subclass's source file, so `examples` must depend on nothing else.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """The names that `examples` reads; the `columns` option may rename any of them."""
    token_values: ClassVar[tuple[str, ...]] = ()
    """The names of those `values` that have one number for each target, in one flat list that goes through the
    example's sequences in turn. Batches align them with `target_index`."""

    _prepared: Split

    def __init__(self, text: TextEncoder, options: SimpleNamespace, split: str) -> None:
        self.text = text
        self.options = options
        """The constructor options that this task's DataModule adds to BaseDM's."""
        self.split = split
        """`train`, `val`, `test` or `predict`. Rows to predict on need no labels."""

    def examples(self, row: Row) -> list[Example]:
        """The row's examples, usually one. Raises `BadRow` or `DropRow` for a row that has none."""
        raise NotImplementedError

    def weight(self, example: Example) -> int:
        """How many terms the example adds to the loss. A step's loss is the mean over all its terms."""
        return 1

    def labels(self, example: Example) -> Iterable[str]:
        """The example's labels by name, from which `inspect` reports an imbalance."""
        return ()

    def longer_wins(self, example: Example) -> bool | None:
        """Whether the longer of two replies is the preferred one, from which `inspect` reports a length bias."""
        return None

    def source_row(self, row: int) -> Row:
        """The input row with this number, which a batch has under `row`."""
        return self._prepared.source_row(row)

    def __len__(self) -> int:
        return len(self._prepared)

    def __getitem__(self, index: int) -> PreparedExample:
        return self._prepared.example(index)


def token_value_names(dataset: TaskDataset) -> tuple[str, ...]:
    """The dataset's `token_values`. A subclass that uses this name for something else has none."""
    names = getattr(dataset, "token_values", ())
    names = (names,) if isinstance(names, str) else names
    return tuple(n for n in names if isinstance(n, str)) if isinstance(names, tuple | list | set | frozenset) else ()
