"""Writes `config.yaml` and `metrics.csv` to a run's folder, and prints the summary at the end of the run."""

import csv
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from datamodules.core.atomic_writes import explained, replacing
from datamodules.resume.option_resolver import is_restored
from datamodules.resume.run_record import CALLBACKS_KEY
from tasks.base import BaseTask
from tasks.checkpoints.files import SaveLast, last_checkpoint
from tasks.evaluation.html_pages import REPORT_FILE
from tasks.runs.program_name import program


class SaveConfig(SaveConfigCallback):
    """Writes `config.yaml` only when training starts, so that a run which is refused leaves the folder as it was."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        config = self.config.clone()
        # Without these, the file repeats the run instead of resuming it, and serves the other commands too.
        del config["ckpt_path"], config["weights_only"], config["overwrite"]
        with replacing(Path(trainer.default_root_dir, "config.yaml"), "w", encoding="utf-8") as file:
            file.write(self.parser.dump(config, skip_unset=False, skip_validation=True))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Records the callbacks that decide when the run ends and which checkpoints it keeps."""
        if trainer.interrupted:  # A callback asked for a metric that does not exist.
            return
        given = self.config.trainer.callbacks and yaml.safe_load(self.parser.dump(self.config, skip_validation=True))
        callbacks = given["trainer"]["callbacks"] if given else []
        callbacks = list(filter(is_restored, callbacks if isinstance(callbacks, list) else [callbacks]))
        checkpoint[CALLBACKS_KEY] = [entry for at, entry in enumerate(callbacks) if entry not in callbacks[at + 1 :]]


class PrintRunEnd(Callback):
    """Says how the run ended, where its results are, and what to type next."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder, steps = _display_path(trainer.default_root_dir), trainer.global_step
        ending = f"\nFinished after {steps} step{'s' * (steps != 1)}."
        overall = {k: v for k, v in trainer.callback_metrics.items() if "val" in k and k.count("/") < 2}
        if metrics := [f"{name} {value:.4g}" for name, value in overall.items()]:
            ending += f" {', '.join(metrics)}"
        report = os.path.join(folder, REPORT_FILE)
        lines = [ending, f"Results are in {folder}" + f"; open {report}" * os.path.exists(report)]
        is_saved = any(isinstance(callback, SaveLast) for callback in trainer.checkpoint_callbacks)
        path = last_checkpoint(folder) if is_saved else ""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.monitor and saver.best_model_score is not None:
                path = _display_path(saver.best_model_path)
                lines.append(f"The best checkpoint is {path}, with {saver.monitor} {saver.best_model_score:.4g}")
            elif isinstance(saver, ModelCheckpoint) and saver.monitor:
                lines.append(f"There is no best checkpoint, as the run ended before it had a {saver.monitor}")
        if os.path.exists(path) and isinstance(pl_module, BaseTask):
            checkpoint = f"--ckpt_path {shlex.quote(path)}"
            rows = " --data.predict_data FILE" if pl_module.attached_data().base_options.has_data else ""
            start = shlex.quote(pl_module.hparams.init_from or pl_module.hparams.model_name)
            lines += [
                "Next:",
                f"  {program()} compare --first {start} --second {shlex.quote(path)}{rows.replace('predict', 'test')}",
                f"  {program()} predict {checkpoint}{rows} --output predictions.jsonl",
                f"  {program()} export {checkpoint} --output {shlex.quote(f'{folder}/model')}",
            ]
        rank_zero_info("\n".join(lines))


def _display_path(path: str) -> str:
    return path if "://" in path or os.path.relpath(path).startswith("..") else os.path.relpath(path)


class MetricsFile(Logger):
    """Writes `metrics.csv`. It continues an existing file, which Lightning's CSVLogger would delete."""

    name, version = "", ""

    def __init__(self, folder: str, is_fit: bool, is_new: bool) -> None:
        self._path = Path(folder, "metrics.csv")
        self._is_fit, self._keeps_rows = is_fit, not (is_fit and is_new)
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
        if self._is_fit and not self._columns:  # A resumed run may begin with a validation that is in the file.
            names = new_row.keys() - {"step", "epoch"}
            rows = [r for r in rows if not (int(r["step"]) == new_row["step"] and any(map(r.get, names)))]
        self._columns, self._keeps_rows = sorted({*new_row, *(rows[0] if rows else ())}), True
        with replacing(self._path, "w", newline="", encoding="utf-8") as out:
            writer = csv.DictWriter(out, self._columns)
            writer.writeheader()
            writer.writerows(rows)
