"""The DataModule that every task extends. It owns the options, the tokenizer, the splits and their loaders."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import AttributeDict
from torch.utils.data import DataLoader

from datamodules.batching.collator import Collator
from datamodules.batching.loaders import Loaders
from datamodules.batching.model_needs import Needs
from datamodules.batching.sampler import Loader, LoopSettings, restore_floats
from datamodules.core.example import Example
from datamodules.core.option_fields import plain, takes
from datamodules.core.ranks import gathered, global_seed, together
from datamodules.options import SOURCE_OPTIONS, VERBATIM, DataOptions
from datamodules.preparing.splits import STAGE_SPLITS, Splits, rules_for, sample_specs
from datamodules.report.inspect_summary import summarize
from datamodules.resume import lightning_internals
from datamodules.resume.checkpoint_reading import NO_RUN
from datamodules.resume.init_args import GIVEN, Arguments, RecordsArguments
from datamodules.resume.migrations import OF_DATA
from datamodules.resume.python_api_options import resolve_for
from datamodules.resume.resumption import Resumption, check_trainer, identity_of
from datamodules.resume.run_record import RunRecord
from datamodules.resume.stored_splits import may_have_changed_by_release
from datamodules.resume.training_history import EarlierRuns
from datamodules.sources.source import portable
from datamodules.store.task_dataset import TaskDataset
from datamodules.text.model_files import ModelFiles
from datamodules.text.tokenizer_setup import Tokenization
from packlight.batches import Batch
from packlight.errors import PacklightError, check_at_least
from packlight.rank_logging import Log


class BaseDM(RecordsArguments, lightning_internals.LoadsWithRecord, LightningDataModule):
    """Reads, tokenizes, caches and batches a task's rows. A subclass names its dataset class, collator and layouts."""

    dataset_class: ClassVar[type[TaskDataset]]
    """The class that turns the task's rows into examples."""
    collator_class: ClassVar[type[Collator]] = Collator
    """The class that turns examples into a batch. Use a `TokenCollator` if a language model predicts the targets."""
    layouts: ClassVar[tuple[str, ...]] = ("shared", "packed", "bucketed")
    """The layouts to try, in order. Under `packing=auto`, a `BaseTask` takes the first that its model runs exactly."""
    models: ClassVar[tuple[str, ...]] = ()
    """The LightningModules that can train on this data, by name or import path. The first is the default."""
    bundled_sample: ClassVar[str] = ""
    """The data to use when none is given: the common path of a `.train.jsonl` and an `.eval.jsonl` file."""
    non_scoring_options: ClassVar[tuple[str, ...]] = ()
    """The task's options that have no effect on a model's outputs. An export records all its other options."""
    uses_chat_template: ClassVar[bool] = True
    """False if the task formats its text itself. Chat template options are then refused, and exports have none."""
    submission_row: Callable[[int, dict[str, Any] | None], dict[str, Any]] | None = None
    """A method that lets `predict` write CSV. It gets a row's number and its result, and gives the cells by column."""

    hparams: Any

    @takes(DataOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.base_options = options = DataOptions(*args, **kwargs)
        """The options that every DataModule takes, frozen. `hparams` lists them together with the task's."""
        rules_for(options, self.dataset_class)  # This checks the options before any work is done.
        self._arguments = Arguments(self, DataOptions.names("is_not_stored"))
        sources = {name: plain(portable(getattr(options, name))) for name in SOURCE_OPTIONS}
        lightning_internals.set_hparams(self, _Hparams(self._arguments.subclass_options | vars(options) | sources))
        self.notices = Log()
        self.hub_commits: dict[str, str] = {}
        """The commit of each hub model that has been used."""
        self.run_needs: Needs | None = None
        """The needs that the model of the latest run has declared. They are cleared when the next run starts."""
        self.served_splits: set[str] = set()
        """The splits for which a loader has been made since the latest run began."""
        self._default_needs = Needs()
        self._resumption = Resumption()
        self._failure: PacklightError | None = None
        self._sampler_without_trainer: Any = None
        self._has_run = self._is_for_training = False
        self.earlier_runs = EarlierRuns()
        """The earlier runs whose options, tokenization and held-out rows this DataModule reuses."""
        self._earlier_splits: Splits | None = None

    # The public API.

    @property
    def tokenizer(self) -> Any:
        """The `transformers` tokenizer, with any `special_tokens` and ChatML's markers added."""
        return self.tokenization.codec.tokenizer

    def dataset(self, split: str) -> TaskDataset:
        """The examples of `train`, `val`, `test` or `predict`."""
        return self.prepared_splits.dataset(split)

    def has_split(self, split: str) -> bool:
        """Whether there is data for this split, given or held out."""
        return self.prepared_splits.has(split)

    @property
    def validates(self) -> bool:
        """Whether `fit` has rows to validate on. Rows that the weights were trained on do not count."""
        return self.has_split("val") and len((split := self.prepared_splits["val"]).uncounted) < len(split)

    def collator(self, split: str) -> Callable[[list[Example]], Batch]:
        """A picklable `collate_fn` for the items of `dataset(split)`. Its `loss_scale` averages over one batch."""
        collate = self.batch_loaders.collate_fn(split)
        if hasattr(getattr(self.trainer, "lightning_module", None), "trained_run"):
            # A user's custom loader has no subsets, so it can only leave out the rows that must not count.
            collate.left_out = frozenset(self.prepared_splits[split].uncounted.tolist())
        return collate

    def inspect(self, show: int = 0) -> dict[str, Any]:
        """The report that `inspect --json` prints, with the first `show` examples of each split."""
        check_at_least(0, show=show)
        return summarize(type(self).__name__, self.batch_loaders.for_needs(Needs()), show)

    def declare_needs(self, needs: Needs) -> None:
        """Makes all later loaders and collators follow a model's needs.

        A LightningModule calls this in its `setup`, and the needs then hold until the next run begins. Needs that are
        declared outside a run hold for every run whose model declares none.
        """
        if self.trainer is not None and self.trainer.state.status == "running":
            self.run_needs = needs
        else:
            self._default_needs, self.run_needs = needs, None

    def generation_metrics(self, batch: Batch, generations: list[str]) -> dict[str, list[float]]:
        """Scores the replies that a model generated for a batch of prompts, with one number for each example."""
        raise PacklightError(
            f"This split has no targets, so there is no loss, and {type(self).__name__} cannot score generated "
            "replies. Give its examples replies to train on, or override generation_metrics."
        )

    # The DataModule's parts. Each is built on first use, so that mistakes in the options are found first.

    @cached_property
    def tokenization(self) -> Tokenization:
        """The tokenizer and the chat template."""
        if self.earlier_runs.resolved is None:  # Outside a Trainer, only the sources say what the data is for.
            given = self.base_options.given_data
            self._resolve_options("fit" if "train" in given or not given else "test", None)
        self._check_template_is_used()
        files = self.model_files(self.base_options.model_name)
        return Tokenization(self.base_options, files, self.earlier_runs.conventions)

    @cached_property
    def prepared_splits(self) -> Splits:
        """The examples of each split, which are read and cached when they are first asked for."""
        tokenization, specs = self.tokenization, self.base_options.given_data
        if not self.base_options.has_data and self.bundled_sample:
            self.notices.once(f"No data was given, so {type(self).__name__} uses its bundled sample.")
            specs = sample_specs(self.bundled_sample)
        splits = Splits(specs, self.base_options, tokenization, self.dataset_class, self.task_options, self.notices)
        splits.stored_holdout = self.earlier_runs.held_out_rows
        splits.unchecked = self.earlier_runs.unchecked_splits(self.hparams, self._is_for_training)
        splits.checks_exclude = self._arguments.sources["exclude"] == GIVEN
        if self._earlier_splits:
            splits.take_over_from(self._earlier_splits)
        return splits

    @property
    def batch_loaders(self) -> Loaders:
        """The `Loaders` that plan and batch the splits for the model's current needs."""
        if self.base_options.seed is None:
            self._record_seed(global_seed())
        model = type(self.trainer.lightning_module).__name__ if self.trainer else "the model"
        needs, splits = self.run_needs or self._default_needs, self.prepared_splits
        return Loaders(self.base_options, splits, self.collator_class, self.layouts, needs, model)

    @property
    def task_options(self) -> dict[str, Any]:
        """The options that this task adds to those of `BaseDM`. The task's dataset has them as `options`."""
        return {name: value for name, value in self.hparams.items() if name not in DataOptions.names()}

    def model_files(self, name: str) -> ModelFiles:
        """Where a model's files are. `revision` and `trust_remote_code` hold only for this DataModule's model_name."""
        if name != self.base_options.model_name:
            return ModelFiles(name, commits=self.hub_commits)
        return ModelFiles(name, self.base_options.revision, self.base_options.trust_remote_code, self.hub_commits)

    def follow_run(self, record: RunRecord) -> None:
        """Reuses a stored run's held-out rows, conventions and hub commits. A `revision` from the user still wins."""
        commits, name = dict(record.commits), self.base_options.model_name
        if self.base_options.revision not in (None, record.data and record.data.init_args.get("revision")):
            commits.pop(name, None)
        if name in self.hub_commits.keys() & commits.keys() and self.hub_commits[name] != commits[name]:
            self._clear_cached_parts()
        self.hub_commits.update(commits)
        self.earlier_runs.checkpoint = record
        self._adopt_run(record)

    def record_of_rows(self) -> RunRecord:
        """Returns what a checkpoint records about this DataModule's rows and how they were tokenized."""
        splits, run = self.prepared_splits, self.earlier_runs.run
        return RunRecord(
            conventions=self.earlier_runs.conventions,
            has_joined_strings=splits.has_joined_strings,
            held_out=splits.held_out,
            seen_held_out=self.earlier_runs.seen_held_out,
            has_unknown_rows=self.earlier_runs.lacks_training_rows,
            has_released_holdout=run.has_released_holdout,
            trained_on=splits.trained_on,
            trained_conversations=run.trained_conversations,
            old_defaults={name: self.hparams[name] for name in run.followed_options("data")},
        )

    def serve(self, module: Any) -> None:
        """Prepares samples from their text, and not from their ids, if the module says that it `prefers_text`."""
        encoder, prefers_text = self.tokenization.encoder, bool(getattr(module, "prefers_text", False))
        if encoder.prefers_text != prefers_text:
            encoder.prefers_text = prefers_text
            self.prepared_splits.close()

    def open_to_predict(self, module: Any, checkpoint: RunRecord) -> None:
        """Resolves the options as a Trainer's `predict` would, for rows that are then given in memory."""
        if checkpoint is not NO_RUN:
            self.follow_run(checkpoint)
        self._resolve_options("predict", module)
        self.serve(module)

    def planned_steps(self, trainer: Trainer) -> tuple[int, int]:
        """Returns the optimizer steps in an epoch, and how many steps the run has taken before its resume point."""
        self._resumption.keep_plan(trainer)  # Under FSDP, this is asked before the checkpoint is restored.
        batches, limit = (
            len(self._training_loader(LoopSettings(trainer.accumulate_grad_batches))),
            trainer.limit_train_batches,
        )
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        steps, (epoch, step) = -(-batches // trainer.accumulate_grad_batches), self._resumption.start()
        return steps, epoch * steps + step

    # Lightning's hooks, in the order in which it calls them.

    @property
    def trainer(self) -> Trainer | None:
        return self._attached_trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._attached_trainer = trainer
        if isinstance(trainer, Trainer):
            lightning_internals.watch(trainer)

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
        self.earlier_runs.set_seen_rows_apart(self.prepared_splits, stage)
        if self.trainer is not None and stage == self.trainer.state.fn:  # A callback may set up another stage mid-run.
            self.run_needs, self.served_splits = None, set()
        if stage == "fit":
            record = lightning_internals.stored_run(self.trainer) or RunRecord()
            self._resumption = Resumption(record.progress.get(type(self).__qualname__))
            self._record_seed(gathered(self.batch_loaders.options.seed)[0])  # A program may seed each rank differently.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._resumption.restore(self.trainer, type(self).__qualname__)

    def train_dataloader(self) -> DataLoader[Batch]:
        loader = self._training_loader(self._loop_settings("train"))
        sampler: Any = loader.sampler
        if self.trainer is not None:
            check_trainer(self.trainer, len(sampler), self.has_split("val") and not self.validates)
        else:  # A plain loop may ask for a new loader in each epoch, and should still get a new order.
            sampler.set_epoch(0 if self._sampler_without_trainer is None else self._sampler_without_trainer.epoch)
            self._sampler_without_trainer = sampler
        return loader

    def val_dataloader(self) -> DataLoader[Batch] | list[Any]:
        is_optional = self.trainer is None or self.trainer.state.fn == "fit"
        is_missing = not self.has_split("val") or self.prepared_splits["val"].is_left_out
        return [] if is_optional and is_missing else self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("predict")

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        return restore_floats(batch)

    def state_dict(self) -> dict[str, Any]:
        state = self._resumption.state_dict(self.trainer)
        if state and not hasattr(getattr(self.trainer, "lightning_module", None), "trained_run"):
            state |= {name: value for name, value in self.record_of_rows().as_dict().items() if name in OF_DATA}
        return state

    def teardown(self, stage: str) -> None:
        self._has_run = True

    def _open_stage(self, stage: str | None) -> None:
        if self._has_run:
            self.prepared_splits.close()
            self._has_run = False
        if record := lightning_internals.stored_run(self.trainer):
            self.follow_run(record)
        if self.trainer is not None:
            self._is_for_training |= self.trainer.state.fn == "fit"
            module = self.trainer.lightning_module
            if (
                not record
                and getattr(module, "followed_checkpoint", self.earlier_runs.checkpoint)
                is not self.earlier_runs.checkpoint
            ):
                self.earlier_runs.checkpoint = (
                    NO_RUN  # This module has nothing to do with an earlier call's checkpoint.
                )
            if not record and (trained := getattr(module, "trained_run", None)) and stage != "fit":
                self._adopt_run(trained)
            # A custom LightningModule does not say whether it has been trained, so after `fit` we assume that it has.
            is_trained = self._is_for_training and not hasattr(module, "trained_run")
            self._resolve_options("fit" if is_trained else self.trainer.state.fn or "fit", module)
            self.serve(module)
            if self.bundled_sample and not (self.base_options.has_data or self._is_for_training):
                self.earlier_runs.check_sample_fits(STAGE_SPLITS.get(stage or "", "train"))
        self.prepared_splits.for_stage(stage)

    def _adopt_run(self, run: RunRecord) -> None:
        if run is self.earlier_runs.run:
            return
        conventions, self.earlier_runs.run, splits = (
            self.earlier_runs.conventions,
            run,
            vars(self).get("prepared_splits"),
        )
        if self.earlier_runs.conventions != conventions:
            self._clear_cached_parts()
        elif run.has_released_holdout or (splits and run.held_out and run.held_out != splits.held_out):
            self._clear_cached_parts(keeps_tokenization=True)

    def _check_template_is_used(self) -> None:
        """Refuses chat template options if the task uses no template, unless they come from a stored run."""
        for name in () if self.uses_chat_template else ("chat_template", "chat_template_kwargs"):
            if self.hparams[name] not in (None, {}, VERBATIM, *self.earlier_runs.stored_values(name)):
                raise PacklightError(
                    f"{type(self).__name__} lays out its own text, so {name} would change no token. Give "
                    f"--data.{name} null, and put any frame in the rows' text."
                )

    def _resolve_options(self, command: str, module: Any) -> None:
        """Fills in the options that were left unset, from a checkpoint, an export or a prepared folder."""
        conventions = self.earlier_runs.conventions
        self.earlier_runs.resolved = resolved = resolve_for(
            command, self, module, self.earlier_runs.checkpoint, self.trainer
        )
        if export := self.earlier_runs.followed_export:
            self.hub_commits.update(export.commits | self.hub_commits)
            if export.lacks:
                name = resolved.stored.model_name
                self.notices.once(f"{name} is from a release that did not record {export.lacks}. Give any yourself.")
        changed = {k: v for k, v in resolved.changes_for(self, "data").items() if plain(v) != self.hparams[k]}
        if changed:
            base_changes = {name: value for name, value in changed.items() if name in DataOptions.names()}
            self.base_options = replace(self.base_options, **base_changes)
            self.hparams.update(changed)
        if changed or self.earlier_runs.conventions != conventions:
            self._clear_cached_parts()

    def _clear_cached_parts(self, keeps_tokenization: bool = False) -> None:
        self._earlier_splits = vars(self).pop("prepared_splits", self._earlier_splits)
        if not keeps_tokenization:
            vars(self).pop("tokenization", None)

    def _record_seed(self, seed: int | None) -> None:
        """Stores the seed as an option, so that checkpoints record it even if the user left it unset."""
        self.base_options = replace(self.base_options, seed=seed)
        self.hparams.update(seed=seed)

    def _training_loader(self, loop: LoopSettings) -> Loader:
        loaders = self.batch_loaders
        loader = loaders.loader("train", loop, training=True)
        identity = identity_of(loaders, loader.sampler.plan)  # type: ignore[union-attr]
        self._resumption.begin(identity, partial(may_have_changed_by_release, self.earlier_runs.run, loaders.splits))
        self.served_splits.add("train")
        return loader

    def _evaluation_loader(self, split: str) -> Loader:
        loader = self.batch_loaders.loader(split, self._loop_settings(split), training=False)
        self.served_splits.add(split)
        return loader

    def _loop_settings(self, split: str) -> LoopSettings:
        if (trainer := self.trainer) is None:
            return LoopSettings()
        casts_floats = trainer.precision not in ("32-true", "bf16-mixed", "16-mixed")
        loop = LoopSettings(casts_floats=casts_floats, pin_memory=trainer.strategy.root_device.type == "cuda")
        if split != "train":
            limit = {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches}.get(split, 1.0)
            return replace(loop, is_sampled=isinstance(limit, int) or limit < 1)
        accumulation, start = trainer.accumulate_grad_batches, self._resumption.start
        return replace(loop, accumulation=accumulation, start=start, limit=lambda: trainer.num_training_batches)


class _Hparams(AttributeDict):
    """The `hparams` of a DataModule. Changing an option of `DataOptions` would have no effect, so it is refused."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and name in DataOptions.names():
            raise PacklightError(
                f"{name} is fixed once the DataModule exists. Give it to the constructor. The tokenizer and the splits "
                "depend on the first value, so another value needs a new DataModule."
            )
        super().__setitem__(name, value)
