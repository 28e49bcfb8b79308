"""Builds data loaders from prepared splits. `Loaders.loader` shows every stage. Nothing here runs a model."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from datamodules.batching.bin_packing import Ints
from datamodules.batching.collator import Collator
from datamodules.batching.epoch_plan import BudgetPlan, CountPlan, Plan, Pool
from datamodules.batching.model_needs import Needs, Selection
from datamodules.batching.sampler import Batches, Loader, LoopSettings, PlanSampler, SubsetSampler, make_loader
from datamodules.batching.source_mixing import mix_entries
from datamodules.options import DataOptions
from datamodules.preparing.splits import Splits
from packlight.batches import Padding
from packlight.errors import PacklightError, check_at_least
from packlight.layouts import FLAT_LAYOUTS, common_prefix, fitting_bounds, round_up
from packlight.rank_logging import rank_and_count

_SORT_WINDOW = {True: 100_000, False: 8192}
"""Examples are sorted by their tokens this many at a time, in training and in evaluation, which bounds the memory."""
_PREFIX_SAMPLE_SIZE = 101


@dataclass(frozen=True)
class Loaders:
    """A DataModule's splits as one model wants them batched. It holds no state, so any number may exist at once."""

    options: DataOptions
    splits: Splits
    collator_class: type[Collator]
    layouts: tuple[str, ...]
    """The layouts that `packing="auto"` may choose, best first."""
    needs: Needs
    model_name: str = "the model"
    """What messages call the model."""

    def for_needs(self, needs: Needs) -> "Loaders":
        return replace(self, needs=needs)

    def loader(self, name: str, loop: LoopSettings, training: bool) -> Loader:
        """The loader of a split: sources become rows, rows become cached examples, and a plan batches those by rank."""
        selection, collate, log_once = self.selection(name), self.collate_fn(name), self.splits.log.once
        self._check(selection, collate)
        check_at_least(1, accumulate_grad_batches=loop.accumulation)
        micro_batches = rank_and_count()[1] * loop.accumulation
        if budget := self.options.max_tokens:
            log_once(f"Batches are filled up to max_tokens ({budget}), so batch_size is not used.")

        def sampler_of(part: Selection) -> PlanSampler:
            plan = self.plan(part, self.layout(name), micro_batches, training, loop.is_sampled)
            if training and isinstance(plan, BudgetPlan) and plan.oversized:
                log_once(f"{plan.oversized} examples are above max_tokens, and each makes a batch by itself.")
            tokens = part.sizes["packed"] if training and self.needs.scales_tokens else None
            terms = part.sizes["terms"] * (part.sizes["weight"].astype(np.float64) if self.needs.weighted else 1)
            return PlanSampler(plan, part.indices, terms, loop, tokens)

        sampler: PlanSampler | SubsetSampler
        if subsets := selection.split.subsets:
            sampler = SubsetSampler({value: sampler_of(selection.within(part)) for value, part in subsets.items()})
        else:
            sampler = sampler_of(selection)
        batches = Batches(selection.split, collate, protect_floats=loop.casts_floats)
        return make_loader(batches, sampler, self.options.num_workers, loop.pin_memory)

    def selection(self, name: str) -> Selection:
        return Selection(self.splits[name], self.splits.dataset(name), self.needs)

    def holds_prompts(self, name: str) -> bool:
        """Whether a split is for generation, which shows in that it has no token for a language model to predict."""
        return self.collator_class.predicts_tokens and not self.splits[name].has_targets

    def layout(self, name: str, packing: str | None = None) -> str:
        """The layout of a split's batches, under the DataModule's `packing` unless another is given."""
        packing = packing or self.options.packing
        layout = self.needs.layout if packing == "auto" else packing
        return "bucketed" if layout in FLAT_LAYOUTS and self.holds_prompts(name) else layout

    def multiple(self, layout: str) -> int:
        """The width of each batch is padded to a multiple of this."""
        if self.options.pad_to_max_length:
            budget = self.options.max_tokens if layout in FLAT_LAYOUTS else None
            return budget or self.splits.tokenization.encoder.max_length
        return self.options.pad_to_multiple_of or 1

    def plan(
        self, selection: Selection, layout: str, micro_batches: int, training: bool, is_sampled: bool = False
    ) -> Plan:
        options = self.options
        if self.needs.repads and layout in FLAT_LAYOUTS:
            layout = "bucketed" if options.packing == "auto" or not training else "padded"
        multiple, budget = self.multiple(layout), options.max_tokens
        pool = pool_of(selection, layout, multiple, options.seed if training else None, options.group_prompts)
        if training:
            pool = self._mixed(pool, selection)
        elif is_sampled:  # The order is the same in every evaluation.
            pool = replace(pool, fixed_order=pool.rng(0).permutation(len(selection)), overlaps=None)
        if not budget:
            return CountPlan(pool, micro_batches, options.batch_size)
        if layout in FLAT_LAYOUTS:  # The padding at the end of a pack has to fit the budget too.
            budget = budget // multiple * multiple or budget
        if layout == "shared":
            pool = with_shared_costs(pool, selection, budget)
        return BudgetPlan(pool, micro_batches, budget)

    def collate_fn(self, name: str) -> Collator:
        layout, is_prompts = self.layout(name), self.holds_prompts(name)
        left = self.options.padding_side == "left" or is_prompts
        padding = Padding(self.splits.tokenization.codec.pad_id, self.multiple(layout), left)
        return self.collator_class(self.splits.dataset(name), self.needs, layout, padding, is_prompts)

    def _mixed(self, pool: Pool, selection: Selection) -> Pool:
        sources = selection.split.sources
        has_shares = any(source.token_share for source in sources)
        if not has_shares and all(source.repeats == 1 for source in sources):
            return pool
        entries = [entry for entry in mix_entries(selection) if len(entry.examples)]
        total = sum(entry.targets * entry.repeats for entry in entries)
        for entry in entries if has_shares else ():
            self.splits.log.once(
                f"train: {entry.name} gives {entry.targets * entry.repeats / total:.1%} of an epoch's targets, with "
                f"{entry.repeats:.3g} times its {len(entry.examples)} examples."
            )
        mix, targets = tuple((entry.examples, entry.repeats) for entry in entries), selection.sizes["targets"]
        return replace(pool, mix=mix, targets=targets.astype(np.int64) if has_shares else None)

    def _check(self, selection: Selection, collate: Collator) -> None:
        """Reports what the data lacks, before the model would fail on a missing key or a wrong shape."""
        split, sizes, needs, model = selection.split, selection.sizes, self.needs, self.model_name
        if needs.predicts_tokens and not collate.predicts_tokens:
            raise PacklightError(f"The DataModule's collator_class must be a TokenCollator: {model} predicts tokens.")
        if split.is_weighted and not needs.weighted:
            self.splits.log.once(
                f"{split.name}: rows have weights, and {model} has not declared Needs(weighted=True). Its loss must "
                'multiply each term by its example\'s entry in batch["example_weights"], or they have no effect.'
            )
        if unused := len(split) - len(selection):
            if split.name == "train" and not len(selection):
                raise PacklightError(
                    f"None of the {unused} training examples has a sequence that {model} trains on. Check the data, "
                    "or the model's `Needs.select`."
                )
            self.splits.log.once(
                f"{split.name}: {unused} examples are left out, as {model} uses none of their sequences."
            )
        has_keys = len(selection) and (needs.keys or needs.compares)
        batch = collate([split.example(selection.indices[0])]) if has_keys else {}
        sequences = 2 if needs.compares and "ordered_pairs" not in batch else needs.sequences
        if sequences and len(wrong := sizes[sizes["sequences"] != sequences]):
            raise PacklightError(
                f"{split.locate(wrong['row'][0])} gives an example whose number of sequences is "
                f"{wrong['sequences'][0]}, and {model} needs {sequences}. Use a DataModule that fits this model."
            )
        if batch and split.name != "predict" and (missing := [key for key in needs.keys if key not in batch]):
            raise PacklightError(f"Batches lack the keys {missing}, which {model} needs. Add them to `Example.values`.")


