"""The LightningModule that every reference model extends. A model adds only its loss and its predictions."""

import os
from dataclasses import asdict, replace
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from datamodules import BaseDM, Batch, Needs, PacklightError, check_at_least, check_choice
from datamodules.base import pipeline_of
from datamodules.core.arguments import record_options
from datamodules.core.format_version import KEY
from tasks.backbone.sampling import Sampling
from tasks.backbone.sequences import on_host, to_device
from tasks.backbone.view import ModelView
from tasks.checkpoints.card import warn_of_other_options
from tasks.metrics import Outcome, Tally, log_options
from tasks.training.failures import ExplainFailures, diverged, has_only_skipped, overflowed
from tasks.training.fixed_models import ModuleWithReferences
from tasks.training.generation import replies_to
from tasks.training.layout import layout_for_run
from tasks.training.memory import default_limit, part_size
from tasks.training.optimizer import SCHEDULES, Optimization
from tasks.training.pairing import check_pairing
from tasks.training.signals import SaveOnSigterm, stop_at_once_on_sigterm
from tasks.training.tf32 import reconcile_tf32
from tasks.training.turns import is_declared_a_sum, loss_in_turns
from tasks.weights.frozen_parts import report_frozen_parts
from tasks.weights.quantization import QUANTIZATIONS

_LORA_LR_FACTOR = 10
_LATER_OPTIONS = {
    "forward_tokens": None,
    "quantize": None,
    "compile": False,
    "ranking": "pairwise",
    "discopop_tau": 0.05,
}
"""Options that were added to released classes, with their defaults. A user's subclass may have its own of that name."""


