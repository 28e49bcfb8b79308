"""Adds a mixture of experts' load-balancing loss to a Lightning run: its steps, its metric and its checkpoints."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from datamodules import Batch
from packlight.backbone import Backbone
from packlight.moe_balancing import Balancing, configured_weight
from packlight.rank_logging import Log


def balancing_weight(backbone: Backbone, given: float | None) -> float:
    return configured_weight(backbone.model) if given is None else given


class BalanceExperts(Callback):
    """Applies a mixture of experts' load-balancing loss, if it has one. The built-in models add it to every run."""

    def __init__(self) -> None:
        self._balancing: Balancing | None = None
        self._restored: Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        backbone, self._balancing = pl_module.backbone, None
        if weight := balancing_weight(backbone, pl_module.hparams.balancing_weight):
            self._balancing = Balancing(backbone.model, weight, self._restored if trainer.ckpt_path else None)
            if backbone.compiles:
                Log().once("The layers are not compiled, because the balancing loss has to see into them.")
                backbone.compiles = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Batch, batch_idx: int) -> None:
        if balancing := self._balancing:
            if batch_idx % trainer.accumulate_grad_batches == 0:
                balancing.begin_step()
            scale = batch.get("token_scale", 0.0) / trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            balancing.scale = scaler.scale(torch.full((), scale, device=pl_module.device)) if scaler else scale
            pl_module.backbone.balancing = balancing

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self._balancing and (loss := self._balancing.end_step()) is not None:
            pl_module.log("train/balancing_loss", loss, batch_size=1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        pl_module.backbone.balancing = None

    def state_dict(self) -> dict[str, Any]:
        shares = self._balancing.shares if self._balancing else None
        return {} if shares is None else {"shares": shares.cpu()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["shares"]
