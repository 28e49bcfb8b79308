"""The LightningModule that every reference model extends. A model adds only its loss and its predictions."""

from dataclasses import asdict
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from datamodules.arguments import Arguments
from datamodules.batching.collator import Batch
from datamodules.errors import PacklightError, check_at_least, check_choice
from datamodules.split import Split
from tasks import checkpoints
from tasks.backbone.loading import check_tokenizer
from tasks.backbone.model import Backbone, Read
from tasks.backbone.proof import choose_layout
from tasks.metrics import Outcome, Tally
from tasks.optimizer import SCHEDULES, Optimization
from tasks.pairing import Needs, check_pairing
from tasks.provenance import warn_of_other_options
from tasks.sequences import sequence_logprobs
from tasks.sigterm import SaveOnSigterm, ends_step, stop_at_once_on_sigterm
from tasks.weights import WeightedModule, diverged

_LORA_LR_FACTOR = 10


class BaseTask(WeightedModule):
    """Proves the layout, weights the loss, tallies the metrics and sets up the optimizer."""

    default_lr: ClassVar[float] = 2e-5
    _needs: ClassVar[Needs] = Needs()
    _output_options: ClassVar[tuple[str, ...]] = ()
    """The options that decide what the weights' outputs mean."""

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
            lora_modules: The names of the layers that get adapters; by default all linear layers but the head.
            gradient_checkpointing: Compute layers again in the backward pass, to save memory.
            dropout: Keep the model's dropout, which makes results depend on the layout and the devices.
            init_from: A checkpoint whose weights start a new run.
        """
        super().__init__(init_from)
        check_choice("schedule", schedule, SCHEDULES)
        check_at_least(0, lr=lr, warmup=warmup, weight_decay=weight_decay, lora_rank=lora_rank)
        self._arguments = Arguments(self)
        self.hparams.update({name: value for name, value in self._arguments.options.items() if name != "init_from"})
        self._options = self.hparams
        self.strict_loading = not lora_rank
        self._saved_optimization: dict[str, Any] | None = None
        self._layouts: dict[tuple[str, ...], str] = {}
        self._tallies = {stage: Tally() for stage in ("train", "val", "test")}

    def outcome(self, batch: Batch) -> Outcome:
        """The batch's losses and metrics."""
        raise NotImplementedError

    def predictions(self, batch: Batch) -> dict[str, Any]:
        """For each result's name, a tensor or list with one entry for each example."""
        raise NotImplementedError

    def logprobs(self, batch: Batch) -> Tensor:
        """The log-prob of each sequence's supervised tokens, [sequences], in float32."""
        return sequence_logprobs(self.backbone, batch)

    def scores(self, batch: Batch) -> Tensor:
        """The new head's outputs at each sequence's last token, [sequences, outputs], in float32."""
        return self.backbone(batch, Read(batch["last_index"]))

    def setup(self, stage: str) -> None:
        data = self._data
        check_pairing(type(data), type(self))
        self._layouts.clear()
        super().setup(stage)
        check_tokenizer(self.backbone.model, self._options.model_name, data)

    def configure_callbacks(self) -> list[Callback]:
        is_there = any(isinstance(callback, SaveOnSigterm) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if is_there else [SaveOnSigterm()]

    def configure_optimizers(self) -> Any:
        return self._optimization.configure(self, self._data)

    def on_train_start(self) -> None:
        super().on_train_start()
        is_ours = type(self).configure_optimizers is BaseTask.configure_optimizers
        if is_ours and self._saved_optimization not in (None, asdict(self._optimization)):
            self._optimization.impose(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["optimization"] = asdict(self._optimization)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved_optimization = checkpoint[checkpoints.KEY]["optimization"]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Directly, because Lightning refuses fused optimizers even when there is no gradient scaler."""
        if gradient_clip_val:
            clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
            clip(self.parameters(), gradient_clip_val)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would hold the last step's gradients through the forward pass.
        if self._options.dropout:  # A function of the position, so a resumed run draws the same masks.
            torch.manual_seed(hash((self._data._seed, self.current_epoch, batch_idx, self.global_rank)))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        outcome = self.outcome(batch)
        assert outcome.losses is not None
        self._tally("train", batch, Outcome(outcome.losses, outcome.means))
        if ends_step(self.trainer, batch_idx):
            self._log_tally("train")
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return outcome.losses.sum() * batch["loss_scale"]

    def on_validation_start(self) -> None:
        self._warn_if_unsuited()

    def on_test_start(self) -> None:
        self._warn_if_unsuited()

    def on_predict_start(self) -> None:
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
        """For each example its `row`, its `index` in the split, and its results."""
        columns = {"row": batch["row"], "index": batch["index"], **self.predictions(batch)}
        lists = [column.tolist() if isinstance(column, Tensor) else column for column in columns.values()]
        return [] if batch["filler"] else [dict(zip(columns, own, strict=True)) for own in zip(*lists, strict=True)]

    @property
    def _optimization(self) -> Optimization:
        options = self._options
        lr = self.default_lr * (_LORA_LR_FACTOR if options.lora_rank else 1) if options.lr is None else options.lr
        return Optimization(lr, options.weight_decay, options.schedule, options.warmup)

    def _accept(self, split: Split, layout: str) -> None:
        """Called by the DataModule before it makes a loader, when the model is restored and on its device."""
        self._needs.check(type(self).__name__, split, self._data._collator(split, layout))
        self._complete(split, layout)

    def _complete(self, split: Split, layout: str) -> None:
        """A model's own checks on a split, and the values that it computes for it."""

    def _warn_if_unsuited(self) -> None:
        """For weights that are evaluated as they were loaded."""
        if self.trainer.state.fn == "fit" or not self._is_at_origin or self._init_from:
            return
        if self.backbone.has_new_head:
            rank_zero_warn(
                f"{self._options.model_name} has no trained head of size {self.head_size()}, so the scores are random. "
                "Give --ckpt_path, or an exported model."
            )
        warn_of_other_options(self, self._data)

    def _choose_layout(self, candidates: tuple[str, ...], left: bool) -> str:
        stop_at_once_on_sigterm()
        if candidates not in self._layouts:
            layout = self._proven_layout(self.backbone, candidates, left)
            if self.backbone.alone and self.device_mesh is not None:
                raise PacklightError("This model runs one sequence at a time, which FSDP cannot do. Use DDP.")
            self._layouts[candidates] = layout
            self._data._say(f"Using the {layout} layout" + (" with fused attention." if self.backbone.fused else "."))
        return self._layouts[candidates]

    def _proven_layout(self, backbone: Backbone, candidates: tuple[str, ...], left: bool) -> str:
        data, half = self._data, not self.trainer.precision.startswith(("32", "64"))
        with self.trainer.precision_plugin.forward_context():
            return choose_layout(backbone, candidates, data._text.max_length, left, half, data._say)

    def _tally(self, stage: str, batch: Batch, outcome: Outcome) -> None:
        self._tallies[stage].add(outcome, 0 if batch["filler"] else len(batch["row"]), self.device)

    def _export_config(self) -> dict[str, Any]:
        """What an exported model's config needs to say about its outputs."""
        return {}

    def _summarize(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds the metrics that follow from others."""
        return metrics

    def _log_tally(self, stage: str) -> None:
        metrics = self._summarize(self._tallies[stage].compute())
        self._tallies[stage] = Tally()
        is_skipped = stage == "train" and self.trainer.precision == "16-mixed"  # By the gradient scaler.
        if self.trainer.state.fn == "fit" and not is_skipped and not metrics["loss"].isfinite():
            raise diverged(f"{stage}/loss is {metrics['loss']} at step {self.global_step}")
        for name, value in metrics.items():
            self.log(f"{stage}/{name}", value, prog_bar=name == "loss")
