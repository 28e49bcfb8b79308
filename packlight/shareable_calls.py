"""Reads a call that another trainer makes of a stock model, and finds out whether sharing would change its result."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from packlight.attention import RecomputationHook
from packlight.batch_helpers import on_host
from packlight.batches import IGNORED_LABEL
from packlight.errors import PacklightError
from packlight.exactness_proof import MARKED_ROWS, PACKED_ROWS, SHIFTED
from packlight.images import PIXEL_INPUTS, TOKEN_TYPES, Images, has_tower
from packlight.in_forward_routes import BodyView
from packlight.tokenwise import is_tokenwise

MOST_COMPUTED = 0.9
"""A call is shared only if it then computes at most this share of the tokens that it was given."""
OUTPUT_OPTIONS = ("output_hidden_states", "output_router_logits")
_KNOWN_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", *OUTPUT_OPTIONS}
_KNOWN_ARGUMENTS |= {"num_items_in_batch", "labels", "shift_labels"}  # These are for the loss, and a body ignores them.
_BOUNDS = {"cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
_KNOWN_ARGUMENTS |= {*_BOUNDS, "max_length_q", "max_length_k"}
_HARMLESS_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")
_SHARDING_LIBRARIES = ("torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.utils.nvtx")
"""Where the hooks that gather and free weights are written. DeepSpeed wraps one of its own for its profiler."""
_SCORED: ContextVar[Tensor | None] = ContextVar("scored", default=None)
"""The positions whose outputs the loss will read, if the labels have been seen."""
_DROPOUT_PER_ROW = ContextVar(
    "requiring_dropout_per_row", default="share_prefixes has not been given a trainer whose loss it knows"
)
"""Why each row needs its own dropout mask, or empty if rows may share the mask of their common prefix."""
_TRUSTS_MASKS = ContextVar("trusts_masks", default=True)
"""Whether a call without gradients may count on its caller to leave out the padding."""


class NotExact(Exception):
    """Raised when a call must run the stock code. The message says why, and what would change that."""


@dataclass(frozen=True)
class PaddedRows:
    """The rows of a call, on the host."""

    ids: NDArray[np.int32]
    mask: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    """The length of each sequence, in order. A packed row has several sequences."""
    form: str
    """How the rows are padded or packed: one of the proof's `STOCK_FORMS`."""

    @property
    def sequences(self) -> list[NDArray[np.int32]]:
        return np.split(self.ids[self.mask], self.lengths.cumsum()[:-1])

    @property
    def is_packed(self) -> bool:
        return self.form in (PACKED_ROWS, MARKED_ROWS)

    @property
    def longest(self) -> int:
        """The number of positions that the stock model counts."""
        return int(self.lengths.max()) if self.is_packed else self.ids.shape[1]


def is_generating(arguments: dict[str, Any]) -> bool:
    has_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values", "cache_params"))
    return has_cache or (bool(arguments.get("use_cache")) and not torch.is_grad_enabled())


def token_count(arguments: dict[str, Any]) -> int:
    given = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((tokens.shape[:2].numel() for tokens in given if isinstance(tokens, Tensor)), 0)


def images_of(view: BodyView, arguments: dict[str, Any]) -> tuple[Images | None, dict[str, Any]]:
    """Returns a call's images, or None, and its arguments without pixels and with a stand-in id for each image."""
    ids, config = arguments.get("input_ids"), view.base.config
    given = {name for name, value in arguments.items() if value is not None}
    settings = {name for name in given if name.startswith("vision_") and arguments[name] == getattr(config, name, None)}
    rest = {name: arguments[name] for name in given - settings - {*PIXEL_INPUTS, *TOKEN_TYPES}}
    if (
        "pixel_values" not in given
        or not has_tower(view)
        or rest.keys() - _KNOWN_ARGUMENTS
        or not isinstance(ids, Tensor)
    ):
        return None, {name: arguments[name] for name in given - settings}
    images, ids, types = Images(view, "token_type_ids" in given), on_host(ids), given & {*TOKEN_TYPES}
    if not all(on_host(arguments[name]).equal((ids == images.placeholder).to(arguments[name].dtype)) for name in types):
        raise NotExact("their token types mark more than the images' tokens")
    if hasattr(view.body, "get_rope_index") and ("position_ids" in given or "mm_token_type_ids" not in given):
        raise NotExact("they have images, and position_ids or no mm_token_type_ids. Give the processor's outputs alone")
    try:
        return images, rest | {"input_ids": torch.from_numpy(images.with_stand_ins(ids.numpy(), arguments))}
    except PacklightError:
        raise NotExact("their placeholders do not fit their images") from None


