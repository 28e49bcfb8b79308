"""How much a row counts in the loss, which any task's rows may say."""

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats.column_names import Spellings
from datamodules.sources.cell_values import BOOLEANS, column_key
from datamodules.sources.row import Row

WEIGHT_FIELDS = (*Spellings.WEIGHT, *Spellings.TRAINED)
NO_WEIGHT = "zero_weight"
WEIGHTED_BY = "weighted by "
"""A sign, which is followed by the column that holds a row's weight."""


def read_weight(row: Row, is_training: bool) -> float:
    """Raises `DropRow` for a row that counts for nothing. Call it last: a column that the task has read is its own."""
    if not row.mentions(*WEIGHT_FIELDS):
        return 1.0
    for field in _unread(row, Spellings.TRAINED) if is_training else ():  # In evaluation, `train` is false by right.
        if (is_trained := BOOLEANS.get(column_key(str(row.peek_label(field))[:20]))) is not None:
            row.get(field)
            if not is_trained:
                raise DropRow(NO_WEIGHT)
    fields = _unread(row, Spellings.WEIGHT)
    weights = {field: _weight(row, field) for field in [*filter(row.maps, fields)] or fields}
    if len({*weights.values()}) > 1:
        first, second = [*weights][:2]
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
