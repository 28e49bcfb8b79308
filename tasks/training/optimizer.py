"""Sets up AdamW and the schedule of its learning rate."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import get_scheduler

from datamodules import BaseDM, PacklightError
from datamodules.base import pipeline_of
from datamodules.batching.sampler import Loop
from tasks.training.adamw_bf16 import AdamWForBf16

SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


@dataclass(frozen=True)
class Optimization:
    lr: float
    weight_decay: float
    schedule: str
    warmup: float

    def configure(self, module: LightningModule, data: BaseDM, dithered: bool) -> Any:
        # Lightning numbers a sharded optimizer's state as one group of all weights, so frozen ones are included.
        weights = list(module.parameters())
        optimizer: torch.optim.Optimizer
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in weights):
            optimizer = AdamWForBf16(weights, self.lr, self.weight_decay, dithered)
        else:
            # With a gradient scaler, a fused optimizer would unscale the gradients only after they are clipped.
            fused = module.trainer.precision != "16-mixed" and module.device.type in ("cpu", "cuda")
            optimizer = torch.optim.AdamW(weights, self.lr, weight_decay=self.weight_decay, fused=fused)
        needs_length = self.schedule != "constant" or 0 < self.warmup < 1
        steps = _total_steps(module.trainer, data) if needs_length else 0
        warmup = round(self.warmup * (steps if self.warmup < 1 else 1))
        scheduler = get_scheduler(SCHEDULES[self.schedule], optimizer, warmup, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def impose(self, trainer: Trainer) -> None:
        """Puts these values in place of the ones that a checkpoint's optimizer state has brought back."""
        scheduler: Any = trainer.lr_scheduler_configs[0].scheduler
        scheduler.base_lrs = [self.lr]
        lr = self.lr * scheduler.lr_lambdas[0](scheduler.last_epoch)
        scheduler.optimizer.param_groups[0].update(lr=lr, weight_decay=self.weight_decay)


def _total_steps(trainer: Trainer, data: BaseDM) -> int:
    """The run's number of optimizer steps. Lightning's estimate would start the loader before a checkpoint is read."""
    pipeline = pipeline_of(data)
    loader = pipeline.loader("train", pipeline.needs, Loop(trainer.accumulate_grad_batches), training=True)
    batches, limit = len(loader), trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    by_epochs = (trainer.max_epochs or -1) * -(-batches // trainer.accumulate_grad_batches)
    limits = [steps for steps in (by_epochs, trainer.max_steps) if steps > 0]
    if not limits:
        raise PacklightError("This schedule needs the run's length. Set the Trainer's max_epochs or max_steps.")
    return min(limits)
