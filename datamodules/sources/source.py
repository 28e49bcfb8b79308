"""Resolves an option such as `train_data`, whatever its form, to a flat list of sources."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from PIL.Image import Image

from datamodules.core.atomic_writes import partial_folder, sweep_again
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.image_files import as_location
from datamodules.core.urls import RemoteFile, is_url, list_files, redacted
from datamodules.sources import arrow
from datamodules.sources.cell_values import Record, brief, column_key
from datamodules.sources.column_options import RULE_OPTIONS, Rules
from datamodules.sources.row import Row
from datamodules.sources.text_files import EXCEL_SUFFIX, TABLE_SUFFIXES, TEXT_SUFFIXES, data_suffix, read_text_file
from packlight.errors import PacklightError

IN_MEMORY, EXCLUDE = "<in-memory data>", "exclude"
_USUAL_ROW_BYTES, _USUAL_COMPRESSION, _SHARE_TOLERANCE = 1000, 3, 0.011
_SUFFIXES = TEXT_SUFFIXES + arrow.ARROW_SUFFIXES
_SPEC_KEYS = {"path", "config", "split", "revision", "weight", "token_share", "sheet", *RULE_OPTIONS}
_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test",),
    "predict": ("predict", "test"),
    EXCLUDE: ("test", "validation", "valid", "val", "dev", "eval"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sum(_SPLIT_NAMES.values(), ()))})(?![a-z])")
_NEVER_DATA = (
    *(".md", ".rst", ".pdf", ".html", ".docx", ".png", ".jpg", ".jpeg", ".svg", ".py", ".pyc", ".sh", ".ipynb"),
    *(".yaml", ".yml", ".toml", ".ini", ".log", ".lock", ".crc", ".md5", ".sha256", ".cff", ".bib"),
)
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|notes?|notice|citation|changelog|dataset_infos?)(\.|$)|~\$|_(success|(common_)?metadata|committed|started)"
)
_SPARKS_SCRATCH = "_temporary"
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")
PREPARED_MARK, ROW_STATUS_FILE = "prepared.json", "standing"
"""The files that mark a prepared folder, and each of its splits."""
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class PreparedSource(NamedTuple):
    """A placeholder for a source whose rows are in a prepared folder."""

    suffix: str
    digest: str


@dataclass(frozen=True)
class Source:
    """One file, Dataset or list of rows, with the options for reading it."""

    name: str
    data: Any
    """A file's `Path`, a `RemoteFile`, a `datasets.Dataset`, a list of dicts, or `PreparedSource`."""
    rules: Rules
    spec: int
    """The index of the option's entry that named this source. The files of a glob or a folder share one index."""
    sheet: str | None
    repeats: float
    """The entry's `weight`: how many times its examples appear in a training epoch."""
    token_share: float | None = None
    """The entry's share of an epoch's target tokens, if it has one in place of a weight."""
    class_names: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """The names in each `ClassLabel` column. They are filled in when the rows are read, or taken from the cache."""

    @cached_property
    def suffix(self) -> str:
        """The kind of file, or "" for rows in memory."""
        if isinstance(self.data, PreparedSource):
            return self.data.suffix
        return data_suffix(self.data) if isinstance(self.data, Path | RemoteFile) else ""

    @property
    def size(self) -> int:
        """An estimate of the source's size as text, in bytes."""
        if not self.suffix:
            return len(self.data) * _USUAL_ROW_BYTES
        stored = self.data.stat().st_size if isinstance(self.data, Path) else self.data.size or 0
        return stored * (1 if self.data.suffix.lower() in TEXT_SUFFIXES else _USUAL_COMPRESSION)

    @cached_property
    def folder(self) -> Path | None:
        """The folder in which relative image paths begin."""
        return self.data.absolute().parent if isinstance(self.data, Path) else None if self.suffix else Path.cwd()

    def locate(self, line: int) -> str:
        has_lines = self.suffix in TEXT_SUFFIXES and self.suffix != EXCEL_SUFFIX
        return f"{self.name}, {'line' if has_lines else 'row'} {line}"

    def row(self, text: str, line: int) -> Row:
        return Row(text, self.rules, self.suffix in TABLE_SUFFIXES, self.locate(line), self.class_names, self.folder)

    def digest(self) -> str:
        """Returns a hash that changes with the content and the rules, but not with a local file's name or age."""
        if isinstance(self.data, PreparedSource):
            return self.data.digest
        if self.suffix:
            content = self.suffix + (file_digest(self.data) if isinstance(self.data, Path) else self.data.digest())
        elif isinstance(self.data, list):
            content = digest_of(_as_json(row) for row in self.data)
        else:
            content = arrow.dataset_digest(self.data)
        return digest_of([content, self.rules, self.sheet])

    def check_unchanged(self, digest: str) -> None:
        """Refuses a file that no longer has the digest that was taken before it was read."""
        if self.suffix and self.digest() != digest:
            raise PacklightError(
                f"{self.name} changed while it was being read, so nothing was cached. Run this again once "
                "nothing writes to it."
            )

    def records(self, fields: Collection[str], scratch: Path | None) -> Iterator[Record]:
        """Yields the source's rows as `Record`s.

        A remote file is first copied whole into `scratch`, so that a broken download never looks like its end.
        Images that are embedded in the rows are written there too.
        """
        if not isinstance(self.data, RemoteFile) or scratch is None:
            yield from self._records_of(self.data, fields, scratch)
            return
        with partial_folder(scratch / "download") as folder:
            self.data.copy_to(copy := folder / f"copy{''.join(Path(self.data.name).suffixes[-2:])}")
            yield from self._records_of(copy, fields, scratch)

    def _records_of(self, data: Any, fields: Collection[str], scratch: Path | None) -> Iterator[Record]:
        as_json = partial(
            _as_json, located=partial(as_location, cache=scratch) if self.rules.images == "read" else None
        )
        if self.suffix in TEXT_SUFFIXES:
            columns = (*(self.rules.mapped.get(field, field) for field in fields), *self.rules.where)
            yield from read_text_file(data, self.name, {column_key(c.split(".")[0]) for c in columns}, self.sheet)
            return
        if isinstance(data, list):
            yield from (Record(index, as_json(row)) for index, row in enumerate(data))
            return
        rows = (
            arrow.file_rows(data, self.name, self.rules.images == "read")
            if self.suffix
            else arrow.dataset_rows(data, self.rules.images == "read")
        )
        for index, (row, problem) in enumerate(rows):
            if index == 0:
                self.class_names.update(arrow.class_names(data))
            yield Record(index, as_json(row), problem)


