"""Gives a stock model prefix sharing in any trainer, with the routes and the proof that a Backbone uses.

Trainers replace a model's outer `forward`, or call its body directly, so the work is done in the body's `forward`. It
lays the padded rows out as a tree, runs that, and spreads the results back to the rows.
"""

import inspect
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

import packlight
from packlight import routes, shareable_calls, trainers
from packlight.attention import RecomputationHook
from packlight.batch_helpers import to_device
from packlight.errors import PacklightError
from packlight.exactness_proof import SHIFTED, STOCK_FORMS, Proof
from packlight.forward_patches import changed, is_in_pass
from packlight.in_forward_routes import BodyView
from packlight.layouts import arrange
from packlight.model_lock import running
from packlight.model_view import ModelView, body_of, is_encoder, transformers_model_in
from packlight.shareable_calls import MOST_COMPUTED, OUTPUT_OPTIONS, NotExact, PaddedRows
from packlight.token_counts import SHARES, count_call

Given = TypeVar("Given")

_PER_TOKEN_OUTPUTS = ("last_hidden_state", "hidden_states", "router_logits")
"""The outputs of a body that have an entry for each token. A shared call gives no others, such as the tower's own."""
_FORM_FAULTS = {
    "right": "the model's results depend on the other rows, or on the padding: {}",
    "left": "the model's results depend on the padding on the left: {}. Pad on the right",
    SHIFTED: "the model's results depend on the padding on the left: {}. Pad on the right, or pass position_ids",
}
_LITTLE_IN_COMMON = (
    "their rows have little in common, and little padding. Rows share only within a micro-batch, so raise "
    "per_device_train_batch_size, in GRPO to a multiple of num_generations, and keep rows that begin alike together"
)


def share_prefixes(model: Given) -> Given:
    """Makes a model compute each shared prefix once, and no padding. It returns the object that it was given.

    The weights, the state dict and the results stay the same, except that the outputs at padding are not computed. A
    call that cannot be shared exactly, or that would gain nothing, runs the stock code.

    Args:
        model: A causal language model, an image-text model or a decoder classifier, before or after PEFT wraps it. It
            may also be a `transformers.Trainer`, whose model, `ref_model` and reward models are then all covered, and
            whose logs get `packlight/token_ratio`.
    """
    if isinstance(model, nn.Module) or not hasattr(model, "train_dataset"):
        _install(model)
    else:
        trainers.cover(model, _install)
    return model


def _install(given: Any) -> None:
    base = transformers_model_in(given)
    if hasattr(base, SHARES):
        return
    if base is None or not _is_decoder_with_head(view := BodyView(base)):
        raise PacklightError(
            "share_prefixes takes a decoder that is loaded with AutoModelForCausalLM, AutoModelForImageTextToText or "
            f"AutoModelForSequenceClassification, or a Trainer that has one, and not a {type(base or given).__name__}. "
            "An encoder has no prefix to share, and a model without its head cannot be checked for exactness."
        )
    vars(base)[SHARES] = WholeForward(base, base)
    BodyForward(view.entry, base)


def _is_decoder_with_head(view: ModelView) -> bool:
    has_head = view.is_language_model or (view.is_classifier and not view.pools and not is_encoder(view.base.config))
    return has_head and view.body is not view.base


class _Forward:
    """Takes the place of one module's `forward`. As a plain object, it follows the model into a copy or a pickle."""

    part: ClassVar[str]
    """The name that `from_pickle` is given for this class."""

    def __init__(self, module: nn.Module, model: PreTrainedModel) -> None:
        self._module, self._model = module, model
        self._before = vars(module).get("forward")
        vars(module).update(forward=self, _replicate_for_data_parallel=self.replica)

    def __reduce__(self) -> tuple[Any, ...]:
        return packlight.from_pickle, (self.part,), vars(self)

    @property
    def __signature__(self) -> inspect.Signature:
        """The stock signature, by which trainers choose a data set's columns and `generate` its arguments."""
        return inspect.signature(self._stock)

    @property
    def __wrapped__(self) -> Any:
        """The stock `forward`, which accelerate looks up to take its autocast off again."""
        return self._stock

    def replica(self) -> nn.Module:
        """Returns a DataParallel replica with the stock `forward`, as the replicas' threads share one config."""
        replica = nn.Module._replicate_for_data_parallel(self._module)
        del vars(replica)["forward"]
        return replica

    @property
    def _stock(self) -> Any:
        return self._before or type(self._module).forward.__get__(self._module)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs if args else kwargs


class WholeForward(_Forward):
    """Replaces the whole model's `forward`, to tell the body which outputs the model's own loss will read."""

    part = "whole forward"

    @property
    def __func__(self) -> Any:
        """This `forward` as a plain function of the model, so that accelerate's wrapper of it survives a deep copy."""

        @wraps(type(self._model).forward)
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[SHARES](*args, **kwargs)

        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._stock(*args, **kwargs)
        with running(self._model), shareable_calls.scoring(self._named(args, kwargs)):
            return self._stock(*args, **kwargs)


