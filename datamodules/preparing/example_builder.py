"""Builds examples by running a task on its rows, checks them, and records what happened to each row."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from datamodules.core.errors import BadRow, DropRow, TooLong, UnreadableRow
from datamodules.core.example import IMAGES_ARE_NOT_CUT, Column, Example, count_targets
from datamodules.core.image_files import MARK
from datamodules.formats.battle_winners import UnknownWinner
from datamodules.formats.column_names import Spellings
from datamodules.formats.message_types import turns_of
from datamodules.formats.row_weights import read_weight
from datamodules.options import BY_CONVERSATION, BY_PROMPT, DataOptions
from datamodules.preparing.benchmark_exclusion import Exclusion
from datamodules.sources.cell_values import as_name, is_blank
from datamodules.sources.row import Row
from datamodules.sources.source import Source
from datamodules.splitting.row_hashes import keys_of
from datamodules.store.memory_mapped import Bundle, Chunk, Contribution, Entry, RowOutcome, Sealed
from datamodules.store.row_report import BAD_ROW, EXCLUDED, FILTERED, OVERLONG
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset, columns_of
from datamodules.text.tokenizer_setup import Tokenization
from packlight.attribute_patches import replaced
from packlight.errors import PacklightError

T = TypeVar("T")
_MOST_UNREAD, _NAME_CHARS = 200, 200
_UNLIMITED = 1 << 30
_ROWS_LOOKED_AT = 20_000
_NOT_SCORED = (
    "Rows whose answers do not fit max_length are not scored. Raise that or, to score the part that fits, give "
    "--data.overlong truncate."
)


class _RowInfo(NamedTuple):
    """What is read of every row, whatever the task."""

    weight: float
    named: int
    """A hash of the row's value in the `holdout_by` column, or 0."""


