"""Ends a run with a validation of its final weights, and keeps the `report.html` in its folder up to date."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM
from datamodules.core.errors import first_line
from datamodules.core.ranks import from_first_rank
from datamodules.resume import lightning_internals
from tasks.evaluation.pages import REPORT_FILE, read_curves, write_run_page
from tasks.evaluation.results import Collect

_SECONDS_BETWEEN_PAGES = 300


class RunReport(Collect):
    def __init__(self) -> None:
        super().__init__()
        self._validated_at: int | None = None
        self._due, self._has_trained = time.monotonic() + _SECONDS_BETWEEN_PAGES, False

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        with _never_failing():
            super().on_validation_batch_end(*args, **kwargs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated_at, self.table = trainer.global_step, None
            with _never_failing():
                super().on_validation_end(trainer, pl_module)
            if time.monotonic() > self._due:
                self._write(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        can_validate = trainer.enable_validation and isinstance(data, BaseDM) and data.has_split("val")
        is_validated = self._validated_at == trainer.global_step
        if can_validate and not is_validated and (self._has_trained or not _was_validated(trainer)):
            lightning_internals.validate_at_end(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_news = self._has_trained or self._validated_at is not None
        if has_news or not Path(trainer.default_root_dir, REPORT_FILE).exists():
            self._write(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._has_trained:  # A run that is refused leaves its folder as it was.
            self._write(trainer, pl_module)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._has_trained = True

    def _write(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            with _never_failing():
                title = f"{type(module).__name__} on {type(getattr(trainer, 'datamodule', None)).__name__}"
                write_run_page(Path(trainer.default_root_dir), title, self.results(), self.table, self._validated_at)
        self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES


def _was_validated(trainer: Trainer) -> bool:
    """For a resumed run that had no step left: whether its log has a validation of these weights."""
    steps = []
    with _never_failing():
        curves = read_curves(Path(trainer.default_root_dir)) if trainer.is_global_zero else {}
        steps = [points[-1][0] for name, points in curves.items() if name.startswith("val")]
    return from_first_rank(max(steps, default=-2) >= trainer.global_step - 1)  # Steps are logged from 0.


@contextmanager
def _never_failing() -> Iterator[None]:
    """A report is worth less than the run, whatever goes wrong with it."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"The run's report is missing or incomplete: {first_line(error)}")
