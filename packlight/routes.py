"""The four ways to run a batch through a model, from the fastest to the safest. All give the same float32 result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight import head_outputs
from packlight.attention import Paths, follow_recomputation, using_tree_attention
from packlight.attribute_patches import replaced
from packlight.batch_helpers import on_host, padded_slots, to_device, token_ids
from packlight.batches import Batch
from packlight.compiling import compiled_layers, compiled_mlps
from packlight.forward_patches import Change, changed, stock_attention_without_cudnn
from packlight.head_outputs import Read
from packlight.hybrid_layers import follow_paths
from packlight.model_view import ModelView
from packlight.module_index import module_index_of
from packlight.tokenwise import DistinctTokens


def tree(view: ModelView, batch: Batch, read: Read, paths: Paths) -> Tensor:
    """Runs a flat batch as it is, with attention that follows each sequence's path."""
    changes: list[Change] = [compiled_layers] if view.compiles else []
    if _has_balancing_loss(view):
        slots, mask = _padded_slots_on_host(batch)
        changes = [_balancing_change(view, read, slots[mask].bincount(minlength=token_ids(batch).shape[1]))]
    return view.with_gathered_weights(
        lambda: read_states(view, tree_pass(view, view.body, batch, paths, *changes), read.index, read)
    )


def tree_pass(view: ModelView, body: Callable[..., Any], batch: Batch, paths: Paths, *changes: Change) -> Any:
    """Calls the model's body for the tree route, and returns its output."""
    follow_paths()
    with changed(view.body, lambda _: using_tree_attention(view.base.config), *changes):
        output = body(token_ids(batch), position_ids=batch["position_ids"], use_cache=False, paths=paths)
    if torch.is_grad_enabled() and not view.compiles:
        follow_recomputation(paths)
    return output


def tokenwise(view: ModelView, batch: Batch, read: Read) -> Tensor:
    """Pads a flat batch for the layers that mix tokens, whereas all other modules see each distinct token once."""

    def run() -> Tensor:
        output = tokenwise_pass(view, view.body, batch, read)
        index = read.sequence * output.last_hidden_state.shape[1] + batch["position_ids"].flatten()[read.index]
        return read_states(view, output, index, read)

    return view.with_gathered_weights(run)


def tokenwise_pass(view: ModelView, body: Callable[..., Any], batch: Batch, read: Read | None = None) -> Any:
    """Calls the model's body for the token-wise route, and returns its output.

    The padding is on the right, where a causal model cannot see it. So it is not masked, which lets attention use
    its plain causal kernel.
    """
    slots, mask = _padded_slots_on_host(batch)
    if slots.shape[0] == slots.shape[1]:  # One more column tells a tensor's sequences from its tokens.
        slots, mask = torch.cat([slots, slots[:, :1]], 1), F.pad(mask, (0, 1))
    ids = token_ids(batch).flatten()[to_device(slots, view.device)]
    distinct = (
        _balancing_change(view, read, mask)
        if read and _has_balancing_loss(view)
        else DistinctTokens(slots, view.device)
    )
    with changed(view.body, distinct, stock_attention_without_cudnn, *[compiled_mlps] * view.compiles):
        return body(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)


def padded(view: ModelView, batch: Batch, read: Read) -> Tensor:
    """Runs a padded batch through the stock body, and applies the head only where it is read."""
    inputs, body = {name: batch[name] for name in ("input_ids", "attention_mask")}, view.body

    def run() -> Tensor:
        return read_states(view, body(**inputs, position_ids=batch["position_ids"], use_cache=False), read.index, read)

    counting = [_balancing_change(view, read, batch["attention_mask"])] if _has_balancing_loss(view) else []
    with changed(body, stock_attention_without_cudnn, *counting, *[compiled_layers] * view.compiles):
        return (
            view.model(**inputs).logits.float().to(view.device)[read.sequence]
            if view.pools
            else view.with_gathered_weights(run)
        )


