"""Resolves an option such as `train_data`, whatever its form, to a flat list of sources."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError
from datamodules.sources import arrow
from datamodules.sources.cells import Record, brief, column_key
from datamodules.sources.files import EXCEL_SUFFIX, TABLE_SUFFIXES, TEXT_SUFFIXES, data_suffix, read_text_file
from datamodules.sources.row import Row
from datamodules.sources.rules import RULE_OPTIONS, Rules

IN_MEMORY = "<in-memory data>"
_SUFFIXES = TEXT_SUFFIXES + arrow.ARROW_SUFFIXES
_SPEC_KEYS = {"path", "config", "split", "revision", "weight", "sheet", *RULE_OPTIONS}
_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test",),
    "predict": ("predict", "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sum(_SPLIT_NAMES.values(), ()))})(?![a-z])")
_NEVER_DATA = (
    *(".md", ".rst", ".pdf", ".html", ".docx", ".png", ".jpg", ".jpeg", ".svg", ".py", ".pyc", ".sh", ".ipynb"),
    *(".yaml", ".yml", ".toml", ".ini", ".log", ".lock", ".crc", ".md5", ".sha256", ".cff", ".bib"),
)
_NOTES = re.compile(r"(readme|licen[cs]e|notes?|notice|citation|changelog|dataset_infos?|_success)(\.|$)|~\$")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Source:
    name: str
    data: Any
    """A file's path, a `datasets.Dataset` or a list of dicts."""
    rules: Rules
    spec: int
    """The number of the option's entry that named this source. The files of a glob or a folder have the same one."""
    sheet: str | None
    repeats: float
    """The entry's `weight`: how many times a training epoch holds its examples."""

    @cached_property
    def is_text(self) -> bool:
        return isinstance(self.data, Path) and data_suffix(self.data) in TEXT_SUFFIXES

    @cached_property
    def _class_names(self) -> dict[str, list[str]]:
        return {} if self.is_text or isinstance(self.data, list) else arrow.class_names(self.data)

    @cached_property
    def _is_table(self) -> bool:
        return self.is_text and data_suffix(self.data) in TABLE_SUFFIXES

    def locate(self, line: int) -> str:
        has_lines = self.is_text and data_suffix(self.data) != EXCEL_SUFFIX
        return f"{self.name}, {'line' if has_lines else 'row'} {line}"

    def row(self, text: str, line: int) -> Row:
        return Row(text, self.rules, self._is_table, self.locate(line), self._class_names)

    def digest(self) -> str:
        """A digest that changes with the content and the rules, but not with a file's name or age."""
        if isinstance(self.data, Path):
            content = data_suffix(self.data) + file_digest(self.data)
        elif isinstance(self.data, list):
            content = digest_of(_as_json(row) for row in self.data)
        else:
            content = arrow.dataset_digest(self.data)
        return digest_of([content, self.rules, self.sheet])

    def records(self, fields: Collection[str]) -> Iterator[Record]:
        if self.is_text:
            columns = (*(self.rules.mapped.get(field, field) for field in fields), *self.rules.where)
            return read_text_file(self.data, {column_key(column.split(".")[0]) for column in columns}, self.sheet)
        if isinstance(self.data, Path):
            rows = arrow.file_rows(self.data)
        else:
            rows = iter(self.data) if isinstance(self.data, list) else arrow.dataset_rows(self.data)
        return (Record(index, _as_json(row)) for index, row in enumerate(rows))


def resolve(spec: Any, split: str, rules: Rules, fields: Collection[str]) -> list[Source]:
    """The sources that a `*_data` option names. `split` picks from those that have several."""
    sources = []
    for number, entry in enumerate(_entries(spec)):
        options = dict(entry) if isinstance(entry, Mapping) and not arrow.is_dataset(entry) else {"path": entry}
        if not _is_spec(options):
            raise PacklightError(f"{split}_data: a source takes 'path' and any of {sorted(_SPEC_KEYS - {'path'})}.")
        weight = options.get("weight", 1)
        if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
            raise PacklightError(f"{split}_data: a source's weight must be a number above 0, not {weight!r}.")
        entry_rules = rules.updated(options, fields)
        sources += [
            Source(name, data, entry_rules, number, options.get("sheet"), weight)
            for name, data in _open(options, split)
        ]
    return sources


def _entries(spec: Any) -> list[Any]:
    is_list = isinstance(spec, list | tuple) and not _is_rows(spec)
    return [entry for item in spec for entry in _entries(item)] if is_list else [spec]


def portable(spec: Any) -> Any:
    """The option in a form that a checkpoint can hold, with a marker in place of any in-memory rows."""
    if arrow.is_dataset(spec) or arrow.is_frame(spec) or _is_rows(spec):
        return IN_MEMORY
    if isinstance(spec, Mapping):
        # Only a path can be rows. A list of dicts under another key is a default, such as a list of tools.
        return {key: portable(value) if key == "path" or not _is_plain(value) else value for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return [portable(item) for item in spec]
    return spec


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple) and not arrow.is_dataset(value):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return not (arrow.is_dataset(value) or arrow.is_frame(value))


