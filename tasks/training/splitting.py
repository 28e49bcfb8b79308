"""Trains on a batch that is above `forward_tokens` in parts of whole examples, each with its own backward pass.

That costs no second forward pass, but it is right only for a loss that is a sum over the examples.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules import Batch
from datamodules.batching.pipeline import Pipeline
from datamodules.batching.slots import fitting_parts
from tasks.backbone.passes import replaced
from tasks.backbone.sequences import computed_slots, to_device
from tasks.backbone.stock import Stock

_DEFAULT_ACTIVATIONS = {"cpu": 1 << 23, "cuda": 1 << 29}
"""Token slots times layers times hidden size, to which a part's memory is in proportion. A GPU needs larger parts."""
_DEFAULT_AT_LEAST = {"cpu": 512, "cuda": 4096}
DEFAULT_FOR_ONE_EXAMPLE = 4096
"""The default never divides an example with fewer slots than this, because that would cost a second forward pass."""


def default_forward_tokens(config: Any, device: torch.device) -> int:
    kind = "cpu" if device.type == "cpu" else "cuda"
    size = getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1)
    return max(_DEFAULT_AT_LEAST[kind], _DEFAULT_ACTIVATIONS[kind] // size)


def split_batch(batch: Batch, pipeline: Pipeline, stock: Stock, limit: int) -> list[Batch]:
    """The batch's examples, collated again in parts that fit the limit. Each part has the batch's `loss_scale`."""
    needs = pipeline.needs
    if stock.most_on_any_rank(computed_slots(batch, needs.repads)) <= limit:
        return [batch]
    multiple = pipeline.options.pad_to_multiple_of or 1
    parts, scale = [batch], float(batch["loss_scale"])
    with _float32_by_default():
        if examples := _examples_of(batch, pipeline):
            collate = pipeline.collate_fn("train", needs, multiple)
            sequences = [[tokens.ids for tokens in example.sequences] for example in collate.select(examples)]
            layout = "padded" if needs.repads else pipeline.layout("train", needs)
            groups = fitting_parts(sequences, layout, limit, multiple)
            parts = [collate([examples[number] for number in sorted(group)], scale) for group in groups]
        else:
            pipeline.log.once(
                "The training batches are not as the DataModule collates them, so they cannot be split between "
                "examples. Those above forward_tokens cost a second forward pass."
            )
    # The ranks of a sharded model must run it equally often, so one with fewer parts adds fillers.
    filler = {**parts[-1], "filler": True, "loss_scale": torch.zeros_like(parts[-1]["loss_scale"])}
    parts = [filler] * (stock.most_on_any_rank(len(parts)) - len(parts)) + parts
    return [to_device(part, stock.device) for part in parts]


def loss_in_parts(
    module: LightningModule, batch_idx: int, parts: list[Batch], loss_of: Callable[[Batch], Tensor]
) -> Tensor:
    """The parts' summed loss, for `training_step` to return. All but the last have had their backward pass.

    DDP waits for gradients only once `training_step` has returned, so it synchronises them all at once, at the end.
    """
    *earlier, last = parts
    if not earlier:
        return loss_of(last)
    trainer, total = module.trainer, []
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if batch_idx % trainer.accumulate_grad_batches == 0:
        module.zero_grad()
    for part in earlier:
        with _sparse_embedding_gradient(module):
            loss = loss_of(part)
            share = loss / trainer.accumulate_grad_batches
            with torch.autocast(module.device.type, enabled=False):
                (scaler.scale(share) if scaler else share).backward()
        total.append(loss.detach())
    loss = loss_of(last) + sum(total)

    # Lightning clears the gradients between `training_step` and its backward pass, so they are hidden until then.
    hidden = [(weight, weight.grad) for weight in module.parameters() if weight.grad is not None]
    module.zero_grad()

    def put_back(_: Tensor) -> None:
        while hidden:
            weight, grad = hidden.pop()
            weight.grad = grad

    loss.register_hook(put_back)
    return loss


def _sparse_embedding_gradient(module: Any) -> AbstractContextManager[None]:
    """A CPU's parts are small, and would each write a gradient as large as the embeddings. The last part's is dense."""
    stock = Stock(module.backbone)
    # torch cannot add sparse tensors of float16 on a CPU.
    is_worthwhile = stock.device.type == "cpu" and not stock.is_sharded and stock.activation_dtype != torch.float16
    return replaced(stock.base.get_input_embeddings(), "sparse", True) if is_worthwhile else nullcontext()


def _examples_of(batch: Batch, pipeline: Pipeline) -> list[Any]:
    """The training examples that make exactly this batch. There are none if a user's hook or loader has changed it."""
    indices = batch["index"].tolist()
    if "train" not in pipeline.served or not all(
        0 <= index < len(pipeline.catalog.split("train")) for index in indices
    ):
        return []
    examples: list[Any] = [pipeline.catalog.split("train").example(index) for index in indices]
    again = pipeline.collate_fn("train", pipeline.needs)(examples, float(batch["loss_scale"]))
    return examples if _is_same(batch, again) else []


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and torch.allclose(first.cpu(), second, rtol=0, atol=0, equal_nan=True)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else bool(first == second)


@contextmanager
def _float32_by_default() -> Iterator[None]:
    """A collator expects torch's usual default dtype, which Lightning changes during a step under `bf16-true`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
