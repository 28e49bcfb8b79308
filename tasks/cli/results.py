"""What a run leaves in its folder, `config.yaml`, `metrics.csv` and `last.ckpt`, and what it says of them."""

import csv
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from datamodules.base import pipeline_of
from datamodules.core.writing import explained, replacing
from tasks.base import BaseTask
from tasks.checkpoints import format as checkpoints
from tasks.cli.help_text import program


class SaveConfig(SaveConfigCallback):
    """Writes `config.yaml` only when training starts, so that a run which is refused leaves the folder as it was."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        config = self.config.clone()
        # Without these, the file repeats the run instead of resuming it, and serves the other commands too.
        del config["ckpt_path"], config["weights_only"]
        with replacing(Path(trainer.default_root_dir, "config.yaml"), "w", encoding="utf-8") as file:
            file.write(self.parser.dump(config, skip_none=False, skip_validation=True))


def is_missing_metric(error: BaseException) -> bool:
    return str(error).startswith(("Early stopping conditioned on", "`ModelCheckpoint(monitor="))


class SaveLast(Checkpoint):
    """Writes `last.ckpt` at the end of each epoch."""

    _held_step: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = checkpoints.last_checkpoint(trainer.default_root_dir)
        if trainer.ckpt_path and Path(trainer.ckpt_path).resolve() == path.resolve():
            self._held_step = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._held_step:  # A resumed run may begin by closing the saved epoch.
            trainer.save_checkpoint(checkpoints.last_checkpoint(trainer.default_root_dir), weights_only=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Saves the run if a callback's metric is missing, since that shows only after a whole epoch."""
        if is_missing_metric(exception):
            self.on_train_epoch_end(trainer, pl_module)
            rank_zero_info(f"\nThe run so far is in {checkpoints.last_checkpoint(trainer.default_root_dir)}")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Describes the run for a user's own module. A BaseTask then replaces this with a fuller description."""
        checkpoint[checkpoints.KEY] = checkpoints.describe_run(pl_module)


class ClosingWords(Callback):
    """Says how the run ended, where its results are, and what to type next."""

    _validated_at = 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_at = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder, steps = os.path.relpath(trainer.default_root_dir), trainer.global_step
        folder = trainer.default_root_dir if folder.startswith("..") else folder
        ending = f"\nFinished after {steps} step{'s' * (steps != 1)}."
        if metrics := [f"{name} {value:.4g}" for name, value in trainer.callback_metrics.items() if "val" in name]:
            ending += f" After step {self._validated_at}:" * (self._validated_at != steps) + f" {', '.join(metrics)}"
        lines = [ending, f"Results are in {folder}"]
        is_saved = any(isinstance(callback, SaveLast) for callback in trainer.checkpoint_callbacks)
        if is_saved and checkpoints.last_checkpoint(folder).exists() and isinstance(pl_module, BaseTask):
            checkpoint = f"--ckpt_path {shlex.quote(str(checkpoints.last_checkpoint(folder)))}"
            rows = " --data.predict_data FILE" if pipeline_of(pl_module.attached_data()).given else ""
            lines += [
                "Next:",
                f"  {program()} predict {checkpoint}{rows} --output predictions.jsonl",
                f"  {program()} export {checkpoint} --output {shlex.quote(f'{folder}/model')}",
            ]
        rank_zero_info("\n".join(lines))


class MetricsFile(Logger):
    """Writes `metrics.csv`. It continues an existing file, which Lightning's CSVLogger would delete."""

    name, version = "", ""

    def __init__(self, folder: str, is_new_run: bool) -> None:
        self._path = Path(folder, "metrics.csv")
        self._keeps_rows = not is_new_run
        self._columns: list[str] = []
        self._has_trained = False

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because the options are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {**metrics, "step": step}
        starts_training = not self._has_trained and any(name.startswith("train") for name in metrics)
        if starts_training or not row.keys() <= set(self._columns):
            self._rewrite(row, before=step if starts_training else None)
            self._has_trained |= starts_training
        with explained(self._path), self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, new_row: Mapping[str, Any], before: int | None) -> None:
        """Widens the header, and removes the steps that a resumed run is about to take again."""
        rows: list[dict[str, str]] = []
        if self._keeps_rows and self._path.exists():
            with self._path.open(newline="", encoding="utf-8") as file:
                rows = [
                    r for r in csv.DictReader(file) if r.get("step") and (before is None or int(r["step"]) < before)
                ]
        self._columns, self._keeps_rows = sorted({*new_row, *(rows[0] if rows else ())}), True
        with replacing(self._path, "w", newline="", encoding="utf-8") as out:
            writer = csv.DictWriter(out, self._columns)
            writer.writeheader()
            writer.writerows(rows)
