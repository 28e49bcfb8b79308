"""Reads a row's weight in the loss, which the rows of any task may have."""

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats.column_names import Spellings
from datamodules.sources.cell_values import BOOLEANS, column_key
from datamodules.sources.row import Row

WEIGHT_FIELDS = (*Spellings.WEIGHT, *Spellings.TRAINED)
NO_WEIGHT = "zero_weight"
WEIGHTED_BY = "weighted by "
"""The prefix of an entry in `Row.signs`. The name of the column that holds the row's weight follows it."""


def read_weight(row: Row, is_training: bool) -> float:
    """Returns the row's loss weight, or raises `DropRow` if it is 0. Call it last: columns that the task has
    already read are not taken as weights."""
    if not row.mentions(*WEIGHT_FIELDS):
        return 1.0
    for field in _unread(row, Spellings.TRAINED) if is_training else ():  # Evaluation rows rightly have `train` false.
        if (is_trained := BOOLEANS.get(column_key(str(row.peek_label(field))[:20]))) is not None:
            row.get(field)
            if not is_trained:
                raise DropRow(NO_WEIGHT)
    fields = _unread(row, Spellings.WEIGHT)
    weights = {field: _weight(row, field) for field in [*filter(row.maps, fields)] or fields}
    if len({*weights.values()}) > 1:
        first = next(iter(weights))
        second = next(field for field in weights if weights[field] != weights[first])
        raise BadRow(
            first, f"the row also has another {second}. Ignore one, as in --data.columns '{{{second}: null}}'."
        )
    row.signs.update(WEIGHTED_BY + (row.spelling(row.column_of(field)) or field) for field in weights)
    if (weight := next(iter(weights.values()), 1.0)) == 0:
        raise DropRow(NO_WEIGHT)
    return weight


def _unread(row: Row, names: tuple[str, ...]) -> list[str]:
    return [
        name for name in names if row.mentions(name) and row.optional(name)[1] is not None and not row.was_read(name)
    ]


def _weight(row: Row, field: str) -> float:
    try:
        if (weight := row.number(field)) >= 0:
            return weight
        problem = f"a weight cannot be below 0, found {weight:g}."
    except BadRow as error:
        problem = error.args[1]
    raise BadRow(
        field, f"{problem} If this is not the weight of the row's loss, give --data.columns '{{{field}: null}}'."
    )
