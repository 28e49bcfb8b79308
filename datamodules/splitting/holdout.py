"""Holds rows out for validation in groups, called units, so that no question is both trained and validated on.

A row's unit is its first sentence that is not boilerplate, or else all of its sentences. Holding out too much together
is harmless, so this rule links more rows than the rule for overlap does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from datamodules.options import BY_CONVERSATION, BY_PROMPT
from datamodules.sources.cell_values import brief
from datamodules.splitting.row_hashes import HASH_BITS, Keys, Kind, is_common, of_each_row, of_kinds
from datamodules.store.split import Split
from packlight.errors import PacklightError

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_MOST_QUESTIONS = 10
"""A sentence that leads into more questions than this is one of a file's prompt templates."""


@dataclass(frozen=True)
class Holdout:
    """Chooses the validation rows by their units' hashes, independently of the seed and the order of the rows."""

    fraction: float
    folds: int | None
    fold: int
    by: str

    def __bool__(self) -> bool:
        return bool(self.folds or self.fraction)

    def rows(self, train: Split) -> Mask:
        """For each row of the store, whether it is held out."""
        for is_fine in (False, True):
            units = merged(units_of(train, self.by, is_fine), train.row_examples)
            keys, sizes = np.unique(units[units != 0], return_counts=True)
            if len(sizes) >= self.folds if self.folds else _nearest(sizes, self.fraction):
                break
        return np.isin(units, keys[self.in_fold(sizes) if self.folds else _nearest(sizes, self.fraction)])

    def in_fold(self, sizes: Ints) -> Ints:
        """The units of this fold. Assigning units round-robin, largest first, gives folds of nearly equal size."""
        if len(sizes) < (self.folds or 0):
            raise PacklightError(
                f"folds is {self.folds}, and train_data has only {len(sizes)} different prompts or conversations. "
                "Lower folds, or give --data.holdout_by prompt or a column."
            )
        return np.argsort(-sizes, kind="stable")[self.fold :: self.folds]


def _nearest(sizes: Ints, fraction: float) -> list[int]:
    """The units to hold out: each in order, skipping any that would move the share further from `fraction`."""
    taken, total, wanted = [], 0, fraction * sizes.sum()
    for number, size in enumerate(sizes.tolist() if round(wanted) else ()):
        if total + size / 2 <= wanted:
            taken.append(number)
            if (total := total + size) >= round(wanted):
                break
    return taken[: len(sizes) - 1]


def units_of(split: Split, by: str, is_fine: bool = False) -> Keys:
    """For each row of the store, the key of its unit, or 0 if the row has no example in this split.

    `is_fine` is for when units are too large to hold any out: an instruction with many inputs is then boilerplate too.
    """
    check_holdout_column(split, by)
    is_used = np.zeros(len(split.row_status), np.bool_)
    is_used[split.used_rows] = True
    if by != BY_CONVERSATION:
        return (split.row_prompts if by == BY_PROMPT else split.row_names) * is_used
    rows, sentences = of_kinds(*split.keys, Kind.SENTENCE, Kind.QUESTION)
    rows, marked = rows[is_used[rows]], sentences[is_used[rows]]
    sentences = marked & np.uint64(HASH_BITS)
    _, numbers, counts = np.unique(sentences, return_inverse=True, return_counts=True)
    is_boilerplate = is_common(counts, len(split.used_rows))
    is_question = np.bincount(numbers, marked != sentences) > 0
    while True:  # One template may stand inside another.
        rest = np.flatnonzero(~is_boilerplate[numbers])
        if not len(more := _templates(rows[rest], numbers[rest], counts, is_question, is_fine)):
            break
        is_boilerplate[more] = True
    units = np.zeros(len(is_used), np.uint64)
    np.add.at(units, rows, sentences)
    firsts = rest[_is_first(rows[rest])]
    units[rows[firsts]] = sentences[firsts]
    units = merged(np.where(units == 0, split.row_prompts, units) * is_used, _same_prompts(split))
    return _with_same_images(merged(units, _same_in_any_order(rows[rest], sentences[rest], len(units))), split)


def _with_same_images(units: Keys, split: Split) -> Keys:
    """Joins the units of rows that have an image in common, unless that image is a common one."""
    rows, images = of_kinds(*split.keys, Kind.IMAGE)
    rows, images = rows[units[rows] != 0], images[units[rows] != 0]
    if not len(rows):
        return units
    _, numbers, counts = np.unique(images, return_inverse=True, return_counts=True)
    is_rare = ~is_common(counts, len(split.used_rows))[numbers]
    groups = np.r_[np.arange(len(units)), len(units) + numbers[is_rare]]
    return merged(np.r_[units, units[rows[is_rare]]], groups)[: len(units)]


