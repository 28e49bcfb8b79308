"""Fits the backward passes of a batch's earlier parts into Lightning's training step, which expects only one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from datamodules import Batch
from datamodules.core.patching import replaced
from tasks.backbone.parts import Turns
from tasks.metrics import Outcome

_SHAPE_THE_LOSS = ("outcome", "logprobs", "scores", "training_step", "backward")


def is_declared_a_sum(module: Any) -> bool:
    """Whether the module's loss is declared to be a sum over examples, by the class that also shapes that loss."""
    declarer = next(cls for cls in type(module).__mro__ if "sums_over_examples" in vars(cls))
    is_unchanged = all(getattr(type(module), name) is getattr(declarer, name, None) for name in _SHAPE_THE_LOSS)
    return module.sums_over_examples and is_unchanged


def loss_in_turns(
    module: Any, batch: Batch, batch_idx: int, size: int, loss_of: Callable[[Batch], tuple[Tensor, Outcome]]
) -> tuple[Tensor, Outcome]:
    """What `loss_of` gives for the whole batch. All parts but the last have had their backward pass.

    DDP waits for gradients only once `training_step` has returned, so it synchronises them all at once, at the end.
    """
    trainer, turns = module.trainer, Turns(size)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    with replaced(module.backbone, "turns", turns):
        loss, outcome = loss_of(batch)
        if turns.is_last:
            return loss, outcome
        if batch_idx % trainer.accumulate_grad_batches == 0:
            module.zero_grad()
        while not turns.is_last:
            share = loss / trainer.accumulate_grad_batches
            with torch.autocast(module.device.type, enabled=False):
                turns.backward(scaler.scale(share) if scaler else share)
            loss, outcome = loss_of(batch)

    # Lightning clears the gradients between `training_step` and its backward pass, so they are hidden until then.
    hidden = [(weight, weight.grad) for weight in module.parameters() if weight.grad is not None]
    module.zero_grad()

    def put_back(_: Tensor) -> None:
        while hidden:
            weight, grad = hidden.pop()
            weight.grad = grad

    loss.register_hook(put_back)
    return loss, outcome