def pool_of(selection: Selection, layout: str, multiple: int, seed: int | None, group_prompts: bool) -> Pool:
    """A pool to train on or, without a `seed`, one to evaluate, whose order is whatever costs the least."""
    sizes, is_flat, is_training = selection.sizes, layout in FLAT_LAYOUTS, seed is not None
    costs = (sizes[layout] if is_flat else round_up(sizes["longest"], multiple)).astype(np.int64)
    fixed_order = overlaps = None
    if group_prompts if is_training else layout == "shared":
        fixed_order, overlaps = _prefix_order(selection, _SORT_WINDOW[is_training])
    elif not is_training:
        fixed_order = np.argsort(-costs, kind="stable") if layout == "bucketed" else np.arange(len(costs))
    return Pool(
        costs,
        sequences=None if is_flat else sizes["sequences"].astype(np.int64),
        bucketed=layout == "bucketed" and fixed_order is None,
        fixed_order=fixed_order,
        overlaps=overlaps,
        seed=seed,
    )


def with_shared_costs(pool: Pool, selection: Selection, budget: int) -> Pool:
    """The pool for packs in the `shared` layout, in which tokens that examples have in common are counted once.

    Packs of neighbours in a fixed order never change, so their trees are measured. Shuffled packs exchange their
    examples in each epoch, so only the prefix that most examples share can be counted on.
    """
    if not len(pool.costs):
        return pool
    if pool.fixed_order is not None and not pool.mix:
        bounds = fitting_bounds(map(selection.ids, pool.fixed_order.tolist()), "shared", budget)
        return replace(pool, tree_bounds=np.array(bounds))
    on_common_prefix = selection.split.tokens_on(_common_prefix(selection)[: budget - 1])[selection.indices]
    # Every pack keeps room for the common prefix, which does not pay if it is long and many examples lack it.
    packs_with = np.minimum((pool.costs - on_common_prefix) / (budget - on_common_prefix.max()), 1).sum()
    packs_without = np.minimum(pool.costs / budget, 1).sum()
    return replace(pool, on_common_prefix=on_common_prefix) if packs_with < packs_without else pool


def _common_prefix(selection: Selection) -> NDArray[np.int32]:
    """The longest prefix of more than half of a sample of the examples, such as a system prompt."""
    sample = np.unique(np.linspace(0, len(selection) - 1, _PREFIX_SAMPLE_SIZE).astype(int)).tolist()
    firsts = sorted((selection.ids(number)[0] for number in sample), key=np.ndarray.tobytes)
    ends = zip(firsts, firsts[max(1, len(firsts) // 2) :], strict=False)
    return max((first[: common_prefix(first, last)] for first, last in ends), key=len, default=firsts[0][:0])


def _prefix_order(selection: Selection, window: int) -> tuple[Ints, Ints]:
    """An order in which examples that begin alike are neighbours, and what each shares with the one before it."""
    order: list[int] = []
    overlaps = np.zeros(len(selection), np.int64)
    for start in range(0, len(overlaps), window):
        ids = {i: selection.ids(i)[0].copy() for i in range(start, min(start + window, len(overlaps)))}
        order += sorted(ids, key=lambda index: ids[index].tobytes())
        for before, index in pairwise(order[start:]):
            overlaps[index] = common_prefix(ids[before], ids[index])
    return np.array(order), overlaps
