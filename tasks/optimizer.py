"""AdamW and its schedule."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import get_scheduler

from datamodules import BaseDM, PacklightError

SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


@dataclass(frozen=True)
class Optimization:
    lr: float
    weight_decay: float
    schedule: str
    warmup: float

    def configure(self, module: LightningModule, data: BaseDM) -> Any:
        # With a gradient scaler, a fused optimizer unscales too late for clipping.
        fused = module.trainer.precision != "16-mixed" and module.device.type in ("cpu", "cuda")
        # One group in the module's order, frozen weights too, is how Lightning numbers a sharded optimizer's state.
        optimizer = torch.optim.AdamW(module.parameters(), self.lr, weight_decay=self.weight_decay, fused=fused)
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
    """Worked out here because Lightning's estimate makes the loader, before a checkpoint may be restored."""
    plan = data._train_plan(data._layout(data._splits["train"]))
    batches, limit = plan.steps * trainer.accumulate_grad_batches, trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    by_epochs = (trainer.max_epochs or -1) * -(-batches // trainer.accumulate_grad_batches)
    limits = [steps for steps in (by_epochs, trainer.max_steps) if steps > 0]
    if not limits:
        raise PacklightError("This schedule needs the run's length. Set the Trainer's max_epochs or max_steps.")
    return min(limits)
