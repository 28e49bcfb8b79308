"""Chooses the default of `forward_tokens`, and fits partwise backward passes into Lightning's training step."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from datamodules import Batch
from datamodules.text.tokenizer_setup import USUAL_LENGTH
from packlight.activation_limit import PartwiseBackward
from packlight.attribute_patches import replaced
from packlight.backbone import Backbone
from packlight.batch_helpers import to_device
from packlight.head_outputs import most_logits
from packlight.model_view import ModelView
from tasks.metrics import Outcome

_USABLE_MEMORY = {"cuda": 0.85, "host": 0.4}
"""The share of memory that is planned for. The rest is for the allocator's gaps and, on the host, other programs."""
_MIN_FORWARD_TOKENS = 1024
ADAMW_COPIES = 4
"""The copies of a trained weight: itself, its gradient and AdamW's two moments. DDP's buckets are one more."""
_BYTES_FOR_A_LOGIT = 12
"""A logit's log-prob and gradient are float32, and each has a copy in half precision."""
_CPU_PART_ELEMENTS = 1 << 23
"""The tokens times layers times hidden size above which a larger part is hardly faster on a CPU."""
_LOSS_METHODS = ("outcome", "logprobs", "scores", "training_step", "backward")


def set_limits(backbone: Backbone, trainer: Trainer, given: int | None, is_sum: bool) -> None:
    """Sets the backbone's `forward_tokens` and `part_size`.

    A loss that is not known to be a sum gets no default limit, as its hooks may expect one pass over the whole batch.
    """
    view, limit, size = ModelView(backbone), given or 0, given or 0
    if given is None and is_sum:
        limit = default_limit(view, trainer)
        size = part_size(view, trainer, limit)
    # DeepSpeed runs the backward pass itself, so it cannot be given a batch's gradients in parts.
    is_partwise = is_sum and not isinstance(trainer.strategy, DeepSpeedStrategy)
    backbone.forward_tokens, backbone.part_size = limit, size if is_partwise else 0


def default_limit(view: ModelView, trainer: Trainer) -> int:
    """The number of tokens, with padding, whose activations fit in the device memory that the weights leave."""
    device = trainer.strategy.root_device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total // trainer.num_devices
    has_buckets = trainer.world_size > 1 and not view.is_sharded
    copies = ADAMW_COPIES + has_buckets if trainer.state.fn == "fit" else 1
    return max(_MIN_FORWARD_TOKENS, slots_that_fit(view, trainer.precision, device, memory, copies))


def slots_that_fit(
    view: ModelView, precision: str, device: torch.device, memory: int, copies: int = ADAMW_COPIES
) -> int:
    """Estimates how many tokens fit in `memory` bytes beside `copies` of each trained weight. It may be negative."""
    room = memory * _USABLE_MEMORY["cuda" if device.type == "cuda" else "host"]
    room -= _BYTES_FOR_A_LOGIT * most_logits(device) + bytes_for_weights(view, precision, copies)
    return int(room / bytes_for_a_slot(view, precision))


def part_size(view: ModelView, trainer: Trainer, limit: int) -> int:
    """The tokens in each part of a partwise backward pass. A GPU is kept busy by large parts, a CPU by small ones."""
    if trainer.strategy.root_device.type != "cpu":
        return limit
    size = _CPU_PART_ELEMENTS // (_setting(view, "num_hidden_layers") * _setting(view, "hidden_size"))
    return min(limit, max(512, size))