def resolve(spec: Any, split: str, rules: Rules, fields: Collection[str]) -> list[Source]:
    """Returns the sources that a `*_data` option, or `exclude`, names. `split` picks from those with several splits."""
    sweep_again()
    sources, option = [], split if split == EXCLUDE else f"{split}_data"
    for number, entry in enumerate(_entries(spec)):
        options = dict(entry) if isinstance(entry, Mapping) and not arrow.is_dataset(entry) else {"path": entry}
        if not _is_spec(options):
            raise PacklightError(f"{option}: a source takes 'path' and any of {sorted(_SPEC_KEYS - {'path'})}.")
        weight, share = options.get("weight", 1), options.get("token_share")
        if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
            raise PacklightError(f"{option}: a source's weight must be a number above 0, not {weight!r}.")
        if share is not None and ("weight" in options or not isinstance(share, int | float) or not 0 < share <= 1):
            raise PacklightError(
                f"{option}: a source's token_share must be above 0 and at most 1, with no weight, not {share!r}."
            )
        entry_rules = rules.updated(options, fields)
        sources += [
            Source(name, data, entry_rules, number, options.get("sheet"), weight, share)
            for name, data in _open(options, split, option)
        ]
    shares = list({source.spec: source.token_share for source in sources}.values())
    total = sum(filter(None, shares))
    if total and (total > 1 - _SHARE_TOLERANCE / 10 if None in shares else abs(total - 1) > _SHARE_TOLERANCE):
        raise PacklightError(
            f"{option}: the values of token_share add up to {total:g}. Make that 1 or, if some sources have none, less."
        )
    return sources


def source_of_rows(rows: Any, rules: Rules) -> Source:
    """Returns a `Source` for rows in memory: a list of dicts, a `datasets.Dataset` or a DataFrame."""
    if isinstance(rows, str | os.PathLike | Mapping):
        raise PacklightError(f"Give the rows as a list of dicts, a Dataset or a DataFrame, and not {brief(rows)}.")
    data = arrow.frame_rows(rows) if arrow.is_frame(rows) else rows if arrow.is_dataset(rows) else list(rows)
    return Source(IN_MEMORY, data, rules, 0, None, 1)


