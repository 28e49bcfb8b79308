"""Explains a `where` that has left nothing of a source, by saying what the source holds."""

from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np

from datamodules.core.errors import BadRow, PacklightError
from datamodules.sources.cells import brief
from datamodules.sources.row import Row
from datamodules.sources.rules import Rules
from datamodules.store.split import FILTERED, Split

_ROWS_LOOKED_AT = 10_000
_VALUES_LISTED = 12


def check_filters(split: Split, common: Rules) -> None:
    """A filter for all sources may well leave nothing of one of them, as long as that one has the columns."""
    is_filtered = np.array([remark.dropped == FILTERED for remark in split.store.remarks])[split.store.rows["remark"]]
    if not is_filtered.any():
        return
    specs = np.array([source.spec for source in split.sources])[split.store.rows["source"]]
    for spec in np.setdiff1d(specs, specs[~is_filtered]):
        positions = np.flatnonzero(specs == spec)
        source = split.sources[split.store.rows["source"][positions[0]]]
        rows = [
            split.source_row(split.store.rows["number"][at])
            for at in positions[:: -(-len(positions) // _ROWS_LOOKED_AT)]
        ]
        for column in source.rules.where:
            if not any(row._has_column(column) for row in rows):
                raise PacklightError(
                    f"where names the column {brief(column)}, which {source.name} does not have. Its columns are: "
                    f"{rows[0]._column_names()}. Name one of those, or give --data.where null."
                )
        if is_filtered.all() or source.rules.where != common.where:
            raise PacklightError(f"No row of {source.name} matches where {dict(source.rules.where)}. {_holdings(rows)}")


def _holdings(rows: list[Row]) -> str:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column in row._rules.where:
            with suppress(BadRow):
                found[column][brief(row._named(column, row._lookup(column)))] += 1
    sentences = []
    for column, counts in found.items():
        listed = ", ".join(value for value, _ in counts.most_common(_VALUES_LISTED))
        sentences.append(f"'{column}' holds {listed}{' and others' * (len(counts) > _VALUES_LISTED)}.")
    return " ".join(sentences)
