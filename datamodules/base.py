"""The DataModule that every task extends. It takes the options, and connects its pipeline to Lightning."""

from collections.abc import Callable
from inspect import signature
from typing import Any, ClassVar, Literal

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from datamodules.batching.collator import Batch, Collator
from datamodules.batching.layouts import LAYOUTS
from datamodules.batching.loaders import Pipeline
from datamodules.batching.needs import Needs
from datamodules.batching.sampler import Loop, Position, restore_floats
from datamodules.core.arguments import RecordsArguments, accepted_arguments, is_own_argument, record_options
from datamodules.core.errors import PacklightError, check_at_least, check_choice
from datamodules.core.example import Example
from datamodules.core.ranks import gathered, together
from datamodules.report.summary import summarize
from datamodules.resume.checks import check_trainer
from datamodules.resume.resumption import (
    Resumption,
    corrections_in,
    identity_of,
    keep_stored_commits,
    keep_stored_order,
)
from datamodules.sources.rules import Rules
from datamodules.store.dataset import TaskDataset
from datamodules.text.template import template_text

_LATER_OPTIONS = {
    **dict.fromkeys(("where", "relabel", "defaults", "special_tokens", "revision", "metrics_by", "folds", "fold")),
    "trust_remote_code": False,
    "answer_format": "number",
}
"""Options that were added to released classes, with their defaults."""


