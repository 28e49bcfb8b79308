"""Defines the base classes of the tasks' datasets."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar

from torch.utils.data import Dataset

from datamodules.core.example import Column, Example, PreparedExample
from datamodules.formats.prompts import Prompt
from datamodules.sources.row import Row
from datamodules.store.split import Split
from datamodules.text.text_encoder import TextEncoder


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
    sequence_values: ClassVar[tuple[str, ...]] = ()
    """The names of those `values` that have one number for each sequence. Batches align them with `last_index`."""
    value_columns: Mapping[str, Column] = MappingProxyType({})
    """A `Column` for each of the `values` that needs a dtype other than float32, or several numbers in each entry."""
    with_other_example: Callable[[Example, Example], Example] | None = None
    """A method that gives a training example's final form, from it and the next training example that has another
    prompt. It runs once validation rows have been held out."""

    prepared_split: Split
    """The cached examples. It is set once all rows have been through `examples`."""

    def __init__(self, text: TextEncoder, options: SimpleNamespace, split: str) -> None:
        self.text = text
        """The `TextEncoder`, which turns text and messages into sequences."""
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

    def check_examples(self) -> None:
        """Checks the whole split, and may raise `PacklightError`. The examples can be read by index at this point."""

    def labels(self, example: Example) -> Iterable[str]:
        """The example's labels by name, from which `inspect` reports an imbalance."""
        return ()

    def longer_wins(self, example: Example) -> bool | list[bool] | None:
        """Whether the longer of two replies is the preferred one, from which `inspect` reports a length bias.

        An example that compares several pairs of replies gives a list.
        """
        return None

    def inspect_counts(self, example: Example) -> Mapping[str, Iterable[str]]:
        """More things for `inspect` to count: under each heading, the names of those that this example has."""
        return {}

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        """What the example judges, each with its label. `inspect` warns if the same thing has different labels."""
        return ()

    def generation_prompt(self, row: Row) -> Prompt | None:
        """The prompt that the `generate` command answers, read from a row that may have no replies.

        With None, or in a subclass that writes only `examples`, it is the first prompt that goes to `self.text`.
        """
        return None

    def generation_rewards(self, row: Row, completions: list[str]) -> list[float] | None:
        """A reward for each completion that `generate` has sampled, if the row holds what it takes to score them."""
        return None

    @classmethod
    def row_of_answer(cls, answer: dict[str, Any]) -> dict[str, Any]:
        """The row that `Scorer` predicts on, from one with a `prompt` and a `completion`, each a text or messages."""
        return answer

    def row_result(self, row: Row, example: Example, sequences: range, result: dict[str, Any]) -> dict[str, Any]:
        """The part of an example's predicted `result` that goes in a row's output line. `sequences` are the row's."""
        return result

    def row_results(self, row: Row, results: list[dict[str, Any]]) -> dict[str, Any]:
        """The output line of a row that gave several examples. By default it has a list for each result."""
        return {name: [result[name] for result in results] for name in results[0]}

    def source_row(self, row: int) -> Row:
        """The input row with this number, which a batch has under `row`."""
        return self.prepared_split.source_row(row)

    def __len__(self) -> int:
        return len(self.prepared_split)

    def __getitem__(self, index: int) -> PreparedExample:
        return self.prepared_split.example(index)


class MultiRowDataset(TaskDataset):
    """The base for a task that makes one example of several rows, wherever they are in the split's sources.

    A subclass writes `group_key`, `read_member` and `combine`. If `read_member` rejects a row, only that row is
    dropped. If `combine` rejects a group, all of its rows are dropped.
    """

    superseded_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that `predict` writes as `input_NAME`, because its results take their place. `a.b` is the key `b` of
    each object in the list `a`."""

    def group_key(self, row: Row) -> str | None:
        """The key that the rows of one group share. A row whose key is None is a group by itself."""
        raise NotImplementedError

    def check_group_size(self, row: Row, rows: int) -> None:
        """May raise `PacklightError` for the largest group, given its first row, before any of it is tokenized."""

    def read_member(self, row: Row) -> Any:
        """What `combine` needs of this row."""
        raise NotImplementedError

    def combine(self, members: list[Any]) -> tuple[Example, list[int]]:
        """The group's example, and how many of its sequences came from each member in turn."""
        raise NotImplementedError

    def member_prompt(self, member: Any) -> str | None:
        """A member's prompt, if prompts differ within a group. The holdout then keeps each with its conversation."""
        return None

    def examples(self, row: Row) -> list[Example]:
        return [self.combine([self.read_member(row)])[0]]


def columns_of(dataset: TaskDataset, example: Example | None = None) -> dict[str, Column]:
    """The columns that the dataset declares, and any that a model has added to the example."""
    columns = dict(dataset.value_columns)
    for names, column in ((dataset.sequence_values, Column("sequence")), (dataset.token_values, Column("target"))):
        columns |= dict.fromkeys([names] if isinstance(names, str) else names, column)
    return columns | getattr(example, "added", {})
