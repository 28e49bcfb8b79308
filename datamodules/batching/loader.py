"""A plan as a stock `DataLoader`, in the one shape that Lightning neither rejects nor shards a second time."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from datamodules.batching.collator import Batch, Collator
from datamodules.batching.packs import Ints
from datamodules.batching.plan import Plan
from datamodules.distributed import rank_and_count
from datamodules.errors import PacklightError
from datamodules.split import Split

_FLOAT_BITS = "_float32_bits"


class Slot(NamedTuple):
    examples: list[int]
    loss_scale: float
    """0 for a filler, which stands in an empty slot so that every rank runs the model equally often."""


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0


class PlanSampler(DistributedSampler[Slot]):
    """One rank's micro-batches. Every step has all `accumulation` of them, the last one too."""

    def __init__(
        self,
        plan: Plan,
        weights: Ints,
        rank: int,
        ranks: int,
        start: Callable[[], Position] = Position,
        limit: Callable[[], float] | None = None,
    ) -> None:
        """`start` is where a resumed run takes up, and `limit` the number of batches after which the Trainer stops."""
        self.plan, self.rank, self.num_replicas = plan, rank, ranks
        self._weights, self._start, self._limit = weights, start, limit
        self._accumulation = plan.slots // ranks
        self.epoch = 0

    def __len__(self) -> int:
        return self.plan.steps * self._accumulation

    def __iter__(self) -> Iterator[Slot]:
        if rank_and_count() != (self.rank, self.num_replicas):
            raise PacklightError("This loader was made before the ranks started. Give the Trainer `datamodule=`.")
        plan, ranks, start = self.plan, self.num_replicas, self._start()
        number = max(self.epoch, start.epoch)
        if not plan.steps:
            return
        epoch = plan.epoch(number)
        filler = Slot([int(plan.costs.argmin())], 0.0)
        for step in range(start.step if number == start.epoch else 0, plan.steps):
            slots, limit = plan.deal(epoch, step), self._limit() if self._limit else len(self)
            run = min(self._accumulation, max(1, limit - step * self._accumulation))
            # Lightning divides by the accumulation and DDP by the ranks; this leaves a mean over the step's terms.
            scale = plan.slots / max(1, int(self._weights[np.concatenate(slots[: int(run) * ranks])].sum()))
            for examples in slots[self.rank :: ranks]:
                yield Slot(examples.tolist(), scale) if len(examples) else filler
        self.epoch = number + 1  # For plain loops; Lightning sets the epoch itself.


@dataclass
class Batches(Dataset[Batch]):
    split: Split
    collator: Collator
    protect_floats: bool

    def __getitem__(self, slot: Slot) -> Batch:
        batch = self.collator(
            [self.split.example(i) for i in slot.examples], self.split.row_numbers[slot.examples].tolist()
        )
        batch["index"] = torch.tensor(slot.examples)
        batch["loss_scale"] = torch.tensor(slot.loss_scale, dtype=torch.float32)
        batch["filler"] = not slot.loss_scale
        if batch["filler"]:
            batch["row"].fill_(-1)
        if self.protect_floats:
            floats = [k for k, v in batch.items() if isinstance(v, torch.Tensor) and v.dtype == torch.float32]
            batch[_FLOAT_BITS] = {name: batch[name].view(torch.int32) for name in floats}
        return batch


def restore_floats(batch: Batch) -> Batch:
    """Undoes the cast that `bf16-true` gives a batch, from the copies that travelled as integers."""
    for name, bits in batch.pop(_FLOAT_BITS, {}).items():
        batch[name] = bits.view(torch.float32)
    return batch


def make_loader(batches: Batches, sampler: PlanSampler, workers: int, pin_memory: bool) -> DataLoader[Batch]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_obey_only_parent,
        generator=torch.Generator(),  # Or making an iterator would draw from the model's random numbers.
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _obey_only_parent(worker: int) -> None:
    """A scheduler signals the whole process group, and the trainer needs its workers until it has saved."""
    if sys.platform != "linux":
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
