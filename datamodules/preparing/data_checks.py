"""Refuses data that was read without an error, if all its rows together show that it is not what the user meant."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import BadRow
from datamodules.formats.row_weights import NO_WEIGHT, WEIGHTED_BY
from datamodules.formats.supervised_rows import MARKED_BAD
from datamodules.options import DataOptions
from datamodules.sources.cell_values import brief, is_blank
from datamodules.sources.column_options import Rules
from datamodules.sources.row import RELABELLED, Row
from datamodules.store.row_report import DUPLICATE, FILTERED, OVERLONG
from datamodules.store.split import Split
from datamodules.store.task_dataset import TaskDataset, columns_of
from packlight.errors import PacklightError

_ROWS_LOOKED_AT = 10_000
_VALUES_LISTED = 12
_MAX_TRUNCATED_SHARE = 0.1


def check_reading(split: Split, options: DataOptions, max_length: int) -> None:
    """Runs the checks for a split as it was read, before any row is held out."""
    for rows in _by_entry(split) if split.name != "predict" else ():
        _check_ambiguities(split, rows)
    if split.name == "predict" or not len(split):
        return
    for rows in _by_entry(split):
        check_dropped(split, options, rows)
    if split.name == "train":
        _check_lost_targets(split, max_length)
        _check_relabelling(split)
        _check_sources_of_groups(split)


def check_dropped(split: Split, options: DataOptions, rows: NDArray[np.int64]) -> None:
    intended_reasons = [FILTERED, DUPLICATE, NO_WEIGHT, MARKED_BAD, *[OVERLONG] * (options.overlong == "drop")]
    rows = rows[~(split.row_report.is_dropped_as(*intended_reasons) | split.row_report.is_ordinary_drop())[rows]]
    dropped = rows[~split.row_report.is_dropped_as("")[rows]]
    if len(dropped) and len(dropped) >= options.most_dropped * len(rows) and options.most_dropped < 1:
        remarks = list(map(split.row_report.remark, dropped))
        reasons = ", ".join(f"{count} as {why}" for why, count in Counter(r.dropped for r in remarks).most_common())
        advice = "".join(f"{line} " for line in dict.fromkeys(r.advice for r in remarks) if line)
        first = ", ".join(filter(None, [split.locate(dropped[0]), remarks[0].message.rstrip(".")]))
        raise PacklightError(
            f"{len(dropped)} of {len(rows)} {split.name} rows are dropped: {reasons} (first: {first}). {advice}"
            "To go on with the few that are left, give --data.most_dropped 1. Otherwise, fix the rows or options."
        )


def _by_entry(split: Split) -> Iterator[NDArray[np.int64]]:
    """The rows of each entry of an option such as `train_data`. The files of a glob or a folder are one entry."""
    specs = np.array([source.spec for source in split.sources])[split.row_sources[split.rows]]
    return (split.rows[specs == spec] for spec in np.unique(specs))


def _check_ambiguities(split: Split, rows: NDArray[np.int64]) -> None:
    signs = split.row_report.signs(rows)
    for sign, (count, first) in signs.items():
        problem, unless, least, beside = json.loads(sign) if sign.startswith("[") else ("", "", 0, "")
        if problem and count >= least and unless not in signs and beside in ("", *signs):
            raise PacklightError(f"{split.locate(first)} is ambiguous: {problem}")


def _check_lost_targets(split: Split, max_length: int) -> None:
    lost = split.row_report.lost_targets
    if (share := lost.sum() / max(1, lost.sum() + split.sizes["targets"].sum())) > _MAX_TRUNCATED_SHARE:
        raise PacklightError(
            f"{share:.0%} of the tokens to train on do not fit in {max_length} tokens (first: "
            f"{split.locate(int(np.flatnonzero(lost)[0]))}). If the model can take more, give --data.max_length. "
            "To train on what fits, give --data.overlong truncate, split or drop."
        )


def _check_relabelling(split: Split) -> None:
    signs = split.row_report.signs(split.rows)
    for key, table in (rule for source in split.sources for rule in source.rules.relabel.items()):
        # A rule that only empties cells, such as those that say N/A, may well find none.
        if RELABELLED + key not in signs and not all(map(is_blank, table.values())):
            row = split.source_row(split.row_numbers[0])
            names = [name for name, (rule, _) in row.rules.translations.items() if rule == key] or [key]
            raise PacklightError(
                f"relabel translates {brief(list(table))} in '{key}', and no training row has such a value. At "
                f"{row.place}, that field is {brief(row.peek(*names))}, and the columns are: {row.column_names()}. "
                "Correct the rule, or give --data.relabel null."
            )


def _check_sources_of_groups(split: Split) -> None:
    rows = split.used_rows
    repeats = np.array([-1 - source.spec if source.token_share else source.repeats for source in split.sources])[
        split.row_sources[rows]
    ]
    examples = split.row_examples[rows]
    if len(mixed := np.flatnonzero((np.diff(examples) == 0) & (np.diff(repeats) != 0))):
        first, second = (split.locate(rows[at]) for at in (mixed[0], mixed[0] + 1))
        raise PacklightError(
            f"{first} and {second} are one group, and their sources have different weights or shares. Give them the "
            "same weight, or keep their groups apart with --data.group_by."
        )


def weighting(split: Split) -> str:
    """A log line that names the column that weights the loss, since one called `weight` may mean something else."""
    columns = [
        sign.removeprefix(WEIGHTED_BY) for sign in split.row_report.signs(split.rows) if sign.startswith(WEIGHTED_BY)
    ]
    if not (columns and split.is_weighted):
        return ""
    weights, ignoring = split.sizes["weight"], ", ".join(f"{column}: null" for column in columns)
    return (
        f"{split.name}: each row's loss is multiplied by its {' or '.join(map(brief, columns))}, which runs from "
        f"{weights.min():g} to {weights.max():g}. If that is no loss weight, give --data.columns '{{{ignoring}}}'."
    )


def check_declared_values(dataset: TaskDataset, split: Split) -> None:
    """Refuses a declared value that examples lack. A typo would silently misalign the real value with its batch."""
    for name, column in columns_of(dataset).items() if split.name != "predict" else ():
        if column.fill is None and name not in split.example(0).values:
            short = "token_values" if column.unit == "target" else "sequence_values"
            attribute = "value_columns" if name in dataset.value_columns else short
            raise PacklightError(
                f"{attribute} names '{name}', but the examples have no such value. They have: "
                f"{', '.join(split.example(0).values) or 'none'}. Correct the name, or give NaN where it is missing."
            )


def check_filters(split: Split, common: Rules) -> None:
    """Refuses a `where` that empties a source. A `where` for all sources may empty some, if they have its columns."""
    is_filtered = split.row_report.is_dropped_as(FILTERED)
    if not is_filtered.any():
        return
    specs = np.array([source.spec for source in split.sources])[split.row_sources]
    for spec in np.setdiff1d(specs, specs[~is_filtered]):
        positions = np.flatnonzero(specs == spec)
        source = split.sources[split.row_sources[positions[0]]]
        rows = [
            split.source_row(split.stored_row(at).number) for at in positions[:: -(-len(positions) // _ROWS_LOOKED_AT)]
        ]
        for column in source.rules.where:
            if not any(row.has_column(column) for row in rows):
                raise PacklightError(
                    f"where names the column {brief(column)}, which {source.name} does not have. Its columns are: "
                    f"{rows[0].column_names()}. Name one of those, or give --data.where null."
                )
        if is_filtered.all() or source.rules.where != common.where:
            raise PacklightError(
                f"No row of {source.name} matches where {dict(source.rules.where)}. {_describe_filtered_values(rows)}"
            )


def _describe_filtered_values(rows: list[Row]) -> str:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column in row.rules.where:
            with suppress(BadRow):
                found[column][brief(row.peek_cell(column, named=True))] += 1
    sentences = []
    for column, counts in found.items():
        listed = ", ".join(value for value, _ in counts.most_common(_VALUES_LISTED))
        sentences.append(f"'{column}' holds {listed}{' and others' * (len(counts) > _VALUES_LISTED)}.")
    return " ".join(sentences)
