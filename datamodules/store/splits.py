"""Decides which data each of a DataModule's splits is made of, and prepares a split when it is first asked for."""

import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import numpy as np

from datamodules.core.errors import BadRow, PacklightError, check_choice
from datamodules.core.ranks import Log
from datamodules.options import SPLITS, DataOptions
from datamodules.sources.cells import brief, column_key
from datamodules.sources.row import Row
from datamodules.sources.rules import Rules
from datamodules.sources.source import resolve
from datamodules.store.account import FILTERED
from datamodules.store.cache import Converter
from datamodules.store.dataset import TaskDataset, columns_of
from datamodules.store.divisions import Holdout, subsets_of
from datamodules.store.split import Split
from datamodules.text.tokenization import Tokenization

_NAMES_LISTED = 40
STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
_ROWS_LOOKED_AT = 10_000
_VALUES_LISTED = 12


def sample_specs(sample: str) -> dict[str, Any]:
    """The files of a bundled sample, by split."""
    folder = files("datamodules.samples")
    return {name: folder / f"{sample}.{'train' if name == 'train' else 'eval'}.jsonl" for name in SPLITS}


class Splits:
    def __init__(
        self,
        specs: dict[str, Any],
        options: DataOptions,
        tokenization: Tokenization,
        dataset_class: type[TaskDataset],
        task_options: dict[str, Any],
        log: Log,
    ) -> None:
        """`specs` has the sources of each split that has any, in a form that `train_data` takes."""
        self.specs, self.tokenization, self.log = specs, tokenization, log
        self._dataset_class, self._task_options, self._metrics_by = dataset_class, task_options, options.metrics_by
        self._rules = Rules().updated(vars(options), dataset_class.fields)
        self._holdout = Holdout(options.val_fraction, options.folds, options.fold or 0)
        self._converter = Converter(tokenization, options)
        self._opened: dict[str, TaskDataset] = {}
        self._closed: dict[str, Split] = {}
        self._named_as_unread: set[str] = set()

    def __getitem__(self, name: str) -> Split:
        return self.dataset(name).prepared_split

    def dataset(self, name: str) -> TaskDataset:
        if not self.has(name):
            raise PacklightError(f"There is no {name} data. Give some with --data.{name}_data FILE.")
        return self._opened[name]

    def has(self, name: str) -> bool:
        """Whether there is such a split. This prepares it, as only the rows can tell if any are held out."""
        check_choice("The split", name, SPLITS)
        origin = "train" if name == "val" and self._holds_out else name
        if origin in self.specs and origin not in self._opened:
            self._open(origin)
        return name in self._opened

    def for_stage(self, stage: str | None) -> list[Split]:
        """The splits that one of Lightning's stages needs or, with no stage, all that there are."""
        names = [STAGE_SPLITS[stage]] if stage in STAGE_SPLITS else list(self.specs) or ["train"]
        needed = {name: self[name] for name in names}
        if "train" in needed and self.has("val"):
            needed["val"] = self["val"]
        return [needed[name] for name in SPLITS if name in needed]

    def unread_columns(self, split: Split) -> list[str]:
        return [
            name for name in split.account.unread_columns() if column_key(name) != column_key(self._metrics_by or "")
        ]

    def close(self) -> None:
        """Makes each split read its sources again when it is next used, because the files may have changed."""
        self._closed |= {name: dataset.prepared_split for name, dataset in self._opened.items()}
        self._opened = {}

    @property
    def _holds_out(self) -> bool:
        return "val" not in self.specs and bool(self._holdout)

    def _new_dataset(self, name: str) -> TaskDataset:
        return self._dataset_class(self.tokenization.encoder, SimpleNamespace(**self._task_options), name)

    def _open(self, name: str) -> None:
        datasets = {name: self._new_dataset(name)}
        sources = resolve(self.specs[name], name, self._rules, datasets[name].fields)
        splits = [self._converter.load(datasets[name], sources)]
        check_filters(splits[0], self._rules)
        if name == "train" and self._holds_out:
            datasets["val"] = self._new_dataset("val")
            splits = self._converter.hold_out(splits[0], datasets["val"], self._holdout)
            if len(splits) == 1:
                self.log.once("There are too few prompts to hold any out, so there is no validation.")
        elif name == "train" and self._holdout.folds:
            self.log.once("No fold is held out, because val_data is given.")
        if name == "train":
            splits[0] = self._converter.with_other_examples(splits[0], datasets[name])
        for split in splits:
            summary, advice = split.account.summary(len(split)), split.account.advice()
            if not len(split.rows if split.name == "predict" else split):
                names = ", ".join(source.name for source in split.sources[:3])
                problem = f"No example is left in {names or f'{name}_data'} ({summary})."
                raise PacklightError(" ".join([problem, *advice]))
            for line in (summary, *advice):
                self.log.once(line)
            self._keep_added_columns(split)
            if self._metrics_by and split.name in ("val", "test"):
                split.subsets = subsets_of(split, self._metrics_by)
            _check_declared_values(datasets[split.name], split)
            datasets[split.name].prepared_split = split
        self._name_unread_columns(splits)
        self._opened |= {split.name: datasets[split.name] for split in splits}

    def _name_unread_columns(self, splits: list[Split]) -> None:
        names = sorted({name for split in splits for name in self.unread_columns(split)} - self._named_as_unread)
        self._named_as_unread.update(names)
        if names:
            more = len(names) - _NAMES_LISTED
            listed = ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")
            self.log.once(f"These columns hold values but are not read: {listed}. To use one, see --data.columns.")

    def _keep_added_columns(self, split: Split) -> None:
        """Carries what `add_reference` added over to a split that was read again, if its examples are the same."""
        before = self._closed.pop(split.name, None)
        if before is None or not before.added.by_program:
            return
        if before.digest == split.digest:
            split.added.by_program = before.added.by_program
        else:
            warnings.warn(
                f"The {split.name} data has changed, so its reference log-probs are gone. Call add_reference again.",
                stacklevel=1,
            )


