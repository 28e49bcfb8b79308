"""Writes the HTML reports of a run and of a comparison. Each is one file, with no script and nothing to fetch."""

import csv
import json
import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from datamodules.core.atomic_writes import replacing
from datamodules.store.split import Split
from packlight.errors import printable
from tasks.evaluation.comparison import Comparison, cells
from tasks.evaluation.example_metrics import Table
from tasks.evaluation.replies import REPLIES_FILE, read_replies
from tasks.evaluation.results import Results

Curves = dict[str, list[tuple[float, float]]]
"""Each logged metric's steps and values."""
REPORT_FILE, ROWS_SHOWN = "report.html", 10
_MAX_POINTS, _MAX_CHARS, _MAX_CELLS, _MAX_REPLY_STEPS = 50, 1200, 12, 8
_FIRST_CHARTS = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob")


class Validation(NamedTuple):
    """A run's first and latest validation results, for its report."""

    start: Results | None
    """The results of the weights before training."""
    latest: Results | None
    table: Table | None
    step: int | None
    """The step after which the `latest` results and their `table` were taken."""


def write_run_page(folder: Path, title: str, facts: dict[str, Any], validation: Validation) -> None:
    start, results, table, step = validation
    rows = {}
    if table is not None and "loss" in table.means:
        losses = table.of_examples("loss")
        worst = [at for at in np.argsort(-losses)[:ROWS_SHOWN] if not np.isnan(losses[at])]
        shown = [shown_row(table.split, at, "loss", {"": losses[at]}) for at in worst]
        rows["Validation rows with the highest loss"] = shown
    replies: dict[str, list[dict[str, Any]]] = {}
    for line in read_replies(folder / REPLIES_FILE):
        replies.setdefault(line["prompt"], []).append(line)
    replies = {prompt: lines[:1] + lines[1:][1 - _MAX_REPLY_STEPS :] for prompt, lines in replies.items()}
    parts, before = ({"": found, **found["subsets"]} if found else {} for found in (results, start))
    curves = read_curves(folder)
    for name, figure in start["metrics"].items() if start else ():
        if f"val/{name}" in curves and figure["value"] is not None:
            curves[f"val/{name}"].insert(0, (-1, figure["value"]))
    content = {
        "title": title,
        "name": str(folder),
        "facts": facts,
        "parts": parts,
        "before": before,
        "step": step,
        "has_best": (folder / "best.ckpt").exists(),
        "replies": replies,
        "rows": rows,
    }
    _write(folder / REPORT_FILE, content | {"comparison": None, "charts": _charts({"": curves})})


def write_comparison_page(path: Path, comparison: Comparison, folders: Mapping[str, Path]) -> None:
    """Writes a comparison's report. `folders` has the run folders of the `first` and `second` model, if any."""
    charts = _charts({side: read_curves(folder) for side, folder in folders.items()})
    content = {"title": "Did it get better?", "comparison": comparison, "charts": charts, "rows": comparison.rows}
    _write(path, content | {"parts": {}, "replies": {}})


def shown_row(split: Split, index: int, metric: str, values: dict[str, float]) -> dict[str, Any]:
    row = split.source_row(int(split.row_numbers[index]))
    return {
        "place": row.place,
        "metric": metric,
        "values": values,
        "cells": dict(list(row.cells.items())[:_MAX_CELLS]),
    }


def read_curves(folder: Path) -> Curves:
    curves: Curves = {}
    if (folder / "metrics.csv").exists():
        with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                for name, cell in row.items():
                    if cell and name.count("/") == 1 and row.get("step") and math.isfinite(float(cell)):
                        curves.setdefault(name, []).append((float(row["step"]), float(cell)))
    return curves


def _charts(runs: Mapping[str, Curves]) -> list[dict[str, Any]]:
    """One chart for each metric, with a line for each stage of each run. A point is the mean of neighbouring steps."""
    lines: dict[str, list[dict[str, Any]]] = {}
    for run, curves in runs.items():
        for name, points in curves.items():
            stage, metric = name.split("/")
            if stage in ("train", "val") and metric != "examples":
                size = -(-len(points) // _MAX_POINTS)  # Unequal parts would make a curve look noisier in places.
                means = np.array([np.mean(points[at : at + size], 0) for at in range(0, len(points), size)])
                means[:, 0] += 1  # Steps are logged from 0, and a point is after its step.
                lines.setdefault(metric, []).append({"run": run, "stage": stage, "means": means})
    charts = []
    for metric in sorted(lines, key=lambda name: (*_FIRST_CHARTS, name).index(name)):
        every = np.concatenate([line["means"] for line in lines[metric]])
        ticks = _ticks(0, every[:, 0].max(), least_step=1), _ticks(every[:, 1].min(), every[:, 1].max())
        low, high = (np.array([axis[end] for axis in ticks]) for end in (0, -1))
        for line in lines[metric]:
            shares = (line["means"] - low) / (high - low)
            line["points"] = [(round(100 * x, 2), round(100 - 100 * y, 2)) for x, y in shares.tolist()]
        charts.append({"metric": metric, "lines": lines[metric], "x": ticks[0], "y": ticks[1][::-1]})
    return charts


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """A few round numbers at equal distances, of which the first and the last enclose the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = max(least_step, next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= high - low))
    return [number * step for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _bar(low: float | None, value: float | None, high: float | None, least: float, most: float) -> list[float]:
    """Where an interval's start, its value and its end lie between two bounds, in per cent."""
    if low is None or value is None or high is None:
        return []
    shares = [(number - least) / (most - least) if most > least else 0.5 for number in (low, value, high)]
    return [round(100 * min(1, max(0, share)), 1) for share in shares]


def _text(value: Any) -> str:
    """A cell's value as text, with one line for each turn of a conversation. A long text loses its middle."""
    if isinstance(value, list) and all(isinstance(turn, dict) and turn.keys() == {"role", "content"} for turn in value):
        value = "\n".join(f"{turn['role']}: {turn['content']}" for turn in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _MAX_CHARS else f"{text[: _MAX_CHARS // 2]} […] {text[-_MAX_CHARS // 2 :]}"


def _write(path: Path, content: dict[str, Any]) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files(__package__) / "page.html.jinja").read_text("utf-8"))
    page = template.render(content, cells=cells, bar=_bar, text=_text)
    with replacing(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(printable(page))