class BaseTask(ModuleWithReferences):
    """Loads the model, chooses the layout, averages the loss, tallies the metrics and sets up the optimizer."""

    default_lr: ClassVar[float] = 2e-5
    batch_needs: ClassVar[Needs] = Needs()
    """What this model asks of its batches. `layout` and `repads` are replaced by what the proof finds best."""
    scoring_options: ClassVar[tuple[str, ...]] = ()
    """The options that decide what the outputs mean. An export records them, and warns if it is used with others."""
    sums_over_examples: ClassVar[bool] = False
    """Whether `outcome` runs the model once, and each loss term depends on one example. A batch above `forward_tokens`
    then needs no second forward pass, and that limit has a default. A subclass that changes the loss declares anew."""

    def __init__(
        self,
        model_name: str | None = None,
        *,
        lr: float | None = None,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        warmup: float = 0.0,
        weight_decay: float = 0.0,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_modules: list[str] | None = None,
        gradient_checkpointing: bool = False,
        dropout: bool = False,
        init_from: str | None = None,
        forward_tokens: int | None = None,
        quantize: Literal["nf4"] | None = None,
        compile: bool = False,
    ) -> None:
        """
        Args:
            model_name: Hub id or folder of the model; by default the DataModule's model_name.
            lr: AdamW's peak learning rate; by default one that suits the task, and ten times that with LoRA.
            schedule: How the learning rate falls after the warm-up.
            warmup: The length of the warm-up, in steps or, if below 1, as a share of the run.
            weight_decay: AdamW's weight decay, on all trained weights.
            lora_rank: Train LoRA adapters of this rank in place of the weights; 0 trains the weights.
            lora_alpha: The adapters' scale; by default twice the rank.
            lora_modules: The layers that get adapters, by name; by default the body's linear layers that can take one.
            gradient_checkpointing: Compute layers again in the backward pass, to save memory.
            dropout: Keep the model's dropout, which makes results depend on the layout and the devices.
            init_from: A checkpoint whose weights start a new run.
            forward_tokens: The most token slots whose activations exist at once, or 0 for no limit; by default as
                many as fit in the device's memory, if the model declares `sums_over_examples`.
            quantize: Hold the frozen weights in four bits; this needs lora_rank.
            compile: Run each layer through `torch.compile`, once for all batch shapes.
        """
        super().__init__(init_from, quantize)
        check_choice("schedule", schedule, SCHEDULES)
        check_at_least(0, lr=lr, warmup=warmup, weight_decay=weight_decay, lora_rank=lora_rank)
        check_at_least(0, forward_tokens=forward_tokens)
        if quantize is not None:
            check_choice("quantize", quantize, QUANTIZATIONS)
            if not lora_rank:
                raise PacklightError("Quantized weights cannot be trained. Add adapters, with --model.lora_rank 16.")
        options = record_options(self, yielding=_LATER_OPTIONS)
        self.hparams.update({name: value for name, value in options.items() if name != "init_from"})
        self._given_slot_limit, self._compiles_layers = forward_tokens, compile
        self._part_size = 0
        """The token slots of a part that has a backward pass of its own, or 0 if this run's parts cannot have one."""
        self.strict_loading = not lora_rank
        self._saved_optimization: dict[str, Any] | None = None
        self._has_begun = False
        self._tallies: dict[str, dict[str, Tally]] = {stage: {} for stage in ("train", "val", "test")}
        """For each stage, the tally of everything under "", and that of each subset under "/SUBSET"."""
        self._last_outcome: Outcome | None = None
        """That of the latest batch of `validate` or `test`, from which `--output` takes each row's loss."""

    def outcome(self, batch: Batch) -> Outcome:
        """The batch's losses and metrics."""
        raise NotImplementedError

    def predictions(self, batch: Batch) -> dict[str, Any]:
        """For each result's name, a tensor or list with one entry for each example."""
        raise NotImplementedError

    def batch_needs_for(self, data: BaseDM) -> Needs:
        """The `batch_needs` for one run. Override it if they depend on the model's options or on the data."""
        return self.batch_needs

    def logprobs(self, batch: Batch) -> Tensor:
        """The summed log-prob of each sequence's targets, [sequences], in float32."""
        return self.backbone.logprobs(batch)

    def scores(self, batch: Batch) -> Tensor:
        """The new head's outputs at each sequence's last token, [sequences, outputs], in float32."""
        return self.backbone.scores(batch)

    def generate_replies(self, batch: Batch, max_new_tokens: int) -> list[str]:
        """The model's greedy reply to each sequence of a batch of prompts, up to its stop token."""
        key, is_evaluating = (
            f"_replies_{max_new_tokens}",
            self._attached and self.trainer.state.fn in ("validate", "test"),
        )
        if is_evaluating and key in batch:  # `--output` asks a second time, for the file.
            return batch[key]
        found = replies_to(self.backbone, self.attached_data(), batch, max_new_tokens, Sampling())
        replies = [reply.text for reply in found]
        batch.update({key: replies} if is_evaluating else {})
        return replies

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes the metrics of a step or a split, and returns them with any that follow from them."""
        return metrics

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        """What an exported model's config needs to say about its outputs, such as the names of its classes."""
        return {}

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
        with self._using_data(datamodule):
            self._export(folder, adapter, dtype)

    def setup(self, stage: str) -> None:
        check_pairing(type(self.attached_data()), type(self))
        super().setup(stage)
        self._check_tokenizer(self.backbone, self.hparams.model_name)
        if stage == "fit" and self.hparams.lora_rank and self.global_rank == 0:
            pipeline = pipeline_of(self.attached_data())
            report_frozen_parts(self.backbone.model, pipeline, self.batch_needs, self._provenance.has_merged_adapter)
        if self.device_mesh is None:
            self._declare_needs()

    def configure_model(self) -> None:
        super().configure_model()
        self._declare_needs()

    def configure_callbacks(self) -> list[Callback]:
        reconcile_tf32()
        is_there = any(isinstance(callback, SaveOnSigterm) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if is_there else [SaveOnSigterm()]

    def configure_optimizers(self) -> Any:
        self._settle_dtypes()
        return self._optimization.configure(self, self.attached_data(), self._conventions.dithered_rounding)

    def on_train_start(self) -> None:
        self._begin_run()
        is_ours = type(self).configure_optimizers is BaseTask.configure_optimizers
        if is_ours and self._saved_optimization not in (None, asdict(self._optimization)):
            self._optimization.impose(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["optimization"] = asdict(self._optimization)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved_optimization = checkpoint[KEY]["optimization"]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clips gradients with torch's own functions, because Lightning's clipping refuses fused optimizers."""
        if gradient_clip_val:
            clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
            clip(self.parameters(), gradient_clip_val)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Moves the batch so that the backbone can still read it on the host, and need not wait for the device."""
        return super().transfer_batch_to_device(to_device(batch, device), device, dataloader_idx)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would hold the last step's gradients through the forward pass.
        if self.hparams.dropout:  # The seed follows from the position, so a resumed run draws the same masks.
            seed = pipeline_of(self.attached_data()).seed
            torch.manual_seed(hash((seed, self.current_epoch, batch_idx, self.global_rank)))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self._part_size and self.trainer.training and torch.is_grad_enabled():
            loss, outcome = loss_in_turns(self, batch, batch_idx, self._part_size, self._loss)
        else:
            loss, outcome = self._loss(batch)
        if self.global_step == 0 and not batch["filler"] and outcome.losses is not None:
            self._check_terms(batch, outcome.losses)
        self._tally("train", batch, Outcome(outcome.losses, outcome.means))
        return loss

    def on_validation_start(self) -> None:
        self._begin_run()
        self._warn_if_unsuited()

    def on_test_start(self) -> None:
        self._begin_run()
        self._warn_if_unsuited()

    def on_predict_start(self) -> None:
        self._begin_run()
        self._warn_if_unsuited()

    def validation_step(self, batch: Batch) -> None:
        self._tally("val", batch, self.outcome(batch))

    def test_step(self, batch: Batch) -> None:
        self._tally("test", batch, self.outcome(batch))

    def on_validation_epoch_end(self) -> None:
        self._log_tally("val")

    def on_test_epoch_end(self) -> None:
        self._log_tally("test")

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        """Gives a dict for each example, with its `row`, its `index` in the split, and its results."""
        columns = {"row": batch["row"], "index": batch["index"], **self.predictions(batch)}
        lists = [column.tolist() if isinstance(column, Tensor) else column for column in columns.values()]
        return [] if batch["filler"] else [dict(zip(columns, own, strict=True)) for own in zip(*lists, strict=True)]

    @property
    def _optimization(self) -> Optimization:
        options = self.hparams
        lr = self.default_lr * (_LORA_LR_FACTOR if options.lora_rank else 1) if options.lr is None else options.lr
        return Optimization(lr, options.weight_decay, options.schedule, options.warmup)

    def _loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        outcome = self.outcome(batch)
        assert outcome.losses is not None
        return outcome.losses.sum() * batch["loss_scale"], outcome

    def _set_limits(self) -> None:
        """An unknown loss gets no default limit, as it may use hooks that expect one pass over the whole batch."""
        view, is_sum = ModelView(self.backbone), is_declared_a_sum(self)
        limit = size = self._given_slot_limit or 0
        if self._given_slot_limit is None and is_sum:
            limit = default_limit(view, self.trainer)
            size = part_size(view, self.trainer, limit)
        self.backbone.forward_tokens, self.backbone.compiles = limit, self._compiles_layers
        # DeepSpeed runs the backward pass itself, so it cannot be given a batch's gradients in parts.
        self._part_size = size if is_sum and not isinstance(self.trainer.strategy, DeepSpeedStrategy) else 0

    def _declare_needs(self) -> None:
        """Tells the data the layout before Lightning asks it for loaders, which is when the proof has to run.

        `setup` calls this, unless the model has yet to be sharded. So does `configure_model`, which also serves a
        subclass that replaces `setup`. The second call finds nothing left to do.
        """
        trainer = self._attached
        if trainer is None or trainer.state.status != "running":
            return
        data = self.attached_data()
        self._has_begun = False
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _RunHooks) for callback in callbacks):
            callbacks[:0] = [_RunHooks(), ExplainFailures()]
        self._set_limits()
        if pipeline_of(data).run_needs is None:
            self.backbone.to(trainer.strategy.root_device)
            with trainer.precision_plugin.forward_context():
                best = layout_for_run(
                    self.backbone, pipeline_of(data), trainer.state.fn, self._conventions.tokenwise_route
                )
            data.declare_needs(replace(self.batch_needs_for(data), layout=best.layout, repads=best.repads))

    def _begin_run(self) -> None:
        """Runs the reference pass, at the first moment at which any checkpoint has been restored."""
        if self._has_begun:
            return
        self._has_begun = True
        stop_at_once_on_sigterm()
        self._tallies = {stage: {} for stage in self._tallies}  # A run that was stopped may have left some.
        log_options(self.trainer, {**self.hparams, "lr": self._optimization.lr}, self.attached_data().hparams)
        self._settle_dtypes()
        self._add_references()
        self._is_at_origin &= self.trainer.state.fn != "fit"

    def _warn_if_unsuited(self) -> None:
        """Warns if weights are evaluated as they were loaded, but with a new head or other options than their own."""
        if self.trainer.state.fn == "fit" or not self._is_at_origin or self._init_from:
            return
        if self._provenance.has_new_head:
            rank_zero_warn(
                f"{self.hparams.model_name} has no trained head of size {self.head_size()}, so the scores are random. "
                "Give --ckpt_path, or an exported model."
            )
        warn_of_other_options(self, self.attached_data())

    def _check_terms(self, batch: Batch, losses: Tensor) -> None:
        """Warns of losses that `loss_scale` does not fit, because the logged mean would still look right."""
        pipeline = pipeline_of(self.attached_data())
        if "train" not in pipeline.served:
            return
        examples = map(pipeline.catalog.split("train").example, on_host(batch["index"]).tolist())
        if (terms := pipeline.collate_fn("train", pipeline.needs).count_terms(examples)) != losses.numel():
            rank_zero_warn(
                f"outcome gave {losses.numel()} losses for a batch of {terms} loss terms, so the gradient is not that "
                "of their mean. Give Outcome one loss for each term. For a loss on each target, set batch_needs to "
                "Needs(loss_term='target'), or make the dataset's `weight` its number of targets."
            )

    def _tally(self, stage: str, batch: Batch, outcome: Outcome) -> None:
        self._last_outcome = None if self.trainer.state.fn == "fit" else outcome
        for suffix in ("", f"/{batch['subset']}") if isinstance(batch.get("subset"), str) else ("",):
            self._tallies[stage].setdefault(suffix, Tally()).add(outcome, 0 if batch["filler"] else len(batch["row"]))

    def _log_step(self) -> None:
        """Logs an optimizer step's metrics. That waits for the device, so it comes after the backward pass."""
        if self._tallies["train"]:
            self._log_tally("train")
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)

    def _log_tally(self, stage: str) -> None:
        subsets, self._tallies[stage] = self._tallies[stage], {}
        metrics = self.with_derived_metrics(subsets.pop("", Tally()).compute(self.device))
        is_skipped = stage == "train" and self.trainer.precision == "16-mixed"  # The scaler skips such steps.
        if self.trainer.state.fn == "fit" and not is_skipped and not metrics["loss"].isfinite():
            explain = overflowed if has_only_skipped(self.trainer) else diverged
            raise explain(f"{stage}/loss is {metrics['loss']} at step {self.global_step}")
        for suffix, tally in subsets.items():
            own = self.with_derived_metrics(tally.compute(self.device))
            metrics |= {name + suffix: value for name, value in own.items()}
        for name, value in metrics.items():
            self.log(f"{stage}/{name}", value, prog_bar=name == "loss", batch_size=1)


class _RunHooks(Callback):
    """Begins a BaseTask's run and logs its steps ahead of other callbacks, even if a subclass replaces the hooks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, BaseTask):
            pl_module._begin_run()

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if isinstance(pl_module, BaseTask):
            pl_module._log_step()
