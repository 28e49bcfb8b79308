"""Callbacks that write a command's results: the metrics of `validate` and `test`, and a line for each row."""

import json
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules import BaseDM, Batch
from datamodules.batching.sampler import PlanSampler
from datamodules.core.digests import digest_of
from datamodules.core.ranks import on_first_rank, together
from datamodules.core.urls import redacted
from datamodules.preparing.cache import source_digest
from datamodules.report.predictions import write_predictions
from datamodules.store.result_journal import Journal, Result
from packlight.batch_helpers import to_device
from packlight.errors import PacklightError
from packlight.model_view import ModelView
from tasks.base import BaseTask
from tasks.evaluation.results import CollectMetrics, print_results, write_results
from tasks.metrics import Outcome
from tasks.weights.fingerprint import settings_fingerprint, state_fingerprint


class WriteResults(Callback):
    """Writes each row's results. Progress goes to a hidden journal beside the output, so a rerun skips what is done."""

    def __init__(self, path: Path, data: BaseDM, split: str, settings: object = None) -> None:
        """`settings` is whatever decides the results besides the model, the data and the precision."""
        self._path, self._data, self._split, self._settings = path, data, split, settings
        self._journal: Journal | None = None
        self._is_worth_keeping = split == "predict"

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
                    self._is_worth_keeping = False
                    raise PacklightError(
                        f"The model's result for {split.locate(split.position(result['row']))} is not finite, so "
                        "nothing is written. Use weights that have not diverged, or a higher precision."
                    ) from None
        self._journal.add(outputs or [])

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *args: Any) -> None:
        with trainer.precision_plugin.forward_context():
            results = _results_with_losses(pl_module, batch, self._split)
        self.on_predict_batch_end(trainer, pl_module, results)

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Writes the file.

        Lightning calls this hook after every successful run, even one with no batch or other hook.
        """
        splits, submission_row = self._data.prepared_splits, self._data.submission_row
        results = self._journal.get if self._journal else lambda index: None
        dataset = splits.dataset(self._split)
        on_first_rank(lambda: write_predictions(self._path, splits[self._split], dataset, results, submission_row))
        if self._split == "predict" and trainer.is_global_zero:
            _report_unfinished(filter(None, map(results, range(len(splits[self._split])))))
        self._close(keep=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(keep=self._is_worth_keeping)

    def _close(self, keep: bool) -> None:
        if self._journal is not None:
            self._journal.close(keep)

    def _key(self, trainer: Trainer, module: LightningModule) -> str:
        parts = [self._data.prepared_splits[self._split].key, state_fingerprint(module)]
        options = {name: value for name, value in module.hparams.items() if name != "forward_tokens"}
        parts += [type(module).__qualname__, repr(options), trainer.precision, repr(self._settings)]
        parts.append(source_digest(type(module)))
        if isinstance(module, BaseTask):
            parts.append(settings_fingerprint(ModelView(module.backbone)))
        return digest_of(parts)


def _report_unfinished(results: Iterable[Result]) -> None:
    """Logs how many samples hit the token limit. Only the results of `generate` say so."""
    counts = Counter(flag for result in results if "completion_ids" in result for flag in result.get("unfinished", ()))
    if total := counts.total():
        remedy = " To let them end, raise --max_new_tokens." * bool(counts[True])
        rank_zero_info(f"{counts[True]} of {total} samples ({counts[True] / total:.0%}) hit the token limit.{remedy}")


def _results_with_losses(module: BaseTask, batch: Batch, split: str) -> list[Result]:
    """What `predict` gives for the batch that has just been evaluated, with each example's loss."""
    loaders, outcome = module.attached_data().batch_loaders, module.last_outcome
    if outcome is None:
        raise PacklightError(
            "--output needs the losses that BaseTask's own validation_step and test_step find. "
            "If your class overrides those steps, call super() in them."
        )
    whole = batch
    if loaders.needs.select is not None:  # The loss left some sequences out, and a prediction has them all.
        examples: list[Any] = list(map(loaders.splits[split].example, batch["index"].tolist()))
        collate = loaders.for_needs(replace(loaders.needs, select=None)).collate_fn(split)
        whole = to_device(collate(examples, float(batch["loss_scale"])), module.device)
    values = {name: _by_example(module, batch, outcome, name) for name in _values_to_write(outcome)}
    results = module.predict_step(whole)
    return [result | {name: numbers[at] for name, numbers in values.items()} for at, result in enumerate(results)]


def _values_to_write(outcome: Outcome) -> dict[str, torch.Tensor]:
    """The losses to write with the results. Generated replies have no loss, so they get their metrics."""
    if outcome.losses is None:
        return dict(outcome.means)
    return {"loss": outcome.losses if outcome.terms is None else outcome.losses / outcome.terms}


def _by_example(module: BaseTask, batch: Batch, outcome: Outcome, name: str) -> list[float | None]:
    """Each example's mean of the loss, or of another metric."""
    values, count = _values_to_write(outcome)[name].detach().float().flatten().cpu(), len(batch["row"])
    owners = module.units.owners_for("--output needs", batch, outcome, name, len(values))
    sums, sizes = torch.zeros(count).float().index_add(0, owners.cpu(), values), owners.bincount(minlength=count)
    return [total / size if size else None for total, size in zip(sums.tolist(), sizes.tolist(), strict=True)]


class ShowResults(CollectMetrics):
    """Prints an evaluation's table and writes its file, in whichever process has run it."""

    def __init__(self, prints: bool, path: Path | None, shown: str | None, model: str) -> None:
        """`shown` is the name that the user gave the file, which may be a URL that it is then sent to."""
        super().__init__()
        self._prints, self._path, self._shown, self._model = prints, path, shown and redacted(shown), model

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not (trainer.is_global_zero and (self._prints or self._path) and self.table and (results := self.results())):
            return
        if self._prints:
            print_results(results, len(self.table.split.rows))
        if self._path:
            try:
                write_results({"model": self._model, **results}, self._path)
                rank_zero_info(f"The results are in {self._shown or self._path}")
            except PacklightError as error:
                rank_zero_warn(f"The results are not kept. {error}")
