"""Decides which data each of a DataModule's splits is made of, and prepares a split when it is first asked for."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from datamodules.core.errors import PacklightError, check_choice
from datamodules.core.log import Log
from datamodules.sources.cells import column_key
from datamodules.sources.rules import Rules
from datamodules.sources.source import resolve
from datamodules.store.conversion import Converter
from datamodules.store.dataset import TaskDataset, declared_units
from datamodules.store.filters import check_filters
from datamodules.store.holdout import Holdout
from datamodules.store.split import Split
from datamodules.store.subsets import subsets_of

SPLITS = ("train", "val", "test", "predict")
DATA_OPTIONS = tuple(f"{split}_data" for split in SPLITS)
_NAMES_LISTED = 40
_STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def sample_specs(sample: str) -> dict[str, Any]:
    """The files of a bundled sample, by split."""
    folder = files("datamodules.samples")
    return {name: folder / f"{sample}.{'train' if name == 'train' else 'eval'}.jsonl" for name in SPLITS}


@dataclass
class Catalog:
    specs: dict[str, Any]
    """The `*_data` options that are set, by split."""
    holdout: Holdout
    metrics_by: str | None
    rules: Rules
    converter: Converter
    new_dataset: Callable[[str], TaskDataset]
    log: Log
    _opened: dict[str, TaskDataset] = field(default_factory=dict)
    _closed: dict[str, Split] = field(default_factory=dict)
    _named_as_unread: set[str] = field(default_factory=set)

    def dataset(self, name: str) -> TaskDataset:
        if not self.has(name):
            raise PacklightError(f"There is no {name} data. Give some with --data.{name}_data FILE.")
        return self._opened[name]

    def split(self, name: str) -> Split:
        return self.dataset(name)._prepared

    def has(self, name: str) -> bool:
        """Whether there is such a split. This prepares it, as only the rows can tell if any are held out."""
        check_choice("The split", name, SPLITS)
        origin = "train" if name == "val" and self._holds_out else name
        if origin in self.specs and origin not in self._opened:
            self._open(origin)
        return name in self._opened

    def for_stage(self, stage: str | None) -> list[Split]:
        """The splits that one of Lightning's stages needs or, with no stage, all that there are."""
        names = [_STAGE_SPLITS[stage]] if stage in _STAGE_SPLITS else list(self.specs) or ["train"]
        needed = {name: self.split(name) for name in names}
        if "train" in needed and self.has("val"):
            needed["val"] = self.split("val")
        return [needed[name] for name in SPLITS if name in needed]

    def unread_columns(self, split: Split) -> list[str]:
        return [name for name in split.unread_columns() if column_key(name) != column_key(self.metrics_by or "")]

    def close(self) -> None:
        """Makes each split read its sources again when it is next used, because the files may have changed."""
        self._closed |= {name: dataset._prepared for name, dataset in self._opened.items()}
        self._opened = {}

    @property
    def _holds_out(self) -> bool:
        return "val" not in self.specs and bool(self.holdout)

    def _open(self, name: str) -> None:
        datasets = {name: self.new_dataset(name)}
        sources = resolve(self.specs[name], name, self.rules, datasets[name].fields)
        splits = [self.converter.load(datasets[name], sources)]
        check_filters(splits[0], self.rules)
        if name == "train" and self._holds_out:
            datasets["val"] = self.new_dataset("val")
            splits = self.converter.hold_out(splits[0], datasets["val"], self.holdout)
            if len(splits) == 1:
                self.log.once("There are too few prompts to hold any out, so there is no validation.")
        elif name == "train" and self.holdout.folds:
            self.log.once("No fold is held out, because val_data is given.")
        if name == "train":
            splits[0] = self.converter.with_other_examples(splits[0], datasets[name])
        for split in splits:
            if not len(split.rows if split.name == "predict" else split):
                names = ", ".join(source.name for source in split.sources[:3])
                problem = f"No example is left in {names or f'{name}_data'} ({split.account()})."
                raise PacklightError(" ".join([problem, *split.advice()]))
            for line in (split.account(), *split.advice()):
                self.log.once(line)
            self._keep_added_columns(split)
            if self.metrics_by and split.name in ("val", "test"):
                split.subsets = subsets_of(split, self.metrics_by)
            _check_declared_values(datasets[split.name], split)
            datasets[split.name]._prepared = split
        self._name_unread_columns(splits)
        self._opened |= {split.name: datasets[split.name] for split in splits}

    def _name_unread_columns(self, splits: list[Split]) -> None:
        names = sorted({name for split in splits for name in self.unread_columns(split)} - self._named_as_unread)
        self._named_as_unread.update(names)
        if names:
            listed = ", ".join(names[:_NAMES_LISTED]) + f" and {len(names) - _NAMES_LISTED} more" * (
                len(names) > _NAMES_LISTED
            )
            self.log.once(f"These columns hold values but are not read: {listed}. To use one, see --data.columns.")

    def _keep_added_columns(self, split: Split) -> None:
        """Carries what `add_reference` added over to a split that was read again, if its examples are the same."""
        before = self._closed.pop(split.name, None)
        if before is None or not before.added:
            return
        if before.digest == split.digest:
            split.added = before.added
        else:
            warnings.warn(
                f"The {split.name} data has changed, so its reference log-probs are gone. Call add_reference again.",
                stacklevel=1,
            )


def _check_declared_values(dataset: TaskDataset, split: Split) -> None:
    """A misspelt name would leave the real value out of step with its batch, and nothing else would show it."""
    for name, unit in declared_units(dataset).items() if split.name != "predict" else ():
        if name not in split.example(0).values:
            attribute = "token_values" if unit == "target" else "sequence_values"
            warnings.warn(f"{attribute} names {[name]}, but the examples have no such values.", stacklevel=1)
