"""The reference pass: computes a frozen model's log-probs for a split, caches them, and adds them to its batches."""

import base64
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules import BaseDM, Batch, Needs, PacklightError
from datamodules.batching.loaders import Loaders
from datamodules.batching.model_needs import Select, Selection
from datamodules.batching.sampler import LoopSettings
from datamodules.core.digests import digest_of
from datamodules.core.example import Column, Unit
from datamodules.core.ranks import gathered, on_first_rank, together
from datamodules.store.result_journal import Journal
from datamodules.store.split import AddedColumn, Split
from datamodules.store.task_dataset import columns_of
from packlight.backbone import Backbone
from packlight.model_view import ModelView
from packlight.rank_logging import rank_and_count
from tasks.backbone.layout_choice import fastest_layout
from tasks.reference.logprob_cache import Floats, broadcast_cached, read_cached, write_cached
from tasks.reference.stored_logprob_check import SIDES, excess_errors, refuse_mismatches
from tasks.weights.fingerprint import settings_fingerprint, state_fingerprint
from tasks.weights.loading import check_embeddings

Score = Callable[[Backbone, Batch], NDArray[Any]]
"""A function that returns an entry for each of a batch's sequences or targets."""


def add_reference(data: BaseDM, backbone: Backbone) -> None:
    """Makes the batches of `train`, `val` and `test` carry this model's log-probs, as its weights are now.

    Batches get `reference_logprobs`, with one number for each sequence. Pairs also get the two halves of it as
    `reference_chosen` and `reference_rejected`. Log-probs stored in the rows are treated as `stored_logprobs` says.
    The result is cached. If `torch.distributed` is running, every rank must call this, and each computes a share.
    """
    if not isinstance(data, BaseDM):
        raise PacklightError(f"A Packlight DataModule is needed here, and this is a {type(data).__name__}.")
    backbone = Backbone(backbone)  # This also takes a Backbone that DDP has wrapped, and a bare model.
    view, loaders = ModelView(backbone.model), data.batch_loaders.for_needs(Needs())
    view.require_language_model()
    check_embeddings(view.base, type(view.base).__name__, data.tokenizer, data.base_options.model_name)
    if not (splits := labelled_splits(loaders, ("train", "val", "test"))):
        raise PacklightError("add_reference needs train, val or test data with tokens to predict, and there is none.")
    with view.model_autocast():
        key = digest_of([state_fingerprint(view.model), settings_fingerprint(view)])
        reference = ReferencePass(
            loaders, "reference", "the reference model", lambda: key, lambda: backbone, view.rounding_step
        )
        for split in splits:
            split.added.by_program |= reference.columns(split)
            split.added.by_run = {}


def labelled_splits(loaders: Loaders, names: Iterable[str]) -> list[Split]:
    """The named splits that exist and have targets."""
    with together():
        found = [loaders.splits[name] for name in names if loaders.splits.has(name) and not loaders.holds_prompts(name)]
    return found