def bytes_for_weights(view: ModelView, precision: str, copies: int) -> int:
    """The bytes of this rank's weights. A trained one takes two more, for autocast's copy or its bf16 remainder."""
    total = 0
    for weight in view.model.parameters():
        size = weight.element_size()
        if weight.requires_grad:
            size = size * copies + 2 * (precision.endswith("-mixed") or weight.dtype == torch.bfloat16)
        total += size * (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
    return total


def bytes_for_a_slot(view: ModelView, precision: str) -> int:
    """Estimates the bytes of one token's activations, from what a Llama-like layer keeps for its backward pass."""
    layers, hidden = _setting(view, "num_hidden_layers"), _setting(view, "hidden_size")
    inner = _setting(view, "intermediate_size", 4 * hidden)
    if experts := _setting(view, "num_experts_per_tok", 0):
        inner = max(inner, experts * _setting(view, "moe_intermediate_size", inner))
    size = {"32-true": 4, "64-true": 8}.get(precision, 2)
    # Norms keep float32 in any precision. Attention keeps queries, outputs, and up to four gathered copies of keys.
    layer = 16 * hidden + size * (9 * hidden + 4 * inner)
    if not any(getattr(module, "gradient_checkpointing", False) for module in view.base.modules()):
        return (layers + 1) * layer
    inputs = view.base.get_input_embeddings().weight.element_size() * hidden
    return layers * inputs + 3 * layer // 2


def _setting(view: ModelView, name: str, default: int = 1) -> int:
    value: Any = getattr(view.config, name, None)
    return max(value) if isinstance(value, list | tuple) else value or default


def is_declared_a_sum(module: Any) -> bool:
    """Whether the module's loss is declared to be a sum over examples, by the class that also defines that loss."""
    declarer = next(cls for cls in type(module).__mro__ if "sums_over_examples" in vars(cls))
    is_unchanged = all(getattr(type(module), name) is getattr(declarer, name, None) for name in _LOSS_METHODS)
    return module.sums_over_examples and is_unchanged


def run_largest_example_first(module: Any, loss_of: Callable[[Batch], tuple[Tensor, Outcome]]) -> None:
    """Runs a long example forward and backward, so that running out of memory shows now. No state changes."""
    trainer, data, backbone = module.trainer, module.attached_data(), module.backbone
    if "train" not in data.served_splits or isinstance(trainer.strategy, DeepSpeedStrategy):
        return
    loaders = data.batch_loaders
    if loaders.splits["train"].sizes["packed"].max() <= USUAL_LENGTH:
        return
    selection = loaders.selection("train")
    costs = selection.sizes["shared" if loaders.layout("train") == "shared" else "packed"]
    if costs.max() <= USUAL_LENGTH:
        return
    example = selection.split.example(selection.indices[costs.argmax()])
    batch = to_device(loaders.collate_fn("train")([example]), module.device)
    is_cuda, has_state = module.device.type == "cuda", any(optimizer.state for optimizer in trainer.optimizers)
    trained = [getattr(weight, "_local_tensor", weight) for weight in module.parameters() if weight.requires_grad]
    moments = [torch.empty_like(weight) for weight in trained * 2] if is_cuda and not has_state else []
    with torch.random.fork_rng([module.device] * is_cuda), replaced(backbone, "balancing", None):
        loss, _ = loss_of(batch)
        with torch.autocast(module.device.type, enabled=False):
            loss.backward()
    del moments  # They stood in for AdamW's.
    module.zero_grad()


def partwise_loss(
    module: Any, batch: Batch, batch_idx: int, loss_of: Callable[[Batch], tuple[Tensor, Outcome]]
) -> tuple[Tensor, Outcome]:
    """Returns what `loss_of` gives for the whole batch, after running the backward pass of all parts but the last.

    DDP waits for gradients only once `training_step` has returned, so it synchronises them all at once, at the end.
    """
    trainer, partwise = module.trainer, PartwiseBackward(module.backbone.part_size)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    with replaced(module.backbone, "partwise", partwise):
        loss, outcome = loss_of(batch)
        if partwise.is_last:
            return loss, outcome
        if batch_idx % trainer.accumulate_grad_batches == 0:
            module.zero_grad()
        while not partwise.is_last:
            share = loss / trainer.accumulate_grad_batches
            with torch.autocast(module.device.type, enabled=False):
                partwise.backward(scaler.scale(share) if scaler else share)
            loss, outcome = loss_of(batch)

    # Lightning clears the gradients between `training_step` and its backward pass, so they are stashed until then.
    stashed_grads = [(weight, weight.grad) for weight in module.parameters() if weight.grad is not None]
    module.zero_grad()

    def put_back(_: Tensor) -> None:
        while stashed_grads:
            weight, grad = stashed_grads.pop()
            weight.grad = grad

    loss.register_hook(put_back)
    return loss, outcome