def rows_of(view: BodyView, arguments: dict[str, Any]) -> PaddedRows:
    """The sequences in the arguments of a model's body. A row is one sequence with padding around it, or is packed.

    Token types that are all 0 mark plain text, and change nothing unless the model embeds them, as GPT-2 does.
    """
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    given -= {name for name in given & {*TOKEN_TYPES} if not (_embeds_types(view) or on_host(arguments[name]).any())}
    if unknown := given - _KNOWN_ARGUMENTS:
        raise NotExact(f"they are given {', '.join(sorted(unknown))}. Only token ids and images can be shared")
    ids, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel():
        raise NotExact("their input_ids are not rows of tokens")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        raise NotExact("their attention_mask has another shape than their ids. Give a mask of padding alone")
    real = np.ones(ids.shape, np.bool_) if mask is None else on_host(mask).bool().numpy()
    if (real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1) != 1).any():  # This counts the stretches of tokens.
        raise NotExact("a row is all padding, or has padding between its tokens. Pad only at a row's ends")

    form, lengths = "right" if real[:, 0].all() else SHIFTED, real.sum(1)
    if positions is not None:
        stated = on_host(positions).numpy()
        if stated.shape not in (real.shape, (1, real.shape[1])):
            raise NotExact("their position_ids have another shape than their ids")
        if (stated == real.cumsum(1) - 1)[real].all():
            form = "right" if form == "right" else "left"
        elif not ((stated == np.arange(real.shape[1])) | ~real).all():
            form = MARKED_ROWS if given >= _BOUNDS else PACKED_ROWS
            lengths = _packed_lengths(view, arguments, np.broadcast_to(stated, real.shape))
    if given & _BOUNDS:
        _check_bounds({name: on_host(arguments[name]).numpy() for name in given & _BOUNDS}, lengths, real.size)
    return PaddedRows(on_host(ids).numpy().astype(np.int32), real, lengths, form)


def _embeds_types(view: BodyView) -> bool:
    """Whether the model embeds token types. A multimodal model's token types only say where its images are."""
    return view.config is view.base.config and "token_type_ids" in signature(view.body.forward).parameters


def _packed_lengths(view: BodyView, arguments: dict[str, Any], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the lengths of packed sequences, which begin at each position 0, if the stock model keeps them apart."""
    if positions[:, 0].any() or ((positions[:, 1:] != 0) & (np.diff(positions) != 1)).any():
        raise NotExact("their position_ids do not count each sequence's tokens from 0")
    is_unmarked_flash = "flash" in (view.config._attn_implementation or "") and arguments.get("cu_seq_lens_q") is None
    has_mask = arguments.get("attention_mask") is not None
    if has_mask or _wants_cache(view, arguments) or (is_unmarked_flash and len(positions) > 1):
        raise NotExact(
            "their rows are packed in a way that lets sequences see each other. Pass use_cache=False and "
            "cu_seq_lens_q, and no attention_mask"
        )
    return np.diff(np.flatnonzero(positions == 0), append=positions.size)


def _check_bounds(bounds: dict[str, NDArray[np.int64]], lengths: NDArray[np.int64], tokens: int) -> None:
    """Checks that `cu_seq_lens_*` and `seq_idx`, which variable-length kernels go by, agree with the positions."""
    expected = np.r_[0, lengths.cumsum()]
    for name, values in bounds.items():
        if name == "seq_idx":
            values = np.r_[0, np.flatnonzero(np.diff(values.ravel())) + 1, values.size]
        if expected[-1] != tokens or not np.array_equal(np.unique(values), expected):
            raise NotExact(f"their {name} and their position_ids mark different sequences")


def scoring(arguments: Any) -> AbstractContextManager[None]:
    """Notes the labels among a whole model's arguments, if there are any, for the calls of its body in this block."""
    named = arguments if isinstance(arguments, Mapping) else {}
    scored = _SCORED.get()
    if isinstance(shifted := named.get("shift_labels"), Tensor):
        scored = shifted != IGNORED_LABEL
    elif isinstance(labels := named.get("labels"), Tensor) and labels.dim() == 2:
        scored = torch.nn.functional.pad(labels[:, 1:] != IGNORED_LABEL, (0, 1))
    return _setting(_SCORED, scored)


def requiring_dropout_per_row(reason: str) -> AbstractContextManager[None]:
    """Sets why each row of the calls in this block needs its own dropout mask. An empty reason lets rows share one."""
    return _setting(_DROPOUT_PER_ROW, reason)


def trusting_masks(is_trusted: bool) -> AbstractContextManager[None]:
    return _setting(_TRUSTS_MASKS, is_trusted)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def check_reads(view: BodyView, rows: PaddedRows) -> None:
    """Raises `NotExact` if anything may read the outputs at padding, which a shared call does not compute."""
    scored = _SCORED.get()
    if view.is_classifier:
        is_token = rows.ids != view.config.pad_token_id
        read = (is_token * np.arange(rows.ids.shape[1])).argmax(1)
        if not rows.mask[np.arange(len(read)), read].all():
            raise NotExact("the head reads padding. Set the config's pad_token_id to the id that pads the rows")
    elif scored is not None and (scored.shape != rows.mask.shape or on_host(scored).numpy()[~rows.mask].any()):
        raise NotExact(
            "a label is predicted from padding. Give the label -100 to padding, and to a first token that follows it"
        )
    if torch.is_grad_enabled() and not rows.mask.all() and is_frozen(view.base):
        # No gradient would come back to show that a loss, such as that of a head of the user's, has read the padding.
        raise NotExact("the model is frozen while gradients are on. If you need none, call it under torch.no_grad()")
    if not (torch.is_grad_enabled() or rows.mask.all() or _TRUSTS_MASKS.get()):
        raise NotExact("the trainer's own loss may read their padding. They are shared once its model's calls are")


def is_frozen(model: nn.Module) -> bool:
    parts = reversed(list(model.children()))  # The head comes first, as the body has many more weights.
    return not any(weight.requires_grad for part in parts for weight in part.parameters())


def check_parallelism(view: BodyView) -> None:
    """Raises `NotExact` under FSDP1, or tensor or sequence parallelism. All ranks reach the same result."""
    if view.module_index.of_kind(_is_fsdp1) or _divides_each_call(view):
        raise NotExact("the model runs under FSDP1, or tensor or sequence parallelism. Use FSDP2, ZeRO or DDP")


@contextmanager
def without_users_hooks(view: BodyView) -> Iterator[None]:
    """Disables the user's forward hooks, which may expect real batches, during a proof that all ranks run together."""
    tables = [table for _, module in view.hooked for table in (module._forward_pre_hooks, module._forward_hooks)]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items() if not _is_harmless(hook)]
    for table, key, _ in hooks:
        table[key] = lambda *_: None
    try:
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


