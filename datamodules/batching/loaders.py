"""The way from a DataModule's options to its loaders. `Pipeline.loader` shows all of it. Nothing here runs a model."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.batching.collator import CollateFn
from datamodules.batching.layouts import FLAT_LAYOUTS
from datamodules.batching.needs import Needs, Selection
from datamodules.batching.plan import BudgetPlan, CountPlan, Plan
from datamodules.batching.pool import mix_of, pool_of, with_shared_costs
from datamodules.batching.sampler import Batches, Loader, Loop, PlanSampler, SubsetSampler, make_loader
from datamodules.core.errors import PacklightError, check_at_least
from datamodules.core.log import Log
from datamodules.core.ranks import global_seed, rank_and_count
from datamodules.sources.rules import RULE_OPTIONS, Rules
from datamodules.store.conversion import Converter
from datamodules.store.dataset import TaskDataset
from datamodules.store.holdout import Holdout
from datamodules.store.splits import Catalog, sample_specs
from datamodules.text.pretrained import Pretrained
from datamodules.text.tokenization import Tokenization


class Pipeline:
    """The working parts of a DataModule.

    They are kept apart from `BaseDM` so that their names cannot clash with those of a user's subclass. Each part is
    made when it is first needed, because a subclass may change its options or classes after calling the constructor.
    """

    def __init__(self, task: Any, given: dict[str, Any], base_options: Collection[str]) -> None:
        """`task` is the DataModule, and `given` holds those of its `*_data` options that are set, by split."""
        self.task, self.given, self._base_options = task, given, frozenset(base_options)
        self.log = Log()
        self.program_needs = Needs()
        """What the user's program has declared outside a Trainer's run. It holds for all later runs."""
        self.run_needs: Needs | None = None
        """What the model of the latest run has declared. The next run starts without it."""
        self.served: set[str] = set()
        """The splits for which a loader has been made since the latest run began."""
        self.shares_costs = True
        """Whether `max_tokens` counts once the tokens that examples share. A resumed run keeps its own answer."""
        self.weighs_files = False
        """Whether a `weight` is rounded for each file of a glob, which only a resumed run of the first release does."""
        self.done: dict[str, NDArray[np.bool_]] = {}
        """For a pass that goes on from an earlier attempt, which examples of the split need no batch."""
        self.commits: dict[str, str] = {}
        """The commit of each hub model that has been used."""

    def loader(self, name: str, needs: Needs, loop: Loop, training: bool) -> Loader:
        """Sources become rows, rows become cached examples, and a plan puts those into this rank's batches."""
        selection = self.selection(name, needs)
        self.served.add(name)
        collate = self.collate_fn(name, needs)
        self._check(selection, collate)
        check_at_least(1, accumulate_grad_batches=loop.accumulation)
        micro_batches = rank_and_count()[1] * loop.accumulation
        if budget := self.options.max_tokens:
            self.log.once(f"Batches are filled up to max_tokens ({budget}), so batch_size is not used.")

        def sampler_of(own: Selection) -> PlanSampler:
            plan = self.plan(own, self.layout(name, needs), micro_batches, training)
            if training and isinstance(plan, BudgetPlan) and plan.oversized:
                self.log.once(f"{plan.oversized} examples are above max_tokens, and each makes a batch by itself.")
            return PlanSampler(plan, own.indices, own.sizes["terms"], loop, partial(self.done.get, name))

        sampler: PlanSampler | SubsetSampler
        if subsets := selection.split.subsets:
            sampler = SubsetSampler({value: sampler_of(selection.within(own)) for value, own in subsets.items()})
        else:
            sampler = sampler_of(selection)
        batches = Batches(selection.split, collate, protect_floats=loop.casts_floats)
        return make_loader(batches, sampler, self.options.num_workers, loop.pin_memory)

    @property
    def options(self) -> Any:
        return self.task.hparams

    def option(self, name: str) -> Any:
        """One of BaseDM's options. It is None if a subclass has its own option of that name."""
        return self.options[name] if name in self._base_options else None

    def pretrained(self, name: str) -> Pretrained:
        """Where a model's files are. `revision` and `trust_remote_code` hold only for the DataModule's model_name."""
        if name != self.options.model_name:
            return Pretrained(name, commits=self.commits)
        return Pretrained(name, self.option("revision"), bool(self.option("trust_remote_code")), self.commits)

    def keep_commits(self, run: dict[str, Any]) -> None:
        """Takes hub models from the commits that a stored run used, unless the user now names another revision."""
        commits, name = dict(run.get("commits", {})), self.options.model_name
        if self.option("revision") not in (None, run.get("data", {}).get("init_args", {}).get("revision")):
            commits.pop(name, None)
        if name in self.commits.keys() & commits.keys() and self.commits[name] != commits[name]:
            for part in ("tokenization", "catalog"):
                vars(self).pop(part, None)
        self.commits.update(commits)

    @property
    def needs(self) -> Needs:
        return self.run_needs or self.program_needs

    @property
    def task_options(self) -> dict[str, Any]:
        """The constructor options that this task adds to BaseDM's."""
        return {name: value for name, value in self.options.items() if name not in self._base_options}

    @property
    def seed(self) -> int:
        """The seed of the order. One that was left unset is settled here, so that checkpoints record it."""
        if self.options.seed is None:
            self.options.seed = global_seed()
        return self.options.seed

    @cached_property
    def tokenization(self) -> Tokenization:
        return Tokenization(self.options, self.pretrained(self.options.model_name), self.option("special_tokens") or ())

    @cached_property
    def catalog(self) -> Catalog:
        specs = self.given
        if not specs and self.task.bundled_sample:
            self.log.once(f"No data was given, so {type(self.task).__name__} uses its bundled sample.")
            specs = sample_specs(self.task.bundled_sample)
        given = {name: self.options[name] for name in RULE_OPTIONS if name in self._base_options}
        rules = Rules().updated(given, self.task.dataset_class.fields)
        holdout = Holdout(self.options.val_fraction, self.option("folds"), self.option("fold") or 0)
        converter = Converter(self.tokenization, self.options)
        return Catalog(specs, holdout, self.option("metrics_by"), rules, converter, self._new_dataset, self.log)

    def holds_prompts(self, name: str) -> bool:
        """Whether a split is for generation, which shows in that it has no token for a language model to predict."""
        return self.task.collator_class.predicts_tokens and not self.catalog.split(name).store.has_targets

    def layout(self, name: str, needs: Needs, packing: str | None = None) -> str:
        """The layout of a split's batches, under the DataModule's `packing` unless another is given."""
        packing = packing or self.options.packing
        layout = needs.layout if packing == "auto" else packing
        return "bucketed" if layout in FLAT_LAYOUTS and self.holds_prompts(name) else layout

    def multiple(self, layout: str) -> int:
        """The width of each batch is padded to a multiple of this."""
        options = self.options
        if options.pad_to_max_length:
            return (options.max_tokens if layout in FLAT_LAYOUTS else None) or self.tokenization.encoder.max_length
        return options.pad_to_multiple_of or 1

    def selection(self, name: str, needs: Needs) -> Selection:
        return Selection(self.catalog.split(name), self.catalog.dataset(name), needs)

    def plan(self, selection: Selection, layout: str, micro_batches: int, training: bool) -> Plan:
        options = self.options
        if selection.needs.repads and layout in FLAT_LAYOUTS:
            layout = "bucketed" if options.packing == "auto" or not training else "padded"
        multiple, budget = self.multiple(layout), options.max_tokens
        pool = pool_of(selection, layout, multiple, self.seed if training else None, options.group_prompts)
        if training:
            pool = replace(pool, mix=mix_of(selection, self.weighs_files))
        if not budget:
            return CountPlan(pool, micro_batches, options.batch_size)
        if layout in FLAT_LAYOUTS:  # The padding at the end of a pack has to fit the budget too.
            budget = budget // multiple * multiple or budget
        if layout == "shared" and self.shares_costs:
            pool = with_shared_costs(pool, selection, budget)
        return BudgetPlan(pool, micro_batches, budget)

    def collate_fn(self, name: str, needs: Needs) -> CollateFn:
        layout, pad_id = self.layout(name, needs), self.tokenization.codec.pad_id
        left = self.options.padding_side == "left" or self.holds_prompts(name)
        collator = self.task.collator_class(self.catalog.dataset(name), layout, pad_id, self.multiple(layout), left)
        return CollateFn(collator, needs, self.holds_prompts(name))

    def _new_dataset(self, name: str) -> TaskDataset:
        return self.task.dataset_class(self.tokenization.encoder, SimpleNamespace(**self.task_options), name)

    def _check(self, selection: Selection, collate: CollateFn) -> None:
        """Says what the data lacks, where the model would fail on a missing key or a wrong shape."""
        split, sizes, needs, trainer = selection.split, selection.sizes, collate.needs, self.task.trainer
        model = type(trainer.lightning_module).__name__ if trainer else "the model"
        if needs.predicts_tokens and not collate.collator.predicts_tokens:
            raise PacklightError(f"The DataModule's collator_class must be a TokenCollator: {model} predicts tokens.")
        if unused := len(split) - len(selection):
            if split.name == "train" and not len(selection):
                raise PacklightError(f"None of the {unused} training examples has a sequence that {model} trains on.")
            self.log.once(f"{split.name}: {unused} examples are left out, as {model} uses none of their sequences.")
        has_keys = len(selection) and (needs.keys or needs.compares)
        batch = collate([split.example(selection.indices[0])]) if has_keys else {}
        sequences = 2 if needs.compares and "ordered_pairs" not in batch else needs.sequences
        if sequences and len(wrong := sizes[sizes["sequences"] != sequences]):
            raise PacklightError(
                f"{split.locate(wrong['row'][0])} gives an example whose number of sequences is "
                f"{wrong['sequences'][0]}, and {model} needs {sequences}."
            )
        if batch and split.name != "predict" and (missing := [key for key in needs.keys if key not in batch]):
            raise PacklightError(f"Batches lack the keys {missing}, which {model} needs. Add them to the values.")
