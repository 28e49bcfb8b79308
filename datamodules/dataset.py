"""The base of each task's dataset class."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, ClassVar

from torch.utils.data import Dataset

from datamodules.example import Example
from datamodules.reading.row import Row
from datamodules.text.encoder import TextEncoder

if TYPE_CHECKING:
    from datamodules.split import Split


class TaskDataset(Dataset[Example]):
    """Turns a task's rows into examples and, once they are cached, serves them by index.

    A subclass lists its `fields` and writes `examples`. The result is cached under the source's content, the
    tokenizer, the options and the subclass's source file, so `examples` must depend on nothing else.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """The names that `examples` reads; `columns` may rename any of them."""

    _prepared: "Split"

    def __init__(self, text: TextEncoder, options: SimpleNamespace, split: str) -> None:
        self.text = text
        self.options = options
        """The options that the DataModule adds to the base's."""
        self.split = split
        """`train`, `val`, `test` or `predict`. Rows to predict on need no labels."""

    def examples(self, row: Row) -> list[Example]:
        """The row's examples, usually one. Raises `BadRow` or `DropRow` for a row that has none."""
        raise NotImplementedError

    def weight(self, example: Example) -> int:
        """How many terms the example adds to the loss. A step's loss is the mean over all its terms."""
        return 1

    def labels(self, example: Example) -> Iterable[str]:
        """The example's labels by name, for the report on imbalance."""
        return ()

    def longer_wins(self, example: Example) -> bool | None:
        """Whether the longer of two replies is the preferred one, for the report on length bias."""
        return None

    def source_row(self, row: int) -> Row:
        """The input row that a batch's `row` names."""
        return self._prepared.source_row(row)

    def __len__(self) -> int:
        return len(self._prepared.sizes)

    def __getitem__(self, index: int) -> Example:
        return self._prepared.example(index)