def _entries(spec: Any) -> list[Any]:
    is_list = isinstance(spec, list | tuple) and not _is_rows(spec)
    return [entry for item in spec for entry in _entries(item)] if is_list else [spec]


def portable(spec: Any) -> Any:
    """Returns a data option as a checkpoint can hold it: a marker for rows in memory, and URLs without credentials."""
    if arrow.is_dataset(spec) or arrow.is_frame(spec) or _is_rows(spec):
        return IN_MEMORY
    if isinstance(spec, Mapping):
        # Only a path can be rows. A list of dicts under another key is a default, such as a list of tools.
        return {key: portable(value) if key == "path" or not _is_plain(value) else value for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return [portable(item) for item in spec]
    return redacted(spec) if is_url(spec) and redacted(spec) != spec else spec


def without_credentials(spec: Any) -> Any:
    """Returns a data option without credentials in URLs. Rows that it lists are kept, as a config can hold them."""
    return spec if IN_MEMORY in str(stored := portable(spec)) and not named_urls(spec) else stored


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple) and not arrow.is_dataset(value):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return not (arrow.is_dataset(value) or arrow.is_frame(value))


def named_files(spec: Any) -> list[Path]:
    """Returns the existing files that a `portable` data option may refer to, without loading any data."""
    if isinstance(spec, Mapping):
        return named_files(spec.get("path"))
    if not isinstance(spec, str):
        return [file for item in (spec if isinstance(spec, list) else ()) for file in named_files(item)]
    path = Path(spec.removeprefix("file://")).expanduser()
    if path.is_dir():
        return _files_in(path)
    return [path] if path.exists() else _matches(path)


def named_urls(spec: Any) -> list[str]:
    """Returns the URLs that a data option names, which may be globs or folders."""
    if isinstance(spec, Mapping | list):
        return [url for item in (spec if isinstance(spec, list) else [spec.get("path")]) for url in named_urls(item)]
    return [spec] if is_url(spec) else []


def _matches(pattern: Path) -> list[Path]:
    return [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True)) if os.path.isfile(name)]


def _is_spec(value: Mapping[str, Any]) -> bool:
    return "path" in value and value.keys() <= _SPEC_KEYS


def _is_rows(spec: Any) -> bool:
    if not isinstance(spec, list | tuple) or not spec:
        return False
    if not isinstance(spec[0], Mapping) or arrow.is_dataset(spec[0]):
        return False
    # A dict with a path and one unknown key is more likely a mistyped source than a row.
    return "path" not in spec[0] or len(spec[0].keys() - _SPEC_KEYS) > 1


