"""Sets up AdamW and the schedule of its learning rate."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import get_scheduler

from datamodules import BaseDM, PacklightError
from datamodules.resume import lightning_internals
from tasks.options import TaskOptions
from tasks.training.adamw_bf16 import AdamWForBf16

SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}
_LORA_LR_FACTOR = 10


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings of AdamW and of its learning rate schedule."""

    lr: float
    weight_decay: float
    schedule: str
    warmup: float

    @classmethod
    def of(cls, options: TaskOptions, default_lr: float) -> "OptimizerConfig":
        lr = default_lr * (_LORA_LR_FACTOR if options.lora else 1) if options.lr is None else options.lr
        return cls(lr, options.weight_decay, options.schedule, options.warmup)

    def configure(self, module: LightningModule, data: BaseDM) -> Any:
        # Lightning numbers a sharded optimizer's state as one group of all weights, so frozen ones are included.
        weights = list(module.parameters())
        optimizer: torch.optim.Optimizer
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in weights):
            optimizer = AdamWForBf16(weights, self.lr, weight_decay=self.weight_decay)
        else:
            # With a gradient scaler, a fused optimizer would unscale the gradients only after they are clipped.
            fused = module.trainer.precision != "16-mixed" and module.device.type in ("cpu", "cuda")
            optimizer = torch.optim.AdamW(weights, self.lr, weight_decay=self.weight_decay, fused=fused)
        needs_length = self.schedule != "constant" or 0 < self.warmup < 1
        steps = _total_steps(module.trainer, data) if needs_length else 0
        warmup = round(self.warmup * (steps if self.warmup < 1 else 1))
        scheduler = get_scheduler(SCHEDULES[self.schedule], optimizer, warmup, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def apply_to(self, trainer: Trainer) -> None:
        """Overrides a checkpoint's learning rate and weight decay, since the config or the run's length may be new."""
        scheduler: Any = trainer.lr_scheduler_configs[0].scheduler
        scheduler.base_lrs[0] = self.lr
        lr = self.lr * scheduler.lr_lambdas[0](scheduler.last_epoch)
        scheduler.optimizer.param_groups[0].update(lr=lr, weight_decay=self.weight_decay)


def _total_steps(trainer: Trainer, data: BaseDM) -> int:
    """The run's number of optimizer steps. Lightning's estimate would start the loader before a checkpoint is read."""
    per_epoch, behind = data.planned_steps(trainer)
    taken = stored.global_step if (stored := lightning_internals.stored_run(trainer)) else 0
    epochs = trainer.max_epochs or -1
    by_epochs = taken + epochs * per_epoch - behind if epochs > 0 else -1
    limits = [steps for steps in (by_epochs, trainer.max_steps) if steps > 0]
    if not limits:
        raise PacklightError("This schedule needs the run's length. Set the Trainer's max_epochs or max_steps.")
    return min(limits)
