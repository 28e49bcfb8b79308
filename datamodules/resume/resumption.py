"""Resumes a stored run exactly, or refuses and says what has changed."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.batching.epoch_plan import Plan
from datamodules.batching.loaders import Loaders
from datamodules.core.digests import digest_of
from datamodules.resume import lightning_internals
from datamodules.resume.migrations import EARLY_PACKS
from datamodules.resume.run_record import Position, Progress, StepOrder
from packlight.errors import PacklightError


def cannot_resume(reason: str) -> PacklightError:
    return PacklightError(
        f"Cannot resume: {reason}. Restore that, or start a new run from the checkpoint's weights with "
        "--model.init_from CHECKPOINT in place of --ckpt_path."
    )


def identity_of(loaders: Loaders, plan: Plan) -> StepOrder:
    pool, options = plan.pool, loaders.options
    data = digest_of([loaders.splits["train"].digest, *(repeats for _, repeats in pool.mix)])
    order = "bucketed" if pool.bucketed else "random" if pool.fixed_order is None else "grouped by prompt"
    if not options.max_tokens:
        return StepOrder(data, pool.seed, order, options.batch_size * plan.micro_batches)
    layout, shares = loaders.layout("train"), pool.on_common_prefix is not None or pool.tree_bounds is not None
    packs = options.max_tokens, "bucketed" if pool.bucketed else layout, loaders.multiple(layout), shares
    return StepOrder(data, pool.seed, order, plan.micro_batches, *packs)


class Resumption:
    """One `fit` as its DataModule sees it: what decides its steps, and the stored run that it continues, if any."""

    def __init__(self, stored: Progress | None = None) -> None:
        self._stored = stored
        self._identity: StepOrder | None = None
        self._has_resumed = False
        self._is_waiting = False
        """Whether Lightning has restored the checkpoint, and training has not yet gone on from it."""

    def start(self) -> tuple[int, int]:
        """The epoch and the step at which the run begins or goes on. They are final once `begin` has been called."""
        return (self._stored.position.epoch, self._stored.position.step) if self._stored else (0, 0)

    def keep_plan(self, trainer: Any) -> None:
        """Plans the steps as padded ones if the stored run did, even if its model no longer pads batches again."""
        if self._stored is None:
            return
        then, data = self._stored.identity, trainer.datamodule
        if then.order == "bucketed" or (str(then.layout).endswith(EARLY_PACKS) and _is_hybrid(trainer.model)):
            data.declare_needs(replace(data.batch_loaders.needs, repads=True))

    def begin(self, identity: StepOrder, is_our_change: Callable[[], bool]) -> None:
        """Records this run's `StepOrder`, and refuses to resume a stored run if the user has changed its step order.

        `is_our_change` says whether this release may read the stored run's files differently.
        """
        stored = self._stored
        if stored and stored.identity.layout == f"{identity.layout}{EARLY_PACKS}":
            identity = replace(identity, layout=stored.identity.layout)  # So later checkpoints have the mark too.
        self._identity = identity
        if stored is None or stored.identity == identity:
            return
        excused = replace(stored.identity, data=identity.data, shares_tokens=identity.shares_tokens)
        is_excused = not stored.is_verifiable or (stored.identity.data != identity.data and is_our_change())
        if not is_excused or excused != identity:
            raise cannot_resume(_changes(excused if is_excused else stored.identity, identity))
        warnings.warn(
            "The release that began this run read or packed its rows differently, or the data has changed. The run "
            "keeps its weights, optimizer and step, and begins this epoch anew.",
            stacklevel=1,
        )
        position = stored.position
        self._stored = Progress(identity, Position(position.epoch) if position.step else position)

    def state_dict(self, trainer: Trainer | None) -> dict[str, Any]:
        if self._is_waiting and self._stored:
            return self._stored.as_dict()
        if trainer is None or self._identity is None:
            return {}
        return Progress(self._identity, lightning_internals.position_of(trainer)).as_dict()

    def restore(self, trainer: Trainer, name: str) -> None:
        """Restores the position. Call it while Lightning restores the state of the DataModule class with this name."""
        if self._stored is None or self._has_resumed:  # The learning-rate finder restores a checkpoint in mid-run.
            self._stored = lightning_internals.record_in_restoration(trainer).progress[name]
        self._is_waiting = True
        self.keep_plan(trainer)
        lightning_internals.restore_position(trainer, self._stored.position, self._resume)

    def _resume(self) -> Position:
        assert self._stored is not None
        self._is_waiting, self._has_resumed = False, True
        return self._stored.position


def _is_hybrid(model: Any) -> bool:
    """Whether the model has the layers of LFM2 or Qwen3.5, for which 0.2.0 padded each flat batch again."""
    kinds = (getattr(getattr(part, "config", None), "layer_types", None) or () for part in model.modules())
    return not {"conv", "linear_attention"}.isdisjoint(chain.from_iterable(kinds))


def _changes(then: StepOrder, now: StepOrder) -> str:
    changes = []
    if then.data != now.data:
        changes.append(
            "the training data changed (its content, the tokenizer, the template or an option that shapes examples)"
        )
    for before, (subject, after) in zip(_described(then).values(), _described(now).items(), strict=True):
        if before != after:
            changes.append(f"{subject} was {before} and is now {after}")
    return "; ".join(changes)


def _described(identity: StepOrder) -> dict[str, object]:
    batch, order = f"{identity.per_step} examples", str(identity.order)
    if identity.max_tokens:
        batch = f"{identity.per_step} batches of {identity.max_tokens} tokens"
        order += f" ({identity.layout}, in multiples of {identity.multiple})"
        order += ", with shared tokens counted once" * identity.shares_tokens
    return {
        "the seed": identity.seed,
        "the global batch (batch_size x devices x accumulate_grad_batches)": batch,
        "the order of examples": order,
    }


def check_trainer(trainer: Any, batches: int, has_only_seen_rows: bool) -> None:
    """Refuses the settings that cannot work with a planned epoch, which has this many `batches` on one rank."""
    monitors = [name for callback in trainer.callbacks if (name := getattr(callback, "monitor", None))]
    if has_only_seen_rows and (overall := [name for name in monitors if name.split("/")[:-1] == ["val"]]):
        raise PacklightError(
            f"The run monitors {overall[0]}, but all validation rows overlap with the model's training rows. "
            "Give other rows as --data.val_data, or --data.overlap allow."
        )
    if trainer.overfit_batches:
        raise PacklightError(
            "overfit_batches would replace the sampler. Give a few rows as train_data and val_data, with "
            "--data.overlap allow."
        )
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise PacklightError("The global batch cannot change in a run. Use accumulate_grad_batches, not a schedule.")
    interval = trainer.val_check_interval
    if (
        isinstance(interval, int)
        and interval > batches
        and trainer.check_val_every_n_epoch
        and trainer.limit_val_batches
    ):
        raise PacklightError(f"val_check_interval is {interval}, and an epoch has {batches} batches. Lower it.")
    if trainer.reload_dataloaders_every_n_epochs:
        rank_zero_warn(
            "reload_dataloaders_every_n_epochs does not read the files again: the data is fixed for a run, so that it "
            "can be resumed. To train on new data, call fit again."
        )
