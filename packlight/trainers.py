"""Applies `share_prefixes` to a `transformers.Trainer`, by wrapping methods of that one object and not of its class."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from packlight import shareable_calls
from packlight.attribute_patches import WrappedMethod, replaced
from packlight.errors import PacklightError
from packlight.grpo_regrouping import keeping_groups
from packlight.model_view import transformers_model_in
from packlight.rank_logging import Log
from packlight.token_counts import count_for, counts_of
from packlight.trainer_logs import TOKEN_RATIO, TokenRatio
from packlight.trainer_loss_checks import is_librarys, why_dropout_must_be_per_row, why_trl_is_unknown

_COVER = "_packlight_cover"


def cover(trainer: Any, share: Callable[[Any], None]) -> None:
    """Calls `share` on each model that the trainer has or will get, and tells the models what its loss needs."""
    share(trainer.model)
    if _COVER not in vars(trainer):
        vars(trainer)[_COVER] = _TrainerPatches(trainer, share)
    vars(trainer)[_COVER].share_all()


class _TrainerPatches:
    """The contexts in which a trainer's methods run. Each takes its method's arguments."""

    def __init__(self, trainer: Any, share: Callable[[Any], None]) -> None:
        self._trainer, self._share, self._log, self._ratio = trainer, share, Log(), TokenRatio()
        contexts: dict[str, Any] = {
            "train": self.training,
            "_prepare_inputs": self.preparing_inputs,
            "compute_loss": self.computing_loss,
            "compute_ref_log_probs": self.running_models,
            "_get_per_token_logps_and_entropies": self.running_models,
            "store_flos": self.adding_up,  # All ranks run this method or the next one before the trainer logs.
            "evaluation_loop": self.adding_up,
            "log": self.logging,
        }
        for name, context in contexts.items():
            if hasattr(trainer, name):
                WrappedMethod(trainer, name, context)

    def share_all(self) -> None:
        """Shares prefixes in all the trainer's models, except reward functions and encoders.

        A model may come late, in a constructor or from `model_init`.
        """
        trainer = self._trainer
        for model in (trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())):
            if (base := transformers_model_in(model)) is not None:
                with suppress(PacklightError):
                    self._share(base)
                    count_for(trainer, base)

    @contextmanager
    def training(self, *_: Any, **__: Any) -> Iterator[None]:
        yield
        self._ratio.report(self._trainer, self._log)

    def preparing_inputs(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        self.share_all()
        return keeping_groups(self._trainer, self._log)

    @contextmanager
    def computing_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Iterator[None]:
        """Notes the labels, which a trainer keeps from the model under label smoothing or a custom loss function.

        A user's loss may read padding. Only a shared call with gradients would show that, so other calls wait for one.
        """
        policy = transformers_model_in(self._trainer.model)
        is_trusted = is_librarys(self._trainer, "compute_loss") or bool(policy and counts_of(policy).shared_calls)
        with self.running_models(), shareable_calls.scoring(inputs), shareable_calls.trusting_masks(is_trusted):
            yield

    @contextmanager
    def running_models(self, *_: Any, **__: Any) -> Iterator[None]:
        self.share_all()
        with (
            shareable_calls.requiring_dropout_per_row(why_dropout_must_be_per_row(self._trainer)),
            _head_at_labels_only(self._trainer, self._log),
        ):
            yield

    @contextmanager
    def adding_up(self, *_: Any, **__: Any) -> Iterator[None]:
        yield
        self._ratio.add_up(self._trainer)

    @contextmanager
    def logging(self, logs: dict[str, float], *_: Any, **__: Any) -> Iterator[None]:
        """Adds the token ratio to the logs for this call only.

        `evaluate` returns these metrics, and a hyperparameter search would optimize their sum.
        """
        logs[TOKEN_RATIO] = self._ratio.since_last_log()
        yield
        logs.pop(TOKEN_RATIO, None)


def _head_at_labels_only(trainer: Any, log: Log) -> AbstractContextManager[None]:
    """Makes TRL apply its head to only the labelled tokens on a CPU, as it does on a GPU.

    TRL would otherwise spend most of a shared step on the logits of prompts and padding, and then discard them.
    """
    utils = sys.modules.get("trl.trainer.utils")
    compacts = getattr(utils, "_use_triton", None)
    if compacts is None or trainer.args.device.type != "cpu":
        return nullcontext()
    if reason := why_trl_is_unknown():
        log.once(f"TRL's head also runs on prompts and padding, because {reason}.")
        return nullcontext()
    return replaced(utils, "_use_triton", lambda device: device.type == "cpu" or compacts(device))
