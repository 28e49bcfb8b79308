"""Reads Parquet and Arrow data in batches that are limited by bytes, however often a stored value is repeated."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datamodules.sources.cell_values import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE
from datamodules.sources.decompression_limits import MAX_UNPACKED_ARROW, check_unpacked

BATCH_ROWS = 256
_DECODED_BYTES = 64 << 20
"""The most bytes of a Parquet file that are decoded at once. A larger row cannot even be skipped."""
_ITEM_CHARS = len("0, ")
_VALUE_BYTES = 8
_MIN_BYTES_PER_CALL = 4096
"""Rows that are shorter on average are decoded a few at a time, or the calls would cost more than the rows."""


def spans(table: pa.Table) -> Iterator[tuple[int, int, bool]]:
    """Yields (start, stop, is_too_large) for each run of rows that fits `MAX_ROW_CHARS`, or one row that does not."""
    if table.num_columns and table.column(0).num_chunks > 1 and table.nbytes < _DECODED_BYTES:
        table = table.combine_chunks()  # A shuffled Dataset has a chunk for each row.
    ends, start = np.cumsum(_row_sizes(table)), 0
    while start < len(ends):
        fitting = int(ends.searchsorted(MAX_ROW_CHARS + (ends[start - 1] if start else 0), "right"))
        stop = min(max(fitting, start + 1), start + BATCH_ROWS)
        yield start, stop, fitting == start
        start = stop


def file_batches(file: pa.NativeFile, is_parquet: bool) -> Iterator[pa.RecordBatch]:
    """Yields the record batches of a Parquet or Arrow file. Raises `ValueError` if the file exceeds a limit."""
    if is_parquet:
        yield from _parquet_batches(file)
        return
    is_stream = file.read_at(6, 0) != b"ARROW1"
    _check_record_batches(file, is_stream)
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _row_sizes(table: pa.Table) -> NDArray[np.int64]:
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns if len(table) else ():
        sizes += np.concatenate([_sizes(chunk) for chunk in column.chunks])
    return sizes


def _sizes(array: pa.Array) -> NDArray[np.int64]:
    """Returns a lower bound on each value's length as JSON, without decoding any value."""
    import pyarrow.compute as pc

    def filled(numbers: pa.Array) -> NDArray[np.int64]:
        return numbers.cast(pa.int64()).fill_null(0).to_numpy()

    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if pa.types.is_dictionary(kind):
        return filled(pa.array(_sizes(array.dictionary)).take(array.indices))
    if pa.types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        lengths = filled(pc.list_value_length(array))
        if _is_fixed_width(kind.value_type):
            return lengths * _ITEM_CHARS
        before = np.concatenate([[0], np.cumsum(_sizes(array.flatten()))])
        return np.diff(before[np.cumsum(lengths)], prepend=0) + lengths * _ITEM_CHARS
    if kind in (pa.string_view(), pa.binary_view()):  # A view is 16 bytes, and begins with the value's length.
        views = np.frombuffer(array.buffers()[1] or b"", np.int32)[4 * array.offset :: 4][: len(array)]
        return views.astype(np.int64) * array.is_valid().to_numpy(zero_copy_only=False)
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return filled(pc.binary_length(array))
    return np.zeros(len(array), np.int64)


def _is_fixed_width(kind: pa.DataType) -> bool:
    return pa.types.is_primitive(kind) or pa.types.is_null(kind)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(at).type) for at in range(kind.num_fields)), default=0)


def _parquet_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(file)
    if _depth(pa.struct(parquet.schema_arrow)) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    metadata = parquet.metadata
    undecoded = pq.ParquetFile(file, metadata=metadata, read_dictionary=range(metadata.num_columns))

    def batches() -> Iterator[pa.RecordBatch]:
        first_row = 0
        for group in range(metadata.num_row_groups):
            if count := metadata.row_group(group).num_rows:
                rows = _rows_at_once(undecoded, group, first_row)
                yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)
            first_row += count

    yield from _joined(batches())


