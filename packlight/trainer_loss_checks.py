"""What is known about the losses of stock trainers. Each `why_` function returns a reason, or "" if there is none.

A loss is known only if the code that computes it is a library's own, in a release that Packlight was tested with.
"""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from packlight.attribute_patches import WrappedMethod
from packlight.model_view import is_peft, transformers_model_in

TESTED_TRL = SpecifierSet(">=1.17,<1.22")
_PLAIN, _SFT = "transformers.trainer", "trl.trainer.sft_trainer"
_GRPO, _RLOO = "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"
_LOSS_METHODS = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_SFT_LOSSES = ("nll", "dft")
_GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", "bnpo")


def why_trl_is_unknown() -> str:
    version = sys.modules["trl"].__version__
    return "" if version in TESTED_TRL else f"Packlight knows the releases {TESTED_TRL} of TRL, and this is {version}"


def is_librarys(trainer: Any, method: str) -> bool:
    """Whether a trainer's method, and each decorator around it, is code of transformers or of TRL."""
    patch = vars(trainer).get(method)
    if patch is not None and not (isinstance(patch, WrappedMethod) and patch.replaces is None):
        return False
    folders = [
        Path(inspect.getfile(sys.modules[name])).parent for name in ("transformers", "trl") if name in sys.modules
    ]
    function = getattr(type(trainer), method)
    while inspect.isfunction(function) and any(map(Path(inspect.getfile(function)).is_relative_to, folders)):
        function = getattr(function, "__wrapped__", None)
    return function is None


def why_dropout_must_be_per_row(trainer: Any) -> str:
    """Why rows cannot share a prefix's dropout. If the loss is a sum over rows, sharing keeps the expected gradient."""
    if reason := _why_not_a_sum(trainer, _LOSS_METHODS):
        return reason
    if loss_module(trainer) == _RLOO and trainer.beta and not torch.is_grad_enabled():
        return "RLOO compares the KL penalties of a group's rows"
    return ""


def why_rows_must_stay(trainer: Any) -> str:
    """Why GRPO or RLOO rows cannot change micro-batches. They can if no row's term or weight depends on another row."""
    if reason := _why_not_a_sum(trainer, (*_LOSS_METHODS, "_prepare_inputs")):
        return reason
    if loss_module(trainer) == _GRPO and trainer.loss_type == "bnpo":
        return "loss_type bnpo divides by the tokens of each micro-batch. The default, dapo, does not"
    if loss_module(trainer) == _GRPO and trainer._entropy_bonus_enabled:
        return "the entropy bonus is a mean over each micro-batch"
    return ""


def _why_not_a_sum(trainer: Any, methods: tuple[str, ...]) -> str:
    module, name = loss_module(trainer), type(trainer).__name__
    if module not in (_PLAIN, _SFT, _GRPO, _RLOO):
        return f"the loss of {name} is not known to be a sum over rows"
    if module != _PLAIN and (reason := why_trl_is_unknown()):
        return reason
    for method in filter(lambda method: hasattr(trainer, method), methods):
        if not is_librarys(trainer, method) or getattr(type(trainer), method).__module__ not in (module, _PLAIN):
            return f"this {name} has a {method} of its own"
    if module in (_PLAIN, _SFT):
        return _why_not_cross_entropy(trainer, trainer.args.loss_type if module == _SFT else "nll")
    if trainer.aux_loss_enabled:
        return "the mixture's auxiliary loss is taken over each micro-batch. router_aux_loss_coef 0 turns it off"
    if module == _GRPO and trainer.top_entropy_quantile < 1:
        return "top_entropy_quantile compares the tokens of a micro-batch"
    if module == _GRPO and trainer.loss_type not in _GRPO_LOSSES:
        return f"loss_type {trainer.loss_type} is not known"
    return ""


def _why_not_cross_entropy(trainer: Any, loss_type: str) -> str:
    base = transformers_model_in(trainer.model)
    is_stock_model = (trainer.model is base or is_peft(trainer.model)) and "_loss_function" not in vars(base)
    is_known = is_stock_model and trainer.compute_loss_func is None and loss_type in _SFT_LOSSES
    return "" if is_known else "a loss function of your own is not known to be a sum over rows"


def loss_module(trainer: Any) -> str:
    """The module whose code computes the loss, which a subclass or a patch may have replaced."""
    return getattr(type(trainer).compute_loss, "__module__", "")
