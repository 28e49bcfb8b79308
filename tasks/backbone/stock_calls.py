"""Reads a call that another trainer makes of a stock model, and finds out whether sharing would change its result."""

from collections.abc import Iterator, Mapping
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

from datamodules.batching.collator import IGNORED_LABEL
from tasks.backbone.attention import OUR_HOOKS
from tasks.backbone.proof import SHIFTED
from tasks.backbone.sequences import on_host
from tasks.backbone.view import ModelView

OUTPUT_OPTIONS = ("output_hidden_states", "output_router_logits")
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", *OUTPUT_OPTIONS}
_UNDERSTOOD |= {"num_items_in_batch", "shift_labels"}  # These are for the loss, and a body only passes them along.
_HARMLESS_HOOKS = ("make_inputs_require_grad", "output_capturing_hook", *(hook.__name__ for hook in OUR_HOOKS))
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


def rows_of(arguments: dict[str, Any]) -> PaddedRows:
    """The sequences in the arguments of a model's body. Each row must be one sequence, with padding only around it."""
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    if given & {"cache", "past_key_values", "cache_params"} or arguments.get("use_cache"):
        raise NotExact  # The model is generating.
    if unknown := given - _UNDERSTOOD:
        raise NotExact(f"they are given {', '.join(sorted(unknown))}")
    ids, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel():
        raise NotExact
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        raise NotExact("their attention_mask has another shape than their ids")
    real = np.ones(ids.shape, np.bool_) if mask is None else on_host(mask).bool().numpy()
    if (np.count_nonzero(np.diff(real, axis=1, prepend=False, append=False), axis=1) != 2).any():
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


def check_model(view: ModelView, arguments: dict[str, Any]) -> None:
    """Looks at all that may change from one call to the next, which the proof therefore cannot remember."""
    body = view.base.base_model
    wants_cache = arguments.get("use_cache") is None and getattr(view.config, "use_cache", False)
    if wants_cache and not body.training and not view.is_classifier:
        raise NotExact("they return a cache. Pass use_cache=False if you need none")
    if arguments.get("is_causal") is False or getattr(view.config, "is_causal", True) is False:
        raise NotExact("every token sees the whole sequence")
    if getattr(view.config, "output_attentions", False):
        raise NotExact("they return attention weights")
    weight = next(body.parameters())
    if isinstance(weight, DTensor) or hasattr(weight, "ds_id") or any(map(_is_sharded, view.base.modules())):
        raise NotExact("the model's weights are sharded")
    for name, module in body.named_modules():
        if module.training and _is_random(module):
            raise NotExact(f"{name or 'the model'} has dropout or noise, which must differ from row to row")
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if name and not all(getattr(hook, "__name__", "").startswith(_HARMLESS_HOOKS) for hook in hooks):
            raise NotExact(f"{name} has a forward hook, which expects the rows as they were given")


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or "_is_fsdp_managed_module" in vars(module)


def _is_random(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (name for name, value in vars(module).items() if isinstance(value, float) and value > 0)
    return any("drop" in name or "jitter" in name for name in rates)
