"""Serves a plan through a `DataLoader`, in the one form that Lightning neither rejects nor shards a second time."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from datamodules.batching.bin_packing import Ints
from datamodules.batching.collator import Collator
from datamodules.batching.epoch_plan import Plan
from datamodules.store.split import Split
from packlight.batches import Batch
from packlight.errors import PacklightError
from packlight.rank_logging import rank_and_count

_FLOAT_BITS = "_float32_bits"


class MicroBatch(NamedTuple):
    """The indices of one micro-batch's examples in their split, and the scales for its loss."""

    examples: list[int]
    loss_scale: float
    """The scale is 0 for a filler, which replaces an empty micro-batch so all ranks run the model equally often."""
    subset: str | None = None
    token_scale: float | None = None


@dataclass(frozen=True)
class LoopSettings:
    """What a loader has to know about the loop that uses it. The defaults are those of a plain PyTorch loop."""

    accumulation: int = 1
    start: Callable[[], tuple[int, int]] | None = None
    """Gives the epoch and the step at which a resumed run goes on. It is asked when iteration starts."""
    limit: Callable[[], float] | None = None
    """Gives the number of batches after which the loop ends an epoch."""
    is_sampled: bool = False
    """Whether an evaluation runs only its first batches, which must then be a fair sample."""
    casts_floats: bool = False
    """Whether the loop rounds the floats of a batch, as Lightning does under `bf16-true`."""
    pin_memory: bool = False


class PlanSampler(DistributedSampler[MicroBatch]):
    """Gives this rank its micro-batches. Every step has the same number of them, the last step too."""

    def __init__(
        self, plan: Plan, indices: Ints, terms: NDArray[Any], loop: LoopSettings, tokens: Ints | None = None
    ) -> None:
        """For each example of the plan, `indices` has its index in the split, and `terms` and `tokens` its counts."""
        self._tokens = tokens
        self.plan, self._indices, self._terms, self._loop = plan, indices, terms, loop
        self._done: NDArray[np.bool_] | None = None
        self.rank, self.num_replicas = rank_and_count()
        self.epoch = 0

    def __len__(self) -> int:
        return self.plan.steps * self._loop.accumulation

    def skip(self, done: NDArray[np.bool_]) -> None:
        """Skips steps that an earlier attempt has finished. `done` marks the split's examples that need no batch."""
        self._done = done

    def __iter__(self) -> Iterator[MicroBatch]:
        if rank_and_count() != (self.rank, self.num_replicas):
            raise PacklightError("This loader was made before the ranks started. Give the Trainer `datamodule=`.")
        plan, ranks, loop = self.plan, self.num_replicas, self._loop
        first_epoch, first_step = loop.start() if loop.start else (0, 0)
        number = max(self.epoch, first_epoch)
        if not plan.steps:
            return
        epoch, done = plan.epoch(number), self._done
        filler = MicroBatch([int(self._indices[plan.pool.costs.argmin()])], 0.0)
        for step in range(first_step if number == first_epoch else 0, plan.steps):
            dealt, limit = plan.deal(epoch, step), loop.limit() if loop.limit else len(self)
            if done is not None and done[self._indices[np.concatenate(dealt)]].all():
                continue  # Only whole steps are skipped, so that the others have the batches of an unbroken pass.
            reached = int(min(loop.accumulation, max(1, limit - step * loop.accumulation)))
            # Lightning divides the loss by the accumulation, and DDP by the ranks. What is left is the step's mean.
            in_step = np.concatenate(dealt[: reached * ranks])
            scale = plan.micro_batches / (float(self._terms[in_step].sum()) or 1)
            token_scale = (
                None if self._tokens is None else plan.micro_batches / max(1, int(self._tokens[in_step].sum()))
            )
            for examples in dealt[self.rank :: ranks]:
                yield (
                    MicroBatch(self._indices[examples].tolist(), scale, None, token_scale) if len(examples) else filler
                )
        self.epoch = number + 1  # This gives a plain loop a new order. Lightning sets the epoch itself.


class SubsetSampler(DistributedSampler[MicroBatch]):
    """Gives each subset the batches that it would have alone. They are mixed evenly, so a limit reaches all subsets."""

    def __init__(self, samplers: dict[str, PlanSampler]) -> None:
        self._samplers, self.epoch = samplers, 0
        self.rank, self.num_replicas = rank_and_count()

    def __len__(self) -> int:
        return sum(map(len, self._samplers.values()))

    def skip(self, done: NDArray[np.bool_]) -> None:
        for sampler in self._samplers.values():
            sampler.skip(done)

    def __iter__(self) -> Iterator[MicroBatch]:
        batches = {name: iter(sampler) for name, sampler in self._samplers.items()}
        schedule = sorted(
            (step / len(sampler), name) for name, sampler in self._samplers.items() for step in range(len(sampler))
        )
        for _, name in schedule:
            if batch := next(batches[name], None):
                yield batch._replace(subset=name)


@dataclass
class Batches(Dataset[Batch]):
    """A dataset whose items are whole batches, which it looks up by the sampler's micro-batches."""

    split: Split
    collate: Collator
    protect_floats: bool

    def __getitem__(self, wanted: MicroBatch) -> Batch:
        batch = self.collate([self.split.example(index) for index in wanted.examples], wanted.loss_scale)
        if wanted.subset is not None:
            batch["subset"] = wanted.subset
        if wanted.token_scale is not None:
            batch["token_scale"] = wanted.token_scale
        if self.protect_floats:
            floats = [k for k, v in batch.items() if isinstance(v, torch.Tensor) and v.dtype == torch.float32]
            batch[_FLOAT_BITS] = {name: batch[name].view(torch.int32) for name in floats}
        return batch


def restore_floats(batch: Batch) -> Batch:
    """Undoes the rounding that `bf16-true` gives a batch, from exact copies that were disguised as integers."""
    for name, bits in batch.pop(_FLOAT_BITS, {}).items():
        batch[name] = bits.view(torch.float32)
    return batch


class Loader(DataLoader[Batch]):
    """A `DataLoader` that starts its workers only when the first batch is asked for.

    Lightning makes the iterator before it calls `on_train_start` or `on_validation_start`. Workers that started then
    would hold a copy of the split without the reference log-probs that a model adds in those hooks.
    """

    sampler: PlanSampler | SubsetSampler

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        yield from super().__iter__()


def make_loader(batches: Batches, sampler: PlanSampler | SubsetSampler, workers: int, pin_memory: bool) -> Loader:
    return Loader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_group_signals,
        generator=torch.Generator(),  # Without one, each new iterator would draw from the model's random numbers.
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_group_signals(worker: int) -> None:
    """Makes a worker ignore Ctrl-C, and SIGTERM from anyone but its parent.

    A terminal or a job scheduler signals the whole process group, and the trainer needs its workers until it has saved.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
