"""Reads Parquet, Arrow, DataFrames and `datasets` objects as plain rows. Their libraries load only on demand."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from datamodules.core.urls import redacted
from datamodules.sources.arrow_byte_limits import BATCH_ROWS, file_batches, spans
from datamodules.sources.cell_values import TOO_DEEP, TOO_LARGE, column_key
from datamodules.sources.retyped_tool_arguments import may_hold_retyped, retyped_argument
from packlight.errors import PacklightError, first_line

ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
Rows = Iterator[tuple[dict[str, Any], str]]
"""Each row, with its problem if it has one."""


def is_dataset(value: object) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def frame_rows(frame: Any) -> list[dict[str, Any]]:
    """Returns a DataFrame's rows as dicts. An index that has a name becomes a column too."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise PacklightError("Two columns of the DataFrame have the same name. Rename or remove one.")
    return frame.rename(columns=str).to_dict("records")


def class_names(data: Any) -> dict[str, list[str]]:
    """Returns the class names of each `ClassLabel` column of a Dataset or a file, whose cells hold only indices."""
    import datasets
    import pyarrow.parquet as pq

    if isinstance(data, Path):
        with pa.memory_map(str(data)) as file:
            opener = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
            schema = pq.read_schema(file) if data.suffix.lower() == ".parquet" else opener(file).schema
    features = datasets.Features.from_arrow_schema(schema) if isinstance(data, Path) else data.features
    inner = {column_key(name): getattr(feature, "feature", feature) for name, feature in features.items()}
    return {name: feature.names for name, feature in inner.items() if isinstance(feature, datasets.ClassLabel)}


def load_saved(folder: Path | str) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError) as error:
        raise PacklightError(redacted(f"{folder} cannot be read as a saved data set: {first_line(error)}")) from None


def load_from_hub(name: str, config: str | None, split: str | None, revision: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split, revision=revision)
    except Exception as error:  # The hub client raises many unrelated types.
        raise PacklightError(
            f"'{name}' is not a file or folder, and did not load as a hub data set: {first_line(error)} "
            "(A relative path starts at the working directory.)"
        ) from None


def dataset_digest(dataset: Any) -> str:
    if dataset.format["type"] == "custom":
        raise PacklightError("A Dataset's transform runs on each read, so it cannot be cached. Apply it with `map`.")
    digest = xxhash.xxh3_128(str(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        for start, stop, _ in spans(table):
            for batch in table[start:stop].to_batches():
                digest.update(batch.serialize())
    return digest.hexdigest()


def dataset_rows(dataset: Any, keeps_image_bytes: bool) -> Rows:
    plain, first = dataset.with_format(None), 0
    if keeps_image_bytes:
        _stop_decoding_images(plain.info.features)
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        for start, stop, is_too_large in spans(table):
            yield from [({}, TOO_LARGE)] if is_too_large else _rows(plain[first + start : first + stop], table.schema)
        first += len(table)


def file_rows(path: Path, name: str, keeps_image_bytes: bool) -> Rows:
    try:
        with pa.memory_map(str(path)) as file:
            for batch in file_batches(file, is_parquet=path.suffix.lower() == ".parquet"):
                for start, stop, is_too_large in spans(pa.Table.from_batches([batch])):
                    rows = _batch_rows(batch[start:stop], keeps_image_bytes)
                    yield from [({}, TOO_LARGE)] if is_too_large else rows
    except MemoryError:
        raise PacklightError(
            f"{name} cannot be read: a part of it does not fit in memory. Shorten its largest rows, or save it in "
            "smaller row groups or record batches."
        ) from None
    except RecursionError:
        raise PacklightError(f"{name} cannot be read: {TOO_DEEP}") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise PacklightError(f"{name} cannot be read: {first_line(error)}") from None


def _stop_decoding_images(feature: Any) -> None:
    """Makes `datasets` give images as they are stored, so that a damaged one spoils only its own row."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _stop_decoding_images(inner)
    elif hasattr(feature, "feature"):
        _stop_decoding_images(feature.feature)


def _batch_rows(batch: Any, keeps_image_bytes: bool) -> Rows:
    import datasets

    # A slice of a list column keeps all of the column's items, which `datasets` would cast. A copy drops the rest.
    batch = pa.concat_batches([batch])
    dataset = datasets.Dataset(pa.Table.from_batches([batch]), fingerprint="unused")
    if keeps_image_bytes:
        _stop_decoding_images(dataset.info.features)
    columns = dataset[:]
    # `datasets` would round the numbers in a column of Arrow's JSON type.
    texts = {field.name: batch[field.name].to_pylist() for field in batch.schema if field.type == pa.json_()}
    for at, (row, problem) in enumerate(_rows(columns, batch.schema)):
        yield row | {name: json.loads(cells[at]) for name, cells in texts.items() if cells[at] is not None}, problem


def _rows(columns: dict[str, list[Any]], schema: Any) -> Rows:
    suspects = [field for field in schema if may_hold_retyped(field.type)]
    for cells in zip(*columns.values(), strict=True):
        row = dict(zip(columns, map(without_added_keys, cells), strict=True))
        yield row, retyped_argument(row, suspects) if suspects else ""


def without_added_keys(value: Any, real: tuple[str, ...] = ()) -> Any:
    """Removes the null keys that Arrow adds to make nested objects alike. Nulls under a `real` key are kept."""
    if isinstance(value, dict):
        kept = (*real, "content") if isinstance(value.get("role"), str) else real
        return {key: without_added_keys(item, real) for key, item in value.items() if item is not None or key in kept}
    return [without_added_keys(item, real) for item in value] if isinstance(value, list) else value
