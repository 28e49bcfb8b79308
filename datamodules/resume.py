"""What a checkpoint records about the data, so that a run continues exactly or not at all."""

from typing import Any

from lightning.pytorch import Trainer

from datamodules import lightning_state
from datamodules.batching.loader import Position
from datamodules.errors import PacklightError

FORMAT_VERSION = 1
_CHANGES = {
    "data": "the training data changed (its content, the tokenizer, the template or an option that shapes examples)",
    "seed": "the seed was {saved} and is now {now}",
    "global_batch": "the global batch (batch_size x devices x accumulate_grad_batches) was {saved} and is now {now}",
    "order": "the order of examples was {saved} and is now {now}",
}


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise PacklightError(
            f"This checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade packlight."
        )


def cannot_resume(reason: str) -> PacklightError:
    return PacklightError(
        f"Cannot resume: {reason}. Restore that, or start a new run from the checkpoint's weights with "
        "--model.init_from CHECKPOINT in place of --ckpt_path."
    )


class Resumption:
    def __init__(self) -> None:
        self._identity: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        self._is_waiting = False

    def start(self) -> Position:
        position = self._saved.get("position")
        return Position(position["epoch"], position["step"]) if position else Position()

    def begin(self, identity: dict[str, Any]) -> None:
        """Records what decides the sequence of steps, and holds it against the checkpoint's."""
        self._identity = identity
        self._check()

    def state_dict(self, trainer: Trainer | None) -> dict[str, Any]:
        if self._is_waiting:
            return self._saved
        if trainer is None or not self._identity:
            return {}
        position = lightning_state.save_position(trainer)
        return {"format_version": FORMAT_VERSION, "identity": self._identity, "position": position}

    def load_state_dict(self, trainer: Trainer, state: dict[str, Any]) -> None:
        check_format(state["format_version"])
        self._saved, self._is_waiting = state, True
        self._check()
        lightning_state.restore_position(trainer, state["position"], lambda: setattr(self, "_is_waiting", False))

    def _check(self) -> None:
        if not self._saved or not self._identity:
            return
        saved, now = self._saved["identity"], self._identity
        changes = [
            text.format(saved=saved[key], now=now[key]) for key, text in _CHANGES.items() if saved[key] != now[key]
        ]
        if changes:
            raise cannot_resume("; ".join(changes))
