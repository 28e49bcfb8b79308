"""Explains the ways in which a run fails through no fault of its data: divergence, overflow and lack of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.errors import PacklightError, first_line
from packlight.model_view import is_out_of_memory
from tasks.training.signals import ends_step

_MOST_SKIPPED_STEPS = 24
"""The scaler halves its scale at each skipped step, so by then even gradients that are scaled down overflow."""
_OUT_OF_MEMORY = "Out of memory. Try these, in this order:"
_HAS_ADVICE = "has_memory_advice"


def diverged(symptom: str) -> PacklightError:
    return PacklightError(
        f"{symptom}, so the run stops and its checkpoints stay as they are. Lower the learning rate and, in place "
        "of 16-true, use bf16 or 16-mixed."
    )


def overflowed(symptom: str) -> PacklightError:
    return PacklightError(
        f"{symptom}, because the model's activations or gradients overflow float16. Use --trainer.precision "
        "bf16-mixed, or 32-true on a GPU that has no bf16."
    )


def check_loss_is_finite(trainer: Trainer, stage: str, loss: torch.Tensor) -> None:
    is_skipped = stage == "train" and trainer.precision == "16-mixed"  # The scaler skips such steps.
    if not is_skipped and not loss.isfinite():
        explain = overflowed if has_only_skipped(trainer) else diverged
        raise explain(f"{stage}/loss is {loss} at step {trainer.global_step}")


def has_only_skipped(trainer: Trainer) -> bool:
    """Whether the run has a gradient scaler that has skipped every optimizer step so far."""
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    return has_scaler and not any(optimizer.state for optimizer in trainer.optimizers)


def memory_advice(error: BaseException, module: Any, trainer: Trainer | None) -> str:
    """The flags that would save memory, from those that leave the result unchanged to those that change it most."""
    if _HAS_ADVICE in vars(error):
        return str(error)
    options = getattr(module, "hparams", {})
    limit = getattr(getattr(module, "backbone", None), "part_size", 0) or options.get("forward_tokens")
    is_builtin, is_float32 = "lora_rank" in options, trainer is None or trainer.precision in ("32-true", "64-true")
    smaller = max(1, limit // 2) if limit else 2048
    steps = {
        f"--model.forward_tokens {smaller}, or less, which runs each batch in parts": is_builtin,
        "a smaller --data.batch_size, with --trainer.accumulate_grad_batches larger by the same factor": not is_builtin,
        "--model.gradient_checkpointing true": is_builtin and not options["gradient_checkpointing"],
        "--trainer.precision bf16-mixed": is_float32,
        "--config fsdp, if there are several GPUs": is_builtin and trainer is not None and module.device_mesh is None,
        "--model.lora_rank 16": is_builtin and not options["lora_rank"],
        "--model.quantize nf4, with LoRA": is_builtin and not options.get("quantize"),
        "a smaller --data.max_length": True,
    }
    lines = [f"  {number}. {step}" for number, step in enumerate(filter(steps.get, steps), 1)]
    return "\n".join([_OUT_OF_MEMORY, *lines, f"The error was: {first_line(error)}"])


@contextmanager
def advising_on_memory(owner: Any) -> Iterator[None]:
    """Adds advice to an out-of-memory error, based on `owner.model` and `owner.trainer` at that moment."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            _add_advice(error, getattr(owner, "model", None), getattr(owner, "trainer", None))
        raise


def _add_advice(error: BaseException, module: Any, trainer: Trainer | None) -> None:
    error.args = (memory_advice(error, module, trainer),)
    vars(error)[_HAS_ADVICE] = True


class ExplainFailures(Callback):
    """Stops a `16-mixed` run that is not training, and adds advice to an out-of-memory error."""

    def __init__(self) -> None:
        self._scale, self._skipped = float("inf"), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scale, self._skipped = scaler.get_scale() if scaler else 0, 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is None or not ends_step(trainer, batch_idx):
            return
        before, self._scale = self._scale, scaler.get_scale()
        self._skipped = self._skipped + 1 if self._scale < before else 0
        if self._skipped >= _MOST_SKIPPED_STEPS:
            raise overflowed(f"16-mixed has skipped the last {self._skipped} optimizer steps")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._skipped and has_only_skipped(trainer) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise overflowed(f"Nothing was trained: 16-mixed skipped all {self._skipped} optimizer steps")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if is_out_of_memory(exception):  # The error keeps its class, because programs catch it to try again.
            _add_advice(exception, pl_module, trainer)


def reconcile_tf32() -> None:
    """Makes torch's old and new TF32 settings agree. Otherwise torch raises when Lightning reads the old one."""
    try:
        torch.get_float32_matmul_precision()
    except RuntimeError:
        torch.set_float32_matmul_precision("high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest")
