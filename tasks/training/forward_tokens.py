"""`forward_tokens` in a run: its default, and fitting the parts' backward passes into Lightning's training step."""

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
from packlight.head_outputs import most_logits
from packlight.model_view import ModelView
from packlight.sequences import to_device
from tasks.metrics import Outcome

_USABLE = {"cuda": 0.85, "host": 0.4}
"""The share of memory that is planned for. The rest is for the allocator's gaps and, on the host, other programs."""
_AT_LEAST = 1024
ADAMW_COPIES = 4
"""A trained weight, its gradient and AdamW's two moments. DDP's buckets are one more copy."""
_BYTES_FOR_A_LOGIT = 12
"""A logit's log-prob and gradient are float32, and each has a copy in half precision."""
_SMALL_PART = 1 << 23
"""Token slots times layers times hidden size, from which a larger part is hardly faster on a CPU."""
_SHAPE_THE_LOSS = ("outcome", "logprobs", "scores", "training_step", "backward")


def set_limits(backbone: Backbone, trainer: Trainer, given: int | None, is_sum: bool) -> None:
    """An unknown loss gets no default limit, as it may use hooks that expect one pass over the whole batch."""
    view, limit, size = ModelView(backbone), given or 0, given or 0
    if given is None and is_sum:
        limit = default_limit(view, trainer)
        size = part_size(view, trainer, limit)
    # DeepSpeed runs the backward pass itself, so it cannot be given a batch's gradients in parts.
    takes_turns = is_sum and not isinstance(trainer.strategy, DeepSpeedStrategy)
    backbone.forward_tokens, backbone.part_size = limit, size if takes_turns else 0


def default_limit(view: ModelView, trainer: Trainer) -> int:
    """The token slots whose activations fit in what the weights leave of the device."""
    device = trainer.strategy.root_device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total // trainer.num_devices
    has_buckets = trainer.world_size > 1 and not view.is_sharded
    copies = ADAMW_COPIES + has_buckets if trainer.state.fn == "fit" else 1
    return max(_AT_LEAST, slots_that_fit(view, trainer.precision, device, memory, copies))


def slots_that_fit(
    view: ModelView, precision: str, device: torch.device, memory: int, copies: int = ADAMW_COPIES
) -> int:
    """The estimate for a device of so many bytes that holds `copies` of each trained weight. It may be negative."""
    room = memory * _USABLE["cuda" if device.type == "cuda" else "host"]
    room -= _BYTES_FOR_A_LOGIT * most_logits(device) + bytes_for_weights(view, precision, copies)
    return int(room / bytes_for_a_slot(view, precision))


def part_size(view: ModelView, trainer: Trainer, limit: int) -> int:
    """The slots of a part where cutting costs nothing. A GPU is kept busy by large parts, and a CPU by small ones."""
    if trainer.strategy.root_device.type != "cpu":
        return limit
    size = _SMALL_PART // (_setting(view, "num_hidden_layers") * _setting(view, "hidden_size"))
    return min(limit, max(512, size))


def bytes_for_weights(view: ModelView, precision: str, copies: int) -> int:
    """This rank's weights. A trained one takes two more bytes for autocast's copy, or for its remainder in bf16."""
    total = 0
    for weight in view.model.parameters():
        size = weight.element_size()
        if weight.requires_grad:
            size = size * copies + 2 * (precision.endswith("-mixed") or weight.dtype == torch.bfloat16)
        total += size * (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
    return total


def bytes_for_a_slot(view: ModelView, precision: str) -> int:
    """An estimate of one token slot's activations, from what a layer of the Llama kind keeps for its backward pass."""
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
    """Whether the module's loss is declared to be a sum over examples, by the class that also shapes that loss."""
    declarer = next(cls for cls in type(module).__mro__ if "sums_over_examples" in vars(cls))
    is_unchanged = all(getattr(type(module), name) is getattr(declarer, name, None) for name in _SHAPE_THE_LOSS)
    return module.sums_over_examples and is_unchanged


def run_largest_example_first(module: Any, loss_of: Callable[[Batch], tuple[Tensor, Outcome]]) -> None:
    """Runs a long example forward and backward, so that a lack of memory shows now. It leaves nothing behind."""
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
    """What `loss_of` gives for the whole batch. All parts but the last have had their backward pass.

    DDP waits for gradients only once `training_step` has returned, so it synchronises them all at once, at the end.
    """
    trainer, turns = module.trainer, PartwiseBackward(module.backbone.part_size)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    with replaced(module.backbone, "turns", turns):
        loss, outcome = loss_of(batch)
        if turns.is_last:
            return loss, outcome
        if batch_idx % trainer.accumulate_grad_batches == 0:
            module.zero_grad()
        while not turns.is_last:
            share = loss / trainer.accumulate_grad_batches
            with torch.autocast(module.device.type, enabled=False):
                turns.backward(scaler.scale(share) if scaler else share)
            loss, outcome = loss_of(batch)

    # Lightning clears the gradients between `training_step` and its backward pass, so they are hidden until then.
    hidden = [(weight, weight.grad) for weight in module.parameters() if weight.grad is not None]
    module.zero_grad()

    def put_back(_: Tensor) -> None:
        while hidden:
            weight, grad = hidden.pop()
            weight.grad = grad

    loss.register_hook(put_back)
    return loss, outcome
