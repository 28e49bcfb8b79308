"""A command's results: the table that `validate` and `test` print, and the file that has a line for each row."""

import json
import math
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from datamodules import BaseDM, Batch
from datamodules.batching.sampler import PlanSampler
from datamodules.core.digests import digest_of
from datamodules.core.errors import PacklightError, printable
from datamodules.core.ranks import on_first_rank, together
from datamodules.report.predictions import write_predictions
from datamodules.store.account import FILTERED
from datamodules.store.cache import source_digest
from datamodules.store.journal import Journal, Result
from datamodules.store.split import Split
from tasks.backbone.sequences import to_device
from tasks.backbone.view import ModelView
from tasks.base import BaseTask
from tasks.metrics import Outcome, owners_of
from tasks.weights.fingerprint import settings_fingerprint, state_fingerprint

_Z = 1.959964
_ACCURACIES = ("accuracy", "exact_match")
_WIDEST = 400


class WriteResults(Callback):
    """The journal is a hidden file beside the output. The same command finds it there, and skips what is done."""

    def __init__(self, path: Path, data: BaseDM, split: str, settings: object = None) -> None:
        """`settings` is whatever decides the results besides the model, the data and the precision."""
        self._path, self._data, self._split, self._settings = path, data, split, settings
        self._journal: Journal | None = None

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A limit counts from the first batch that is run, and an evaluation's metrics need every batch.
        is_whole = self._split == "predict" and isinstance(trainer.limit_predict_batches, float)
        key = self._key(trainer, pl_module) if is_whole and trainer.limit_predict_batches == 1 else uuid.uuid4().hex
        split = self._data.prepared_splits[self._split]
        self._journal = Journal(self._path.with_name(f".{self._path.name}.progress"), key, len(split))
        sampler = getattr(trainer.predict_dataloaders, "sampler", None)
        if isinstance(sampler, PlanSampler) and (done := int(self._journal.done.sum())):
            sampler.skip(self._journal.done)
            self._data.notices.once(f"Going on from an earlier attempt, which did {done} of {len(split)} examples.")

    on_validation_start = on_test_start = on_predict_start

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        assert self._journal is not None
        split = self._data.prepared_splits[self._split]
        with together():
            for result in outputs or ():
                if not (isinstance(result, dict) and "row" in result and result.get("index") in range(len(split))):
                    raise PacklightError("predict_step must return one dict for each example, with `row` and `index`.")
                try:
                    json.dumps(result, allow_nan=False)
                except TypeError as error:
                    raise PacklightError(
                        f"predict_step must return plain data, such as `.tolist()` gives: {error}"
                    ) from None
                except ValueError:
                    raise PacklightError(
                        f"The model's result for {split.locate(split.position(result['row']))} is not finite, so "
                        "nothing is written. Use weights that have not diverged, or a higher precision."
                    ) from None
        self._journal.add(outputs or [])

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *args: Any) -> None:
        with trainer.precision_plugin.forward_context():
            results = _evaluated(pl_module, batch, self._split)
        self.on_predict_batch_end(trainer, pl_module, results)

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning calls this after a run that has succeeded, even one that had no batch and so no other hook."""
        splits, submission_row = self._data.prepared_splits, self._data.submission_row
        results = self._journal.get if self._journal else lambda index: None
        dataset = splits.dataset(self._split)
        on_first_rank(lambda: write_predictions(self._path, splits[self._split], dataset, results, submission_row))
        self._close(keep=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(keep=self._split == "predict" and "is not finite" not in str(exception))

    def _close(self, keep: bool) -> None:
        if self._journal is not None:
            self._journal.close(keep)

    def _key(self, trainer: Trainer, module: LightningModule) -> str:
        parts = [self._data.prepared_splits[self._split].folder.name, state_fingerprint(module)]
        options = {name: value for name, value in module.hparams.items() if name != "forward_tokens"}
        parts += [type(module).__qualname__, repr(options), trainer.precision, repr(self._settings)]
        parts.append(source_digest(type(module)))
        if isinstance(module, BaseTask):
            parts.append(settings_fingerprint(ModelView(module.backbone)))
        return digest_of(parts)


def _evaluated(module: BaseTask, batch: Batch, split: str) -> list[Result]:
    """What `predict` gives for the batch that has just been evaluated, with each example's loss."""
    loaders, outcome = module.attached_data().batch_loaders, module.last_outcome
    if outcome is None:
        raise PacklightError("--output needs the losses that BaseTask's own validation_step and test_step find.")
    whole = batch
    if loaders.needs.select is not None:  # The loss left some sequences out, and a prediction has them all.
        examples: list[Any] = list(map(loaders.splits[split].example, batch["index"].tolist()))
        collate = loaders.for_needs(replace(loaders.needs, select=None)).collate_fn(split)
        whole = to_device(collate(examples, float(batch["loss_scale"])), module.device)
    values = {name: _by_example(batch, numbers) for name, numbers in _numbers(outcome).items()}
    results = module.predict_step(whole)
    return [result | {name: numbers[at] for name, numbers in values.items()} for at, result in enumerate(results)]


