"""What a checkpoint records about the data, so that a run continues exactly or not at all."""

import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from datamodules.batching.loaders import Pipeline
from datamodules.batching.plan import BudgetPlan, Plan
from datamodules.batching.sampler import Position
from datamodules.core.digests import digest_of
from datamodules.core.errors import PacklightError
from datamodules.core.format_version import FORMAT_VERSION, KEY, check_format
from datamodules.resume import loop_state
from datamodules.resume.lightning_internals import restore_position, save_position
from datamodules.sources.row import CORRECTED

_CHANGES = {
    "data": "the training data changed (its content, the tokenizer, the template or an option that shapes examples)",
    "seed": "the seed was {saved} and is now {now}",
    "global_batch": "the global batch (batch_size x devices x accumulate_grad_batches) was {saved} and is now {now}",
    "order": "the order of examples was {saved} and is now {now}",
}
_SHARED_COSTS = ", with shared tokens counted once"


def keep_stored_order(pipeline: Pipeline, trainer: Trainer) -> None:
    """If the Trainer is about to resume a run, keeps the rules by which that run's batches were planned."""
    is_mixed = any(source.repeats != 1 for source in pipeline.catalog.split("train").sources)
    checkpoint = loop_state.peek_at_checkpoint(trainer) if is_mixed or pipeline.options.max_tokens else {}
    identity = checkpoint.get(type(pipeline.task).__qualname__, {}).get("identity", {})
    order = identity.get("order", "")
    pipeline.shares_costs = "(shared, " not in order or order.endswith(_SHARED_COSTS)
    pipeline.weighs_files = bool(identity) and identity.get("weights") != "by source"


def keep_stored_commits(pipeline: Pipeline, trainer: Trainer) -> None:
    """If the Trainer is about to restore a checkpoint, takes the tokenizer from the hub commit that its run used."""
    if not Path(pipeline.options.model_name).is_dir():
        pipeline.keep_commits(loop_state.peek_at_checkpoint(trainer).get(KEY, {}))


def corrections_in(pipeline: Pipeline) -> bool:
    """Whether the first release may have made other examples of the training rows, or have skipped other rows."""
    remarks = pipeline.catalog.split("train").store.remarks
    return pipeline.options.bad_rows == "skip" or any(CORRECTED in remark.notes for remark in remarks)


def cannot_resume(reason: str) -> PacklightError:
    return PacklightError(
        f"Cannot resume: {reason}. Restore that, or start a new run from the checkpoint's weights with "
        "--model.init_from CHECKPOINT in place of --ckpt_path."
    )


def identity_of(pipeline: Pipeline, plan: Plan) -> dict[str, Any]:
    """All that decides a run's sequence of steps. Checkpoints hold these very words, so they must not change."""
    pool, layout = plan.pool, pipeline.layout("train", pipeline.needs)
    order = "bucketed" if pool.bucketed else "random" if pool.fixed_order is None else "grouped by prompt"
    global_batch = f"{pipeline.options.batch_size * plan.micro_batches} examples"
    if isinstance(plan, BudgetPlan):
        global_batch = f"{plan.micro_batches} batches of {pipeline.options.max_tokens} tokens"
        order += f" ({layout}, in multiples of {pipeline.multiple(layout)})"
        order += _SHARED_COSTS if pool.on_trunk is not None or pool.tree_bounds is not None else ""
    data = digest_of([pipeline.catalog.split("train").digest, *(repeats for _, repeats in pool.mix)])
    weights = "by file" if pipeline.weighs_files else "by source"
    return {"data": data, "seed": pool.seed, "global_batch": global_batch, "order": order, "weights": weights}


class Resumption:
    """A DataModule's part of a checkpoint: the run's identity and its position."""

    def __init__(self) -> None:
        self._identity: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        self._has_corrections = False
        self._is_waiting = False
        """Whether a checkpoint has been loaded and training has not yet continued from it."""

    def start(self) -> Position:
        position = self._saved.get("position")
        return Position(position["epoch"], position["step"]) if position else Position()

    def begin(self, identity: dict[str, Any], has_corrections: bool) -> None:
        """Records this run's identity, and refuses to resume a checkpoint that has another."""
        self._identity, self._has_corrections = identity, has_corrections
        self._check()

    def state_dict(self, trainer: Trainer | None) -> dict[str, Any]:
        if self._is_waiting:
            return self._saved
        if trainer is None or not self._identity:
            return {}
        position = save_position(trainer)
        return {"format_version": FORMAT_VERSION, "identity": self._identity, "position": position}

    def load_state_dict(self, trainer: Trainer, state: dict[str, Any]) -> None:
        check_format(state["format_version"])
        self._saved, self._is_waiting = state, True
        self._check()
        restore_position(trainer, state["position"], lambda: setattr(self, "_is_waiting", False))

    def _check(self) -> None:
        if not self._saved or not self._identity:
            return
        saved, now = self._saved["identity"], self._identity
        if self._has_corrections and self._saved["format_version"] == 1 and saved["data"] != now["data"]:
            warnings.warn(
                "The release that began this run misread or left out some of its rows. The run goes on from its step "
                "with the corrected rows, and cannot check that the data is otherwise the same.",
                stacklevel=1,
            )
            saved["data"] = now["data"]
        changes = [
            text.format(saved=saved[key], now=now[key]) for key, text in _CHANGES.items() if saved[key] != now[key]
        ]
        if changes:
            raise cannot_resume("; ".join(changes))
