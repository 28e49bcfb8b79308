"""Divides the rows: keeps those that are evaluated apart from those that are trained on, and makes the subsets."""

import json
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.errors import PacklightError, printable
from datamodules.options import BY_CONVERSATION, BY_PROMPT
from datamodules.sources.cells import as_name, brief, is_blank, written
from datamodules.store.account import DUPLICATE, IN_EVALUATION
from datamodules.store.conversations import Keys, conversations, goes_on_from, joined
from datamodules.store.split import Split

MOST_SUBSETS = 100
SEEN, UNSEEN = "seen_in_training", "not_seen_in_training"
_OVERSHOOT = 0.1
_SOURCE, _BLANK = "source", "(none)"


@dataclass(frozen=True)
class Holdout:
    """Holds out whole conversations, by their hashes, whatever the seed and the order of the rows."""

    fraction: float
    folds: int | None
    fold: int
    by: str

    def __bool__(self) -> bool:
        return bool(self.folds or self.fraction)

    def rows(self, train: Split) -> NDArray[np.bool_]:
        """For each row of the store, whether it is held out."""
        prompts = joined(keys_of([train], self.by)[0], train.row_examples) * (train.standing == 0)
        keys, counts = np.unique(prompts[prompts != 0], return_counts=True)
        if self.folds:
            if len(keys) < self.folds:
                raise PacklightError(
                    f"folds is {self.folds}, and train_data has only {len(keys)} different prompts or conversations."
                )
            # Dealing the prompts in turn, those with the most rows first, gives folds of nearly equal size.
            return np.isin(prompts, keys[np.argsort(-counts, kind="stable")][self.fold :: self.folds])
        wanted = round(self.fraction * counts.sum())
        if self.by != BY_PROMPT:
            return np.isin(prompts, keys[_nearest(counts, wanted)])
        eligible = counts <= max(2 * wanted, counts.min(initial=len(prompts)))
        taken = int(np.searchsorted(np.cumsum(counts[eligible]), wanted)) + 1 if wanted else 0
        return np.isin(prompts, keys[eligible][: max(0, min(taken, len(keys) - 1))])


def _nearest(counts: NDArray[np.int64], wanted: int) -> list[int]:
    """Groups whose rows add up to about so many, taken in turn. One that would overshoot is passed over."""
    taken, total = [], 0
    for number, count in enumerate(counts.tolist() if wanted else ()):
        if total + count <= wanted * (1 + _OVERSHOOT):
            taken.append(number)
            if (total := total + count) >= wanted:
                break
    return (taken or [int(counts.argmin())] if wanted else [])[: len(counts) - 1]


def check_holdout_column(split: Split, by: str) -> None:
    """If `holdout_by` names a column, every row that gave an example must have a value there."""
    if by not in (BY_PROMPT, BY_CONVERSATION) and len(lacking := _unnamed_rows(split)):
        first = int(lacking[0])
        raise PacklightError(
            f"{split.locate(first)} has no value in the column {brief(by)}, which holdout_by names. Its columns are: "
            f"{split.source_row(split.stored_row(first).number).column_names()}. Name one that every row has, or give "
            "--data.holdout_by conversation."
        )


def _unnamed_rows(split: Split) -> NDArray[np.int64]:
    return split.used_rows[split.row_names[split.used_rows] == 0]


def keys_of(splits: list[Split], by: str) -> list[Keys]:
    """For each row of each split, a key that all rows of its conversation have, or 0 if it gave no example.

    The first split must have the column, if `by` names one. If another lacks it, all go by their text.
    """
    if by == BY_PROMPT:
        return [split.row_prompts for split in splits]
    check_holdout_column(splits[0], by)
    if any(len(_unnamed_rows(split)) for split in splits):
        return conversations([split.openings for split in splits])
    return [split.row_names for split in splits]


def without_overlap(train: Split, others: list[Split], by: str) -> Split:
    """The training split, less its rows that share a conversation with any of the others."""
    own, *theirs = keys_of([train, *others], by)
    evaluated = np.concatenate([keys[split.used_rows] for keys, split in zip(theirs, others, strict=True)])
    return train.without(np.isin(own, evaluated), IN_EVALUATION)


