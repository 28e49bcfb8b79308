"""Reads a call that another trainer makes of a stock model, and finds out whether sharing would change its result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from packlight.attention import Switch
from packlight.batches import IGNORED_LABEL
from packlight.proof import SHIFTED
from packlight.routes import has_stretched_rope
from packlight.sequences import on_host
from packlight.survey import survey_of
from packlight.view import ModelView

OUTPUT_OPTIONS = ("output_hidden_states", "output_router_logits")
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", *OUTPUT_OPTIONS}
_UNDERSTOOD |= {"num_items_in_batch", "labels", "shift_labels"}  # These are for the loss, and a body ignores them.
_TYPES = {"token_type_ids", "mm_token_type_ids"}
_HARMLESS_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")
_SCORED: ContextVar[Tensor | None] = ContextVar("scored", default=None)
"""The places whose outputs the loss will read, if the labels have been seen."""


class NotExact(Exception):
    """This call must run the stock code. The message says why, or is empty if nobody would expect otherwise."""


@dataclass(frozen=True)
class PaddedRows:
    """The rows of a call, on the host."""

    ids: NDArray[np.int32]
    mask: NDArray[np.bool_]
    form: str
    """The form under which the proof knows such a batch."""

    @property
    def sequences(self) -> list[NDArray[np.int32]]:
        return [ids[mask] for ids, mask in zip(self.ids, self.mask, strict=True)]


def rows_of(arguments: dict[str, Any], embeds_types: Callable[[], bool]) -> PaddedRows:
    """The sequences in the arguments of a model's body. Each row must be one sequence, with padding only around it.

    Token types that are all 0 mark plain text, and change nothing unless the model `embeds_types`, as GPT-2 does.
    """
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    if given & {"cache", "past_key_values", "cache_params"} or arguments.get("use_cache"):
        raise NotExact  # The model is generating.
    given -= {name for name in given & _TYPES if not (embeds_types() or on_host(arguments[name]).any())}
    if unknown := given - _UNDERSTOOD:
        raise NotExact(f"they are given {', '.join(sorted(unknown))}")
    ids, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel():
        raise NotExact
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        raise NotExact("their attention_mask has another shape than their ids")
    real = np.ones(ids.shape, np.bool_) if mask is None else on_host(mask).bool().numpy()
    if (real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1) != 1).any():  # This counts the stretches of tokens.
        raise NotExact("a row is all padding, or has padding between its tokens")

    form = "right" if real[:, 0].all() else SHIFTED
    if positions is not None:
        stated = on_host(positions).numpy()
        fits = stated.shape in (real.shape, (1, real.shape[1]))
        if fits and (stated == real.cumsum(1) - 1)[real].all():
            form = "right" if form == "right" else "left"
        elif not fits or not ((stated == np.arange(real.shape[1])) | ~real).all():
            raise NotExact("their position_ids do not simply count each row's tokens, as when rows are packed already")
    return PaddedRows(on_host(ids).numpy().astype(np.int32), real, form)


@contextmanager
def scoring(arguments: Any) -> Iterator[None]:
    """Notes the labels among a whole model's arguments, if there are any, for the calls of its body in this block."""
    named = arguments if isinstance(arguments, Mapping) else {}
    scored = _SCORED.get()
    if isinstance(shifted := named.get("shift_labels"), Tensor):
        scored = shifted != IGNORED_LABEL
    elif isinstance(labels := named.get("labels"), Tensor) and labels.dim() == 2:
        scored = torch.nn.functional.pad(labels[:, 1:] != IGNORED_LABEL, (0, 1))
    token = _SCORED.set(scored)
    try:
        yield
    finally:
        _SCORED.reset(token)


def check_reads(view: ModelView, rows: PaddedRows) -> None:
    """Padding is not computed, so nothing may depend on the outputs there."""
    scored = _SCORED.get()
    if view.is_classifier:
        is_token = rows.ids != view.config.pad_token_id
        read = (is_token * np.arange(rows.ids.shape[1])).argmax(1)
        if not rows.mask[np.arange(len(read)), read].all():
            raise NotExact("the head reads padding, as the config's pad_token_id is not the id that pads the rows")
    elif scored is not None and (scored.shape != rows.mask.shape or on_host(scored).numpy()[~rows.mask].any()):
        raise NotExact(
            "a label is predicted from padding. Give the label -100 to padding, and to a first token that follows it"
        )
    elif scored is None and torch.is_grad_enabled() and not rows.mask.all() and is_frozen(view.base):
        # No gradient would come back to show that a loss, such as that of a head of the user's, has read the padding.
        raise NotExact("the model is frozen while gradients are on. If you need none, call it under torch.no_grad()")


def is_frozen(model: nn.Module) -> bool:
    parts = reversed(list(model.children()))  # The head comes first, as the body has many more weights.
    return not any(weight.requires_grad for part in parts for weight in part.parameters())


def check_model(view: ModelView, arguments: dict[str, Any]) -> None:
    """Looks at all that may change from one call to the next, which the proof therefore cannot remember."""
    body = view.body
    wants_cache = arguments.get("use_cache") is None and getattr(view.config, "use_cache", False)
    if wants_cache and not body.training and not view.is_classifier:
        raise NotExact("they return a cache. Pass use_cache=False if you need none")
    if arguments.get("is_causal") is False or getattr(view.config, "is_causal", True) is False:
        raise NotExact("every token sees the whole sequence")
    if getattr(view.config, "output_attentions", False):
        raise NotExact("they return attention weights")
    if has_stretched_rope(view):
        raise NotExact("its rotary embedding has been stretched by an earlier call that was longer than its limit")
    survey, weight = survey_of(body), next(body.parameters())
    hooked = survey.hooked()
    parts = view.base, body, *(module for _, module in hooked)
    if isinstance(weight, DTensor) or hasattr(weight, "ds_id") or any(map(_is_sharded, parts)):
        raise NotExact("the model's weights are sharded")
    if (name := survey.first_random(body)) is not None:
        raise NotExact(f"{name or 'the model'} has dropout or noise, which must differ from row to row")
    for name, module in hooked:
        if not all(map(_is_harmless, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))):
            raise NotExact(f"{name} has a forward hook, which expects the rows as they were given")


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or "_is_fsdp_managed_module" in vars(module)


def _is_harmless(hook: Any) -> bool:
    return isinstance(hook, Switch) or getattr(hook, "__name__", "").startswith(_HARMLESS_HOOKS)
