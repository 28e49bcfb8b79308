"""The DataModule that every task extends: options in, loaders out."""

import inspect
import logging
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from datamodules.arguments import Arguments
from datamodules.batching.collator import Batch, Collator
from datamodules.batching.layouts import FLAT_LAYOUTS
from datamodules.batching.loader import Batches, PlanSampler, make_loader, restore_floats
from datamodules.batching.plan import Plan
from datamodules.batching.planning import Batching
from datamodules.catalog import Catalog, sample_specs
from datamodules.dataset import TaskDataset
from datamodules.digests import digest_of
from datamodules.distributed import gathered, global_seed, rank_and_count, together
from datamodules.errors import PacklightError, check_at_least
from datamodules.options import check_options, check_trainer, text_and_preparer
from datamodules.preparer import Preparer
from datamodules.resume import Resumption
from datamodules.split import Split
from datamodules.text.encoder import TextEncoder
from datamodules.text.template import template_text

log = logging.getLogger("lightning.pytorch.packlight")


class BaseDM(LightningDataModule):
    """Reads, tokenizes, caches, plans and batches. A task names its dataset class, collator and layouts."""

    dataset_class: ClassVar[type[TaskDataset]]
    collator_class: ClassVar[type[Collator]] = Collator
    layouts: ClassVar[tuple[str, ...]] = ("shared", "packed", "bucketed")
    """The packing strategy: `auto` takes the first of these that the model is proven to run exactly."""
    models: ClassVar[tuple[str, ...]] = ()
    """The LightningModules that can train on this data, by name or import path. The first is the default."""

    _sample: ClassVar[str] = ""
    _generation_splits: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        train_data: Any = None,
        val_data: Any = None,
        test_data: Any = None,
        predict_data: Any = None,
        *,
        val_fraction: float = 0.05,
        columns: dict[str, str] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        overlong: Literal["truncate", "drop", "error"] = "truncate",
        bad_rows: Literal["error", "skip"] = "error",
        batch_size: int = 8,
        max_tokens: int | None = None,
        packing: Literal["auto", "padded", "bucketed", "packed", "shared"] = "auto",
        group_prompts: bool = False,
        padding_side: Literal["right", "left"] = "right",
        pad_to_multiple_of: int | None = None,
        pad_to_max_length: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        cache_dir: str | None = None,
    ) -> None:
        """
        Args:
            model_name: Hub id or folder of the tokenizer, and of the model unless that names its own.
            train_data: A file, glob, folder, hub data set, `{path, config, split, revision, weight, columns}`, or a
                list of these; with no data given at all, the bundled sample is used.
            val_data: Data to validate on, in the same forms.
            test_data: Data to test on, in the same forms.
            predict_data: Data to predict on, in the same forms; it needs no labels.
            val_fraction: The share of train_data that is held out, by prompt, when there is no val_data.
            columns: The column that holds each field, such as `{prompt: question}`; dots reach into nested values.
            chat_template: Jinja, as a file or text, in place of the tokenizer's, or `none` to take strings verbatim.
            chat_template_kwargs: Variables for the template, such as `{enable_thinking: false}`.
            max_length: The most tokens in one sequence; by default 2048, or the model's limit if that is lower.
            overlong: What happens to a row that does not fit max_length.
            bad_rows: Whether a malformed row stops the run, or is skipped and counted.
            batch_size: Examples in each batch on each device, on average; a pair is one example.
            max_tokens: A token budget for each batch, in place of batch_size.
            packing: The layout of batches; `auto` takes the best one that the model is proven to run exactly.
            group_prompts: Train on rows that begin alike in the same step, which shares more and shuffles less.
            padding_side: The side on which padded rows are padded.
            pad_to_multiple_of: Pad each batch's width to a multiple of this.
            pad_to_max_length: Pad rows to max_length, and a packed row to max_tokens (or multiples of max_length).
            seed: Decides the order of examples; by default the one given to `seed_everything`, or 0.
            num_workers: Loader processes for each device.
            cache_dir: Where prepared data is kept; by default `~/.cache/packlight`.
        """
        super().__init__()
        self._arguments = Arguments(self)
        self.hparams.update(self._arguments.options)
        self._options: Any = self.hparams
        self._options["chat_template"] = template_text(self._options["chat_template"])  # Checkpoints hold the text.
        check_options(self._options, self.dataset_class.fields)
        given = {"train": train_data, "val": val_data, "test": test_data, "predict": predict_data}
        self._given = {name: spec for name, spec in given.items() if spec is not None}
        self._failure: PacklightError | None = None
        self._resumption = Resumption()
        self._said: set[str] = set()
        self._plain_sampler: PlanSampler | None = None
        self._has_run = False

    @property
    def tokenizer(self) -> Any:
        """The `transformers` tokenizer, unmodified."""
        return self._text._codec.tokenizer

    def dataset(self, split: str) -> TaskDataset:
        """The examples of `train`, `val`, `test` or `predict`."""
        return self._splits[split].dataset

    def prepare_data(self) -> None:
        # This runs on one rank of each node, with no timeout. A failure waits for `setup`, where all ranks meet.
        try:
            self._open_stage(self.trainer.state.fn if self.trainer else None)
        except PacklightError as error:
            if self.trainer is None:
                raise
            self._failure = error

    def setup(self, stage: str | None = None) -> None:
        failure, self._failure = self._failure, None
        with together():
            if failure:
                raise failure
        with together():
            self._open_stage(stage)
        if stage == "fit":
            self._resumption = Resumption()
            self._options.seed = gathered(self._seed)[0]  # Programs may seed each rank differently.

    def teardown(self, stage: str) -> None:
        self._has_run = True

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer, layout = self.trainer, self._layout(self._splits["train"])
        plan = self._train_plan(layout)
        if trainer is not None:
            check_trainer(trainer, plan.steps * trainer.accumulate_grad_batches)
        self._resumption.begin(self._identity(plan, layout))
        split, _ = self._ready("train")
        sampler = PlanSampler(
            plan,
            split.sizes["weight"],
            *rank_and_count(),
            start=self._resumption.start,
            limit=(lambda: trainer.num_training_batches) if trainer else None,
        )
        if trainer is None:  # A plain loop may ask anew for each epoch.
            sampler.set_epoch(self._plain_sampler.epoch if self._plain_sampler is not None else 0)
            self._plain_sampler = sampler
        return self._loader(split, layout, sampler)

    def val_dataloader(self) -> DataLoader[Batch] | list[Any]:
        if self._splits.get("val") is None and (self.trainer is None or self.trainer.state.fn == "fit"):
            return []
        return self._eval_loader(*self._ready("val"))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._eval_loader(*self._ready("test"))

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._eval_loader(*self._ready("predict"))

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        return restore_floats(batch)

    def state_dict(self) -> dict[str, Any]:
        return self._resumption.state_dict(self.trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._resumption.load_state_dict(self.trainer, state_dict)

    @cached_property
    def _tools(self) -> tuple[TextEncoder, Preparer]:
        return text_and_preparer(self._options)

    @property
    def _text(self) -> TextEncoder:
        return self._tools[0]

    @property
    def _seed(self) -> int:
        if self._options.seed is None:
            self._options.seed = global_seed()
        return self._options.seed

    def _say(self, message: str) -> None:
        if message not in self._said and rank_and_count()[0] == 0:
            log.info(message)
        self._said.add(message)

    @cached_property
    def _splits(self) -> Catalog:
        specs, options = self._given, self._options
        if self._sample and not specs:
            self._say(f"No data was given, so {type(self).__name__} uses its bundled sample.")
            specs = sample_specs(self._sample)
        return Catalog(specs, options.columns or {}, options.val_fraction, self._tools[1], self._new_dataset, self._say)

    def _open_stage(self, stage: str | None) -> None:
        if self._has_run:  # The files may have changed since.
            vars(self).pop("_splits", None)
            self._has_run = False
        self._splits.for_stage(stage)

    def _own_options(self) -> dict[str, Any]:
        """Those that the task adds to the base's."""
        base = inspect.signature(BaseDM).parameters
        return {name: value for name, value in self.hparams.items() if name not in base}

    def _new_dataset(self, split: str) -> TaskDataset:
        return self.dataset_class(self._text, SimpleNamespace(**self._own_options()), split)

    @property
    def _module(self) -> Any:
        """The attached model, if it is one of those that prove layouts and compute values."""
        module = self.trainer.lightning_module if self.trainer else None
        return module if hasattr(module, "_choose_layout") else None

    def _pads_left(self, split: Split) -> bool:
        return self._options.padding_side == "left" or split.name in self._generation_splits

    def _allowed(self, split: Split, packing: str) -> str:
        """Prompts to generate from are always padded."""
        return "bucketed" if split.name in self._generation_splits and packing != "padded" else packing

    def _layout(self, split: Split) -> str:
        packing = self._allowed(split, self._options.packing)
        if self._module is None:
            return "bucketed" if packing == "auto" else packing
        return self._module._choose_layout(self.layouts if packing == "auto" else (packing,), self._pads_left(split))

    def _ready(self, name: str) -> tuple[Split, str]:
        split = self._splits[name]
        layout = self._layout(split)
        if self._module:
            self._module._accept(split, layout)
        return split, layout

    def _batching(self, layout: str) -> Batching:
        options = self._options
        multiple = options.pad_to_multiple_of or 1
        if options.pad_to_max_length:
            multiple = (options.max_tokens if layout in FLAT_LAYOUTS else None) or self._text.max_length
        return Batching(options.batch_size, options.max_tokens, multiple, self._seed, options.group_prompts)

    def _train_plan(self, layout: str) -> Plan:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        check_at_least(1, accumulate_grad_batches=accumulation)
        slots = rank_and_count()[1] * accumulation
        plan = self._batching(layout).plan(self._splits["train"], layout, slots, training=True)
        if plan.max_tokens and (
            above := np.sum(plan.costs * (1 if plan.rows is None else plan.rows) > plan.max_tokens)
        ):
            self._say(f"{above} examples are above max_tokens, and each makes a batch by itself.")
        return plan

    def _identity(self, plan: Plan, layout: str) -> dict[str, Any]:
        split = self._splits["train"]
        in_tokens = f"{plan.slots} batches of {self._options.max_tokens} tokens"
        order = "bucketed" if plan.bucketed else "random" if plan.fixed_order is None else "grouped by prompt"
        return {
            "data": digest_of([split.digest, *(weight for _, weight in plan.mix)]),
            "seed": plan.seed,
            "global_batch": in_tokens if plan.max_tokens else f"{plan.batch_size * plan.slots} examples",
            "order": f"{order} ({layout}, in multiples of {self._batching(layout).multiple})"
            if plan.max_tokens
            else order,
        }

    def _eval_loader(self, split: Split, layout: str) -> DataLoader[Batch]:
        rank, ranks = rank_and_count()
        plan = self._batching(layout).plan(split, layout, ranks, training=False)
        return self._loader(split, layout, PlanSampler(plan, split.sizes["weight"], rank, ranks))

    def _collator(self, split: Split, layout: str) -> Collator:
        pad_id, multiple = self._text._codec.pad_id, self._batching(layout).multiple
        return self.collator_class(split.dataset, layout, pad_id, multiple, self._pads_left(split))

    def _loader(self, split: Split, layout: str, sampler: PlanSampler) -> DataLoader[Batch]:
        trainer = self.trainer
        casts_batches = trainer is not None and trainer.precision not in ("32-true", "bf16-mixed", "16-mixed")
        on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"
        batches = Batches(split, self._collator(split, layout), casts_batches)
        return make_loader(batches, sampler, self._options.num_workers, on_gpu)
