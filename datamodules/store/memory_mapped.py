"""Writes and reads a store: a folder with one flat, memory-mapped file for each column, `meta.json` and checksums.

Reading an example is a few slices of those arrays, with no decoding. The cache has this format, and so do prepared
folders, which users keep. A change to it therefore needs a new version and a migration in `prepared_folder.py`.
"""

import json
import mmap
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import cache, cached_property
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.example import PLAIN_COLUMN, Column, Example, Tokens, count_targets
from datamodules.sources.cell_values import Record
from datamodules.sources.source import Source
from datamodules.store import image_table
from packlight.errors import PacklightError
from packlight.layouts import common_prefix

MEASURES = ("sequences", "targets", "terms", "packed", "shared", "longest")
"""The counts from which batches are planned: an example's sequences, targets and loss terms, its token slots in the
packed and shared layouts, and the length of its longest sequence."""

CHECKSUMS = "checksums.json"
_READS_BETWEEN_RELEASES = 256
_DTYPES: dict[str, Any] = {
    "rows": np.dtype(
        [
            *((name, "i8") for name in ("number", "line", "example")),
            *((name, "i4") for name in ("source", "bytes", "remark", "first_sequence", "sequences", "lost", "keys")),
            *((name, "u8") for name in ("prompt", "named")),
            ("is_cut", "?"),
        ]
    ),
    "examples": np.dtype(
        [
            ("row", "i8"),
            ("digest", "u8"),
            *((name, "i4") for name in (*MEASURES, "uncut", "cut", "prompt_bytes")),
            ("weight", "f4"),
        ]
    ),
    "text": np.uint8,
    "keys": np.uint64,
    "openings": np.uint64,  # Only format 1 of prepared folders has this file, in place of `keys`.
    "prompts": np.uint8,
    "ids": np.int32,
    "supervised": np.bool_,
    "lengths": np.int32,
    "cuts": np.int32,
    "sizes": np.int32,
    "images": image_table.DTYPE,
    "image_paths": np.uint8,
}

FILES = (*_DTYPES, "meta.json", CHECKSUMS)
"""The files that a store may have, besides `values.NAME` and `sizes.NAME` for each of its examples' values."""


class Entry(NamedTuple):
    """A record, with its number among the rows of its split and the number of its source."""

    number: int
    source: int
    record: Record


Bundle = list[Entry]
"""Rows that are converted together. For most tasks that is a single row."""


class Contribution(NamedTuple):
    """What a row contributes to an example. The defaults describe a row that gave no example."""

    example: int = -1
    sequences: range = range(0)
    is_cut: bool = False
    prompt: str | None = None
    keys: Sequence[int] = ()
    """The hashes by which the row is held out, and its overlap is found."""
    named: int = 0
    """A hash of the row's value in the column that `holdout_by` names."""


class RowOutcome(NamedTuple):
    """What happened to a row: why it was dropped, or what was noted about it. It is empty for an ordinary row."""

    dropped: str = ""
    message: str = ""
    notes: tuple[str, ...] = ()
    advice: str = ""
    unread: tuple[str, ...] = ()
    """The columns that hold values and were not read."""
    signs: tuple[str, ...] = ()
    is_ordinary: bool = False
    """Whether it is normal for most rows of a valid file to be dropped for this reason."""


Sealed = tuple[dict[str, NDArray[Any]], list[RowOutcome]]


def measure(example: Example, terms: int) -> tuple[int, ...]:
    """The example's `MEASURES`."""
    ids = [tokens.ids for tokens in example.sequences]
    total = sum(map(len, ids))
    shared = total - sum(map(common_prefix, ids, ids[1:]))
    return len(ids), count_targets(example), terms, total, shared, max(map(len, ids))


