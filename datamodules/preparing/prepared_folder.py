"""Writes and reads the folder that `prepare` makes. It is self-contained and users keep it, so its format is versioned.

`prepared.json` has the task, the options, each split's sources, and a checksum of every other file. It is written last.
Each split is a subfolder with the files of a store, and `row_status`, which says which of its rows count.
"""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from datamodules.core.atomic_writes import explained, replacing_folder
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.image_files import read_bytes
from datamodules.core.option_fields import plain
from datamodules.core.urls import file_under, is_url, reaching, redacted
from datamodules.options import SPLITS, DataOptions
from datamodules.preparing.benchmark_exclusion import Exclusion
from datamodules.sources.arrow import ARROW_SUFFIXES
from datamodules.sources.cell_values import brief
from datamodules.sources.column_options import RULE_OPTIONS, Rules
from datamodules.sources.source import PREPARED_MARK, ROW_STATUS_FILE, PreparedSource, Source, portable
from datamodules.sources.text_files import TEXT_SUFFIXES, data_suffix
from datamodules.store.memory_mapped import FILES, Store
from datamodules.store.split import Split
from datamodules.text.model_files import ModelFiles
from datamodules.text.sampled_ids import HAS_SAMPLES
from datamodules.text.span_tokenizer import SpanTokenizer
from datamodules.text.tokenizer_setup import Tokenization
from packlight.errors import PacklightError

FORMAT_VERSION = 2
_IMAGES = "images"
"""The subfolder that has each image once, under its key."""
Manifest = dict[str, Any]
_TOKENIZER_TEST_TEXT = "It's 12345 Apples,  and   E\u0301clair's\tcaf\u00e9.\n\n  \ufb01ne \u4f60\u597d"


