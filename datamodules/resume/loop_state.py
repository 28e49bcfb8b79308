"""Reads and sets what Lightning keeps private about the running call. `loop_position` does the same for its loops."""

import inspect
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.saving import _load_state


def peek_at_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint that the running Trainer is going to restore, or an empty dict.

    Lightning says which one that is only after `setup` and sharding, which is too late to load the weights as the
    stored run had them. So the path is read from the Trainer's running call. A local file's tensors are not read.
    """
    call = running_call(Trainer._run, "self", trainer)
    if not (path := call.get("ckpt_path")):
        return {}
    weights_only = call["weights_only"]
    file = Path(path, "meta.pt") if Path(path).is_dir() else Path(path)  # A folder holds a checkpoint in shards.
    try:
        if file.is_file():
            return torch.load(file, "cpu", weights_only=weights_only, mmap=True)
        return trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        return {}  # Lightning will report this when it reads the checkpoint itself.


def checkpoint_being_loaded(module: LightningModule) -> dict[str, Any]:
    """The checkpoint of a running `load_from_checkpoint`, which calls `configure_model` before it shows that."""
    return running_call(_load_state, "obj", module).get("checkpoint", {})


def running_call(function: Any, name: str, value: object) -> dict[str, Any]:
    """The local variables of the call of `function` that led here, if its variable `name` is that value."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code is function.__code__ and frame.f_locals.get(name) is value):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def avoid_inference_mode(trainer: Trainer) -> None:
    """Makes evaluation run under `no_grad`, as `Trainer(inference_mode=False)` does."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False
