"""What a stored run says about rows: which it held out, which it was trained on, and whether it read them as we do."""

import re
from functools import partial

import numpy as np

from datamodules.options import BY_CONVERSATION, DataOptions
from datamodules.preparing.splits import Splits
from datamodules.resume import legacy_holdout
from datamodules.resume.run_record import RunRecord
from datamodules.splitting.holdout import Holdout, Ints, Mask
from datamodules.splitting.overlap import seen_rows
from datamodules.store.row_report import BAD_ROW, IN_EVALUATION
from datamodules.store.split import RowKeys, Split

_READ_DIFFERENTLY = re.compile(
    rb"""(?ix) (think|reason|channel|tool|function|call|_ids|log_?prob|stop_|choices|meta_info) \w* \\* ["'] \s* :
    | ["'] (tool|function|observation|ipython) \w* \\* ["']
    | (think|thinking|channel) \|? [>\]]"""
)
"""Matches the keys, roles and markers of rows whose reading changed with format 4. It may also match other rows."""


def held_out_rows(run: RunRecord, splits: Splits, train: Split, holdout: Holdout, key: str) -> Mask | None:
    """The rows that the run held out, or None if it divided other rows, whose sources and options have another key."""
    if run.held_out and run.held_out.key == key:
        return run.held_out.mask(train)
    if not run.has_released_holdout:
        return None
    openings = _openings(splits, train) if holdout.by == BY_CONVERSATION or run.trained_conversations else None
    unknown = int(train.row_report.is_dropped_as(BAD_ROW).sum()) if splits.options.bad_rows == "error" else 0
    by_rule = partial(legacy_holdout.held_out, train, holdout, openings if holdout.by == BY_CONVERSATION else None)
    if not (openings and run.trained_conversations and (unknown or splits.options.exclude is not None)):
        return by_rule(unknown)
    # The rule may choose otherwise among the rows that are left, but the checkpoint knows which it was trained on.
    is_untrained = ~legacy_holdout.seen_rows(train, openings, run.trained_conversations, holdout.by)
    held = is_untrained & (by_rule(0) | ~_legacy_overlap(splits, train))
    return held if held[train.used_rows].any() else by_rule(unknown)  # An earlier stage may have had them all.


def seen_examples(run: RunRecord, splits: Splits, name: str) -> Ints:
    """The indices of a split's examples that the run's model was trained on."""
    split, by = splits[name], splits.options.holdout_by
    is_seen = seen_rows(split, run.trained_on, by)
    if run.trained_conversations:
        by = by if run.data is None or run.data.init_args.get("holdout_by") == by else BY_CONVERSATION
        is_seen |= legacy_holdout.seen_rows(split, _openings(splits, split), run.trained_conversations, by)
    return split.examples_of(is_seen)


def may_have_changed_by_release(run: RunRecord, splits: Splits) -> bool:
    """Whether this release may make other training examples than the run's own did, although its files are the same."""
    if not run.is_before_format_4:
        return False
    train, options = splits.before_mismatching, splits.options
    has_new_drops = train.row_report.is_dropped_as("blank_reply", *[BAD_ROW] * (options.bad_rows == "error")).any()
    has_other_filter = options.exclude is not None or (options.deduplicate and train.is_weighted)
    is_from_sources = options.prepared is None
    if is_from_sources and (has_new_drops or has_other_filter or train.has_text(_READ_DIFFERENTLY)):
        return True
    return _has_other_overlap(splits, train, options)


def _has_other_overlap(splits: Splits, train: Split, options: DataOptions) -> bool:
    if not (evaluated := splits.kept_out_of_training()):
        return False
    is_dropped = train.row_report.is_dropped_as(IN_EVALUATION)
    if any(split.row_report.is_dropped_as(BAD_ROW).any() for split in evaluated) and options.bad_rows == "error":
        return True
    dropped_before = _legacy_overlap(splits, train)
    return bool(((dropped_before & (train.row_status == 0)) | (is_dropped & ~dropped_before)).any())


def _legacy_overlap(splits: Splits, train: Split) -> Mask:
    if not (evaluated := splits.kept_out_of_training()):
        return np.zeros(len(train.row_status), np.bool_)
    both = [train, *evaluated]
    return legacy_holdout.overlapping(both, [_openings(splits, split) for split in both], splits.options.holdout_by)


def _openings(splits: Splits, split: Split) -> RowKeys:
    """The `legacy_holdout` openings of a split's rows. Rows with no key today, such as excluded ones, had none."""
    openings, counts = splits.other_keys(split, legacy_holdout.openings_of)
    has_key = split.row_prompts != 0
    return openings[np.repeat(has_key, counts)], counts * has_key
