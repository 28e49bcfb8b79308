"""Finds the training rows that leak an evaluation row, and the evaluation rows that a model was trained on.

A training row overlaps with an evaluated one if it has the same prompt, or contains that prompt together with its
reply. A system turn that most rows of a file share is ignored. If `holdout_by` names a column, rows with the same
value there overlap too. Dropping rows loses data, so nothing else counts.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.sources.cell_values import column_key
from datamodules.splitting.holdout import Ints, Mask
from datamodules.splitting.row_hashes import (
    HASH_BITS,
    KIND_BITS,
    Keys,
    Kind,
    is_among,
    is_common,
    of_each_row,
    of_kinds,
)
from datamodules.store.row_report import IN_EVALUATION
from datamodules.store.split import Split


def without_overlap(train: Split, evaluated: list[Split], by: str) -> Split:
    """The training split, less its rows that overlap with a row of any of the evaluated splits.

    An evaluated row that is contained in a large part of the training set, as a few-shot example is, drops no rows.
    """
    rows, keys = _keys(train, Kind.CONTAINED, train.used_rows)
    distinct, counts = np.unique(keys, return_counts=True)
    common = distinct[is_common(counts, len(train.used_rows))]
    overlaps = np.zeros(len(train.row_status), np.bool_)
    for split in evaluated:
        theirs = np.flatnonzero(split.row_status >= 0)
        their_rows, their_keys = _keys(split, Kind.ANSWERED, theirs)
        is_everywhere = np.isin(their_rows, their_rows[np.isin(their_keys, common)])
        overlaps[rows[np.isin(keys, their_keys[~is_everywhere])]] = True
        overlaps[train.used_rows[np.isin(_values(train, by, train.used_rows), _values(split, by, theirs, blank=1))]] = (
            True
        )
    return train.without(overlaps, IN_EVALUATION)


def remembered(train: Split, by: str) -> bytes:
    """The hashes of the training rows, which a checkpoint stores so that `seen_rows` can recognize the rows."""
    keys = np.concatenate([_keys(train, Kind.CONTAINED, train.used_rows)[1], _values(train, by, train.used_rows)])
    return remembered_together(keys[keys != 0].astype("<u8").tobytes())


def remembered_together(*runs: bytes) -> bytes:
    """The union of the `remembered` hashes of several runs that have trained one model."""
    return np.unique(np.frombuffer(b"".join(runs), "<u8"), return_counts=True)[0].tobytes()


def seen_rows(split: Split, trained_on: bytes, by: str) -> Mask:
    """For each row of the store, whether it overlaps with one of the training rows that are `remembered`."""
    known, is_seen = np.frombuffer(trained_on, "<u8"), np.zeros(len(split.row_status), np.bool_)
    rows, keys = _keys(split, Kind.ANSWERED, split.used_rows)
    is_seen[rows[is_among(keys, known)]] = True
    is_seen[split.used_rows[is_among(_values(split, by, split.used_rows), known)]] = True
    return is_seen


def _keys(split: Split, with_reply: int, among: Ints) -> tuple[Ints, Keys]:
    """The prompt keys and `with_reply` keys of the rows `among`, each with its row. Matching keys are equal.

    A key covers the row's system turn. If that turn is to be ignored, the row also has each key without it.
    """
    rows, keys = of_kinds(*split.keys, Kind.PROMPT, with_reply)
    is_wanted = np.isin(rows, among, kind="table")
    rows, keys = rows[is_wanted], keys[is_wanted]
    keys = np.where(keys & np.uint64(KIND_BITS) == Kind.PROMPT, keys, keys & np.uint64(HASH_BITS))
    systems = of_each_row(*split.keys, Kind.SYSTEM)
    is_ignored = _has_majority_system_turn(systems, split.row_sources, split.keys[1] > 0)[rows] & (systems[rows] != 0)
    return np.r_[rows, rows[is_ignored]], np.r_[keys ^ systems[rows], keys[is_ignored]]


def _has_majority_system_turn(systems: Keys, files: NDArray[np.int32], is_read: Mask) -> Mask:
    """For each row, whether most of the rows that were read from its file have its system turn."""
    _, kinds, counts = np.unique(
        systems + files.astype(np.uint64) * np.uint64(8), return_inverse=True, return_counts=True
    )
    return 2 * counts[kinds] > np.bincount(files, is_read)[files]


def _values(split: Split, column: str, rows: Ints, blank: int = 0) -> Keys:
    """A key for each row's value in the `holdout_by` column, which differs from that of any other column."""
    names, salt = split.row_names[rows], xxhash.xxh3_64_intdigest(column_key(column).encode(errors="replace"))
    return np.where(names == 0, np.uint64(blank), names ^ np.uint64(salt))