def named_files(spec: Any) -> list[Path]:
    """The existing files that a `portable` option may stand for, found without loading any data."""
    if isinstance(spec, Mapping):
        return named_files(spec.get("path"))
    if not isinstance(spec, str):
        return [file for item in (spec if isinstance(spec, list) else ()) for file in named_files(item)]
    path = Path(spec).expanduser()
    if path.is_dir():
        return _files_in(path)
    return [path] if path.exists() else _matches(path)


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


def _as_json(row: Any) -> str:
    try:
        return json.dumps(row, default=_jsonable)
    except (RecursionError, TypeError, ValueError) as error:
        raise PacklightError(f"{IN_MEMORY} holds a row that is not plain data: {error}.") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if type(value).__name__ in ("NAType", "NaTType"):  # The nulls of pandas.
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _open(options: dict[str, Any], split: str) -> list[tuple[str, Any]]:
    """The name and data of each source behind one spec."""
    target, wanted = options["path"], (options["split"],) if options.get("split") else _SPLIT_NAMES[split]
    if isinstance(target, list | tuple):
        return [(IN_MEMORY, list(target))]
    if arrow.is_frame(target):
        return [(IN_MEMORY, arrow.frame_rows(target))]
    if arrow.is_dataset(target):
        return [(IN_MEMORY, _pick(target, wanted, IN_MEMORY))]
    if isinstance(target, str) and target == IN_MEMORY:
        raise PacklightError(f"This run's {split}_data was held in memory, so it was not saved. Give it again.")
    if not isinstance(target, str | os.PathLike) or not str(target):
        raise PacklightError(
            f"{split}_data is {brief(target)}. Give a path, a hub id, a Dataset, a DataFrame or dicts."
        )
    path = Path(target).expanduser()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [(str(path), _pick(arrow.load_saved(path), wanted, str(path)))]
    if path.is_dir():
        files = _folder_files(path, wanted, is_explicit=bool(options.get("split")))
    elif path.exists():
        files = [path]
    elif _HUB_ID.fullmatch(str(target)) and data_suffix(path) not in _SUFFIXES and not path.parent.is_dir():
        loaded = arrow.load_from_hub(str(target), *(options.get(key) for key in ("config", "split", "revision")))
        return [(str(target), _pick(loaded, wanted, str(target)))]
    else:
        files = _matches(path)
    if not files:
        raise PacklightError(f"{split}_data: no data file was found at '{target}'. Check the path.")
    for file in files:
        if data_suffix(file) not in _SUFFIXES:
            others = " If it holds no rows, name the other files with a glob." * (file != path)
            raise PacklightError(f"{file}: unknown file type. Save it as one of: {', '.join(_SUFFIXES)}.{others}")
    return [(str(file), file) for file in files]


def _folder_files(folder: Path, wanted: tuple[str, ...], is_explicit: bool) -> list[Path]:
    """All data files, also in subfolders, or, where the paths tell splits apart, those of the wanted split."""
    files = [file for file in _files_in(folder) if not _is_about_data(file)]
    by_split: dict[str, list[Path]] = {}
    for file in files:
        parts = [part.lower() for part in file.relative_to(folder).parts[::-1]]
        # A folder that is named just for a split holds that split, whatever words its files' names have.
        word = next(filter(None, [*map(_SPLIT_WORD.fullmatch, parts), *map(_SPLIT_WORD.search, parts)]), None)
        by_split.setdefault(word[0] if word else "", []).append(file)
    if len(by_split) > 1 and "" in by_split and not is_explicit:
        raise PacklightError(
            f"In {folder}, some files are named for a split and {by_split[''][0].name} is not. Use a glob."
        )
    return _pick(by_split, wanted, str(folder)) if len(by_split) > 1 or is_explicit else files


def _files_in(folder: Path) -> list[Path]:
    return _matches(Path(glob.escape(str(folder)), "**", "*"))


def _is_about_data(file: Path) -> bool:
    """Whether a file's name says that it holds no rows. Any other file is read, or refused for its type."""
    could_be_notes = data_suffix(file) not in _SUFFIXES or data_suffix(file) in (EXCEL_SUFFIX, ".json")
    return file.suffix.lower() in _NEVER_DATA or (could_be_notes and bool(_NOTES.match(file.name.lower())))


def _pick(splits: Any, wanted: tuple[str, ...], name: str) -> Any:
    if not isinstance(splits, Mapping):
        return splits
    for split in wanted:
        if split in splits:
            return splits[split]
    raise PacklightError(
        f"{name} has no split '{wanted[0]}'; it has: {', '.join(splits)}. Choose one with '{{path: ..., split: ...}}'."
    )