def _as_json(row: Any, located: Callable[[Any], str | None] | None = None) -> str:
    """Returns a row as JSON text. `located` gives the location of an image that is embedded in the row."""

    def jsonable(value: Any) -> Any:
        return (located and isinstance(value, bytes | Image) and located(value)) or _jsonable(value)

    try:
        return json.dumps(row, default=jsonable)
    except (RecursionError, TypeError, ValueError) as error:
        raise PacklightError(
            f"{IN_MEMORY} holds a row that is not plain data: {error}. Convert its values to JSON types."
        ) from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, Image):
        return digest_of([value.size, value.mode, value.getpalette(), value.getexif().tobytes(), value.tobytes()])
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if type(value).__name__ in ("NAType", "NaTType"):  # The nulls of pandas.
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _open(options: dict[str, Any], split: str, option: str) -> list[tuple[str, Any]]:
    """Returns the name and data of each source that one entry of a data option names."""
    target, wanted = options["path"], (options["split"],) if options.get("split") else _SPLIT_NAMES[split]
    if isinstance(target, list | tuple):
        return [(IN_MEMORY, list(target))]
    if arrow.is_frame(target):
        return [(IN_MEMORY, arrow.frame_rows(target))]
    if arrow.is_dataset(target):
        return [(IN_MEMORY, _pick_split(target, wanted, IN_MEMORY))]
    if isinstance(target, str) and target == IN_MEMORY:
        raise PacklightError(f"This run's {option} was held in memory, so it was not saved. Give it again.")
    if not isinstance(target, str | os.PathLike) or not str(target):
        raise PacklightError(f"{option} is {brief(target)}. Give a path, a hub id, a Dataset, a DataFrame or dicts.")
    path, is_explicit = Path(str(target).removeprefix("file://")).expanduser(), bool(options.get("split"))
    files: list[Any]
    if is_url(target) and not str(target).startswith("file://"):
        files, folder = list_files(str(target))
        if folder and any(str(file) == f"{folder}/{name}" for file in files for name in _SAVE_TO_DISK_FILES):
            return [(folder, _pick_split(arrow.load_saved(str(target)), wanted, folder))]
        files = _folder_files(files, folder, wanted, is_explicit) if folder else files
    elif any((path / name).exists() for name in _SAVE_TO_DISK_FILES):
        return [(str(path), _pick_split(arrow.load_saved(path), wanted, str(path)))]
    elif path.is_dir():
        files = _folder_files(_files_in(path), str(path), wanted, is_explicit)
    elif path.exists():
        files = [path]
    elif _HUB_ID.fullmatch(str(target)) and data_suffix(path) not in _SUFFIXES and not path.parent.is_dir():
        loaded = arrow.load_from_hub(str(target), *(options.get(key) for key in ("config", "split", "revision")))
        return [(str(target), _pick_split(loaded, wanted, str(target)))]
    else:
        files = _matches(path)
    if not files:
        raise PacklightError(
            f"{option}: no data file was found at '{redacted(str(target))}'. Check the path. "
            "A relative path starts at the working directory."
        )
    for file in files:
        if data_suffix(file) not in _SUFFIXES:
            others = " If it holds no rows, name the other files with a glob." * (
                str(file) not in (str(path), redacted(str(target)))
            )
            raise PacklightError(f"{file}: unknown file type. Save it as one of: {', '.join(_SUFFIXES)}.{others}")
    return [(str(file), file) for file in files]


def _folder_files(found: list[Any], folder: str, wanted: tuple[str, ...], is_explicit: bool) -> list[Any]:
    """Returns a folder's data files, subfolders included. If the paths name splits, only the wanted split's."""
    files = [file for file in found if not _is_metadata_file(file)]
    stores = {
        PurePosixPath(str(file)).parents[1] for file in files if file.name == ROW_STATUS_FILE and "/" in str(file)
    }
    prepared_folders = stores & {PurePosixPath(str(file)).parent for file in files if file.name == PREPARED_MARK}
    files = [file for file in files if not prepared_folders & {*PurePosixPath(str(file)).parents}]
    files = [file for file in files if _SPARKS_SCRATCH not in PurePosixPath(str(file)).relative_to(folder).parts]
    if prepared_folders and not files:
        raise PacklightError(f"{folder} holds a prepared folder, and no rows to read. Give that as --data.prepared.")
    by_split: dict[str, list[Path]] = {}
    for file in files:
        parts = [part.lower() for part in PurePosixPath(str(file)).relative_to(folder).parts[::-1]]
        # A folder that is named just for a split holds that split, whatever words its files' names have.
        word = next(filter(None, [*map(_SPLIT_WORD.fullmatch, parts), *map(_SPLIT_WORD.search, parts)]), None)
        by_split.setdefault(word[0] if word else "", []).append(file)
    if len(by_split) > 1 and "" in by_split and not is_explicit:
        raise PacklightError(
            f"In {folder}, some files are named for a split and {by_split[''][0].name} is not. Use a glob."
            " Or name the split, with '{path: ..., split: ...}'."
        )
    return _pick_split(by_split, wanted, folder) if len(by_split) > 1 or is_explicit else files


def _files_in(folder: Path) -> list[Path]:
    return _matches(Path(glob.escape(str(folder)), "**", "*"))


def _is_metadata_file(file: Path) -> bool:
    """Whether a file's name says that it holds no rows. Any other file is read, or refused for its type."""
    could_be_metadata = data_suffix(file) not in _SUFFIXES or data_suffix(file) in (EXCEL_SUFFIX, ".json")
    return file.suffix.lower() in _NEVER_DATA or (could_be_metadata and bool(_METADATA_NAME.match(file.name.lower())))


def _pick_split(splits: Any, wanted: tuple[str, ...], name: str) -> Any:
    if not isinstance(splits, Mapping):
        return splits
    for split in wanted:
        if split in splits:
            return splits[split]
    raise PacklightError(
        f"{name} has no split '{wanted[0]}'; it has: {', '.join(splits)}. Choose one with '{{path: ..., split: ...}}'."
    )
