"""What `share_prefixes` does to a `transformers.Trainer`, beyond covering its models."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

from packlight import stock_calls
from packlight.patching import replaced


def cover(trainer: Any, share: Callable[[Any], Any]) -> None:
    """Calls `share` on each model that the trainer has or will make, and shows the model what the loss reads."""
    for name in ("model", "ref_model"):
        if getattr(trainer, name, None) is not None:
            share(getattr(trainer, name))
    compute_loss, call_model_init = trainer.compute_loss, trainer.call_model_init

    @wraps(compute_loss)
    def computing_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # With label smoothing or a loss function of its own, a trainer keeps the labels from the model.
        with stock_calls.scoring(inputs), _head_at_labels_only():
            return compute_loss(model, inputs, *args, **kwargs)

    trainer.compute_loss = computing_loss
    trainer.call_model_init = lambda *trial: share(call_model_init(*trial))


def _head_at_labels_only() -> AbstractContextManager[None]:
    """TRL applies its head to the labelled tokens alone on a GPU, and this has it do the same on a CPU.

    It would otherwise spend most of a shared step on the logits of prompts and padding, and then discard them.
    """
    utils = sys.modules.get("trl.trainer.utils")
    compacts = getattr(utils, "_use_triton", None)
    if compacts is None:
        return nullcontext()
    return replaced(utils, "_use_triton", lambda device: device.type == "cpu" or compacts(device))