@dataclass
class ExampleBuilder:
    """Turns rows into chunks of checked examples, by calling a task's dataset class."""

    dataset: TaskDataset
    sources: list[Source]
    tokenization: Tokenization
    options: DataOptions
    checks_columns: bool
    """Whether each row must have every column that `columns` names."""
    exclusion: Exclusion | None
    scratch: Path | None
    keys_of: Callable[[Example], list[int]] = keys_of
    _dropped_prompt: str = ""
    """The prompt of the latest row that was dropped, if the task has given it."""
    _lost: int = 0
    """How many targets the latest row or group has lost to a length limit that the user did not choose."""

    _image_files: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The image files that the rows of the current chunk have named."""

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return columns_of(self.dataset)

    def chunk(self, bundles: list[Bundle]) -> Sealed:
        """Runs the task on some rows, and returns a chunk with the rows and their examples."""
        chunk, self._image_files = Chunk(self._columns), {}
        for bundle in bundles:
            self.tokenization.codec.trim_memo()
            if isinstance(self.dataset, MultiRowDataset):
                self._add_group(chunk, self.dataset, bundle)
            else:
                self._add_row(chunk, bundle[0])
        chunk.add_images(self._image_files)
        return chunk.sealed()

    def row(self, entry: Entry) -> Row:
        if entry.record.problem:
            raise BadRow("", entry.record.problem)
        row = self.sources[entry.source].row(entry.record.text, entry.record.line)
        row.cache, row.image_files = self.scratch, self._image_files
        if not row.is_wanted():
            raise DropRow(FILTERED)
        return row

    def _add_row(self, chunk: Chunk, entry: Entry) -> None:
        def examples_of(row: Row) -> tuple[list[Example], _RowInfo]:
            self._check_columns(row)
            examples = self._whole_answers(partial(self.dataset.examples, row))
            self._check_not_excluded(row, [example.prompt for example in examples], examples[0])
            return examples, self._row_info(row)

        (result, outcome), contribution = self._attempt(entry, examples_of), Contribution()
        if result:
            examples, (weight, named) = result
            numbers = [chunk.add_example(example, self.dataset.weight(example), weight) for example in examples]
            is_cut, first = any(tokens.cut for example in examples for tokens in example.sequences), examples[0]
            keys = self.keys_of(first)
            contribution = Contribution(numbers[0], range(len(first.sequences)), is_cut, first.prompt, keys, named)
        elif prompt := self._dropped_prompt:
            keys, named = self.keys_of(Example([], prompt=prompt)), self._holdout_hash(self.row(entry))
            contribution = Contribution(prompt=prompt, keys=keys, named=named)
        chunk.add_row(entry, outcome, contribution, self._lost)

    def _add_group(self, chunk: Chunk, dataset: MultiRowDataset, bundle: Bundle) -> None:
        def member_of(row: Row) -> tuple[Any, _RowInfo]:
            member = dataset.read_member(row)
            self._check_columns(row)  # Only now is it known which lists hold objects, whose keys count as columns.
            return member, self._row_info(row)

        def combined(first: Row) -> Example:
            def examples() -> list[Example]:
                example, member_counts = dataset.combine([member for member, _ in members.values()])
                counts[:] = counts or member_counts  # A later call is only for the uncut lengths.
                return [example]

            try:
                if len({info.weight for _, info in members.values()}) > 1:
                    raise BadRow("weight", "the rows have different weights, and a group has one. Make them the same.")
                (example,) = self._whole_answers(examples)
                prompts = [dataset.member_prompt(member) or example.prompt for member, _ in members.values()]
                self._check_not_excluded(first, prompts, example)
                return example
            except BadRow as error:
                field, problem = error.args
                raise (
                    BadRow(field, f"in the group that starts here, {problem}") if len(members) > 1 else error
                ) from None

        attempts, counts = [self._attempt(entry, member_of) for entry in bundle], list[int]()
        outcomes, contributions = [outcome for _, outcome in attempts], [Contribution()] * len(bundle)
        if members := {at: result for at, (result, _) in enumerate(attempts) if result}:
            example, group_outcome = self._attempt(bundle[min(members)], combined)
            for at in members:
                notes = () if group_outcome.dropped else tuple(sorted({*group_outcome.notes, *outcomes[at].notes}))
                signs = tuple(sorted({*group_outcome.signs, *outcomes[at].signs}))
                outcomes[at] = group_outcome._replace(notes=notes, unread=outcomes[at].unread, signs=signs)
            if example:
                weight, prompt = members[min(members)][1].weight, example.prompt or bundle[0].record.text
                number = chunk.add_example(example, dataset.weight(example), weight, rows_ahead=min(members))
                for (at, (member, info)), span in zip(members.items(), pairwise([0, *accumulate(counts)]), strict=True):
                    is_cut = any(tokens.cut for tokens in example.sequences[slice(*span)])
                    keys = self.keys_of(replace(example, prompt=dataset.member_prompt(member) or prompt))
                    contributions[at] = Contribution(number, range(*span), is_cut, prompt, keys, info.named)
        for at, (entry, outcome, contribution) in enumerate(zip(bundle, outcomes, contributions, strict=True)):
            chunk.add_row(entry, outcome, contribution, self._lost * (at == 0))

    def _attempt(self, entry: Entry, action: Callable[[Row], T]) -> tuple[T | None, RowOutcome]:
        """The action's result for a row, and the row's outcome. The result is None if the row is dropped or skipped."""
        text_notes, source, row, self._lost = self.tokenization.notes, self.sources[entry.source], None, 0
        text_notes.clear()
        self.dataset.text.signs.clear()
        self._dropped_prompt = ""
        try:
            row = self.row(entry)
            result, unread = action(row), sorted({name[:_NAME_CHARS] for name in row.unread()})
            notes, signs = tuple(sorted(row.notes | text_notes)), tuple(sorted(row.signs | self.dataset.text.signs))
            return result, RowOutcome(notes=notes, unread=tuple(unread[:_MOST_UNREAD]), signs=signs)
        except DropRow as drop:
            if isinstance(drop, TooLong) and self.options.overlong == "error":
                raise PacklightError(
                    f"{source.locate(entry.record.line)}: the row is longer than the limit allows. Raise max_length "
                    f"(now {self.dataset.text.max_length}), or set --data.overlong to truncate or drop."
                ) from None
            self._dropped_prompt, signs = drop.prompt, tuple(sorted(row.signs if row else ()))
            return None, RowOutcome(str(drop), advice=drop.advice, signs=signs, is_ordinary=drop.is_ordinary)
        except BadRow as error:
            if self.options.bad_rows == "error":
                where = source.locate(entry.record.line)
                if isinstance(error, UnknownWinner):
                    raise PacklightError(f"{where}, {error.with_advice(self._values(source, 'winner'))}") from None
                raise UnreadableRow(f"{where}, {error} (--data.bad_rows skip leaves such rows out.)") from None
            return None, RowOutcome(BAD_ROW, str(error))

    def _values(self, source: Source, field: str) -> set[str]:
        """The values that a source's first rows have in a field."""
        values = set()
        with suppress(PacklightError):
            for record in islice(source.records(self.dataset.fields, self.scratch), _ROWS_LOOKED_AT):
                with suppress(BadRow):
                    if (row := source.row(record.text, record.line)).is_wanted() and row.has(field):
                        values.add(str(row.peek_label(field)))
        return values

    def _row_info(self, row: Row) -> _RowInfo:
        if (split := self.dataset.split) == "predict":
            return _RowInfo(1.0, 0)
        weight = read_weight(row, is_training=split == "train") if self.options.row_weights else 1.0
        return _RowInfo(weight, self._holdout_hash(row))

    def _holdout_hash(self, row: Row) -> int:
        if (column := self.options.holdout_by) in (BY_CONVERSATION, BY_PROMPT) or is_blank(value := row.cell(column)):
            return 0
        name = as_name(value)
        return xxhash.xxh3_64_intdigest(f"{name if isinstance(name, str) else name.as_integer_ratio()}".encode())

    def _whole_answers(self, make: Callable[[], list[Example]]) -> list[Example]:
        """The task's examples. Unless the user has chosen a limit, no score may rest on a part of an answer."""
        if not self.dataset.text.has_default_limits:
            return self._checked(make())
        try:
            examples = self._checked(make())
        except TooLong:
            self._lost = self._uncut_targets(make)
            raise
        if any(tokens.cut for example in examples for tokens in example.sequences):
            self._lost = max(0, self._uncut_targets(make) - sum(map(count_targets, examples)))
            if self._lost and self.dataset.split != "train":
                raise TooLong(OVERLONG, advice=_NOT_SCORED)
        return examples

    def _uncut_targets(self, make: Callable[[], list[Example]]) -> int:
        with replaced(self.dataset.text, "max_length", _UNLIMITED), suppress(DropRow, BadRow):
            return sum(map(count_targets, make()))
        return 0

    def _check_columns(self, row: Row) -> None:
        if self.checks_columns:
            row.check_columns()

    def _check_not_excluded(self, row: Row, prompts: list[str], example: Example) -> None:
        """Drops a row whose system or user text is excluded. Where the prompt may lack text, the tokens are decoded."""
        if self.exclusion is None:
            return
        turns = list(map(turns_of, prompts))
        texts = [
            [t.text for t in prompt_turns if t.role == role] for prompt_turns in turns for role in ("user", "system")
        ]
        is_of_ids = not hasattr(prompts[0], "turns") or row.has(*Spellings.PROMPT_IDS)
        for tokens in example.sequences:
            is_multi_turn = len(example.sequences) > 1 and np.count_nonzero(np.diff(tokens.supervised)) > 2
            if is_multi_turn or (is_of_ids and tokens is example.sequences[0]):
                texts.append(
                    [self.tokenization.codec.decode(tokens.ids[~tokens.supervised] if prompts[0] else tokens.ids)]
                )
        if any(map(self.exclusion.finds, texts)):
            self._lost = 0
            raise DropRow(EXCLUDED)

    def _checked(self, examples: list[Example]) -> list[Example]:
        if not examples:
            raise DropRow("nothing_to_train")
        limit = self.tokenization.encoder.max_length
        for example in examples:
            for tokens in example.sequences:
                if not 0 < len(tokens) <= limit:
                    raise BadRow("", f"it gives a sequence of {len(tokens)} tokens, and max_length is {limit}.")
                if tokens.cut and any(MARK in turn.text for turn in turns_of(example.prompt)):
                    raise TooLong(OVERLONG, advice=IMAGES_ARE_NOT_CUT)
                if tokens.cut and self.options.overlong in ("drop", "error"):
                    raise TooLong(OVERLONG)
            for name, column in self._columns.items():
                if name in example.values:
                    _check_size(name, column, example)
        return examples


def _check_size(name: str, column: Column, example: Example) -> None:
    count, value = column.count(example), example.values[name]
    shape = np.shape(value)[-1:] if column.shape == (-1,) and np.ndim(value) == 2 else column.shape
    if (size := np.size(value)) != count * math.prod(shape):
        kind, of_shape = column.unit.replace("target", "token"), f" of shape {column.shape}" * bool(column.shape)
        raise BadRow("", f"the {kind} value '{name}' has {size} numbers for {count} {column.unit}s{of_shape}.")