def _numbers(outcome: Outcome) -> dict[str, torch.Tensor]:
    """Generated replies have no loss, so they get their metrics."""
    return dict(outcome.means) if outcome.losses is None else {"loss": outcome.losses}


def _by_example(batch: Batch, values: torch.Tensor) -> list[float | None]:
    """Each example's mean, of values for the batch's examples, targets or sequences."""
    values, count = values.detach().float().flatten().cpu(), len(batch["row"])
    if (owners := owners_of(batch, len(values))) is None:
        raise PacklightError(
            "--output needs one loss for each example, sequence or target, and `outcome` gives another number."
        )
    sums, sizes = torch.zeros(count).float().index_add(0, owners.cpu(), values), owners.bincount(minlength=count)
    return [total / size if size else None for total, size in zip(sums.tolist(), sizes.tolist(), strict=True)]


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds for few examples and for shares near 0 or 1."""
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def print_metrics(results: Mapping[str, float], split: Split) -> None:
    """Takes the logged metrics, which are named `STAGE/METRIC` or `STAGE/METRIC/SUBSET`."""
    stage = split.name
    subsets: dict[str, dict[str, float]] = defaultdict(dict)
    prefix = f"{stage}/examples/"
    names = [key.removeprefix(prefix) for key in results if key.startswith(prefix)]
    for key, value in results.items():
        metric, _, subset = key.removeprefix(f"{stage}/").partition("/")
        if subset in names:
            subsets[subset][f"{stage}/{metric}"] = value
        else:
            subsets[""][key] = value
    size, accuracy = f"{stage}/examples", next((k for n in _ACCURACIES if (k := f"{stage}/{n}") in results), None)
    others = [key for key in subsets[""] if key not in (size, accuracy)]

    table = Table("subset", box=box.SIMPLE_HEAD)
    for heading in (size, *((accuracy, "95% interval") if accuracy else ()), *others):
        table.add_column(Text(heading), justify="right")
    for name in ("", *names):
        metrics = subsets[name]
        count, cells = metrics.get(size, 0), [f"{metrics[key]:.4f}" if key in metrics else "" for key in others]
        if accuracy:
            share = metrics.get(accuracy, math.nan)
            interval = "{:.3f} to {:.3f}".format(*wilson_interval(share, count)) if count and 0 <= share <= 1 else ""
            cells = [f"{share:.4f}", interval, *cells]
        table.add_row(*map(Text, (name or "(all)", f"{count:,.0f}", *cells)))
    Console(highlight=False, width=_WIDEST).print(table)  # A narrower console would shorten the numbers.
    if skipped := {why: len(rows) for why, rows in split.account.remarked()[0].items() if why != FILTERED}:
        reasons = ", ".join(f"{count} as {printable(why)}" for why, count in skipped.items())
        print(f"  {sum(skipped.values())} of {len(split.rows)} rows were skipped, and do not count here: {reasons}.")