@dataclass
class Chunk:
    """A buffer of consecutive rows to write. Row, example and `RowOutcome` numbers count from the chunk's start."""

    columns: dict[str, Column]
    parts: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    remarks: list[RowOutcome] = field(default_factory=list)

    def add_example(self, example: Example, terms: int, weight: float, rows_ahead: int = 0) -> int:
        """Adds an example whose first row is added next, or after `rows_ahead` others. Returns its number."""
        sequences = example.sequences
        digest = xxhash.xxh3_64()
        for tokens in sequences:
            self.parts["ids"].append(tokens.ids)
            self.parts["supervised"].append(tokens.supervised)
            digest.update(tokens.ids.tobytes())
        self.parts["lengths"] += [len(tokens) for tokens in sequences]
        self.parts["cuts"] += [tokens.cut for tokens in sequences]
        optional_values: dict[str, Any] = {name: () for name, column in self.columns.items() if column.fill is not None}
        for name, value in {**optional_values, **example.values}.items():
            numbers = np.asarray(value, self.columns.get(name, PLAIN_COLUMN).dtype).ravel()
            self.parts[f"values.{name}"].append(numbers)
            self.parts[f"sizes.{name}"].append(len(numbers))
        prompt = (example.prompt or "").encode(errors="replace")
        self.parts["prompts"].append(np.frombuffer(prompt, np.uint8))
        uncut = max(len(tokens) + tokens.cut for tokens in sequences)
        cut = sum(tokens.cut for tokens in sequences)
        sizes = (*measure(example, terms), uncut, cut, len(prompt))
        self.parts["examples"].append((len(self.remarks) + rows_ahead, digest.intdigest(), *sizes, weight))
        return len(self.parts["examples"]) - 1

    def add_row(self, entry: Entry, remark: RowOutcome, contribution: Contribution, lost: int = 0) -> None:
        """Adds a row. `lost` counts the row's targets that were truncated or dropped for their length."""
        data = entry.record.text.encode(errors="replace")
        example, sequences, is_cut, prompt, keys, named = contribution
        self.parts["keys"].append(np.array(keys, np.uint64))
        key = 0 if prompt is None else xxhash.xxh3_64_intdigest(prompt.encode(errors="replace") or data)
        self.parts["text"].append(np.frombuffer(data, np.uint8))
        place = entry.number, entry.record.line, example, entry.source
        self.parts["rows"].append(
            (*place, len(data), 0, sequences.start, len(sequences), lost, len(keys), key, named, is_cut)
        )
        self.remarks.append(remark)

    def add_images(self, files: dict[str, tuple[int, ...]]) -> None:
        """Adds images. `files` maps each location to the image's key, file size and modification time."""
        for location, facts in files.items():
            path = location.encode(errors="replace")
            self.parts["images"].append((*facts, len(path)))
            self.parts["image_paths"].append(np.frombuffer(path, np.uint8))

    def sealed(self) -> Sealed:
        """The chunk as one array for each column, which is cheap to send from a worker."""

        def column(name: str, parts: list[Any]) -> NDArray[Any]:
            return (
                np.concatenate(parts)
                if isinstance(parts[0], np.ndarray)
                else np.array(parts, _DTYPES[name.partition(".")[0]])
            )

        return {name: column(name, parts) for name, parts in self.parts.items()}, self.remarks


def write_store(
    folder: Path, chunks: Iterable[Sealed], value_columns: dict[str, Column], sources: Sequence[Source]
) -> None:
    """Writes the chunks as a store. There is no fsync, as the checksums reveal any file that a power cut truncated."""
    with ExitStack() as stack:
        file_for = cache(lambda name: stack.enter_context((folder / name).open("wb")))
        meta, checksums = _write_columns(file_for, chunks, value_columns, sources)
    (folder / "meta.json").write_text(json.dumps(meta))
    (folder / CHECKSUMS).write_text(json.dumps(checksums | {"meta.json": file_digest(folder / "meta.json")}))


def store_in_memory(chunks: Iterable[Sealed], value_columns: dict[str, Column], sources: Sequence[Source]) -> "Store":
    files: dict[str, BytesIO] = defaultdict(BytesIO)
    meta, _ = _write_columns(files.__getitem__, chunks, value_columns, sources)
    return Store(Path(), (meta, {name: file.getvalue() for name, file in files.items()}))


