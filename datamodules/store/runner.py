"""Runs a task on its rows, checks the examples that it makes, and records what happened to each row."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import BadRow, DropRow, PacklightError, TooLong
from datamodules.core.example import Column, Example, count_targets
from datamodules.options import DataOptions
from datamodules.sources.row import Row
from datamodules.sources.source import Source
from datamodules.store.account import BAD_ROW, FILTERED
from datamodules.store.dataset import MultiRowDataset, TaskDataset, columns_of
from datamodules.store.split import Split
from datamodules.store.storage import Bundle, Chunk, Contribution, Entry, Remark, Sealed
from datamodules.text.tokenization import Tokenization

T = TypeVar("T")
_MOST_UNREAD, _NAME_CHARS = 200, 200


@dataclass
class TaskRunner:
    dataset: TaskDataset
    sources: list[Source]
    tokenization: Tokenization
    options: DataOptions

    def chunk(self, bundles: list[Bundle]) -> Sealed:
        """The rows and their examples."""
        chunk = Chunk(columns_of(self.dataset))
        for bundle in bundles:
            self.tokenization.codec.trim_memo()
            if isinstance(self.dataset, MultiRowDataset):
                self._add_group(chunk, self.dataset, bundle)
            else:
                self._add_row(chunk, bundle[0])
        return chunk.sealed()

    def row(self, entry: Entry) -> Row:
        if entry.record.problem:
            raise BadRow("", entry.record.problem)
        row = self.sources[entry.source].row(entry.record.text, entry.record.line)
        if not row.is_wanted():
            raise DropRow(FILTERED)
        return row

    def _add_row(self, chunk: Chunk, entry: Entry) -> None:
        def examples_of(row: Row) -> list[Example]:
            self._check_columns(row)
            return self._checked(self.dataset.examples(row))

        examples, remark = self._attempt(entry, examples_of)
        contribution = Contribution()
        if examples:
            numbers = [chunk.add_example(example, self.dataset.weight(example)) for example in examples]
            is_cut = any(tokens.cut for example in examples for tokens in example.sequences)
            contribution = Contribution(numbers[0], range(len(examples[0].sequences)), is_cut, examples[0].prompt)
        chunk.add_row(entry, remark, contribution)

    def _add_group(self, chunk: Chunk, dataset: MultiRowDataset, bundle: Bundle) -> None:
        def member_of(row: Row) -> Any:
            member = dataset.read_member(row)
            self._check_columns(row)  # Only now is it known which lists hold objects, whose keys count as columns.
            return member

        def combined(members: list[Any], _: Row) -> tuple[Example, list[int]]:
            try:
                example, counts = dataset.combine(members)
            except BadRow as error:
                field, problem = error.args
                raise (
                    BadRow(field, f"in the group that starts here, {problem}") if len(members) > 1 else error
                ) from None
            return self._checked([example])[0], counts

        attempts = [self._attempt(entry, member_of) for entry in bundle]
        remarks, contributions = [remark for _, remark in attempts], [Contribution()] * len(bundle)
        if used := [at for at, remark in enumerate(remarks) if not remark.dropped]:
            result, common = self._attempt(bundle[used[0]], partial(combined, [attempts[at][0] for at in used]))
            for at in used:
                notes = () if common.dropped else tuple(sorted({*common.notes, *remarks[at].notes}))
                remarks[at] = common._replace(notes=notes, unread=remarks[at].unread)
            if result:
                example, counts = result
                number = chunk.add_example(example, dataset.weight(example), rows_ahead=used[0])
                for at, (first, last) in zip(used, pairwise([0, *accumulate(counts)]), strict=True):
                    is_cut = any(tokens.cut for tokens in example.sequences[first:last])
                    contributions[at] = Contribution(
                        number, range(first, last), is_cut, example.prompt or bundle[0].record.text
                    )
        for entry, remark, contribution in zip(bundle, remarks, contributions, strict=True):
            chunk.add_row(entry, remark, contribution)

    def _attempt(self, entry: Entry, action: Callable[[Row], T]) -> tuple[T | None, Remark]:
        """What the action makes of a row, or None if it turns the row down and the options let the run go on."""
        text_notes, source = self.tokenization.notes, self.sources[entry.source]
        text_notes.clear()
        try:
            row = self.row(entry)
            result, unread = action(row), sorted({name[:_NAME_CHARS] for name in row.unread()})
            return result, Remark(notes=tuple(sorted(row.notes | text_notes)), unread=tuple(unread[:_MOST_UNREAD]))
        except DropRow as drop:
            if isinstance(drop, TooLong) and self.options.overlong == "error":
                raise PacklightError(
                    f"{source.locate(entry.record.line)}: the row is longer than the limit allows. Raise max_length "
                    f"(now {self.dataset.text.max_length}), or set --data.overlong to truncate or drop."
                ) from None
            return None, Remark(str(drop), advice=drop.advice)
        except BadRow as error:
            if self.options.bad_rows == "error":
                where = source.locate(entry.record.line)
                raise PacklightError(f"{where}, {error} (--data.bad_rows skip leaves such rows out.)") from None
            return None, Remark(BAD_ROW, str(error))

    def _check_columns(self, row: Row) -> None:
        if len(self.sources) == 1 and self.dataset.split != "predict":  # A column may be meant for another source.
            row.check_columns()

    def _checked(self, examples: list[Example]) -> list[Example]:
        if not examples:
            raise DropRow("nothing_to_train")
        limit = self.tokenization.encoder.max_length
        for example in examples:
            for tokens in example.sequences:
                if not 0 < len(tokens) <= limit:
                    raise BadRow("", f"it gives a sequence of {len(tokens)} tokens, and max_length is {limit}.")
                if tokens.cut and self.options.overlong in ("drop", "error"):
                    raise TooLong("overlong")
            for name, column in columns_of(self.dataset).items():
                if name in example.values:
                    _check_size(name, column, example)
        return examples


def _check_size(name: str, column: Column, example: Example) -> None:
    count = {"example": 1, "sequence": len(example.sequences), "target": count_targets(example)}[column.unit]
    if (size := np.size(example.values[name])) != count * math.prod(column.shape):
        kind, shape = column.unit.replace("target", "token"), f" of shape {column.shape}" * bool(column.shape)
        raise BadRow("", f"the {kind} value '{name}' has {size} numbers for {count} {column.unit}s{shape}.")


# The second pass, for a task whose training examples each borrow from another one, as KTO's mismatched replies do.


def next_with_other_prompt(split: Split) -> NDArray[np.int64] | None:
    """For each example, the next that has another prompt, going round from the last to the first. None if none has."""
    prompts = split.row_prompts[split.sizes["row"]]
    changes = np.flatnonzero(prompts != np.roll(prompts, 1))
    if not len(changes):
        return None
    return changes[np.searchsorted(changes, np.arange(len(prompts)), "right") % len(changes)]


def revised_chunk(split: Split, dataset: TaskDataset, others: NDArray[np.int64], bundles: list[Bundle]) -> Sealed:
    """The rows as they were, with the examples that the task's `with_other_example` gives."""
    assert dataset.with_other_example is not None
    chunk, first_rows = Chunk(columns_of(dataset)), split.sizes["row"]
    for (entry,) in bundles:
        row, contribution = split.position(entry.number), Contribution()
        for index in range(bisect_left(first_rows, row), bisect_left(first_rows, row + 1)):
            example = dataset.with_other_example(split.example(index), split.example(others[index]))
            number = chunk.add_example(example, dataset.weight(example))
            if contribution.prompt is None:
                contribution = Contribution(
                    number, range(len(example.sequences)), split.stored_row(row).is_cut, example.prompt
                )
        chunk.add_row(entry, split.account.remark(row), contribution)
    return chunk.sealed()
