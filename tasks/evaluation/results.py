"""The results of one evaluation: how they are collected, the table that is printed, and the file that is written."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from datamodules.core.atomic_writes import replacing
from datamodules.splitting.metric_subsets import SEEN, UNSEEN
from datamodules.store.row_report import FILTERED
from datamodules.store.split import Split
from packlight.errors import printable
from tasks.base import BaseTask
from tasks.evaluation.confidence_intervals import Estimate
from tasks.evaluation.example_metrics import OVER_SUBSETS, Table
from tasks.metrics import Entries

Results = dict[str, Any]
"""Plain data: the `metrics`, each with its `value`, `low` and `high`, and the same for each of the `subsets`."""
_WITH_INTERVAL = ("accuracy", "exact_match", "top1")
_BELOW_THE_TABLE = (
    "calibration_error",
    "accuracy_longer_worse",
    "swap_agreement",
    OVER_SUBSETS,
    "chosen_reward",
    "rejected_reward",
    "chosen_logprob",
    "rejected_logprob",
)
_CONSOLE_WIDTH = 400
_ALL_SEEN_NOTE = (
    "The model was trained on all of these rows, so they give no figure of how good it is. Evaluate it on other rows "
    "or, to count these, give --data.overlap allow."
)


class CollectMetrics(Callback):
    """Collects the per-example metrics of each validation or test of a `BaseTask` in `table`."""

    def __init__(self) -> None:
        self.table: Table | None = None
        self.logged: dict[str, float] = {}
        """The metrics that Lightning logged in the evaluation that made `table`."""
        self._notes: list[str] = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Builds the table. Every rank must call this hook, and each gets the whole table."""
        if isinstance(pl_module, BaseTask):
            data, name = pl_module.attached_data(), "test" if trainer.testing else "val"
            if data.has_split(name):
                accumulator, derive = pl_module.last_accumulator, pl_module.with_derived_metrics
                entries, apart = (accumulator.entries(), accumulator.apart) if accumulator else (Entries({}, {}), ())
                self.table = Table.of(data.prepared_splits[name], entries, derive, apart)
                self.logged = {k: float(v) for k, v in trainer.callback_metrics.items()}
                self._notes = data.earlier_runs.notes

    on_test_end = on_validation_end

    def results(self) -> Results | None:
        """The latest results. A metric that the model logs itself, or whose values are of no row, has no interval."""
        if self.table is None:
            return None
        split, summary = self.table.split, self.table.summary()
        parts = {name: {"examples": count, "metrics": {}} for name, (count, _) in summary.items()}
        prefix = f"{split.name}/examples/"
        names = ["", *(key.removeprefix(prefix) for key in self.logged if key.startswith(prefix))]
        for key, value in self.logged.items():
            metric, _, subset = key.removeprefix(f"{split.name}/").partition("/")
            metric, subset = (metric, subset) if subset in names else (key.removeprefix(f"{split.name}/"), "")
            part: Any = parts.setdefault(subset, {"examples": 0, "metrics": {}})
            if metric == "examples":
                part["examples"] = int(value)
            elif not key.startswith("train"):
                part["metrics"][metric] = {"value": finite(value), "low": None, "high": None}
        for name, (_, figures) in summary.items():
            parts[name]["metrics"] |= {metric: as_data(metric, estimate) for metric, estimate in figures.items()}  # type: ignore[operator]
        everything = parts.pop("", {"examples": 0, "metrics": {}})
        sources = list(dict.fromkeys(source.name for source in split.sources))
        notes = self._notes + [_ALL_SEEN_NOTE] * (parts.keys() == {SEEN} and not everything["metrics"])
        head = {"split": split.name, "data": sources, **everything}
        return head | {"subsets": parts, "skipped": skipped_rows(split), "notes": notes}


def as_data(name: str, estimate: Estimate) -> dict[str, float | None]:
    low, high = estimate.interval()
    low = 0.0 if low < 0 and name == "calibration_error" else low
    return {"value": finite(estimate.value), "low": finite(low), "high": finite(high)}


def finite(number: float) -> float | None:
    """The number if it is finite, and otherwise None, because JSON has no NaN."""
    return number if math.isfinite(number) else None


def skipped_rows(split: Split) -> dict[str, int]:
    return {why: len(rows) for why, rows in split.row_report.rows_by_outcome()[0].items() if why != FILTERED}


def write_results(results: Results, path: Path) -> None:
    with replacing(path, "w", encoding="utf-8") as file:
        json.dump(results, file, indent=2)


def print_results(results: Results, rows: int) -> None:
    """Prints a table with a line for the whole split and one for each subset, and the diagnostic metrics below it."""
    stage, subsets = results["split"], results["subsets"]
    whole = (
        "(all unseen)"
        if SEEN in subsets and results["examples"] < sum(p["examples"] for p in subsets.values())
        else "(all)"
    )
    parts = ({whole: results} if results["metrics"] else {}) | subsets
    if whole != "(all)":
        parts.pop(UNSEEN, None)
    metrics = next(iter(parts.values()), results)["metrics"]
    below = [name for name in metrics if name.endswith(_BELOW_THE_TABLE)]
    names = sorted((name for name in metrics if name not in below), key=lambda name: name not in _WITH_INTERVAL)
    headings = [
        words for name in names for words in (f"{stage}/{name}", "95% interval")[: 1 + (name in _WITH_INTERVAL)]
    ]
    lines = []
    for subset, part in parts.items():
        cells = [_cells(part["metrics"].get(name))[: 1 + (name in _WITH_INTERVAL)] for name in names]
        lines.append([subset, f"{part['examples']:,}", *(cell for of_metric in cells for cell in of_metric)])
    print_grid(["subset", f"{stage}/examples", *headings], lines)
    if below:
        print_grid(
            [next(iter(parts)), "value", "95% interval"],
            [[f"{stage}/{name}", *_cells(metrics[name])] for name in below],
        )
    if skipped := results["skipped"]:
        reasons = ", ".join(f"{count} as {printable(why)}" for why, count in skipped.items())
        print(f"  {sum(skipped.values())} of {rows} rows were skipped, and do not count here: {reasons}.")
    for note in results["notes"]:
        print(f"  {printable(note)}")


def _cells(figure: Mapping[str, Any] | None) -> list[str]:
    if figure is None:
        return ["", ""]
    value = "nan" if figure["value"] is None else f"{figure['value']:.4f}"
    return [value, "" if figure["low"] is None else f"{figure['low']:.3f} to {figure['high']:.3f}"]


def print_grid(headings: list[str], lines: list[list[str]]) -> None:
    grid = Grid(box=box.SIMPLE_HEAD)
    for at, heading in enumerate(headings):
        grid.add_column(Text(printable(heading)), justify="right" if at else "left")
    for cells in lines:
        grid.add_row(*(Text(printable(cell)) for cell in cells))
    Console(highlight=False, width=_CONSOLE_WIDTH).print(grid)  # A narrower console would shorten the numbers.