def _write_columns(
    file_for: Callable[[str], Any],
    chunks: Iterable[Sealed],
    value_columns: dict[str, Column],
    sources: Sequence[Source],
) -> tuple[dict[str, Any], dict[str, str]]:
    """Writes each column's file. Returns the content of `meta.json`, and each column's checksum."""
    remarks = {RowOutcome(): 0}
    digests: dict[str, Any] = defaultdict(xxhash.xxh3_128)
    counts: dict[str, int] = defaultdict(int)
    weights, is_weighted = xxhash.xxh3_128(), False
    for columns, row_remarks in chunks:
        columns["rows"]["remark"] = [remarks.setdefault(remark, len(remarks)) for remark in row_remarks]
        if "examples" in columns:
            weights.update(columns["examples"]["weight"].tobytes())
            is_weighted |= bool((columns["examples"]["weight"] != 1).any())
            columns["examples"]["row"] += counts["rows"]
            columns["rows"]["example"][columns["rows"]["example"] >= 0] += counts["examples"]
        for name, column in columns.items():
            file_for(name).write(column.data)
            digests[name].update(column.data)
            counts[name] += len(column)
    for name, count in counts.items():
        if name.startswith("sizes.") and count != counts["examples"]:
            raise ValueError(f"Only some examples have the value '{name[6:]}'; give NaN where it is missing.")
    absent = [f"values.{n}" for n, c in value_columns.items() if c.fill is not None and not counts.get(f"values.{n}")]
    fed = (name for name in digests if name.startswith(("ids", "supervised", "lengths", "values.")))
    trained_on = sorted(name for name in fed if name not in absent)
    digest = digest_of(part.hexdigest() for part in (*map(digests.__getitem__, trained_on), *[weights] * is_weighted))
    described = {name: astuple(column) for name, column in value_columns.items()}
    meta: dict[str, Any] = {"counts": counts, "digest": digest, "remarks": list(remarks), "columns": described}
    meta["class_names"] = [source.class_names for source in sources]
    return meta, {name: digest.hexdigest() for name, digest in digests.items()}


def is_whole(folder: Path) -> bool:
    """Whether the folder holds a store, and every file of it is as it was written."""
    try:
        checksums = json.loads((folder / CHECKSUMS).read_text())
        return all(file_digest(folder / name) == checksum for name, checksum in checksums.items())
    except (OSError, ValueError, PacklightError):
        return False


def is_current(folder: Path) -> bool:
    """Whether the folder holds an intact store, and no image has changed since the store was written."""
    return is_whole(folder) and not ((folder / "images").exists() and not Store(folder).images.is_current)


