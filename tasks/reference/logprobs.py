"""The reference pass: computes a fixed model's log-probs for a split, caches them, and adds them to its batches."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules import BaseDM, Batch, Needs, PacklightError
from datamodules.batching.loaders import Loaders
from datamodules.batching.needs import Select, Selection
from datamodules.batching.sampler import Loop
from datamodules.core.digests import digest_of
from datamodules.core.example import Column, Unit
from datamodules.core.ranks import from_first_rank, gathered, rank_and_count, together
from datamodules.core.writing import replacing
from datamodules.store.dataset import columns_of
from datamodules.store.journal import Journal
from datamodules.store.split import Added, Split
from tasks.backbone.layout import fastest_layout
from tasks.backbone.model import Backbone
from tasks.backbone.sequences import target_counts
from tasks.backbone.view import ModelView
from tasks.weights.fingerprint import settings_fingerprint, state_fingerprint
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
    if not isinstance(data, BaseDM):
        raise PacklightError(f"A Packlight DataModule is needed here, and this is a {type(data).__name__}.")
    backbone = Backbone(backbone)  # This also takes a Backbone that DDP has wrapped, and a bare model.
    view, loaders = ModelView(backbone.model), data.batch_loaders.for_needs(Needs())
    view.require_language_model()
    check_embeddings(view.base, type(view.base).__name__, data.tokenizer, data.base_options.model_name)
    if not (splits := labelled_splits(loaders, ("train", "val", "test"))):
        raise PacklightError("add_reference needs train, val or test data with tokens to predict, and there is none.")
    with view.own_autocast():
        key = digest_of([state_fingerprint(view.model), settings_fingerprint(view)])
        reference = ReferencePass(loaders, "reference", "the reference model", lambda: key, lambda: backbone, True)
        for split in splits:
            split.added.by_program |= reference.columns(split)
            split.added.by_run = {}


def labelled_splits(loaders: Loaders, names: Iterable[str]) -> list[Split]:
    """Those of the splits that exist and have targets."""
    with together():
        found = [loaders.splits[name] for name in names if loaders.splits.has(name) and not loaders.holds_prompts(name)]
    return found


@dataclass
class ReferencePass:
    """A fixed model whose log-probs a loss needs. Its weights are asked for only if the cache lacks the answer."""

    loaders: Loaders
    """If their needs `select` some sequences, the others are not computed, and get NaN."""
    role: str
    """The start of the batch keys, such as `reference`."""
    description: str
    key: Callable[[], str]
    """Gives a digest of the weights and the precision."""
    backbone: Callable[[], Backbone]
    checks_stored: bool
    """Whether log-probs that the rows bring are expected to come from this model."""
    scores_each_token: bool = False

    def columns(self, split: Split) -> dict[str, Added]:
        """The role's batch keys for this split. A pair that has both its log-probs in its row keeps them."""
        select = self.loaders.needs.select
        if self.scores_each_token:
            logprobs = self._cached_logprobs(self._selection(split, select), "target")
            return {f"{self.role}_token_logprobs": Added(Column("target"), logprobs)}

        # Two sequences are a chosen and a rejected one, unless the task says what each sequence is.
        are_described = any(c.unit == "sequence" for c in columns_of(self.loaders.splits.dataset(split.name)).values())
        are_pairs = (split.sizes["sequences"] == 2).all() and not are_described
        pair_keys = [f"{self.role}_{side}" for side in _SIDES] if are_pairs else []
        logprobs = np.full(split.added.bounds("sequence")[-1], np.nan, np.float32)
        if pair_keys:
            stored = np.stack([split.values(key) for key in pair_keys], 1)
            examples = np.flatnonzero(~np.isnan(stored).any(1))
            logprobs.reshape(-1, 2)[examples] = stored[examples]
            if len(examples) and self.checks_stored:
                spread = np.unique(examples[np.linspace(0, len(examples) - 1, _SPOT_CHECKS).astype(int)])
                self._spot_check(split, spread, stored[spread])
        if np.isnan(logprobs).any():
            selection = self._selection(split, None if are_pairs else select)
            logprobs = np.where(np.isnan(logprobs), self._cached_logprobs(selection, "sequence"), logprobs)

        columns = {key: Added(Column(), logprobs[side::2]) for side, key in enumerate(pair_keys)}
        key, first = f"{self.role}_logprobs", split.example(0)
        if key not in first.values or key in first.added:  # A task's own value of this name stays.
            columns[key] = Added(Column("sequence"), logprobs)
        return columns

    def _cached_logprobs(self, selection: Selection, unit: Unit) -> Floats:
        """One number for each sequence or target of the split, example by example."""
        split = selection.split
        path = split.folder / f"logprobs-{digest_of([self.key(), split.digest, selection.digest, unit])}.npy"
        cached = _load(path)
        if all(gathered(cached is not None)) and cached is not None:
            return cached
        journal, is_saved = Journal(path.with_suffix(".progress"), path.stem, len(split)), False
        try:
            self._run_pass(selection, unit, journal)
            logprobs = np.full(split.added.bounds(unit)[-1], np.nan, np.float32)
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
        return logprobs

    def _run_pass(self, selection: Selection, unit: Unit, journal: Journal) -> None:
        backbone, split = self.backbone(), selection.split
        loader = self._fastest_loaders(selection.needs.select).loader(split.name, Loop(), training=False)
        score = backbone.token_logprobs if unit == "target" else backbone.logprobs
        title = f"{self.role.capitalize()} log-probs ({split.name})"
        if done := int(journal.done.sum()):
            loader.sampler.skip(journal.done)
            self.loaders.splits.log.once(
                f"{title}: going on from an earlier attempt, which did {done} of {len(split)} examples."
            )
        with ModelView(backbone.model).evaluating():
            for batch in tqdm(loader, title, disable=rank_and_count()[0] != 0, leave=False):
                numbers, indices = _by_example(batch, score(batch), unit), batch["index"].tolist()
                ends = np.cumsum([len(selection.places(index, unit)) for index in indices])
                results = zip(indices, np.split(numbers, ends[:-1]), strict=True)
                journal.add(
                    [] if batch["filler"] else [{"index": i, "logprobs": found.tolist()} for i, found in results]
                )

    def _spot_check(self, split: Split, examples: NDArray[np.int64], stored: Floats) -> None:
        """Warns if stored log-probs differ from this model's by more than its precision explains."""
        backbone = self.backbone()
        view = ModelView(backbone.model)
        batch = self._fastest_loaders().collate_fn(split.name)([split.example(i) for i in examples.tolist()])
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

    def _selection(self, split: Split, select: Select | None) -> Selection:
        return self.loaders.for_needs(Needs(select=select)).selection(split.name)

    def _fastest_loaders(self, select: Select | None = None) -> Loaders:
        """The pass takes the fastest layout that its own model has, whatever training uses."""
        needs = fastest_layout(self.backbone(), self.loaders)
        return self.loaders.for_needs(replace(needs, select=select, predicts_tokens=True))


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