def fixed_options(options: DataOptions, task_options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have shaped the examples or divided the rows, as JSON gives them back."""
    divides = {name: portable(getattr(options, name)) for name in DataOptions.names("divides_rows")}
    return _as_json({**options.cache_key, **divides, **task_options})


def is_file_of_folder(name: str) -> bool:
    """Whether a prepared folder could have a file at this path."""
    split, _, file = name.partition("/")
    is_value = (
        "/" not in file
        and file.startswith(("values.", "sizes."))
        and data_suffix(Path(file)) not in (*TEXT_SUFFIXES, *ARROW_SUFFIXES)
    )
    is_image = split == _IMAGES and bool(re.fullmatch("[0-9a-f]+", file))
    return name == PREPARED_MARK or is_image or (split in SPLITS and (file in (*FILES, ROW_STATUS_FILE) or is_value))


def write_folder(folder: Path, splits: list[Split], head: Manifest, tokenization: Tokenization) -> Manifest:
    """Writes the splits to a prepared folder, and returns its manifest.

    `head` has the DataModule's path as `data`, the name of its `dataset` class, its `model`, its `options` and
    the digest of what it has `excluded`.
    """
    for split in splits:
        shutil.copytree(split.folder, folder / split.name, copy_function=shutil.copyfile)
        (folder / split.name / ROW_STATUS_FILE).write_bytes(split.row_status.tobytes())
        for key in split.images.keys():  # noqa: SIM118
            (folder / _IMAGES).mkdir(exist_ok=True)
            (folder / _IMAGES / f"{key:x}").write_bytes(read_bytes(split.images.location(key)))
    files = {file.relative_to(folder).as_posix(): file_digest(file) for file in sorted(folder.glob("*/*"))}
    manifest = {"format_version": FORMAT_VERSION, **head, "tokenizer": _tokenization_digests(tokenization)}
    manifest |= {"prefers_text": tokenization.encoder.prefers_text, "files": files}
    manifest["conventions"] = tokenization.conventions.as_dict()
    manifest["splits"] = {split.name: _source_entries(split.sources) for split in splits}
    (folder / PREPARED_MARK).write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1))
    return manifest


@dataclass
class PreparedFolder:
    """Reads a prepared folder, and checks that it is intact and fits the run."""

    name: str
    """The folder's path or URL."""
    _local: Path | None = None
    _has_been_used: bool = False

    @cached_property
    def manifest(self) -> Manifest:
        try:
            if is_url(self.name):
                with reaching(file_under(self.name, PREPARED_MARK), "read") as (system, file):
                    system.invalidate_cache()
                    text = system.cat_file(file) if system.exists(file) else None
            else:
                text = (self._place / PREPARED_MARK).read_bytes()
            manifest = dict(json.loads(text or b""))
        except (OSError, ValueError, TypeError):
            raise self._damaged(f"it has no {PREPARED_MARK} that can be read") from None
        if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
            raise PacklightError(
                f"{redacted(self.name)} was stored in format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade packlight."
            )
        if manifest.pop("checksum", None) != _checksum(manifest):
            raise self._damaged(f"its {PREPARED_MARK} has changed")
        return manifest

    def close(self) -> None:
        """Makes the next use check the files again. They must still be those of the manifest that has been read."""
        self._has_been_used, self._local = self._has_been_used or self._local is not None, None

    def check_unchanged(self, cache: Path) -> None:
        if self._has_been_used:
            self._checked(cache)

    def check_exclude(self, spec: Any, cache: Path) -> None:
        """Refuses an `exclude` that differs from the folder's. Files that are gone are compared only by their names."""
        found, stored = None, self.manifest.get("excluded")
        with suppress(PacklightError):
            found = Exclusion(spec, cache).digest
        is_same_name = _as_json(portable(spec)) == self.manifest["options"]["exclude"]
        if not (found == stored if found and stored else is_same_name):
            raise PacklightError(
                f"{redacted(self.name)} was prepared without the present content of exclude, so it may hold some of "
                "those prompts. Prepare the rows again, or leave that option out."
            )

    def check(self, dataset_class: type, options: Mapping[str, Any], tokenization: Tokenization) -> None:
        """Refuses a DataModule that would have made other examples of the same rows."""
        name, manifest = redacted(self.name), self.manifest
        if manifest["dataset"] != dataset_class.__name__:
            raise PacklightError(
                f"{name} was prepared for {manifest['data']}. Give that as --data, or prepare the rows again."
            )
        for option, value in manifest["options"].items():
            if option != "exclude" and options.get(option, value) != value:
                raise PacklightError(
                    f"{name} was prepared with {option} {brief(value)}, and this run has {brief(options[option])}. "
                    "Leave that option out, or prepare the rows again."
                )
        for part, digest in _tokenization_digests(tokenization).items():
            is_needed = part != "image processor" or any(file.startswith(_IMAGES) for file in manifest["files"])
            if is_needed and (manifest["tokenizer"].get(part) or self._merges_of_model(digest)) != digest:
                raise PacklightError(
                    f"{name} was prepared with the {part} of {manifest['model']['model_name']}, and this model has "
                    "another. Choose a model that has the same, or prepare the rows again."
                )

    def split(self, name: str, cache: Path, rules: Rules, tokenization: Tokenization) -> Split:
        folder = self._checked(cache) / name
        rules = replace(rules, images="skip") if tokenization.images else rules
        store, sources = Store(folder), _sources(self.manifest["splits"][name], rules)
        store.images.folder = folder.with_name(_IMAGES)
        sources = [replace(source, class_names=names) for source, names in zip(sources, store.class_names, strict=True)]
        split = Split(name, store, sources, cache, np.fromfile(folder / ROW_STATUS_FILE, np.int8))
        longest, encoder = int(split.sizes["longest"].max(initial=0)), tokenization.encoder
        if longest > encoder.max_length:
            raise PacklightError(
                f"{redacted(self.name)} was prepared with sequences of up to {longest} tokens, and this model takes "
                f"{encoder.max_length}. Prepare the rows again for it."
            )
        if self.manifest["prefers_text"] != encoder.prefers_text and HAS_SAMPLES in split.row_report.signs(split.rows):
            raise PacklightError(
                f"{redacted(self.name)} was prepared with another kind of model: one with a head reads a sample's "
                "text, and a language model its ids. Prepare the rows again with this --model."
            )
        return split

    def _merges_of_model(self, default: str) -> str:
        """Format 1 did not record the merges, so those of the model that it names stand in, while that exists."""
        with suppress(PacklightError):
            model = self.manifest["model"]
            return _merges_digest(SpanTokenizer(ModelFiles(model["model_name"], model["revision"])))
        return default

    @property
    def _place(self) -> Path:
        """The folder's path, or that of the earlier folder beside it if `prepare` was killed while replacing it."""
        path = Path(self.name).expanduser()
        return earlier if not path.exists() and (earlier := earlier_place(path.resolve())).exists() else path

    def _checked(self, cache: Path) -> Path:
        """The local folder, once all its files match their checksums. A folder at a URL is copied to the cache."""
        if self._local is None:
            self._local = self._downloaded(cache) if is_url(self.name) else self._verified(self._place)
        return self._local

    def _verified(self, folder: Path) -> Path:
        if (wrong := self._first_bad_file(folder)) and self._has_been_used:
            raise PacklightError(
                f"The prepared folder {redacted(self.name)} has been replaced or changed since this run first read it. "
                "Restore it, or make a new DataModule for the new folder."
            )
        if wrong:
            raise self._damaged(f"{wrong} is missing or has changed")
        return folder

    def _downloaded(self, cache: Path) -> Path:
        folder = cache / f"prepared-{_checksum(self.manifest)}"
        with explained(cache), FileLock(f"{folder}.lock"):
            if self._first_bad_file(folder):
                shutil.rmtree(folder, ignore_errors=True)
                with replacing_folder(folder) as partial:
                    names = list(filter(is_file_of_folder, self.manifest["files"]))
                    for name in tqdm(names, "Fetching the prepared folder", unit=" files", delay=1, leave=False):
                        (partial / name).parent.mkdir(exist_ok=True)
                        with (
                            reaching(file_under(self.name, name), "read") as (system, file),
                            suppress(FileNotFoundError),
                        ):
                            system.get_file(file, str(partial / name))
                    self._verified(partial)
        return folder

    def _first_bad_file(self, folder: Path) -> str | None:
        files = self.manifest["files"].items()
        return next(
            (name for name, digest in files if not (folder / name).is_file() or file_digest(folder / name) != digest),
            None,
        )

    def _damaged(self, reason: str) -> PacklightError:
        return PacklightError(
            f"The prepared folder {redacted(self.name)} is missing, incomplete or damaged: {reason}. Check the path, "
            "copy the folder again, or run `prepare` again."
        )


def _tokenization_digests(tokenization: Tokenization) -> dict[str, str]:
    """Digests that identify the tokenization. Unlike the cache's key, they must not change with library versions."""
    vocabulary = sorted(tokenization.codec.tokenizer.get_vocab().items())
    return {
        "tokenizer": digest_of([json.dumps(vocabulary)]),
        "tokenizer's merges": _merges_digest(tokenization.codec),
        "chat template": digest_of([tokenization.template.original]),
        "image processor": digest_of([json.dumps(tokenization.images and tokenization.images.settings)]),
    }


def _merges_digest(codec: SpanTokenizer) -> str:
    """A digest of what splits text into tokens besides the vocabulary: BPE merges, and the steps before them."""
    merges = json.loads(codec.definition)["model"].get("merges", ())
    pieces = codec.tokenizer.backend_tokenizer.encode(_TOKENIZER_TEST_TEXT, add_special_tokens=False).tokens
    return digest_of([*(pair if isinstance(pair, str) else " ".join(pair) for pair in merges), *pieces])


def earlier_place(folder: Path) -> Path:
    """Where a prepared folder waits while a new one takes its place."""
    return folder.with_name(f".{folder.name}.earlier")


def _source_entries(sources: list[Source]) -> list[dict[str, Any]]:
    """The manifest's description of each entry of an option such as `train_data`, with its files."""
    entries: dict[int, dict[str, Any]] = {}
    for source in sources:
        rules = _as_json({name: getattr(source.rules, name) for name in RULE_OPTIONS})
        entry = entries.setdefault(
            source.spec, {"weight": source.repeats, "token_share": source.token_share, "rules": rules, "files": []}
        )
        entry["files"].append([source.name, source.suffix, source.digest()])
    return list(entries.values())


def _sources(entries: list[dict[str, Any]], common: Rules) -> list[Source]:
    rules = [Rules(**entry["rules"], synonyms=common.synonyms) for entry in entries]
    return [
        Source(name, PreparedSource(suffix, digest), rules[number], number, None, entry["weight"], entry["token_share"])
        for number, entry in enumerate(entries)
        for name, suffix, digest in entry["files"]
    ]


def _as_json(value: Any) -> Any:
    """A value in JSON types. Keys of `relabel` may be of any type, and as text they match the same cells."""
    if isinstance(value, Mapping):
        return {"" if key is None else str(key): _as_json(item) for key, item in value.items()}
    return json.loads(json.dumps(plain(value), default=str))


def _checksum(manifest: Manifest) -> str:
    return digest_of([json.dumps(manifest, sort_keys=True)])