@dataclass
class ReferencePass:
    """Computes the log-probs of a frozen model that a loss needs. The model is loaded only on a cache miss."""

    loaders: Loaders
    """The data's loaders. If their needs `select` some sequences, the others are not computed, and get NaN."""
    role: str
    """The prefix of the batch keys, such as `reference`."""
    description: str
    key: Callable[[], str]
    """Gives a digest of the weights and the precision."""
    backbone: Callable[[], Backbone]
    rounding_step: float
    scores_each_token: bool = False
    top: tuple[int, int] | None = None
    """With k and the trained model's vocabulary size, the pass finds each target's k likeliest tokens."""
    keep: Callable[[str, Callable[[], Floats], Floats], Floats] = lambda name, compute, targets: compute()
    """Returns stored or computed log-probs, given the sequences' name, a function to compute them and target counts."""

    def columns(self, split: Split) -> dict[str, AddedColumn]:
        """The role's batch keys for this split."""
        select = self.loaders.needs.select
        if self.top:
            return self._likeliest_tokens(self._selection(split, select), *self.top)
        if self.scores_each_token:
            return {
                f"{self.role}_token_logprobs": AddedColumn(
                    Column("target"), self._target_logprobs(self._selection(split, select))
                )
            }

        # Two sequences are a chosen and a rejected one, unless the task says what each sequence is.
        are_described = any(c.unit == "sequence" for c in columns_of(self.loaders.splits.dataset(split.name)).values())
        are_pairs = (split.sizes["sequences"] == 2).all() and not are_described
        pair_keys = [f"{self.role}_{side}" for side in SIDES] if are_pairs else []
        if pair_keys:
            logprobs = self._pair_logprobs(split, np.stack([split.values(key) for key in pair_keys], 1)).ravel()
        else:
            logprobs = self._logprobs(self._selection(split, select), "sequence")

        columns = {key: AddedColumn(Column(), logprobs[side::2]) for side, key in enumerate(pair_keys)}
        key, first = f"{self.role}_logprobs", split.example(0)
        if key not in first.values or key in first.added:  # A value that the task gives this name stays.
            columns[key] = AddedColumn(Column("sequence"), logprobs)
        return columns

    def _likeliest_tokens(self, selection: Selection, k: int, size: int) -> dict[str, AddedColumn]:
        """The columns of each target's top-k tokens. Too large for a checkpoint, they stay on disk in the cache."""
        dtype = np.dtype([("ids", np.min_scalar_type(size - 1), (k,)), ("logprobs", np.float32, (k,))])

        def score(backbone: Backbone, batch: Batch) -> NDArray[Any]:
            entries = np.zeros(len(batch["target_index"]), dtype)
            entries["ids"], entries["logprobs"] = (part.cpu().numpy() for part in backbone.top_tokens(batch, k, size))
            return entries

        name = digest_of([self.key(), selection.split.digest, selection.digest, k, size])
        entries = self._cached(name, selection, "target", score, np.zeros((), dtype))
        kinds = {"ids": "int64", "logprobs": "float32"}
        return {
            f"{self.role}_{part}": AddedColumn(Column("target", kinds[part], (k,)), entries[part]) for part in kinds
        }

    def _target_logprobs(self, selection: Selection) -> Floats:
        """One log-prob for each target. A sampler's stored ones are trusted, and only `RatioCheck` checks them."""
        is_previous = self.loaders.needs.as_sampled and self.role == "previous"
        split, is_used = selection.split, is_previous and self.loaders.options.stored_logprobs != "ignore"
        if not is_used or "sampled_logprobs" not in split.example(0).values:
            return self._logprobs(selection, "target")
        stored = np.concatenate([split.example(index).values["sampled_logprobs"] for index in range(len(split))])
        return (
            np.where(np.isnan(stored), self._logprobs(selection, "target"), stored)
            if np.isnan(stored).any()
            else stored
        )

    def _pair_logprobs(self, split: Split, stored: Floats) -> Floats:
        """The pairs' log-probs, [examples, 2]. The rows' `stored` ones replace the model's only if the user says so."""
        policy = self.loaders.options.stored_logprobs
        is_used = ~np.isnan(stored.sum(1)) & (policy == "use")
        if cut := int(np.count_nonzero(split.sizes["cut"][is_used])):
            self.loaders.splits.log.once(
                f"max_length cuts {cut} of the {split.name} pairs, and their stored log-probs are used as they are."
            )
        if is_used.all():
            return stored
        actual = self._logprobs(self._selection(split, None), "sequence").reshape(-1, 2)
        if policy == "check" and not np.isnan(stored).all():
            excess = excess_errors(stored, actual, split.sizes["targets"][:, None] / 2, self.rounding_step)
            refuse_mismatches(split, stored, actual, excess, self.role, self.description)
        return np.where(is_used[:, None], stored, actual)

    def _logprobs(self, selection: Selection, unit: Unit) -> Floats:
        """One number for each sequence or target of the split, example by example."""
        sequences, is_tempered = (
            [selection.split.digest, selection.digest, unit],
            self.loaders.needs.as_sampled and unit == "target",
        )
        sequences += ["tempered"] * (is_tempered and "temperature" in selection.split.example(0).values)

        def score(backbone: Backbone, batch: Batch) -> Floats:
            if unit == "sequence":
                return backbone.logprobs(batch).cpu().numpy()
            return backbone.token_logprobs(batch, batch.get("temperature", 1.0) if is_tempered else 1.0).cpu().numpy()

        def cached() -> Floats:
            return self._cached(
                digest_of([self.key(), *sequences]), selection, unit, score, np.array(np.nan, np.float32)
            )

        sizes = selection.split.sizes
        targets = np.repeat(sizes["targets"] / sizes["sequences"], sizes["sequences"]) if unit == "sequence" else 1
        return self.keep(digest_of(sequences), cached, np.asarray(targets, np.float32))

    def _cached(self, name: str, selection: Selection, unit: Unit, score: Score, blank: NDArray[Any]) -> NDArray[Any]:
        """An entry for each `unit` of the split. Those that the model does not select are `blank`."""
        split = selection.split
        cache, bounds = split.cache, split.added.bounds(unit)
        cached = read_cached(cache, name, bounds[-1])
        if all(gathered(cached is not None)) and cached is not None:
            return cached
        journal, is_saved = Journal(cache / "reference" / f"logprobs-{name}.progress", name, len(split)), False

        def by_example() -> Iterator[NDArray[Any]]:
            for index in range(len(split)):
                entries = np.full(bounds[index + 1] - bounds[index], blank)
                if result := journal.get(index):
                    found = np.frombuffer(base64.b64decode(result["entries"]), blank.dtype)
                    entries[selection.places(index, unit) - bounds[index]] = found
                yield entries

        try:
            self._run_pass(selection, unit, score, journal)
            on_first_rank(lambda: write_cached(cache, name, by_example(), blank.dtype, bounds[-1]))
            is_saved = True
        finally:
            journal.close(keep=not is_saved)
        return broadcast_cached(cache, name, blank.dtype, bounds[-1])

    def _run_pass(self, selection: Selection, unit: Unit, score: Score, journal: Journal) -> None:
        backbone, split = self.backbone(), selection.split
        loader = self._fastest_loaders(selection.needs.select).loader(split.name, LoopSettings(), training=False)
        title = f"{self.role.capitalize()} log-probs ({split.name})"
        if done := int(journal.done.sum()):
            loader.sampler.skip(journal.done)
            self.loaders.splits.log.once(
                f"{title}: going on from an earlier attempt, which did {done} of {len(split)} examples."
            )
        with ModelView(backbone.model).evaluating():
            for batch in tqdm(loader, title, disable=rank_and_count()[0] != 0, leave=False):
                entries, indices = _by_example(batch, score(backbone, batch), unit), batch["index"].tolist()
                ends = np.cumsum([len(selection.places(index, unit)) for index in indices])
                texts = (base64.b64encode(found.tobytes()).decode() for found in np.split(entries, ends[:-1]))
                results = [{"index": index, "entries": text} for index, text in zip(indices, texts, strict=True)]
                journal.add([] if batch["filler"] else results)

    def _selection(self, split: Split, select: Select | None) -> Selection:
        return self.loaders.for_needs(Needs(select=select)).selection(split.name)

    def _fastest_loaders(self, select: Select | None = None) -> Loaders:
        """Loaders with the fastest layout that the frozen model supports, whichever layout training uses."""
        needs = fastest_layout(self.backbone(), self.loaders)
        return self.loaders.for_needs(replace(needs, select=select, predicts_tokens=True, weighted=True))


def _by_example(batch: Batch, values: NDArray[Any], unit: Unit) -> NDArray[Any]:
    """Reorders a batch's values for its sequences or targets, so that those of each example are together."""
    example_indices = batch["sequence_example"][batch["target_sequence"] if unit == "target" else slice(None)]
    return values[example_indices.argsort(stable=True).cpu().numpy()]
