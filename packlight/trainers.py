"""What `share_prefixes` does to a `transformers.Trainer`. It wraps methods of that one object, and not of its class."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any

from packlight import stock_calls
from packlight.counting import count_for
from packlight.errors import PacklightError
from packlight.known_losses import OUR_METHODS, why_rows_need_own_draws, why_trl_is_unknown
from packlight.patching import replaced
from packlight.ranks import Log
from packlight.regrouping import keeping_groups
from packlight.trainer_logs import TOKEN_RATIO, TokenRatio
from packlight.view import transformers_model_in

Around = Callable[..., AbstractContextManager[Any]]
"""Takes a method's arguments, and gives the context in which the method runs."""


def cover(trainer: Any, share: Callable[[Any], None]) -> None:
    """Calls `share` on each model that the trainer has or will get, and tells the models what its loss needs."""
    share(trainer.model)
    _share_all(trainer, share)
    if OUR_METHODS in vars(trainer):
        return
    vars(trainer)[OUR_METHODS] = {}
    log, ratio = Log(), TokenRatio()

    @contextmanager
    def running_models(*_: Any, **__: Any) -> Iterator[None]:
        _share_all(trainer, share)
        with stock_calls.own_draws(why_rows_need_own_draws(trainer)), _head_at_labels_only(trainer, log):
            yield

    @contextmanager
    def computing_loss(model: Any, inputs: Any, *_: Any, **__: Any) -> Iterator[None]:
        # With label smoothing or a loss function of its own, a trainer keeps the labels from the model.
        with running_models(), stock_calls.scoring(inputs):
            yield

    def preparing_inputs(*_: Any, **__: Any) -> AbstractContextManager[None]:
        _share_all(trainer, share)
        return keeping_groups(trainer, log)

    @contextmanager
    def adding_up(*_: Any, **__: Any) -> Iterator[None]:
        yield
        ratio.add_up(trainer)

    def logging(logs: dict[str, float], *_: Any, **__: Any) -> AbstractContextManager[None]:
        logs[TOKEN_RATIO] = ratio.since_last_log()
        return nullcontext()

    @contextmanager
    def training(*_: Any, **__: Any) -> Iterator[None]:
        yield
        ratio.explain_if_low(trainer, log)

    _wrap(trainer, computing_loss, "compute_loss")
    _wrap(trainer, running_models, "compute_ref_log_probs", "_get_per_token_logps_and_entropies")
    _wrap(trainer, preparing_inputs, "_prepare_inputs")
    _wrap(trainer, adding_up, "store_flos", "evaluation_loop")  # All ranks run one of these before the trainer logs.
    _wrap(trainer, logging, "log")
    _wrap(trainer, training, "train")


def _share_all(trainer: Any, share: Callable[[Any], None]) -> None:
    """A trainer may get a model late, in its constructor or from `model_init`. Functions and encoders are left out."""
    for model in (trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())):
        if (base := transformers_model_in(model)) is not None:
            with suppress(PacklightError):
                share(base)
                count_for(trainer, base)


def _wrap(trainer: Any, around: Around, *names: str) -> None:
    def wrapped(method: Any) -> Any:
        @wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with around(*args, **kwargs):
                return method(*args, **kwargs)

        return wrapper

    for name in filter(lambda name: hasattr(trainer, name), names):
        is_of_class = name not in vars(trainer)
        vars(trainer)[name] = wrapped(getattr(trainer, name))
        if is_of_class:
            vars(trainer)[OUR_METHODS][name] = vars(trainer)[name]


def _head_at_labels_only(trainer: Any, log: Log) -> AbstractContextManager[None]:
    """TRL applies its head to the labelled tokens alone on a GPU, and this has it do the same on a CPU.

    It would otherwise spend most of a shared step on the logits of prompts and padding, and then discard them.
    """
    utils = sys.modules.get("trl.trainer.utils")
    compacts = getattr(utils, "_use_triton", None)
    if compacts is None or trainer.args.device.type != "cpu":
        return nullcontext()
    if reason := why_trl_is_unknown():
        log.once(f"TRL's head also runs on prompts and padding, because {reason}.")
        return nullcontext()
    return replaced(utils, "_use_triton", lambda device: device.type == "cpu" or compacts(device))
