"""`check_contract`, which tests that a built-in or custom task trains alike in every layout and micro-batch size."""

import tempfile
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules import BaseDM
from packlight.layouts import LAYOUTS
from tasks.training.data_and_model_classes import models_for
from tasks.training.run_checks import WrongTermCount

_TOLERANCE = 1e-4


class _Recorder(Callback):
    """Records the examples, the loss and the gradient of one optimizer step."""

    def __init__(self) -> None:
        self.seen: list[int] = []
        self.results: dict[str, torch.Tensor] = {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.seen += [] if batch["filler"] else batch["index"].tolist()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self.results["loss"] = self.results.get("loss", 0) + loss.detach()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self.results["gradient"] = torch.cat([p.grad.flatten() for p in pl_module.parameters() if p.grad is not None])


def check_contract(
    data_class: type[BaseDM],
    model_class: type | None = None,
    model_options: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError unless every layout and split into micro-batches trains as one padded batch does.

    Each run is one optimizer step over all the training data, on CPU, so give it a few rows and a tiny model.

    Args:
        data_class: The DataModule under test.
        model_class: The model to train; by default the DataModule's first.
        model_options: Passed to the model.
        **options: Passed to the DataModule, such as `model_name` and `train_data`.
    """
    model_class = model_class or models_for(data_class)[0]

    def make(**fixed: Any) -> BaseDM:
        return data_class(**options | fixed)

    def step(count: int, layout: Any, accumulation: int, cache: str) -> dict[str, torch.Tensor]:
        data = make(packing=layout, batch_size=-(-count // accumulation), cache_dir=cache)
        recorder = _Recorder()
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            max_epochs=1,
            limit_val_batches=0,
            accumulate_grad_batches=accumulation,
            callbacks=[recorder],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(model_class(**model_options or {}), datamodule=data)
        except WrongTermCount as error:
            raise AssertionError(f"the loss must be the mean of its terms: {error}") from None
        used = data.batch_loaders.selection("train").indices.tolist()
        _require(sorted(recorder.seen) == used, f"{layout}: an epoch must hold each example that the model uses once")
        return recorder.results

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other_cache:
        first, second = (make(cache_dir=folder).prepared_splits["train"] for folder in (cache, other_cache))
        _require(first.digest == second.digest, "the same rows must give the same examples every time")
        count = len(first)
        for index in range(count):
            has_targets = all(tokens.supervised.any() for tokens in first.example(index).sequences)
            _require(has_targets, f"{first.locate(first.sizes['row'][index])} gives a sequence with nothing supervised")
        expected = step(count, "padded", 1, cache)
        _require(bool(expected["gradient"].any()), "the gradient must not be zero")
        for layout in ("padded", *(layout for layout in LAYOUTS[1:] if layout in data_class.layouts)):
            for name, value in step(count, layout, 3, cache).items():
                error = (value - expected[name]).norm() / expected[name].norm()
                _require(
                    bool(error <= _TOLERANCE), f"{layout}: the {name} differs from one padded batch's by {error:.1e}"
                )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