def without_duplicates(split: Split) -> Split:
    """The split, less each row whose examples are those of an earlier row, in their tokens, targets and labels."""
    rows, digests = split.sizes["row"], split.sizes["digest"]
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    seen, is_duplicate = set(), np.zeros(len(split.standing), np.bool_)
    for row in np.unique(rows[counts[kinds] > 1]).tolist():  # Only rows whose ids occur twice have to be read.
        digest = xxhash.xxh3_128()
        for example in map(split.example, range(bisect_left(rows, row), bisect_left(rows, row + 1))):
            arrays = [array for tokens in example.sequences for array in (tokens.ids, tokens.supervised)]
            for array in map(np.asarray, (*arrays, *example.values.values())):
                digest.update(f"{array.shape}".encode() + array.tobytes())
        is_duplicate[row] = digest.intdigest() in seen
        seen.add(digest.intdigest())
    return split.without(is_duplicate, DUPLICATE)


def remembered(train: Split, by: str) -> bytes:
    """What a checkpoint keeps of its training data, so that `set_apart` can know its rows again."""
    keys = [keys_of([train], way)[0][train.used_rows] for way in {by, BY_CONVERSATION}]
    return np.unique(np.concatenate(keys)).astype("<u8").tobytes()


def remembered_together(*runs: bytes) -> bytes:
    """What a model that several runs have trained keeps of their data."""
    return np.unique(np.frombuffer(b"".join(runs), "<u8")).tobytes()


def seen_examples(split: Split, trained_on: bytes, by: str) -> NDArray[np.int64]:
    """The indices of the examples that share a conversation with what a checkpoint remembers."""
    known = np.frombuffer(trained_on, "<u8")
    if by == BY_PROMPT or (by != BY_CONVERSATION and split.row_names[split.used_rows].all()):
        is_known = np.isin(keys_of([split], by)[0], known)
    else:
        is_known = goes_on_from(*split.openings, known)
    return np.flatnonzero(split.with_partners(is_known)[split.sizes["row"]])


def set_apart(split: Split, trained_on: bytes, by: str) -> int:
    """Moves the examples that a model was trained on to a subset of their own, and gives their count."""
    if len(seen := seen_examples(split, trained_on, by)):
        subsets = split.named_subsets or {UNSEEN: np.arange(len(split))}
        rest = {name: np.setdiff1d(indices, seen) for name, indices in subsets.items()}
        split.subsets = {name: indices for name, indices in rest.items() if len(indices)} | {SEEN: seen}
    return len(seen)


def conversation_of_examples(split: Split) -> Keys:
    """A key for each example, which is the same for those that are not independent of each other.

    They are those of one conversation and, if `holdout_by` names a column, those that have the same value there.
    """
    keys = joined(keys_of([split], BY_CONVERSATION)[0], split.row_examples)
    if (names := split.row_names)[split.used_rows].all():
        keys = joined(keys, np.unique(names, return_inverse=True)[1])
    return keys[split.sizes["row"]]


def subsets_of(split: Split, column: str) -> dict[str, NDArray[np.int64]]:
    """The indices of the examples with each value. Letter case does not count, and 1.0 is 1, but 3.10 is not 3.1."""
    members: dict[Any, list[int]] = defaultdict(list)
    names: dict[Any, str] = {}
    has_column = any(split.source_row(number).has_column(column) for number in split.row_numbers)
    if not has_column and column != _SOURCE:
        raise PacklightError(
            f"metrics_by names the column {brief(column)}, which the {split.name} data does not have. Its columns are: "
            f"{split.source_row(split.row_numbers[0]).column_names()}. Name one of those, `source` or null."
        )
    sources = _source_names(split)
    for index, number in enumerate(split.row_numbers.tolist()):
        if has_column:
            row = split.source_row(number)
            name = _name(row.peek_cell(column, named=True))
        else:
            name = sources[split.row_sources[split.sizes["row"][index]]]
        key = as_name(name) if has_column else name
        members[key].append(index)
        names.setdefault(key, printable(name))
        if len(names) > MOST_SUBSETS:
            raise PacklightError(
                f"metrics_by takes at most {MOST_SUBSETS} different values, and {brief(column)} has more in the "
                f"{split.name} data. Choose a coarser column, or write each row's results with --output."
            )
    return {names[key]: np.array(members[key]) for key in sorted(names, key=lambda key: (isinstance(key, str), key))}


def _name(value: Any) -> str:
    if is_blank(value):
        return _BLANK
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(written(value).split()) if isinstance(value, str | float) else json.dumps(value, ensure_ascii=False)


def _source_names(split: Split) -> list[str]:
    """The files' own names, or else their paths, or else those with their numbers: whichever tells them apart."""
    paths = [source.name for source in split.sources]
    numbered = [f"{path} {number}" for number, path in enumerate(paths, 1)]
    return next(names for names in ([Path(p).name for p in paths], paths, numbered) if len({*names}) == len(names))