class BaseDM(RecordsArguments, LightningDataModule):
    """Reads, tokenizes, caches, plans and batches. A task names its dataset class, collator and layouts."""

    dataset_class: ClassVar[type[TaskDataset]]
    collator_class: ClassVar[type[Collator]] = Collator
    layouts: ClassVar[tuple[str, ...]] = ("shared", "packed", "bucketed")
    """The packing strategy: under `auto`, a `BaseTask` takes the first of these that its model runs exactly."""
    models: ClassVar[tuple[str, ...]] = ()
    """The LightningModules that can train on this data, by name or import path. The first is the default."""
    bundled_sample: ClassVar[str] = ""
    """The data to use when none is given: the path of two files, less their `.train.jsonl` and `.eval.jsonl`."""
    non_scoring_options: ClassVar[tuple[str, ...]] = ()
    """The task's options that have no effect on a model's outputs. An export warns if any other one is changed."""
    submission_row: Callable[[int, dict[str, Any] | None], dict[str, Any]] | None = None
    """A method that lets `predict` write CSV. It gets a row's number and its result, and gives the cells by column."""

    hparams: Any

    def __init__(
        self,
        model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        train_data: Any = None,
        val_data: Any = None,
        test_data: Any = None,
        predict_data: Any = None,
        *,
        val_fraction: float = 0.05,
        folds: int | None = None,
        fold: int | None = None,
        metrics_by: str | None = None,
        columns: dict[str, str | None] | None = None,
        where: dict[str, Any] | None = None,
        relabel: dict[str, Any] | None = None,
        defaults: dict[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        special_tokens: list[str] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        max_length: int | None = None,
        overlong: Literal["truncate", "split", "drop", "error"] = "truncate",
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
            train_data: A file, glob, folder, hub data set, `{path, config, split, revision, sheet, weight}` with any
                of columns, where, relabel and defaults, or a list of these; with no data at all, the bundled sample.
            val_data: Data to validate on, in the same forms.
            test_data: Data to test on, in the same forms.
            predict_data: Data to predict on, in the same forms; it needs no labels.
            val_fraction: The share of train_data that is held out, by prompt, when there is no val_data.
            folds: Divide train_data by prompt into this many parts, and hold one out in place of val_fraction.
            fold: Which of the folds is held out, counted from 0; by default the first.
            metrics_by: A column, or `source`; evaluation also gives each metric for each of its values.
            columns: The column that holds each field, such as `{prompt: question}`; dots reach into nested values,
                and null ignores a column.
            where: Keep only matching rows, such as `{subset: [Natural, Manual], rating: {min: 4}}`.
            relabel: Translate a field's cells, such as `{winner: {1: model_a, 2: model_b}}`.
            defaults: A field's value where a row has none, such as `{system: Be brief.}`.
            chat_template: In place of the tokenizer's: Jinja as a file or text, `chatml`, or `none` for verbatim text.
            chat_template_kwargs: Variables for the template, such as `{enable_thinking: false}`.
            special_tokens: Tokens to add to the tokenizer; the model gets rows for them, which LoRA trains too.
            revision: The branch, tag or commit of model_name on the hub.
            trust_remote_code: Run the Python code that model_name comes with.
            max_length: The most tokens in one sequence; by default 2048, or the model's limit if that is lower.
            overlong: What happens to a row that does not fit max_length; `split` trains every reply of a conversation.
            bad_rows: Whether a malformed row stops the run, or is skipped and counted.
            batch_size: Examples in each batch on each device, on average; a pair is one example.
            max_tokens: A token budget for each batch, in place of batch_size.
            packing: The layout of batches; `auto` takes the best one that the model is proven to run exactly.
            group_prompts: Train on rows that begin alike in the same step, which shares more and shuffles less.
            padding_side: The side on which the padded layouts pad.
            pad_to_multiple_of: Pad each batch's width to a multiple of this.
            pad_to_max_length: Pad sequences to max_length, and flat batches to max_tokens or multiples of max_length.
            seed: Decides the order of examples; by default the one given to `seed_everything`, or 0.
            num_workers: Loader processes for each device.
            cache_dir: Where prepared data is kept; by default `~/.cache/packlight`.
        """
        super().__init__()
        self.hparams.update(record_options(self, yielding=_LATER_OPTIONS))
        # A checkpoint holds the template's text, so that it does not depend on a file.
        self.hparams["chat_template"] = template_text(self.hparams["chat_template"])
        _check_options(self.hparams)
        rules = {"where": where, "relabel": relabel, "defaults": defaults}
        Rules().updated({"columns": columns, **rules}, self.dataset_class.fields)
        # A subclass may be older than one of these options, and have its own of that name, which it does not pass on.
        later: dict[str, Any] = {
            **rules,
            "special_tokens": special_tokens,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
        }
        later |= {"metrics_by": metrics_by, "folds": folds, "fold": fold}
        check_at_least(2, folds=folds)
        if fold is not None and fold not in range(folds or 0):
            raise PacklightError(f"fold is {fold}; it counts from 0, and must be less than folds, which is {folds}.")
        unset = (name for name, value in later.items() if value is _LATER_OPTIONS[name])
        theirs = {name for name in unset if is_own_argument(type(self), BaseDM, name)}
        if isinstance(special_tokens, str) or not all(isinstance(t, str) and t.strip() for t in special_tokens or ()):
            raise PacklightError(f"special_tokens is {special_tokens!r}; it must be a list like ['<|end|>'].")
        specs = {"train": train_data, "val": val_data, "test": test_data, "predict": predict_data}
        given = {name: spec for name, spec in specs.items() if spec is not None}
        self._data_pipeline = Pipeline(self, given, base_options=signature(BaseDM.__init__).parameters.keys() - theirs)
        self._failure: PacklightError | None = None
        self._resumption = Resumption()
        self._plain_sampler: Any = None
        self._has_run = False

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Any:
        """Lightning's method, except that remote code is trusted only if this call says so."""
        if not is_own_argument(cls, BaseDM, "trust_remote_code") and "trust_remote_code" in accepted_arguments(cls):
            kwargs.setdefault("trust_remote_code", False)
        return super().load_from_checkpoint(*args, **kwargs)

    @property
    def tokenizer(self) -> Any:
        """The `transformers` tokenizer, with any `special_tokens` and ChatML's markers added."""
        return self._data_pipeline.tokenization.codec.tokenizer

    def dataset(self, split: str) -> TaskDataset:
        """The examples of `train`, `val`, `test` or `predict`."""
        return self._data_pipeline.catalog.dataset(split)

    def has_split(self, split: str) -> bool:
        """Whether there is data for this split, given or held out."""
        return self._data_pipeline.catalog.has(split)

    def collator(self, split: str) -> Callable[[list[Example]], Batch]:
        """A picklable `collate_fn` for the items of `dataset(split)`. Its `loss_scale` gives the batch's own mean."""
        return self._data_pipeline.collate_fn(split, self._data_pipeline.needs)

    def inspect(self, show: int = 0) -> dict[str, Any]:
        """The report that `inspect --json` prints, with the first `show` examples of each split."""
        check_at_least(0, show=show)
        return summarize(self._data_pipeline, show)

    def declare_needs(self, needs: Needs) -> None:
        """Makes all later loaders and collators follow a model's needs.

        A LightningModule calls this in its `setup`, and the needs then hold until the next run begins. Needs that are
        declared outside a run hold for every run whose model declares none.
        """
        if self.trainer is not None and self.trainer.state.status == "running":
            self._data_pipeline.run_needs = needs
        else:
            self._data_pipeline.program_needs, self._data_pipeline.run_needs = needs, None

    def generation_metrics(self, batch: Batch, generations: list[str]) -> dict[str, list[float]]:
        """Scores the replies that a model generated for a batch of prompts, with one number for each example."""
        raise PacklightError(
            f"This split has no targets, so there is no loss, and {type(self).__name__} cannot score generated "
            "replies. Give its examples replies to train on, or override generation_metrics."
        )

    def prepare_data(self) -> None:
        # Lightning calls this on one rank of each node. An error is kept for `setup`, where all ranks can raise it.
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
        if self.trainer is not None and stage == self.trainer.state.fn:  # A callback may set up another stage mid-run.
            self._data_pipeline.run_needs, self._data_pipeline.served = None, set()
        if stage == "fit":
            self._resumption = Resumption()
            self.hparams.seed = gathered(self._data_pipeline.seed)[0]  # A program may seed each rank differently.
            if self.trainer is not None:
                keep_stored_order(self._data_pipeline, self.trainer)

    def teardown(self, stage: str) -> None:
        self._has_run = True

    def train_dataloader(self) -> DataLoader[Batch]:
        loader, pipeline = self._loader("train"), self._data_pipeline
        may_generate = pipeline.run_needs.predicts_tokens if pipeline.run_needs else self.collator_class.predicts_tokens
        if may_generate and (problem := pipeline.tokenization.stop_problem):
            rank_zero_warn(problem)
        sampler: Any = loader.sampler
        self._resumption.begin(identity_of(self._data_pipeline, sampler.plan), corrections_in(self._data_pipeline))
        if self.trainer is not None:
            check_trainer(self.trainer, len(sampler))
        else:  # A plain loop may ask for a new loader in each epoch, and should still get a new order.
            sampler.set_epoch(0 if self._plain_sampler is None else self._plain_sampler.epoch)
            self._plain_sampler = sampler
        return loader

    def val_dataloader(self) -> DataLoader[Batch] | list[Any]:
        is_optional = self.trainer is None or self.trainer.state.fn == "fit"
        return [] if is_optional and not self._data_pipeline.catalog.has("val") else self._loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._loader("predict")

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        return restore_floats(batch)

    def state_dict(self) -> dict[str, Any]:
        return self._resumption.state_dict(self.trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._resumption.load_state_dict(self.trainer, state_dict)

    def _open_stage(self, stage: str | None) -> None:
        if self._has_run:
            self._data_pipeline.catalog.close()
            self._has_run = False
        if self.trainer is not None:
            keep_stored_commits(self._data_pipeline, self.trainer)
        self._data_pipeline.catalog.for_stage(stage)

    def _loader(self, split: str) -> DataLoader[Batch]:
        trainer, training, loop = self.trainer, split == "train", Loop()
        if trainer is not None:
            loop = Loop(
                accumulation=trainer.accumulate_grad_batches if training else 1,
                start=self._resumption.start if training else Position,
                limit=(lambda: trainer.num_training_batches) if training else None,
                casts_floats=trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"),
                pin_memory=trainer.strategy.root_device.type == "cuda",
            )
        return self._data_pipeline.loader(split, self._data_pipeline.needs, loop, training)


def pipeline_of(data: BaseDM) -> Pipeline:
    """A DataModule's working parts, for the reference pass, export and the commands. This is not public."""
    if not isinstance(data, BaseDM):
        raise PacklightError(f"A Packlight DataModule is needed here, and this is a {type(data).__name__}.")
    return data._data_pipeline


def _check_options(options: Any) -> None:
    check_choice("overlong", options.overlong, ("truncate", "split", "drop", "error"))
    check_choice("bad_rows", options.bad_rows, ("error", "skip"))
    check_choice("packing", options.packing, ("auto", *LAYOUTS))
    check_choice("padding_side", options.padding_side, ("right", "left"))
    check_at_least(0, seed=options.seed, num_workers=options.num_workers, val_fraction=options.val_fraction)
    check_at_least(1, **{name: options[name] for name in ("batch_size", "max_tokens", "pad_to_multiple_of")})
    check_at_least(2, max_length=options.max_length)
    if options.val_fraction >= 1:
        raise PacklightError(f"val_fraction is {options.val_fraction}; it is a share, so it must be below 1.")
