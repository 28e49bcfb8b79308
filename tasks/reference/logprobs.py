"""The reference pass: computes a fixed model's log-probs for a split, caches them, and adds them to its batches."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules import BaseDM, Batch, Example, Needs, PacklightError
from datamodules.base import pipeline_of
from datamodules.batching.loaders import Pipeline
from datamodules.batching.needs import Selection
from datamodules.batching.sampler import Loop
from datamodules.core.digests import digest_of
from datamodules.core.example import Unit
from datamodules.core.ranks import from_first_rank, gathered, rank_and_count, together
from datamodules.core.writing import replacing
from datamodules.store.dataset import declared_units
from datamodules.store.journal import Journal
from datamodules.store.split import Column, Split
from tasks.backbone.fingerprint import settings_fingerprint, weights_fingerprint
from tasks.backbone.model import Backbone
from tasks.backbone.sequences import target_counts
from tasks.backbone.view import ModelView
from tasks.training.layout import fastest_layout
from tasks.weights.loading import check_embeddings

_SIDES = ("chosen", "rejected")
_SPOT_CHECKS = 4

Floats = NDArray[np.float32]


def add_reference(data: BaseDM, backbone: Backbone) -> None:
    """Makes the batches of `train`, `val` and `test` carry this model's log-probs, as its weights are now.

    Batches get `reference_logprobs`, with one number for each sequence. Pairs also get the two halves of it as
    `reference_chosen` and `reference_rejected`, and log-probs that their rows bring are kept. The result is cached.
    If `torch.distributed` is running, every rank must call this, and each computes a share.
    """
    pipeline = pipeline_of(data)
    backbone = Backbone(backbone)  # This also takes a Backbone that DDP has wrapped, and a bare model.
    view = ModelView(backbone.model)
    view.require_language_model()
    check_embeddings(view.base, type(view.base).__name__, data.tokenizer, data.hparams["model_name"])
    names = labelled_splits(pipeline, ("train", "val", "test"))
    if not names:
        raise PacklightError("add_reference needs train, val or test data with tokens to predict, and there is none.")
    with view.own_autocast():
        key = digest_of([weights_fingerprint(view), settings_fingerprint(view)])
        scorer = ReferencePass("reference", "the reference model", lambda: key, lambda: backbone, checks_stored=True)
        for name in names:
            split = pipeline.catalog.split(name)
            split.added |= scorer.columns(pipeline, split)
            split.added_for_run = {}


def labelled_splits(pipeline: Pipeline, names: Iterable[str]) -> list[str]:
    """Those of the splits that exist and have targets."""
    with together():
        found = [name for name in names if pipeline.catalog.has(name) and not pipeline.holds_prompts(name)]
    return found


@dataclass
class ReferencePass:
    """A fixed model whose log-probs a loss needs. Its weights are asked for only if the cache lacks the answer."""

    role: str
    """The start of the batch keys, such as `reference`."""
    description: str
    key: Callable[[], str]
    """Gives a digest of the weights and the precision."""
    backbone: Callable[[], Backbone]
    checks_stored: bool
    """Whether log-probs that the rows bring are expected to come from this model."""
    scores_each_token: bool = False
    select: Callable[[Example], Sequence[int]] | None = None
    """The sequences that the loss uses, as in `Needs`. The others are not computed, and get NaN."""

    def columns(self, pipeline: Pipeline, split: Split) -> dict[str, Column]:
        """The role's batch keys for this split. A pair that has both its log-probs in its row keeps them."""
        if self.scores_each_token:
            logprobs = self._cached_logprobs(
                pipeline, pipeline.selection(split.name, Needs(select=self.select)), "target"
            )
            return {f"{self.role}_token_logprobs": Column(logprobs, "target")}

        # Two sequences are a chosen and a rejected one, unless the task says what each sequence is.
        are_described = "sequence" in declared_units(pipeline.catalog.dataset(split.name)).values()
        are_pairs = (split.sizes["sequences"] == 2).all() and not are_described
        pair_keys = [f"{self.role}_{side}" for side in _SIDES] if are_pairs else []
        logprobs = np.full(split.bounds("sequence")[-1], np.nan, np.float32)
        if pair_keys:
            stored = np.stack([split.values(key) for key in pair_keys], 1)
            examples = np.flatnonzero(~np.isnan(stored).any(1))
            logprobs.reshape(-1, 2)[examples] = stored[examples]
            if len(examples) and self.checks_stored:
                spread = np.unique(examples[np.linspace(0, len(examples) - 1, _SPOT_CHECKS).astype(int)])
                self._spot_check(pipeline, split, spread, stored[spread])
        if np.isnan(logprobs).any():
            selection = pipeline.selection(split.name, Needs(select=None if are_pairs else self.select))
            logprobs = np.where(np.isnan(logprobs), self._cached_logprobs(pipeline, selection, "sequence"), logprobs)

        columns = {key: Column(logprobs[side::2]) for side, key in enumerate(pair_keys)}
        key, first = f"{self.role}_logprobs", split.example(0)
        if key not in first.values or key in first.added:  # A task's own value of this name stays.
            columns[key] = Column(logprobs, "sequence")
        return columns

    def _cached_logprobs(self, pipeline: Pipeline, selection: Selection, unit: Unit) -> Floats:
        """One number for each sequence or target of the split, example by example."""
        split = selection.split
        path = split.store.folder / f"logprobs-{digest_of([self.key(), split.digest, selection.digest, unit])}.npy"
        cached = _load(path)
        if all(gathered(cached is not None)) and cached is not None:
            return cached
        journal, is_saved = Journal(path.with_suffix(".progress"), path.stem, len(split)), False
        try:
            self._run_pass(pipeline, selection, unit, journal)
            logprobs = np.full(split.bounds(unit)[-1], np.nan, np.float32)
            for result in filter(None, map(journal.get, range(len(split)))):
                logprobs[selection.places(result["index"], unit)] = result["logprobs"]
            logprobs = from_first_rank(logprobs)
            with together():
                if _load(path) is None:  # Ranks on other machines may each have a cache of their own.
                    with replacing(path) as file:
                        np.save(file, logprobs)
            is_saved = True
        finally:
            journal.close(keep=not is_saved)
            pipeline.done.pop(split.name, None)
        return logprobs

    def _run_pass(self, pipeline: Pipeline, selection: Selection, unit: Unit, journal: Journal) -> None:
        backbone, split = self.backbone(), selection.split
        needs = replace(self._needs(pipeline), select=selection.needs.select)
        loader = pipeline.loader(split.name, needs, Loop(), training=False)
        score = backbone.token_logprobs if unit == "target" else backbone.logprobs
        title = f"{self.role.capitalize()} log-probs ({split.name})"
        if done := int(journal.done.sum()):
            pipeline.done[split.name] = journal.done
            pipeline.log.once(f"{title}: going on from an earlier attempt, which did {done} of {len(split)} examples.")
        with ModelView(backbone.model).evaluating():
            for batch in tqdm(loader, title, disable=rank_and_count()[0] != 0, leave=False):
                numbers, indices = _by_example(batch, score(batch), unit), batch["index"].tolist()
                ends = np.cumsum([len(selection.places(index, unit)) for index in indices])
                results = zip(indices, np.split(numbers, ends[:-1]), strict=True)
                journal.add([] if batch["filler"] else [{"index": i, "logprobs": own.tolist()} for i, own in results])

    def _spot_check(self, pipeline: Pipeline, split: Split, examples: NDArray[np.int64], stored: Floats) -> None:
        """Warns if stored log-probs differ from this model's by more than its precision explains."""
        backbone = self.backbone()
        view = ModelView(backbone.model)
        batch = pipeline.collate_fn(split.name, self._needs(pipeline))([split.example(i) for i in examples.tolist()])
        with view.evaluating():
            actual = _by_example(batch, backbone.logprobs(batch)).reshape(-1, 2)
        counts = _by_example(batch, target_counts(batch)).reshape(-1, 2)
        excess = np.abs(stored - actual) - _rounding_error(view, actual, counts)
        if not (excess <= 0).all() and rank_and_count()[0] == 0:
            example, side = divmod(int(excess.argmax()), 2)
            warnings.warn(
                f"The stored {self.role} log-probs of the {split.name} data do not fit {self.description}: "
                f"{split.locate(split.sizes['row'][examples[example]])} has {stored[example, side]:.3f} for its "
                f"{_SIDES[side]} reply, where the model gives {actual[example, side]:.3f}. They are used, but may "
                "come from another model, precision, template or max_length. Remove those columns to have them "
                "computed.",
                stacklevel=1,
            )

    def _needs(self, pipeline: Pipeline) -> Needs:
        """The pass takes the fastest layout that its own model has, whatever training uses."""
        return replace(fastest_layout(self.backbone(), pipeline), predicts_tokens=True)


def _by_example(batch: Batch, values: torch.Tensor, unit: Unit = "sequence") -> Floats:
    """Reorders a batch's values for its sequences or targets, so that those of each example are together."""
    owners = batch["sequence_example"][batch["target_sequence"] if unit == "target" else slice(None)]
    return values[owners.argsort(stable=True)].cpu().numpy()


def _rounding_error(view: ModelView, logprobs: Floats, targets: Floats) -> NDArray[np.floating]:
    """How far rounding can move a summed log-prob. Errors at single tokens mostly cancel, hence the square root."""
    step = view.rounding_step
    return max(16 * step, 1e-3) * np.sqrt(targets) + max(step / 4, 2e-6) * np.abs(logprobs)


def _load(path: Path) -> Floats | None:
    """The cached log-probs, or None if the file is missing or damaged."""
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError):
        return None