class BodyForward(_Forward):
    """Replaces the body's `forward`: shares prefixes where that is exact, and otherwise runs the stock code."""

    part = "body forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._stock(*args, **kwargs)
        with running(self._model):
            if is_in_pass(body := body_of(self._model)) or is_in_pass(self._model):
                return self._stock(*args, **kwargs)
            arguments = self._named(args, kwargs)
            if not shareable_calls.is_generating(arguments):
                view, tokens = BodyView(self._model), shareable_calls.token_count(arguments)
                try:
                    return _shared(view, self._stock, arguments)
                except NotExact as error:
                    count_call(self._model, tokens, tokens, reason := str(error))
                if reason != _LITTLE_IN_COMMON:
                    Proof(view).log.once(f"Some calls of this model run without prefix sharing, because {reason}.")
            # A layer that gradient checkpointing runs again must not meet another thread's shared pass either.
            with changed(body) if torch.is_grad_enabled() and body.training else nullcontext():
                return self._stock(*args, **kwargs)


def blank_part(part: str) -> Any:
    """Returns an empty object of the kind that `part` names, whose attributes pickle then restores."""
    forwards = {cls.part: cls for cls in (WholeForward, BodyForward)}
    return object.__new__(forwards[part]) if part in forwards else RecomputationHook(part)


def _shared(view: BodyView, stock: Any, arguments: dict[str, Any]) -> Any:
    """Returns what the stock body would for these arguments, with each prefix computed once, or raises `NotExact`."""
    shareable_calls.check_parallelism(view)
    proof = Proof(view)
    if view.gathers_weights and proof.is_new:  # Another rank may share its call, and cannot run a probe alone.
        with shareable_calls.without_users_hooks(view):
            proof.prove(*STOCK_FORMS, "shared", "tokenwise")
    images, arguments = shareable_calls.images_of(view, arguments)
    if view.gathers_weights and images:  # The stock model too needs images on all ranks, or on none.
        with shareable_calls.without_users_hooks(view):
            proof.image_fault(images)
    rows = shareable_calls.rows_of(view, arguments)
    arranged = arrange(rows.sequences, "shared")
    if arranged.shape[1] > MOST_COMPUTED * rows.ids.size and not (images and images.has_repeats):
        raise NotExact(_LITTLE_IN_COMMON)
    shareable_calls.check_model(view, arguments)
    shareable_calls.check_reads(view, rows)
    if routes.has_stretched_rope(view):
        raise NotExact("an earlier call was longer than the model's limit, and has stretched its rotary embedding")
    proof.prove(rows.form, "shared")
    if fault := proof.verdict_of_probe(rows.form, rows.longest).fault:
        raise NotExact(
            _FORM_FAULTS.get(rows.form, "the model mixes packed sequences: {}. Turn packing off").format(fault)
        )

    options = {name: arguments[name] for name in OUTPUT_OPTIONS if arguments.get(name) is not None}
    last = {"last_index": torch.from_numpy(arranged.slots[rows.lengths.cumsum() - 1])}
    body, batch = partial(stock, **options, return_dict=True), to_device(arranged.inputs, view.device) | last
    verdict, places = proof.verdict_of_probe("shared", rows.longest), arranged.slots
    if images:
        if fault := verdict.fault or proof.image_fault(images):
            raise NotExact(f"they have images, and {fault}")
        output = images.tree_pass(body, batch, verdict.paths(batch))
    elif not verdict.fault:
        output = routes.tree_pass(view, body, batch, verdict.paths(batch))
    else:
        if fault := proof.verdict_of_probe("tokenwise", rows.longest).fault:
            raise NotExact(fault)
        shareable_calls.check_tokenwise(view, arguments, rows, verdict.fault)
        output = routes.tokenwise_pass(view, body, batch)
        places = np.nonzero(rows.mask)[0] * output.last_hidden_state.shape[1] + (rows.mask.cumsum(1) - 1)[rows.mask]
    proof.log.once("This model computes each shared prefix once, and skips padding.")
    count_call(view.base, rows.ids.size, arranged.shape[1])

    spread = _Spread(rows, places, view)
    output = type(output)(
        **{name: tree_map_only(Tensor, spread, output[name]) for name in _PER_TOKEN_OUTPUTS if name in output}
    )
    as_dict = arguments.get("return_dict")
    return (
        output
        if (getattr(view.base.config, "return_dict", True) if as_dict is None else as_dict)
        else output.to_tuple()
    )


class _Spread:
    """Gives each token of the rows its result. Padding gets a stand-in, through which no gradient may flow.

    The stand-in copies a real result, because zeros would get no gradient from a loss such as the sum of their squares.
    """

    def __init__(self, rows: PaddedRows, places: Any, view: ModelView) -> None:
        self._has_padding = not rows.mask.all()
        self._is_training = torch.is_grad_enabled() and not shareable_calls.is_frozen(view.base)
        index = np.zeros(rows.ids.shape, np.int64)
        index[rows.mask] = places + 1
        self._index = to_device(torch.from_numpy(index), view.device)

    def __call__(self, results: Tensor) -> Tensor:
        """Hidden states become [rows, width, hidden], and router logits [rows * width, experts]."""
        results, shape = results.flatten(0, -2), results.shape
        blank = results[-1:].detach().clone()
        if self._has_padding and (results.requires_grad or self._is_training):
            blank.requires_grad_().register_hook(_refuse_gradient)
        spread = torch.cat([blank, results]).index_select(0, self._index.flatten().to(results.device))
        return spread if len(shape) == 2 else spread.unflatten(0, self._index.shape)


def _refuse_gradient(gradient: Tensor) -> None:
    if (gradient.abs() > 0).any():
        raise PacklightError(
            "The loss depends on the model's outputs at padding, which share_prefixes does not compute. Leave those "
            "places out of the loss with the attention mask, and pad on the right, so that no first token is predicted "
            "from padding. If the loss is meant to read them, train without share_prefixes."
        )