def check_model(view: BodyView, arguments: dict[str, Any]) -> None:
    """Raises `NotExact` for settings that prevent sharing. They may change between calls, so they are not cached."""
    is_unused = arguments.get("use_cache") is None and (view.body.training or view.is_classifier)
    if _wants_cache(view, arguments) and not is_unused:
        raise NotExact("they return a cache. Pass use_cache=False if you need none")
    if arguments.get("is_causal") is False or getattr(view.config, "is_causal", True) is False:
        raise NotExact("every token sees the whole sequence. Only a causal model can share")
    if getattr(view.config, "output_attentions", False):
        raise NotExact("they return attention weights. Turn output_attentions off")
    reason = _DROPOUT_PER_ROW.get() or (
        "router logits make a loss over all rows" * wants_router_logits(view, arguments)
    )
    for name, _ in view.module_index.random(view.body) if reason else ():
        raise _needs_dropout_per_row(name, reason)
    for name, module in view.hooked:
        if not all(map(_is_harmless, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))):
            raise NotExact(f"{name} has a forward hook, which expects the rows as they were given. Remove it")


def check_tokenwise(view: BodyView, arguments: dict[str, Any], rows: PaddedRows, fault: str) -> None:
    """Raises `NotExact` if the call needs the tree route. `fault` says why this model cannot take that route."""
    if wants_router_logits(view, arguments):
        raise NotExact(f"they return router logits, and {fault}")
    if rows.is_packed:
        raise NotExact(f"their rows are packed, and {fault}. Turn packing off")
    for name, module in view.module_index.random(view.body):
        if module not in view.module_index.inside(is_tokenwise):  # A row would get a mix of several dropout masks.
            raise _needs_dropout_per_row(name, fault)


def wants_router_logits(view: BodyView, arguments: dict[str, Any]) -> bool:
    return _option(view, arguments, "output_router_logits")


def _wants_cache(view: BodyView, arguments: dict[str, Any]) -> bool:
    return _option(view, arguments, "use_cache")


def _option(view: BodyView, arguments: dict[str, Any], name: str) -> bool:
    return bool(getattr(view.config, name, False) if arguments.get(name) is None else arguments[name])


def _needs_dropout_per_row(name: str, reason: str) -> NotExact:
    return NotExact(f"{name or 'the model'} has dropout or noise, and {reason}. Set the rate to 0")


def _is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel)


def _divides_each_call(view: BodyView) -> bool:
    """Whether several ranks each compute a part of one call: some of its heads, or some of its tokens."""
    state = sys.modules.get("accelerate.state")
    config = state and state.AcceleratorState._shared_state.get("parallelism_config")
    if (getattr(view.base, "_tp_size", None) or 1) > 1 or (config and config.non_data_parallel_size > 1):
        return True
    return view.fsdp_state is None and isinstance(next(view.body.parameters()), DTensor)


def _is_harmless(hook: Any) -> bool:
    is_sharding = (getattr(hook, "__module__", None) or "").startswith(_SHARDING_LIBRARIES)
    return (
        is_sharding or isinstance(hook, RecomputationHook) or getattr(hook, "__name__", "").startswith(_HARMLESS_HOOKS)
    )