class Store:
    """Prepared rows and their examples. Rows that make one example are stored together, whatever the input order."""

    def __init__(self, folder: Path, held: tuple[dict[str, Any], dict[str, bytes]] | None = None) -> None:
        """Opens the folder. For an in-memory store, `held` gives `meta.json` and the columns, and no file is read."""
        self.folder = folder
        meta, buffers = held or (json.loads((folder / "meta.json").read_text()), {})
        self.digest: str = meta["digest"]
        """Identifies what a model would be fed, whatever file or code version it came from."""
        self.class_names: list[dict[str, list[str]]] = meta["class_names"]
        """For each source, the class names of its label columns."""
        self._files = list(meta["counts"])
        self.remarks = list(map(_outcome_from_json, meta["remarks"]))
        self._columns = {name: np.zeros(0, dtype) for name, dtype in _DTYPES.items()}
        self._maps = {name: _mapped(folder / name) for name, count in meta["counts"].items() if count and not held}
        for name in meta["counts"]:
            self._columns[name] = np.frombuffer((buffers or self._maps).get(name, b""), _dtype(name, meta))
        self._declared = {
            name: Column(u, d, tuple(shape), fill) for name, (u, d, shape, fill) in meta["columns"].items()
        }
        self._reads_since_release = 0
        self.rows, self.examples = self._columns["rows"], self._columns["examples"]
        self.images = image_table.ImageTable(self._columns["images"], self._columns["image_paths"])
        self.keys: NDArray[np.uint64] | None = None if "openings" in self._files else self._columns["keys"]
        """The hashes of all rows, concatenated. Format 1 of prepared folders has none."""
        self._sequence_bounds = bounds_of(self.examples["sequences"])
        self._token_bounds = bounds_of(self._columns["lengths"])
        self._prompt_bounds = bounds_of(self.examples["prompt_bytes"])
        names = [name.removeprefix("sizes.") for name in meta["counts"] if name.startswith("sizes.")]
        names = [
            n for n in names if len(self._columns[f"values.{n}"]) or self._declared.get(n, PLAIN_COLUMN).fill is None
        ]
        self._values = {n: (self._columns[f"values.{n}"], bounds_of(self._columns[f"sizes.{n}"])) for n in names}

    def __reduce__(self) -> tuple[Any, ...]:
        """A store is pickled as its path, so that a loader's workers map the files and do not get copies."""
        return Store, (self.folder,)

    def as_chunk(self, first_number: int, first_source: int) -> Sealed:
        """All rows as one chunk of a larger store, with their row and source numbers offset by the arguments."""
        columns = {name: self._columns[name] for name in self._files}
        columns |= {name: columns[name].copy() for name in ("rows", "examples") if name in columns}
        columns["rows"]["number"] += first_number
        columns["rows"]["source"] += first_source
        return columns, [self.remarks[number] for number in self.rows["remark"].tolist()]

    @cached_property
    def has_targets(self) -> bool:
        return bool(self._columns["supervised"].any())

    def example(self, index: int) -> tuple[list[Tokens], dict[str, Any], str]:
        """An example's sequences, values and prompt."""
        first, last = self._sequence_bounds[index : index + 2].tolist()
        bounds = self._token_bounds[first : last + 1].tolist()
        ids, supervised = self._columns["ids"], self._columns["supervised"]
        cuts = self._columns["cuts"][first:last].tolist()
        sequences = [Tokens(ids[a:b], supervised[a:b], cut) for (a, b), cut in zip(pairwise(bounds), cuts, strict=True)]
        values = {name: flat[at[index] : at[index + 1]] for name, (flat, at) in self._values.items()}
        for name, column in self._declared.items():
            if name in values and (column.shape or not len(values[name])):
                values[name] = _shaped(values[name], column, column.count(Example(sequences)))
        prompt = self._columns["prompts"][self._prompt_bounds[index] : self._prompt_bounds[index + 1]]
        self._release_now_and_then()
        return sequences, values, prompt.tobytes().decode()

    def values(self, name: str) -> NDArray[np.float32]:
        """The named value of all examples, concatenated. It is all NaN if the task does not give that value."""
        return self._values[name][0] if name in self._values else np.full(len(self.examples), np.nan, np.float32)

    def tokens_on(self, prefix: NDArray[np.int32]) -> NDArray[np.int64]:
        """For each example, how many tokens of `prefix` all its sequences begin with."""
        ids, starts, lengths = self._columns["ids"], self._token_bounds[:-1], self._columns["lengths"]
        counts, matching = np.zeros(len(starts), np.int64), np.arange(len(starts))
        for position, token in enumerate(prefix):
            matching = matching[lengths[matching] > position]
            matching = matching[ids[starts[matching] + position] == token]
            counts[matching] += 1
        return np.minimum.reduceat(counts, self._sequence_bounds[:-1])

    def has_text(self, pattern: re.Pattern[bytes]) -> bool:
        """Whether the pattern occurs in the rows as they were read."""
        return pattern.search(self._maps.get("text", b"")) is not None

    def entry(self, position: int) -> Entry:
        """A row as it was read."""
        row, (start, end) = self.rows[position], self._text_bounds[position : position + 2]
        self._release_now_and_then()
        record = Record(int(row["line"]), self._columns["text"][start:end].tobytes().decode())
        return Entry(int(row["number"]), int(row["source"]), record)

    def _release_now_and_then(self) -> None:
        """Periodically releases the mapped pages, which count as this process's memory. The OS keeps them cached."""
        self._reads_since_release += 1
        if self._reads_since_release >= _READS_BETWEEN_RELEASES and hasattr(mmap, "MADV_DONTNEED"):
            self._reads_since_release = 0
            for mapped in self._maps.values():
                mapped.madvise(mmap.MADV_DONTNEED)

    @cached_property
    def _text_bounds(self) -> NDArray[np.int64]:
        return bounds_of(self.rows["bytes"])


def _outcome_from_json(parts: list[Any]) -> RowOutcome:
    """A `RowOutcome` from its JSON form. Format 1 of prepared folders lacks the last field."""
    fields: list[Any] = [tuple(part) if isinstance(part, list) else part for part in parts]
    return RowOutcome(*fields)


def _shaped(numbers: NDArray[Any], column: Column, count: int) -> NDArray[Any]:
    """An example's `count` entries, which are the column's `fill` if it has stored none."""
    if len(numbers):
        return numbers.reshape(count, *column.shape)
    return np.full((count, *map(abs, column.shape)), column.fill or 0, column.dtype)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _dtype(file: str, meta: dict[str, Any]) -> np.dtype[Any]:
    kind, _, name = file.partition(".")
    return np.dtype(Column(*meta["columns"].get(name, ())).dtype if kind == "values" else _DTYPES[kind])


def bounds_of(sizes: NDArray[Any]) -> NDArray[np.int64]:
    """Where each part starts if parts of these sizes lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
