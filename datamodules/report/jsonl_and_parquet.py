"""Writes lines of plain data as JSON lines, which may be compressed, or as Parquet."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from datamodules.core.atomic_writes import replacing
from datamodules.sources.cell_values import as_json
from datamodules.sources.text_files import COMPRESSIONS

Line = dict[str, Any]
_ROWS_IN_GROUP = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON = "json"
"""The shape of a column whose values no one Arrow type holds unchanged."""
_SCALARS = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    None: pa.null(),
    _JSON: pa.json_(),
}


def write_lines(path: Path, lines: Callable[[], Iterable[Line]]) -> None:
    """Writes the lines in the format of the path's suffix. Parquet calls `lines` twice, first to infer the types."""
    with replacing(path) as file:
        if path.suffix.lower() == ".parquet":
            _write_parquet(file, lines)
            return
        compression = COMPRESSIONS.get(path.suffix.lower())
        for group in _groups(lines()):  # Compressed pieces that follow one another are one valid file.
            data = "".join(as_json(line) + "\n" for line in group).encode()
            file.write(pa.compress(data, compression) if compression else data)


def _write_parquet(file: Any, lines: Callable[[], Iterable[Line]]) -> None:
    import pyarrow.parquet as pq

    shapes: dict[str, Any] = {}
    for line in lines():
        shapes |= {name: _common_shape(shapes.get(name), _shape(value)) for name, value in line.items()}
    schema = pa.schema({name: _arrow_type(shape) for name, shape in shapes.items()})
    as_text = [name for name, shape in shapes.items() if shape == _JSON]
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(lines()):
            rows = [
                line | {name: as_json(line[name]) for name in as_text if line.get(name) is not None} for line in group
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def _groups(lines: Iterable[Line]) -> Iterator[list[Line]]:
    rest = iter(lines)
    return iter(lambda: list(islice(rest, _ROWS_IN_GROUP)), [])


def _shape(value: Any) -> Any:
    """The shape of a value: a scalar's type, `[item shape]` for a list, or `(key, shape)` pairs for a dict."""
    if isinstance(value, list):
        item = reduce(_common_shape, map(_shape, value), None)
        return _JSON if item == _JSON else [item]
    if isinstance(value, dict):
        fields = tuple((key, _shape(item)) for key, item in value.items())
        return fields if fields and all(shape not in (_JSON, None) for _, shape in fields) else _JSON
    kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
    is_unfit = (kind is int and abs(value) > 2**53) or (kind is str and _SURROGATE.search(value))
    return _JSON if is_unfit else kind


def _common_shape(first: Any, second: Any) -> Any:
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return _JSON if (item := _common_shape(first[0], second[0])) == _JSON else [item]
    return float if (first, second) in ((int, float), (float, int)) else _JSON


def _arrow_type(shape: Any) -> Any:
    if isinstance(shape, tuple):
        return pa.struct([(key, _arrow_type(field_shape)) for key, field_shape in shape])
    return pa.list_(_arrow_type(shape[0])) if isinstance(shape, list) else _SCALARS[shape]
