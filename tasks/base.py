"""The LightningModule that every model extends. A model adds only its loss and its predictions."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from datamodules import BaseDM, Batch, Needs, PacklightError
from datamodules.core.option_fields import takes
from datamodules.resume import lightning_internals
from datamodules.resume.checkpoint_reading import NO_RUN
from datamodules.resume.init_args import Arguments, RecordsArguments
from datamodules.resume.migrations import KEY
from datamodules.resume.option_resolver import GRADIENT_CLIP, OF_WEIGHTS, part_of
from datamodules.resume.python_api_options import resolve_for
from datamodules.resume.resumption import cannot_resume
from datamodules.resume.run_record import RunRecord, with_training_rows
from datamodules.splitting.metric_subsets import SEEN
from packlight.attribute_patches import replaced
from packlight.backbone import Backbone
from packlight.batch_helpers import before_padding_token, to_device
from packlight.model_view import ModelView
from tasks.backbone.layout_choice import layout_for_run
from tasks.backbone.sampling import Sampling, replies_to
from tasks.checkpoints.export import export_model
from tasks.checkpoints.export_rounding import warn_of_rounding
from tasks.checkpoints.files import describe_run, rebuild_datamodule
from tasks.metrics import LossUnits, MetricAccumulator, Outcome, log_options
from tasks.options import TaskOptions
from tasks.reference.models import KEPT_KEY, ReferenceModels
from tasks.reference.rollout_ratio_check import RatioCheck
from tasks.training.activation_limit import is_declared_a_sum, partwise_loss, run_largest_example_first, set_limits
from tasks.training.data_and_model_classes import check_pairing
from tasks.training.failures import ExplainFailures, check_loss_is_finite, diverged, reconcile_tf32
from tasks.training.moe_balancing import BalanceExperts, balancing_weight
from tasks.training.optimizer import OptimizerConfig
from tasks.training.run_checks import check_head, check_term_count, checking_read_keys, report_frozen_parts
from tasks.training.signals import SaveOnSigterm, stop_at_once_on_sigterm
from tasks.training.throughput import Throughput, clip_gradients
from tasks.weights.dtypes import AUTOCAST
from tasks.weights.model_weights import ModelWeights, has_more_tokens
from tasks.weights.sharding import shard


class BaseTask(RecordsArguments, lightning_internals.LoadsWithRecord, LightningModule):
    """Loads the model, chooses the layout, averages the loss, accumulates the metrics and sets up the optimizer.

    `hparams` has all the constructor's options. Nothing is loaded before `setup`, so bad options are found first.
    """

    default_lr: ClassVar[float] = 2e-5
    """The learning rate if none is given, without LoRA."""
    batch_needs: ClassVar[Needs] = Needs()
    """What this model asks of its batches. `layout` and `repads` are replaced by the fastest exact choice."""
    scoring_options: ClassVar[tuple[str, ...]] = ()
    """The options that decide what the outputs mean. Even a new `fit` from an export inherits them."""
    sums_over_examples: ClassVar[bool] = False
    """Whether `outcome` runs the model once, and each loss term depends on one example. A batch above `forward_tokens`
    then needs no second forward pass, and that limit has a default. A subclass with a new loss must set this again."""
    references_each_token: ClassVar[bool] = False
    """Whether batches get `ROLE_token_logprobs`, with a number for each target, in place of `ROLE_logprobs`."""
    answer_metric: ClassVar[str] = "loss"
    """The metric by which `compare` decides which model is better."""
    higher_is_better: ClassVar[Mapping[str, bool]] = MappingProxyType(
        dict.fromkeys(("accuracy", "top1", "exact_match", "auroc", "spearman", "pearson", "f1"), True)
        | dict.fromkeys(("loss", "log_loss", "nll", "perplexity", "mae", "calibration_error"), False)
    )
    """Whether a higher value is better, by metric. `compare` reports any other metric only as higher or lower."""

    hparams: Any
    backbone: Backbone
    """The model. It exists once `setup` has run."""
    model_weights: ModelWeights
    reference_models: ReferenceModels

    @takes(TaskOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        options = TaskOptions(*args, **kwargs)
        self._arguments = Arguments(self, TaskOptions.names("is_not_stored"))
        self.hparams.update(self._arguments.subclass_options | vars(options))
        self.strict_loading = not options.lora
        self.last_outcome: Outcome | None = None
        """The outcome of the latest validation or test batch, from which each row's loss is taken."""
        self.last_accumulator: MetricAccumulator | None = None
        """The accumulator of the latest validation or test, from which confidence intervals are computed."""
        self.last_validation: dict[str, float] = {}
        """The validation metrics of the current weights, if there are any. The model card shows them."""
        self.units = LossUnits()
        self.followed_checkpoint = NO_RUN
        """The checkpoint of an earlier call of a Trainer, whose options this module has taken."""
        self._restored = RunRecord()
        """The record of the checkpoint that was last loaded."""
        self.trained_run: RunRecord | None = None
        """The record of the run that the weights come from, once they have been trained or restored."""
        self._changed_frozen: list[str] = []
        """The weights that LoRA does not train, but that the user had changed in memory when training began."""
        self._pending_state_dict: dict[str, Any] = {}
        self._data_override: BaseDM | None = None
        """The DataModule to use in place of a Trainer's during an export, and in a `Scorer`."""
        self._placement: tuple[str, torch.device] | None = None
        """The precision and device to use in a `Scorer`, which has no Trainer."""
        self._has_begun = self._is_first_step = False
        self._ratio_check = RatioCheck()
        self._term_counts: list[tuple[Tensor, Tensor | int]] = []
        """Each first-step batch's example indices and number of loss terms. Reading them may sync, so it is put off."""
        self._accumulators: dict[str, MetricAccumulator] = {}
        self._throughput = Throughput()
        self._clipping: dict[str, Any] = {"gradient_clip_val": GRADIENT_CLIP, "gradient_clip_algorithm": None}

    # What a subclass writes.

    def outcome(self, batch: Batch) -> Outcome:
        """The batch's losses and metrics."""
        raise NotImplementedError

    def predictions(self, batch: Batch) -> dict[str, Any]:
        """For each result's name, a tensor or list with one entry for each example."""
        raise NotImplementedError

    def head_size(self) -> int | None:
        """The size of a new head, or None to keep the language model's."""
        return None

    def reference_roles(self) -> dict[str, str | None]:
        """The frozen models that the loss needs, by role. Batches get `ROLE_logprobs` from each of them.

        A model is a hub id or a folder, or None for this module's weights. For the role `reference`, None means the
        weights before any training. For any other role, it means the weights with which the last `fit` began.
        """
        return {}

    def reference_top_k(self) -> int:
        """Returns k. If k > 0, batches get each role's top k as `ROLE_ids` and `ROLE_logprobs`, both [targets, k]."""
        return 0

    def batch_needs_for(self, data: BaseDM) -> Needs:
        """The `batch_needs` for one run. Override it if they depend on the model's options or on the data."""
        return self.batch_needs

    def prepare_run(self, stage: str) -> None:
        """Checks the data, or notes what the loss needs of it, at the end of `setup`. It must not read any weight."""

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes the metrics of a step or a split, and returns them with any that follow from them."""
        return metrics

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        """What an exported model's config needs to say about its outputs, such as the names of its classes."""
        return {}

    # What a subclass or a program uses.

    @property
    def base_options(self) -> TaskOptions:
        """The options that every model takes, as `hparams` has them now."""
        return TaskOptions(**{name: self.hparams[name] for name in TaskOptions.names()})

    @property
    def prefers_text(self) -> bool:
        """Whether the model reads a sample's text rather than its sampled ids. A model with a new head does."""
        return has_scoring_head(type(self))

    def attached_data(self) -> BaseDM:
        """The DataModule of the run that this module is in."""
        if (data := self._data_if_any) is None:
            raise PacklightError(f"{type(self).__name__} needs a Packlight DataModule: pass it as `datamodule=`.")
        return data

    def logprobs(self, batch: Batch) -> Tensor:
        """The summed log-prob of each sequence's targets, [sequences], in float32."""
        return self.backbone.logprobs(batch)

    def scores(self, batch: Batch) -> Tensor:
        """The new head's outputs at each sequence's last token, [sequences, outputs], in float32."""
        if self.model_weights.has_foreign_head:
            return self.backbone.scores(before_padding_token(batch, ModelView(self.backbone).config.pad_token_id))
        return self.backbone.scores(batch)

    def generate_replies(self, batch: Batch, max_new_tokens: int) -> list[str]:
        """The model's greedy reply to each sequence of a batch of prompts, up to its stop token.

        The batch gets `unfinished`, which is True for each reply that hit the token limit.
        """
        key = f"_replies_{max_new_tokens}"
        is_evaluating = self._trainer_if_any is not None and self.trainer.state.fn in ("validate", "test")
        if is_evaluating and key in batch:  # `--output` asks a second time, for the file.
            return batch[key]
        found = replies_to(self.backbone, self.attached_data(), batch, max_new_tokens, Sampling())
        replies = [reply.text for reply in found]
        batch["unfinished"] = torch.tensor([reply.is_unfinished for reply in found])
        batch.update({key: replies} if is_evaluating else {})
        return replies

    def export(
        self,
        folder: str | os.PathLike[str],
        datamodule: BaseDM | None = None,
        *,
        adapter: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    ) -> None:
        """Writes what the `export` command writes, and leaves this module unchanged.

        The tokenizer and template are those of the last run's DataModule, or of the one that the checkpoint names,
        unless you give `datamodule`. Only the first rank writes. Under FSDP, every rank must call this.
        """
        if datamodule is None and self._data_if_any is None and self._restored.data:
            datamodule = rebuild_datamodule(self._restored.data)
            datamodule.follow_run(self._restored)
        with replaced(self, "_data_override", datamodule):
            data = self.attached_data()
            self._load()
            kept = export_model(self, data, folder, adapter, dtype, is_last_use=False)
        warn_of_rounding(kept, 'module.export(FOLDER, dtype="bfloat16")')

    def load_to_predict(
        self, data: BaseDM, checkpoint: dict[str, Any] | None, precision: str, device: torch.device
    ) -> None:
        """Readies a new module for `predict_step` with no Trainer, as a Trainer's `predict` would."""
        self._data_override, self._placement = data, (precision, device)
        if checkpoint:
            self.followed_checkpoint = RunRecord.read(checkpoint)
        data.open_to_predict(self, self.followed_checkpoint)
        if checkpoint:
            self.on_load_checkpoint(checkpoint)
            self.load_state_dict(checkpoint["state_dict"], strict=bool(self.strict_loading))
        self._load()
        self.model_weights.check_tokenizer(self.backbone, self.model_weights.name, data, is_training=False)
        self.prepare_run("predict")
        check_head(self.model_weights, self.backbone, is_predicting=True)
        self.to(device).eval()

    # Setting up a run.

    def configure_callbacks(self) -> list[Callback]:
        reconcile_tf32()
        has_saver = any(isinstance(callback, SaveOnSigterm) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if has_saver else [SaveOnSigterm()]

    def setup(self, stage: str) -> None:
        data = self.attached_data()
        check_pairing(type(data), type(self))
        self._load()
        weights = self.model_weights
        weights.check_tokenizer(self.backbone, weights.name, data, is_training=stage == "fit")
        if stage == "fit" and self.hparams.lora_rank and self.global_rank == 0:
            report_frozen_parts(self.backbone.model, data, self.batch_needs, weights.model_changes)
        if self.device_mesh is None:  # A sharded model can run only after `configure_model`.
            self._configure_run()
        self.prepare_run(stage)

    def configure_model(self) -> None:
        self._load()
        if self.device_mesh is not None:
            # FSDP keeps the tensors that evaluation makes, and cannot train on those of inference mode.
            lightning_internals.avoid_inference_mode(self.trainer)
            if not isinstance(self.backbone.model, FSDPModule):
                device, gather_dtype = self.trainer.strategy.root_device, AUTOCAST.get(self.trainer.precision)
                shard(self.backbone.model, self.device_mesh, device, gather_dtype)
        self._configure_run()

    def configure_optimizers(self) -> Any:
        self._cast_weights()
        return self._optimizer_config.configure(self, self.attached_data())

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds the run's record to a checkpoint. With LoRA, keeps only the weights that the model's files lack."""
        run, state = self._run_record(), checkpoint["state_dict"]
        checkpoint |= {KEY: run.as_dict(), KEPT_KEY: self.reference_models.kept}
        for stored_class, base_class in ((run.model, LightningModule), (run.data, BaseDM)):
            if stored_class:  # `load_from_checkpoint` passes these to the constructor.
                checkpoint[base_class.CHECKPOINT_HYPER_PARAMS_KEY] = stored_class.init_args
        trained = {name: state[name] for name, p in self.named_parameters() if p.requires_grad and name in state}
        if not all(weight.isfinite().all() for weight in trained.values()):
            raise diverged(f"The weights are not finite after {self.global_step} steps")
        if self.hparams.lora_rank:
            not_in_files = sorted({*self._changed_frozen, *self.model_weights.from_checkpoints} & state.keys())
            checkpoint["state_dict"] = trained | {name: state[name] for name in not_in_files}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run = RunRecord.read(checkpoint)
        if run.weights is None:
            raise PacklightError(f"This checkpoint was not saved by {type(self).__name__} or another Packlight model.")
        self._restored = self.trained_run = run
        self.last_validation = run.validation
        self._load()
        if self._trainer_if_any is not None and self.trainer.state.fn == "fit":
            if run.data and run.data.class_path.rpartition(".")[2] != type(self.attached_data()).__name__:
                raise cannot_resume(f"the data was a {run.data.class_path}")
            if run.weights.is_quantized != self.model_weights.is_quantized:
                raise cannot_resume(f"its base model was {'' if run.weights.is_quantized else 'not '}quantized")
        self.model_weights.restore(self.backbone, run.weights, checkpoint.get("state_dict"))
        self.reference_models.restore(run.starts, checkpoint.get(KEPT_KEY, {}))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the weights. Under `ddp_spawn` the main process gets nothing else, so the run's record is added."""
        state = super().state_dict(*args, **kwargs)
        if lightning_internals.is_handing_back(self._trainer_if_any):
            state[KEY] = {KEY: self._run_record().as_dict(), KEPT_KEY: self.reference_models.kept}
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads the weights, building the model first if need be, as in the main process of `ddp_spawn`.

        That process never calls `setup` and has no DataModule. If the model needs one, loading waits for the next run.
        """
        if KEY in state_dict:
            self.trained_run = RunRecord.read(state_dict[KEY])
            self.last_validation = self.trained_run.validation
        if not hasattr(self, "backbone") and self._trainer_if_any is None:
            with suppress(PacklightError):
                self._load()
            if not hasattr(self, "backbone") or has_more_tokens(state_dict, self.state_dict()):
                self._modules.pop("backbone", None)
                self._pending_state_dict = state_dict
                return None
        elif not hasattr(self, "backbone"):
            self._load()
        if KEY in state_dict and self.trained_run:
            self.model_weights.is_untrained = False
            self.reference_models.restore(self.trained_run.starts, state_dict.pop(KEY)[KEPT_KEY])
        return super().load_state_dict(state_dict, *args, **kwargs)

    # Steps.

    def on_train_start(self) -> None:
        self._begin_run()  # Lightning's learning-rate finder removes all callbacks, and so `_EarlyHooks`.

    on_validation_start = on_train_start

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Moves the batch so that the backbone can still read it on the host, and need not wait for the device."""
        return super().transfer_batch_to_device(to_device(batch, device), device, dataloader_idx)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would hold the last step's gradients through the forward pass.
            self._accumulators.pop("train", None)  # The learning-rate finder's steps are never logged.
            self._ratio_check = RatioCheck()
        if self.hparams.dropout:  # The seed follows from the position, so a resumed run draws the same masks.
            seed = self.attached_data().base_options.seed
            torch.manual_seed(hash((seed, self.current_epoch, batch_idx, self.global_rank)))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        is_first = self.global_step == 0 and not batch["filler"]
        if self._is_first_step and batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._is_first_step = False
            run_largest_example_first(self, self._loss)
        with checking_read_keys(batch, self.attached_data()) if is_first else nullcontext(batch) as batch:
            if self.backbone.part_size and self.trainer.training and torch.is_grad_enabled():
                loss, outcome = partwise_loss(self, batch, batch_idx, self._loss)
            else:
                loss, outcome = self._loss(batch)
        if is_first and outcome.losses is not None:
            self._term_counts.append((batch["index"], outcome.term_count))
        ratio = batch.pop("sampler_ratio", None)
        if self.global_step == 0 and ratio is not None and self.attached_data().base_options.stored_logprobs == "check":
            self._ratio_check.add(batch, ratio)
        self._accumulate("train", batch, replace(outcome, ranked={}, ratios={}))
        self._throughput.add(self._accumulators["train"], batch, ModelView(self.backbone))
        return loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Logs the gradient's norm, and clips it to 1 unless the Trainer or a resumed run has another value."""
        limit, algorithm = self._clipping.values() if gradient_clip_val is None else (gradient_clip_val, None)
        norm = clip_gradients(self.parameters(), limit, gradient_clip_algorithm or algorithm)
        self.log("train/grad_norm", norm, batch_size=1)

    def validation_step(self, batch: Batch) -> None:
        self._accumulate("val", batch, self.outcome(batch))

    def test_step(self, batch: Batch) -> None:
        self._accumulate("test", batch, self.outcome(batch))

    def on_validation_epoch_end(self) -> None:
        self._log_accumulated("val")

    def on_test_epoch_end(self) -> None:
        self._log_accumulated("test")

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        """Gives a dict for each example, with its `row`, its `index` in the split, and its results."""
        columns = {"row": batch["row"], "index": batch["index"], **self.predictions(batch)}
        lists = [column.tolist() if isinstance(column, Tensor) else column for column in columns.values()]
        return (
            [] if batch["filler"] else [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
        )

    # Internals.

    @property
    def _trainer_if_any(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    @property
    def _is_running(self) -> bool:
        return self._trainer_if_any is not None and self.trainer.state.status == "running"

    @property
    def _data_if_any(self) -> BaseDM | None:
        data = self._data_override or getattr(self._trainer_if_any, "datamodule", None)
        return data if isinstance(data, BaseDM) else None

    @property
    def _optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig.of(self.base_options, self.default_lr)

    def _run_record(self) -> RunRecord:
        run, weights = describe_run(self), self.model_weights
        run = replace(run, weights=weights.record, commits=run.commits | weights.commits)
        run = with_training_rows(run, *weights.earlier_runs, self.trained_run or NO_RUN)
        settings = run.trainer | {
            k: v for k, v in self._clipping.items() if v is not None and run.trainer.get(k) is None
        }
        run = replace(run, trainer=settings, validation=self.last_validation)
        return replace(run, starts=self.reference_models.settled_starts, optimization=asdict(self._optimizer_config))

    def _load(self) -> None:
        """Loads the model unless that has been done, and gives it the dtypes of any run that is under way."""
        trainer, is_new = self._trainer_if_any, not hasattr(self, "backbone")
        if is_new:
            self._resolve_options()
            self.hparams.model_name = self.hparams.model_name or self.attached_data().base_options.model_name
            stored = lightning_internals.stored_run(trainer) or self._restored
            outputs, predicts = self.head_size(), self.batch_needs.predicts_tokens
            self.model_weights = ModelWeights(self.base_options, outputs, self._data_if_any, stored, predicts)
            self.reference_models = ReferenceModels(self.model_weights)
        elif self._is_running:
            self._resolve_options()
        if is_new and self._placement:
            self.model_weights.place(*self._placement)
        elif is_new or self._is_running:
            self.model_weights.adapt_to(trainer)
        if self._is_running:
            self.model_weights.prepare_run(self.trainer, is_sharded=self.device_mesh is not None)
        if is_new:
            # A subclass's hooks may read the weights before they are sharded, and then every rank needs them.
            has_base_hooks = (type(self).setup, type(self).configure_model) == (
                BaseTask.setup,
                BaseTask.configure_model,
            )
            is_sharded = (
                self._is_running and self.device_mesh is not None and has_base_hooks and not self._pending_state_dict
            )
            self.backbone = self.model_weights.load(is_sharded)
            if None in self.reference_roles().values():
                self.reference_models.note_files(self.backbone, is_sharded)
            if state := self._pending_state_dict:
                self._pending_state_dict = {}
                self.load_state_dict(state, strict=False)
        if self._is_running:
            self._cast_weights()

    def _resolve_options(self) -> None:
        """Fills in the options that were left unset, from a checkpoint or from the export that the model is."""
        trainer = self._trainer_if_any
        self.followed_checkpoint = lightning_internals.stored_run(trainer) or self.followed_checkpoint
        command = "fit" if self._is_running and self.trainer.state.fn == "fit" else "test"
        resolved = resolve_for(command, self._data_if_any, self, self.followed_checkpoint, trainer)
        settled = OF_WEIGHTS if hasattr(self, "backbone") else ()
        self.hparams.update({k: v for k, v in resolved.changes_for(self, "model").items() if k not in settled})
        trainer_options = {name: setting.value for name, setting in part_of(resolved.settings, "trainer").items()}
        self._clipping = {name: trainer_options.get(name) for name in self._clipping}
        if (
            self._is_running
            and command == "fit"
            and trainer_options.get("precision") not in (None, self.trainer.precision)
        ):
            self.attached_data().notices.once(
                f"The run was trained in {trainer_options['precision']}, and goes on in {self.trainer.precision}."
            )
        self.strict_loading &= not self.hparams.lora_rank

    def _cast_weights(self) -> None:
        if self.model_weights.needs_cast(self.backbone):
            with self.reference_models.keeping_identity(self.backbone):
                self.model_weights.cast(self.backbone)

    def _configure_run(self) -> None:
        """Adds the callbacks, sets limits and chooses the layout. The DataModule needs that before it makes loaders."""
        if not self._is_running:
            return
        trainer, data, self._has_begun = self.trainer, self.attached_data(), False
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _EarlyHooks) for callback in callbacks):
            callbacks[:0] = [_EarlyHooks(), ExplainFailures(), BalanceExperts()]
        set_limits(self.backbone, trainer, self.hparams.forward_tokens, is_declared_a_sum(self))
        self.backbone.compiles = self.hparams.compile
        if data.run_needs is None:
            self.backbone.to(trainer.strategy.root_device)
            with trainer.precision_plugin.forward_context():
                best = layout_for_run(self.backbone, data.batch_loaders, trainer.state.fn)
            needs = replace(self.batch_needs_for(data), layout=best.layout, repads=best.repads, weighted=True)
            balances = bool(balancing_weight(self.backbone, self.hparams.balancing_weight))
            data.declare_needs(replace(needs, scales_tokens=needs.scales_tokens or balances))

    def _begin_run(self) -> None:
        """Runs the reference pass, at the first moment at which any checkpoint has been restored."""
        if self._has_begun:
            return
        trainer, data, weights, self._has_begun = self.trainer, self.attached_data(), self.model_weights, True
        stop_at_once_on_sigterm()
        self._accumulators.clear()  # A run that was stopped may have left some.
        log_options(trainer, {**self.hparams, "lr": self._optimizer_config.lr}, data.hparams)
        self._cast_weights()
        self.reference_models.add_to_run(
            trainer, data, self.backbone, self.reference_roles(), self.references_each_token, self.reference_top_k()
        )
        if trainer.state.fn == "fit":
            self._is_first_step = True
            weights.is_untrained = False
            self.trained_run = self._run_record()
            self._changed_frozen = [f"backbone.model.{name}" for name in weights.changed_in_memory(self.backbone)]
            has_our_optimizer = type(self).configure_optimizers is BaseTask.configure_optimizers
            if has_our_optimizer and trainer.ckpt_path:
                self._optimizer_config.apply_to(trainer)
        elif weights.is_untrained:
            check_head(weights, self.backbone, is_predicting=trainer.state.fn == "predict")

    def _loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        outcome = self._with_unit(batch, self.outcome(batch))
        assert outcome.losses is not None
        weights = self.units.weights(batch, outcome)
        losses = outcome.losses if weights is None else outcome.losses.flatten() * weights
        return losses.sum() * batch["loss_scale"], outcome

    def _with_unit(self, batch: Batch, outcome: Outcome) -> Outcome:
        """Sets the outcome's unit to `target` if `batch_needs` declares one loss term for each target."""
        is_on_targets = outcome.losses is not None and outcome.losses.numel() == len(batch["target_sequence"])
        is_declared = is_on_targets and self.batch_needs.loss_term == "target"
        return replace(outcome, unit="target") if is_declared else outcome

    def _accumulate(self, stage: str, batch: Batch, outcome: Outcome) -> None:
        outcome = self._with_unit(batch, outcome)
        self.last_outcome = None if stage == "train" else outcome
        if stage not in self._accumulators:
            counts_seen = self.attached_data().earlier_runs.counts_seen
            self._accumulators[stage] = MetricAccumulator(
                self.device, self.units, stage != "train", apart=() if counts_seen else (SEEN,)
            )
        self._accumulators[stage].update(batch, outcome)

    def _log_accumulated(self, stage: str) -> None:
        """Logs a stage's accumulated metrics. That syncs the device, so in training it follows the backward pass."""
        trainer, accumulator = self.trainer, self._accumulators.pop(stage, None)
        self.last_accumulator = None if stage == "train" else accumulator
        self.last_validation = {} if stage == "train" else self.last_validation
        for subset, metrics in accumulator.compute().items() if accumulator else ():
            progress = self._throughput.end_step(metrics) if stage == "train" else {}
            metrics = self.with_derived_metrics(metrics) | progress
            if not subset and trainer.state.fn == "fit" and "loss" in metrics:
                check_loss_is_finite(trainer, stage, metrics["loss"])
            if not subset and stage == "val" and not trainer.sanity_checking:
                self.last_validation = {name: float(value) for name, value in metrics.items()}
            for name, value in metrics.items():
                key = f"{stage}/{name}/{subset}" if subset else f"{stage}/{name}"
                self.log(key, value, prog_bar=key == f"{stage}/loss", batch_size=1)
            if stage == "train":
                self.log("train/lr", trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)


def has_scoring_head(model_class: type | None) -> bool:
    """Whether models of this class put a new head in place of the language model's."""
    return getattr(model_class, "head_size", BaseTask.head_size) is not BaseTask.head_size


class _EarlyHooks(Callback):
    """Begins a run and logs its steps. This is a callback because Lightning calls those before a module's hooks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, BaseTask):
            pl_module._begin_run()
            pl_module._throughput.pause()

    on_train_epoch_start = on_validation_start = on_test_start = on_predict_start = on_train_start

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if isinstance(pl_module, BaseTask):
            pl_module._throughput.begin_batch()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if isinstance(pl_module, BaseTask):
            while pl_module._term_counts:
                check_term_count(pl_module.attached_data(), *pl_module._term_counts.pop())
            pl_module._ratio_check.settle(has_dropout=bool(pl_module.hparams.dropout))
            pl_module._log_accumulated("train")
