"""Records a run's first and final validation, and keeps the `report.html` in its folder up to date."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM
from datamodules.core.ranks import from_first_rank
from datamodules.resume import lightning_internals
from datamodules.resume.checkpoint_reading import LAST_FILE
from datamodules.resume.run_record import RunRecord, read_checkpoint
from packlight.errors import first_line
from tasks.evaluation.html_pages import REPORT_FILE, Validation, read_curves, write_run_page
from tasks.evaluation.results import CollectMetrics, Results
from tasks.runs.run_summary import facts_of

_SECONDS_BETWEEN_PAGES = 300
_START_KEY = "packlight_first_validation"


class RunReport(CollectMetrics):
    """The callback that collects validation results, validates the final weights and writes `report.html`."""

    def __init__(self) -> None:
        super().__init__()
        self._validated_at: int | None = None
        self._start: Results | None = None
        """The validation before training."""
        self._due, self._has_trained = time.monotonic() + _SECONDS_BETWEEN_PAGES, False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_START_KEY] = json.dumps(self._start)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._start = json.loads(checkpoint.get(_START_KEY, "null"))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.table = None
        with _warn_on_error():
            super().on_validation_end(trainer, pl_module)
            if trainer.sanity_checking and self.table and trainer.num_sanity_val_steps == float("inf"):
                self.table.count_ties_as_chance(is_reference=_is_own_reference(pl_module))
                self.logged = {}
                self._start = self._start if trainer.global_step else self.results()
            elif self.table:
                self.table.count_ties_as_chance(is_reference=False)
        if trainer.sanity_checking:
            self.table = None
        else:
            self._validated_at = trainer.global_step
            if time.monotonic() > self._due:
                self._write(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        can_validate = trainer.enable_validation and isinstance(data, BaseDM) and data.validates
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
            with _warn_on_error():
                title = f"{type(module).__name__} on {type(getattr(trainer, 'datamodule', None)).__name__}"
                validation = Validation(self._start, self.results(), self.table, self._validated_at)
                write_run_page(Path(trainer.default_root_dir), title, facts_of(trainer), validation)
        self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES


def final_validation(checkpoint: str) -> dict[str, float]:
    """Reads the final validation metrics from the log. A run that `max_steps` ends validates after its last save."""
    step = RunRecord.read(read_checkpoint(checkpoint)).global_step - 1  # Steps are logged from 0.
    curves = read_curves(Path(checkpoint).parent) if Path(checkpoint).name == LAST_FILE else {}
    found = {name: [value for at, value in points if at >= step] for name, points in curves.items()}
    return {
        name.removeprefix("val/"): values[0] for name, values in found.items() if name.startswith("val/") and values
    }


def _is_own_reference(module: Any) -> bool:
    return module.reference_roles().get("reference", "") is None


def _was_validated(trainer: Trainer) -> bool:
    """For a resumed run that had no step left: whether its log has a validation of these weights."""
    steps = []
    with _warn_on_error():
        curves = read_curves(Path(trainer.default_root_dir)) if trainer.is_global_zero else {}
        steps = [points[-1][0] for name, points in curves.items() if name.startswith("val")]
    return from_first_rank(max(steps, default=-2) >= trainer.global_step - 1)  # Steps are logged from 0.


@contextmanager
def _warn_on_error() -> Iterator[None]:
    """Turns any error into a warning, so that a failing report never stops the run."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"The run's report is missing or incomplete: {first_line(error)}")