def _rows_at_once(undecoded: Any, group: int, first_row: int) -> int:
    """Returns how many rows of a row group may be decoded together.

    Parquet stores a repeated string once, and does not say how large a row is. So a small row group is measured, with
    its strings left as indices into their dictionary. In any other group, each row is assumed to be at the limit.
    """
    stored = undecoded.metadata.row_group(group)
    chunks = list(map(stored.column, range(stored.num_columns)))
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    most_values = max((chunk.num_values for chunk in chunks), default=0)
    if unpacked > _DECODED_BYTES * stored.num_rows or most_values > MAX_ROW_CHARS * stored.num_rows:
        raise ValueError(f"in the row group that starts at row {first_row}, {TOO_LARGE}")
    check_unpacked("a row group", packed, unpacked, MAX_UNPACKED_ARROW, "Save it with a smaller row_group_size.")
    has_dictionary_reader = not any("BYTE_ARRAY" in encoding for chunk in chunks for encoding in chunk.encodings)
    if (
        unpacked + _VALUE_BYTES * sum(chunk.num_values for chunk in chunks) > _DECODED_BYTES
        or not has_dictionary_reader
    ):
        return max(1, min(_DECODED_BYTES // MAX_ROW_CHARS, _MIN_BYTES_PER_CALL * stored.num_rows // unpacked))
    sizes = _row_sizes(undecoded.read_row_group(group, use_threads=False))
    if (largest := int(sizes.max())) > _DECODED_BYTES:
        raise ValueError(f"at row {first_row + sizes.argmax()}, {TOO_LARGE}")
    return min(BATCH_ROWS, _DECODED_BYTES // max(largest, 1))


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins small batches, as each costs `datasets` far more than a row does."""
    pending: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        added = batch.get_total_buffer_size()
        if pending and (rows + len(batch) > BATCH_ROWS or size + added > MAX_ROW_CHARS):
            yield pa.concat_batches(pending) if len(pending) > 1 else pending[0]
            pending, rows, size = [], 0, 0
        pending.append(batch)
        rows, size = rows + len(batch), size + added
    if pending:
        yield pa.concat_batches(pending) if len(pending) > 1 else pending[0]


def _check_record_batches(file: pa.NativeFile, is_stream: bool) -> None:
    """Refuses a compressed record batch that is too large, since Arrow decompresses each in one piece.
    Each of a batch's buffers begins with its decompressed size."""
    start = 0 if is_stream else 8
    while not is_stream and file.read_at(8, start) == bytes(8):  # Some writers pad the magic word to 64 bytes.
        start += 8
    file.seek(start)
    try:
        for message in pa.ipc.MessageReader.open_stream(file):
            sizes = (struct.unpack_from("<q", message.body, at)[0] for at in _compressed_buffers(message))
            stored, remedy = (
                message.body.size if message.body else 0,
                "Save it uncompressed, or with a smaller chunksize.",
            )
            check_unpacked("a record batch", stored, sum(sizes), MAX_UNPACKED_ARROW, remedy)
    except (struct.error, OSError, pa.ArrowInvalid):
        # Not every writer puts a plain stream in a file. If this one is damaged, the reader will say so.
        return


def _compressed_buffers(message: pa.ipc.Message) -> list[int]:
    """Returns the offsets of a message's compressed buffers. pyarrow hides them, so this reads Arrow's flatbuffer."""
    data = message.metadata.to_pybytes()

    def number(code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", data, at)[0]

    def member(table: int, index: int) -> int:
        """Returns the position of a flatbuffer table's member with this index, or 0 if the table has none."""
        slots, slot = table - number("i", table), 4 + 2 * index
        offset = number("H", slots + slot) if slot < number("H", slots) else 0
        return offset and table + offset + number("I", table + offset)

    if message.type not in ("record batch", "dictionary"):
        return []
    header = member(number("I", 0), 2)
    batch = member(header, 1) if message.type == "dictionary" else header
    buffers, compression = member(batch, 2), member(batch, 3)
    places = range(buffers + 4, buffers + 4 + 16 * number("I", buffers), 16) if buffers and compression else ()
    return [number("q", at) for at in places if number("q", at + 8)]