def _check_declared_values(dataset: TaskDataset, split: Split) -> None:
    """A misspelt name would leave the real value out of step with its batch, and nothing else would show it."""
    for name, column in columns_of(dataset).items() if split.name != "predict" else ():
        if name not in split.example(0).values:
            short = "token_values" if column.unit == "target" else "sequence_values"
            attribute = "value_columns" if name in dataset.value_columns else short
            raise PacklightError(
                f"{attribute} names '{name}', but the examples have no such value. They have: "
                f"{', '.join(split.example(0).values) or 'none'}. Correct the name, or give NaN where it is missing."
            )


def check_filters(split: Split, common: Rules) -> None:
    """Explains a `where` that has left nothing of a source. One for all sources may, if the source has the columns."""
    is_filtered = split.account.is_dropped_as(FILTERED)
    if not is_filtered.any():
        return
    specs = np.array([source.spec for source in split.sources])[split.row_sources]
    for spec in np.setdiff1d(specs, specs[~is_filtered]):
        positions = np.flatnonzero(specs == spec)
        source = split.sources[split.row_sources[positions[0]]]
        rows = [
            split.source_row(split.stored_row(at).number) for at in positions[:: -(-len(positions) // _ROWS_LOOKED_AT)]
        ]
        for column in source.rules.where:
            if not any(row.has_column(column) for row in rows):
                raise PacklightError(
                    f"where names the column {brief(column)}, which {source.name} does not have. Its columns are: "
                    f"{rows[0].column_names()}. Name one of those, or give --data.where null."
                )
        if is_filtered.all() or source.rules.where != common.where:
            raise PacklightError(f"No row of {source.name} matches where {dict(source.rules.where)}. {_holdings(rows)}")


def _holdings(rows: list[Row]) -> str:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column in row.rules.where:
            with suppress(BadRow):
                found[column][brief(row.peek_cell(column, named=True))] += 1
    sentences = []
    for column, counts in found.items():
        listed = ", ".join(value for value, _ in counts.most_common(_VALUES_LISTED))
        sentences.append(f"'{column}' holds {listed}{' and others' * (len(counts) > _VALUES_LISTED)}.")
    return " ".join(sentences)