def _same_in_any_order(rows: Ints, sentences: Keys, count: int) -> Ints:
    """A group number for each row, equal for rows with the same `sentences` in any order, as with shuffled options."""
    sums = np.arange(count, dtype=np.uint64)  # A row with none of them is alone.
    sums[rows] = 0
    np.add.at(sums, rows, sentences)
    return np.unique(sums, return_inverse=True)[1]


def _same_prompts(split: Split) -> Ints:
    """A group number for each row, equal for rows with the same prompt, even if their line breaks differ."""
    prompts = of_each_row(*split.keys, Kind.PROMPT) ^ of_each_row(*split.keys, Kind.SYSTEM)
    _, numbers, counts = np.unique(prompts, return_inverse=True, return_counts=True)
    is_alone = is_common(counts, len(split.used_rows))[numbers] | (prompts == 0)  # Agents' runs may all begin alike.
    return np.where(is_alone, len(counts) + np.arange(len(numbers)), numbers)


def _templates(rows: Ints, sentences: Ints, counts: Ints, is_question: Mask, is_fine: bool) -> Ints:
    """The sentences of prompt templates. `rows` and `sentences` list, in order, all that is not yet boilerplate.

    Rows with the same first sentence (their opener) agree up to some point. The first sentence at which a row differs
    is its follower. The sentences before the followers are a template if many different followers look like questions.
    A follower looks like a question if it also occurs without the opener, and either ends in a question mark or is no
    more common than the opener. That rules out shuffled options and the endings of templates, which are more common
    than the question that they follow.
    """
    is_first = _is_first(rows)
    openers = sentences[is_first][np.cumsum(is_first) - 1]  # At each place, the sentence that opens its row.
    opened = np.bincount(sentences[is_first], minlength=len(counts))
    is_candidate = opened[openers] > _MOST_QUESTIONS
    rows, sentences, openers = rows[is_candidate], sentences[is_candidate], openers[is_candidate]

    _, pairs, pair_counts = np.unique(openers * len(counts) + sentences, return_inverse=True, return_counts=True)
    with_opener = pair_counts[pairs]  # At each place, how many rows have both that sentence and that opener.
    differing = np.flatnonzero(with_opener < opened[openers])
    followers = differing[_is_first(rows[differing])]

    in_all = counts[sentences[followers]]
    occurs_elsewhere = is_fine | (with_opener[followers] < in_all)
    could_be_asked = is_question[sentences[followers]] | (in_all <= counts[openers[followers]])
    questions = followers[occurs_elsewhere & could_be_asked]
    different = questions[np.unique(pairs[questions], return_index=True)[1]]
    is_template = np.bincount(openers[different], minlength=len(counts)) > _MOST_QUESTIONS

    ends = np.full(rows.max(initial=0) + 1, len(rows))
    ends[rows[followers]] = followers
    return sentences[is_template[openers] & (np.arange(len(rows)) < ends[rows])]


def _is_first(rows: Ints) -> Mask:
    return np.diff(rows, prepend=-1) != 0


def merged(units: Keys, groups: Ints) -> Keys:
    """Gives one key to all units that have rows in the same group. A key of 0 stays."""
    rows = np.flatnonzero(units)
    if len(np.unique(groups[rows], return_counts=True)[0]) == len(rows):  # Counting makes it faster.
        return units
    distinct, numbers = np.unique(units[rows], return_inverse=True)
    leaders, least = np.arange(len(distinct)), np.full(groups.max() + 1, len(distinct))
    while True:
        np.minimum.at(least, groups[rows], before := leaders[numbers])
        np.minimum.at(leaders, before, least[groups[rows]])
        while not np.array_equal(further := leaders[leaders], leaders):
            leaders = further
        if np.array_equal(leaders[numbers], before):
            break
    units = units.copy()
    units[rows] = distinct[leaders[numbers]]
    return units


def units_of_examples(split: Split) -> Keys:
    """A key for each example, which is the same for examples that are not independent of each other.

    Examples are dependent if they are in one unit or, if `holdout_by` names a column, have the same value in it.
    """
    units = merged(units_of(split, BY_CONVERSATION), split.row_examples)
    if (names := split.row_names)[split.used_rows].all():
        units = merged(units, np.unique(names, return_inverse=True)[1])
    return units[split.sizes["row"]]


def check_holdout_column(split: Split, by: str) -> None:
    """Raises `PacklightError` if `holdout_by` names a column in which a used row has no value."""
    lacking = split.used_rows[split.row_names[split.used_rows] == 0]
    if by not in (BY_PROMPT, BY_CONVERSATION) and len(lacking):
        first = int(lacking[0])
        raise PacklightError(
            f"{split.locate(first)} has no value in the column {brief(by)}, which holdout_by names. Its columns are: "
            f"{split.source_row(split.stored_row(first).number).column_names()}. Name one that every row has, or give "
            "--data.holdout_by conversation."
        )
