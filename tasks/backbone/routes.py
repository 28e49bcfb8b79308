"""The three ways to run a batch through a model, from the fastest to the safest. All give the same float32 result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from datamodules import Batch
from tasks.backbone import heads
from tasks.backbone.attention import Paths
from tasks.backbone.heads import Read
from tasks.backbone.sequences import token_ids
from tasks.backbone.stock import Stock
from tasks.backbone.switch import using_tree_attention


def tree(stock: Stock, batch: Batch, read: Read, paths: Paths) -> Tensor:
    """Runs a flat batch as it is, with attention that follows each sequence's path."""
    ids, body = token_ids(batch), stock.base.base_model

    def run() -> Tensor:
        with using_tree_attention(stock.base.config, paths), _last_mlp_only_at(body, read.index, ids.shape[1]):
            output = body(ids, position_ids=batch["position_ids"], use_cache=False, paths=paths)
        return heads.from_hidden(stock, output.last_hidden_state[0].index_select(0, read.index), read)

    return stock.with_gathered_weights(run)


def padded(stock: Stock, batch: Batch, read: Read) -> Tensor:
    """Runs a padded batch through the stock body, and applies the head only where it is read."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    if stock.pools:
        return stock.model(**inputs).logits.float()[read.sequence]

    def run() -> Tensor:
        output = stock.base.base_model(**inputs, position_ids=batch["position_ids"], use_cache=False)
        return heads.from_hidden(stock, output.last_hidden_state.flatten(0, 1).index_select(0, read.index), read)

    return stock.with_gathered_weights(run)


def alone(stock: Stock, batch: Batch, read: Read) -> Tensor:
    """Runs each sequence of a padded batch through the whole stock model. The other routes are held to this one."""
    positions = batch["position_ids"].flatten()[read.index]
    results, places = [], []
    for number, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)):
        own = torch.nonzero(read.sequence == number)[:, 0]
        outputs = _outputs_at_every_token(stock, ids[mask][None])[positions[own]]
        if read.targets is not None:
            outputs = heads.score_targets(outputs, read.targets[own], read.hits)
        elif read.vocabulary is not None:
            outputs = outputs[:, read.vocabulary]
        results.append(outputs.float())
        places.append(own)
    return torch.cat(results)[torch.cat(places).argsort()]


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The settings of the model's rotary embedding, or of each of them if its layers have several."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def forget_earlier_lengths(stock: Stock, ids: Tensor) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one."""
    if any(rope.get("rope_type") == "dynamic" for rope in rope_settings(stock.config)):
        with stock.evaluating():
            stock.model(ids[:, :1], use_cache=False)


def _outputs_at_every_token(stock: Stock, ids: Tensor) -> Tensor:
    """[length, outputs] for one sequence. Any virtual tokens of prompt tuning come first, and are left out."""
    length = ids.shape[1]
    if stock.pools:
        return stock.model(ids).logits.expand(length, -1)
    forget_earlier_lengths(stock, ids)
    if not stock.is_classifier:
        return stock.model(ids, use_cache=False).logits[0, -length:]
    # The stock classifier would return only the last token that is not the pad token, which may be EOS.
    scores: list[Tensor] = []
    with stock.base.score.register_forward_hook(lambda module, inputs, output: scores.append(output)):
        stock.model(ids, use_cache=False)
    return scores[0][0, -length:]


@contextmanager
def _last_mlp_only_at(body: nn.Module, index: Tensor, width: int) -> Iterator[None]:
    """Runs the last layer's MLP only at the slots that are read, because no later layer attends to the others.

    A layer that gradient checkpointing runs a second time would then run without these hooks, so it is left alone.
    """
    layer: Any = getattr(body, "layers", [None])[-1]
    mlp: Any = getattr(layer, "mlp", None)
    runs_once = isinstance(layer, GradientCheckpointingLayer) and not layer.gradient_checkpointing
    # torch's composable checkpointing shows only as a hook on the layer.
    if not runs_once or layer._forward_pre_hooks or not type(mlp).__name__.endswith("MLP"):
        yield
        return

    def spread(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # Several sequences may read one slot, and its output must be added only once.
        reads = index.new_zeros(width).index_add(0, index, torch.ones_like(index))[index]
        return output.new_zeros(1, width, output.shape[2]).index_add(1, index, output / reads[:, None])

    with (
        mlp.register_forward_pre_hook(lambda module, inputs: (inputs[0].index_select(1, index), *inputs[1:])),
        mlp.register_forward_hook(spread),
    ):
        yield
