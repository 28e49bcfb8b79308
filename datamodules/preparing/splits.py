"""Decides which data each of a DataModule's splits is made of, and prepares a split when it is first asked for."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from datamodules.core.digests import digest_of
from datamodules.core.example import Example
from datamodules.core.ranks import together
from datamodules.formats.column_names import Spellings, synonyms_among
from datamodules.formats.row_weights import WEIGHT_FIELDS
from datamodules.options import SPLITS, DataOptions
from datamodules.preparing.cache import SplitCache
from datamodules.preparing.cache_parts import Part
from datamodules.preparing.data_checks import (
    check_declared_values,
    check_dropped,
    check_filters,
    check_reading,
    weighting,
)
from datamodules.preparing.multi_node import cores_of_this_rank, prepare_together
from datamodules.preparing.prepared_folder import PreparedFolder, fixed_options
from datamodules.preparing.worker_pool import available_cores
from datamodules.sources.cell_values import column_key
from datamodules.sources.column_options import Rules
from datamodules.sources.source import Source, resolve, source_of_rows
from datamodules.splitting.duplicates import without_duplicates
from datamodules.splitting.holdout import Holdout, Ints, Mask, check_holdout_column
from datamodules.splitting.metric_subsets import subsets_of
from datamodules.splitting.overlap import remembered, seen_rows, without_overlap
from datamodules.splitting.row_hashes import keys_of
from datamodules.store.split import HeldOut, RowKeys, Split
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset
from datamodules.text.text_encoder import JOINED_STRINGS
from datamodules.text.tokenizer_setup import Tokenization
from packlight.errors import PacklightError, check_choice
from packlight.rank_logging import Log

_NAMES_LISTED = 40
STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def sample_specs(sample: str) -> dict[str, Any]:
    """The files of a bundled sample, by split."""
    folder = files("datamodules.samples")
    return {name: folder / f"{sample}.{'train' if name == 'train' else 'eval'}.jsonl" for name in SPLITS}


def fields_of(dataset_class: type[TaskDataset]) -> tuple[str, ...]:
    """The names that `columns` and the like may have as keys. A task that lists none takes any."""
    return (*dataset_class.fields, *WEIGHT_FIELDS) if dataset_class.fields else ()


def rules_for(options: DataOptions, dataset_class: type[TaskDataset], reads_recorded_outputs: bool = True) -> Rules:
    fields, unread = fields_of(dataset_class), list[str]()
    if not reads_recorded_outputs:
        recorded = {
            *Spellings.UNFINISHED,
            *Spellings.TEACHER,
            *(Spellings.SAMPLED if "completion_ids" in fields else ()),
        }
        if issubclass(dataset_class, MultiRowDataset):
            recorded.remove("unfinished")  # Groups have always read that.
        unread = [field for field in fields if field in recorded]
    return Rules(dict.fromkeys(unread), synonyms=synonyms_among(fields)).updated(vars(options), fields)


class Splits:
    """A DataModule's train, val, test and predict splits, each of which is prepared on first use."""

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
        self.specs, self.options, self.tokenization, self.log = specs, options, tokenization, log
        self.stored_holdout: Callable[[Splits, Split, Holdout, str], Mask | None] | None = None
        """Gives the rows that a stored run held out, from the training split, the holdout rule and their key."""
        self.unchecked: frozenset[str] = frozenset()
        """The splits that a run of an earlier release began with, and that today's checks must not refuse."""
        self.checks_exclude = False
        """Whether the user has given `exclude` beside a prepared folder, which must then have used the same files."""
        self.held_out: HeldOut | None = None
        """The rows that are held out, once the training split has been prepared."""
        self._dataset_class, self._task_options, self._metrics_by = dataset_class, task_options, options.metrics_by
        self._rules = rules_for(options, dataset_class, tokenization.conventions.reads_recorded_outputs)
        self._rules = replace(self._rules, images="read" if tokenization.images else "refuse")
        self._holdout = Holdout(options.val_fraction, options.folds, options.fold or 0, options.holdout_by)
        self._train_before_mismatching: Split | None = None
        self._trained_on: bytes | None = None
        self._split_cache = SplitCache(tokenization, options)
        self._folder = None if options.prepared is None else PreparedFolder(options.prepared)
        self._parts: dict[str, list[Part]] = {}
        """The parts of each split that the ranks have prepared together."""
        self._opened: dict[str, TaskDataset] = {}
        self._closed: dict[str, Split] = {}
        self._logged_unread_columns: set[str] = set()

    def __getitem__(self, name: str) -> Split:
        return self.dataset(name).prepared_split

    def dataset(self, name: str) -> TaskDataset:
        if not self.has(name):
            raise PacklightError(f"There is no {name} data. Give some with --data.{name}_data FILE.")
        return self._opened[name]

    def has(self, name: str) -> bool:
        """Whether a split exists. Asking prepares the split, as only the rows can tell if any are held out."""
        check_choice("The split", name, SPLITS)
        origin = "train" if name == "val" and self._holds_out else name
        if origin not in self._opened and (origin in self.specs or origin in self._names_in_folder()):
            self._open(origin)
        return name in self._opened

    def for_stage(self, stage: str | None) -> list[Split]:
        """The splits that one of Lightning's stages needs or, with no stage, all that there are."""
        names = [STAGE_SPLITS[stage]] if stage in STAGE_SPLITS else [*self.specs, *self._names_in_folder()] or ["train"]
        needed = {name: self[name] for name in names}
        if "train" in needed and self.has("val"):
            needed["val"] = self["val"]
        return [needed[name] for name in SPLITS if name in needed]

    def in_memory(self, rows: Any, apart: dict[str, Any] | None = None) -> TaskDataset:
        """Makes these rows the `predict` split, and writes nothing. A bad row is skipped, and noted in the report.

        `Scorer` passes `apart` to score each row by itself: rows are then not grouped, `columns`, `where` and `relabel`
        do not apply, and the entries of `apart` replace the task's options.
        """
        options, rules = replace(self.options, bad_rows="skip"), self._rules
        if apart is not None:
            overlong = "drop" if options.overlong == "error" else options.overlong
            options = replace(options, columns=None, where=None, relabel=None, overlong=overlong)
            rules = replace(rules_for(options, self._dataset_class), images=rules.images, takes_strings_as_text=True)
        dataset = self._new_dataset("predict")
        vars(dataset.options).update(apart or {})
        sources = [source_of_rows(rows, rules)]
        dataset.prepared_split = SplitCache(self.tokenization, options, 1).in_memory(dataset, sources, apart is None)
        self._opened["predict"] = dataset
        return dataset

    def seen_examples(self, name: str) -> Ints:
        """The indices of a split's examples that overlap with the rows of the training split."""
        return self[name].examples_of(seen_rows(self[name], self.trained_on, self.options.holdout_by))

    def other_keys(self, split: Split, keys_of: Callable[[Example], list[int]]) -> RowKeys:
        """Keys that a split's store does not have. Making them takes as long as preparing it, so they are cached."""
        return self._split_cache.other_keys(split, self._new_dataset(split.name), keys_of)

    def kept_out_of_training(self) -> list[Split]:
        """The evaluated rows with which no training row may overlap."""
        names = [name for name in ("val", "test") if name in self.specs and self.options.overlap == "drop"]
        return [split for name in names for split in (self._readable_test_rows() if name == "test" else [self[name]])]

    @property
    def before_mismatching(self) -> Split:
        """The training split, before the task's `with_other_example` has paired its examples with each other."""
        return self["train"] if self._train_before_mismatching is None else self._train_before_mismatching

    @property
    def with_images(self) -> list[str]:
        """The names of the prepared splits whose rows have images."""
        return [name for name, dataset in self._opened.items() if dataset.prepared_split.images]

    @property
    def longest(self) -> int:
        """The length of the longest sequence in the splits that have been prepared."""
        return _longest([dataset.prepared_split for dataset in self._opened.values()], 0)

    @property
    def longest_prompt(self) -> int:
        """The length of the longest prompt in the splits to generate from, or the prompt limit if there are none."""
        splits = [dataset.prepared_split for dataset in self._opened.values() if not dataset.prepared_split.has_targets]
        return _longest(splits, self.tokenization.encoder.prompt_limit)

    @property
    def trained_on(self) -> bytes:
        """The keys of the training rows, for a checkpoint. They are empty until the training split is prepared."""
        if self._trained_on is None and self._train_before_mismatching is not None:
            self._trained_on = remembered(self._train_before_mismatching, self.options.holdout_by)
        return self._trained_on or b""

    @property
    def has_joined_strings(self) -> bool:
        """Whether any training row went through no template, although a conversation would have."""
        return (train := self._train_before_mismatching) is not None and train.row_report.has_sign(JOINED_STRINGS)

    def unread_columns(self, split: Split) -> list[str]:
        return [
            name for name in split.row_report.unread_columns() if column_key(name) != column_key(self._metrics_by or "")
        ]

    def close(self) -> None:
        """Makes each split read its sources again when it is next used, because the files may have changed."""
        self._closed |= {name: dataset.prepared_split for name, dataset in self._opened.items()}
        self._opened, self._parts = {}, {}
        if self._folder:
            self._folder.close()

    def take_over_from(self, earlier: "Splits") -> None:
        """Takes the place of splits that were made with other options, and keeps what a program has added to them."""
        earlier.close()
        self._closed = earlier._closed
        if earlier._folder and earlier.options.prepared == self.options.prepared:
            self._folder = earlier._folder  # It refuses files that have changed since they were read.

    def prepare_together(self) -> None:
        """Divides all files among the ranks, which must all call this. Only rank 0 then has the splits at hand."""
        self._split_cache.cores = cores_of_this_rank(self._split_cache.cores)
        for name in self.specs:
            with together():
                sources = self._sources(name)
            self._parts[name] = prepare_together(self._split_cache, self._new_dataset(name), sources, self.log)
        self._split_cache.cores = available_cores()

    def for_folder(self) -> list[Split]:
        """All splits, as a prepared folder keeps them."""
        return [self.before_mismatching if split.name == "train" else split for split in self.for_stage(None)]

    @property
    def _holds_out(self) -> bool:
        return "val" not in self.specs and bool(self._holdout) and self._folder is None

    def _names_in_folder(self) -> list[str]:
        """The splits in the prepared folder. It is first opened here, so a checkpoint can predict without it."""
        return list(self._folder.manifest["splits"]) if self._folder else []

    def _sources(self, name: str) -> list[Source]:
        return resolve(self.specs[name], name, self._rules, fields_of(self._dataset_class))

    def _new_dataset(self, name: str) -> TaskDataset:
        return self._dataset_class(self.tokenization.encoder, SimpleNamespace(**self._task_options), name)

    def _open(self, name: str) -> None:
        datasets = {name: self._new_dataset(name)}
        if name in self.specs or self._folder is None:
            splits = self._from_sources(name, datasets)
        else:
            self._folder.check_unchanged(self._split_cache.cache)
            self._folder.check(self._dataset_class, fixed_options(self.options, self._task_options), self.tokenization)
            if name == "train" and self.checks_exclude and self.options.exclude is not None:
                self._folder.check_exclude(self.options.exclude, self._split_cache.cache)
            stored = self._folder.split(name, self._split_cache.cache, self._rules, self.tokenization)
            splits = [stored.with_keys(lambda split: self.other_keys(split, keys_of))]
            if name == "train" and "val" in self.specs and (splits[0].row_status < 0).any():
                self.log.once("The rows that the folder has held out are not used, as val_data takes their place.")
        if name == "train" and len(splits[0]):
            check_holdout_column(splits[0], self.options.holdout_by)
            train = self._train_before_mismatching = self._without_evaluated_rows(splits[0])
            self._trained_on = None
            splits[0] = self._split_cache.with_other_examples(train, datasets[name])
        for split in splits:
            summary, advice = split.row_report.summary(len(split)), split.row_report.advice()
            if not len(split.rows if split.name == "predict" else split):
                names = ", ".join(source.name for source in split.sources[:3])
                problem = f"No example is left in {names or f'{name}_data'} ({summary})."
                raise PacklightError(" ".join([problem, *advice]))
            for line in filter(None, (summary, weighting(split), *advice)):
                self.log.once(line)
            self._keep_added_columns(split, splits[0])
            if self._metrics_by and split.name in ("val", "test"):
                split.subsets = split.named_subsets = subsets_of(split, self._metrics_by)
            check_declared_values(datasets[split.name], split)
            datasets[split.name].prepared_split = split
            datasets[split.name].check_examples()
        self._log_unread_columns(splits)
        self._opened |= {split.name: datasets[split.name] for split in splits}

    def _from_sources(self, name: str, datasets: dict[str, TaskDataset]) -> list[Split]:
        """The split, and any validation set that is held out of it, whose dataset is then added to `datasets`."""
        cache = self._cache_skipping_bad_rows() if name in self.unchecked else self._split_cache
        parts = self._parts.get(name) or cache.parts(datasets[name], self._sources(name))
        split = cache.load(datasets[name], parts)
        check_filters(split, self._rules)
        if name not in self.unchecked:
            check_reading(split, self.options, self.tokenization.encoder.max_length)
        if self.options.deduplicate and name != "predict":
            split = without_duplicates(split)
        if name == "train" and self._holds_out:
            datasets["val"] = self._new_dataset("val")
            key = digest_of(
                [self._holdout, self.options.deduplicate, *(digest for part in parts for digest in part.digests)]
            )
            held = self.stored_holdout(self, split, self._holdout, key) if self.stored_holdout else None
            splits = cache.hold_out(split, parts, datasets["val"], self._holdout.rows(split) if held is None else held)
            self.held_out = HeldOut.of(key, splits[0])
            if len(splits) == 1:
                self.log.once(
                    "There are too few prompts to hold any out, so there is no validation. Raise val_fraction."
                )
            return splits
        if name == "train" and self._holdout.folds:
            self.log.once("No fold is held out, because val_data is given.")
        return [split]

    def _cache_skipping_bad_rows(self) -> SplitCache:
        return replace(self._split_cache, options=replace(self.options, bad_rows="skip"))

    def _without_evaluated_rows(self, train: Split) -> Split:
        if not (evaluated := self.kept_out_of_training()):
            return train
        rest = without_overlap(train, evaluated, self.options.holdout_by)
        if "train" in self.unchecked:
            return rest if len(rest) else train
        if len(rest):
            check_dropped(rest, self.options, rest.rows)
        return rest

    def _readable_test_rows(self) -> list[Split]:
        """The test set, or only its readable rows if it has errors, so that training need not wait for a fix."""
        try:
            return [self["test"]]
        except PacklightError as error:
            problem = str(error)
        try:
            sources = self._sources("test")
        except PacklightError:
            self.log.once(f"test_data is not compared with the training rows, as it cannot be used yet: {problem}")
            return []
        self.log.once(f"test_data cannot be used yet, but its readable rows are kept out of training: {problem}")
        cache, datasets = self._cache_skipping_bad_rows(), map(self._new_dataset, ("test", "predict"))
        try:
            return [cache.load(dataset, cache.parts(dataset, sources)) for dataset in datasets]
        except PacklightError as error:
            if "train" in self.unchecked:
                return []
            raise PacklightError(
                f"The rows of test_data cannot be kept out of training, as it cannot be read: {error} Fix it, or give "
                "--data.test_data null."
            ) from None

    def _log_unread_columns(self, splits: list[Split]) -> None:
        names = sorted({name for split in splits for name in self.unread_columns(split)} - self._logged_unread_columns)
        self._logged_unread_columns.update(names)
        if names:
            more = len(names) - _NAMES_LISTED
            listed = ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")
            self.log.once(f"These columns hold values but are not read: {listed}. To use one, see --data.columns.")

    def _keep_added_columns(self, split: Split, origin: Split) -> None:
        """Carries what `add_reference` added over to a split that was read again, if its examples are the same.

        They may have been divided anew between `origin` and the split that is held out of it.
        """
        before = self._closed.get(split.name)
        if before is None or not (names := before.added.by_program.keys()):
            return
        is_same_data = self._closed.get(origin.name, before).store_digest == origin.store_digest
        earlier = [closed.added for closed in self._closed.values() if closed.added.by_program.keys() == names]
        if before.digest == split.digest:
            split.added.by_program = before.added.by_program
        elif not (is_same_data and split.added.take_over(earlier)):
            warnings.warn(
                f"The {split.name} data has changed, so its reference log-probs are gone. Call add_reference again.",
                stacklevel=1,
            )


def _longest(splits: list[Split], default: int) -> int:
    return max((int(split.sizes["longest"].max(initial=0)) for split in splits), default=default)