def alone(view: ModelView, batch: Batch, read: Read, more: Sequence[dict[str, Any]] = ()) -> Tensor:
    """Runs each sequence of a padded batch through the whole stock model. The other routes must match this one.

    `more` has any further arguments for each sequence, such as its pixels.
    """
    positions = batch["position_ids"].flatten()[read.index]
    results, places = [], []
    for number, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)):
        reads = torch.nonzero(read.sequence == number)[:, 0]
        counting = [_balancing_change(view, read, mask[mask])] if _has_balancing_loss(view) else []
        with changed(view.base, stock_attention_without_cudnn, *counting):
            outputs = _outputs_at_every_token(view, ids[mask][None], more[number] if more else {})
        outputs = outputs.to(view.device)[positions[reads]]
        if read.targets is not None:
            outputs = head_outputs.score_targets(outputs, read.at(reads))
        elif read.vocabulary is not None:
            outputs = outputs[:, read.vocabulary]
        results.append(outputs.float())
        places.append(reads)
    return torch.cat(results)[torch.cat(places).argsort()]


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The settings of the model's rotary embedding, or of each of them if its layers have several."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def has_stretched_rope(view: ModelView) -> bool:
    """Whether dynamic RoPE still has the frequencies of an earlier call that was longer than the model's limit."""
    if not _has_dynamic_rope(view):
        return False
    rotaries = module_index_of(view.body).having("original_max_seq_len")
    cached = (
        (rotary, value)
        for rotary in rotaries
        for name, value in vars(rotary).items()
        if name.endswith("seq_len_cached")
    )
    return any(length > rotary.original_max_seq_len for rotary, length in cached)


def _has_dynamic_rope(view: ModelView) -> bool:
    return any(rope.get("rope_type") == "dynamic" for rope in rope_settings(view.config))


def forget_earlier_lengths(view: ModelView, ids: Tensor) -> None:
    """Resets dynamic RoPE, which keeps the frequencies of the longest sequence so far until it sees a short one."""
    if _has_dynamic_rope(view):
        with view.evaluating():
            view.model(ids[:, :1], use_cache=False)


def _has_balancing_loss(view: ModelView) -> bool:
    """Whether the pass has a load-balancing loss. Routers must then see every token, so no route may skip some."""
    return view.balancing is not None and torch.is_grad_enabled()


def _balancing_change(view: ModelView, read: Read, copies: Tensor) -> Change:
    """Returns the `Change` for load balancing, where `copies` has the number of sequences in each token slot.

    A part from which nothing is read is only a filler, so its tokens are not counted.
    """
    return view.balancing.counting(to_device(copies, view.device) * bool(len(read.index)))


def _padded_slots_on_host(batch: Batch) -> tuple[Tensor, Tensor]:
    return padded_slots({key: on_host(batch[key]) for key in ("paths", "position_ids", "last_index")})


def _outputs_at_every_token(view: ModelView, ids: Tensor, more: dict[str, Any]) -> Tensor:
    """Returns one sequence's outputs, [length, outputs], without the virtual tokens that prompt tuning puts first."""
    length = ids.shape[1]
    if view.pools:
        return view.model(ids).logits.expand(length, -1)
    forget_earlier_lengths(view, ids)
    if not view.is_classifier:
        return view.model(ids, use_cache=False, **more).logits[0, -length:]
    # The stock classifier returns only the last token that is not the pad token, which may be EOS.
    scores: list[Tensor] = []
    noting = view.base.score.register_forward_hook(lambda module, inputs, output: scores.append(output))
    with noting, replaced(view.base.config, "pad_token_id", None), replaced(view.config, "pad_token_id", None):
        last = view.model(ids, use_cache=False, **more).logits
    return torch.cat([scores[0][0, -length:-1], last.to(scores[0])])


def read_states(view: ModelView, output: Any, index: Tensor, read: Read) -> Tensor:
    hidden = output.last_hidden_state
    return head_outputs.from_hidden(view, hidden.flatten(0, 1).index_select(0, index.to(hidden.device)), read)
