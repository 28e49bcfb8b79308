"""Shards a model with FSDP2, under Lightning's `ModelParallelStrategy`."""

import copy
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from datamodules.core.ranks import gathered, together
from datamodules.resume import lightning_internals
from packlight.errors import PacklightError
from packlight.rank_logging import rank_and_count


def on_first_rank_only(load: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Calls `load` on rank 0, and gives all ranks its result, whose first item is a module.

    On the other ranks that module's weights are on the meta device, until `shard` fills them.
    """
    loaded: tuple[Any, ...] = ()
    with together():
        if rank_and_count()[0] == 0:
            loaded = load()
    weights = loaded[0].parameters() if loaded else ()
    on_meta = copy.deepcopy(
        loaded, {id(weight): nn.Parameter(weight.detach().to("meta"), weight.requires_grad) for weight in weights}
    )
    received = gathered(on_meta)[0]
    return loaded or received


def shard(model: Any, device_mesh: Any, device: torch.device, gathered_as: torch.dtype | None) -> None:
    """Shards each layer separately, and the embeddings and the head together in the root module.

    Ranks whose model is on the meta device get rank 0's weights, one layer at a time. If `gathered_as` is given,
    weights are all-gathered in that dtype, while their shards and gradients keep their dtype.
    """
    if device_mesh["tensor_parallel"].size() > 1:
        raise PacklightError("Tensor parallelism is not supported. Set the strategy's tensor_parallel_size to 1.")
    # Casting a layer's inputs would round the rotary embedding, and autocast does not need it.
    policy = MixedPrecisionPolicy(gathered_as, gathered_as and torch.float32, cast_forward_inputs=False)
    layer_classes = set(model._no_split_modules or ())
    layers = [module for module in reversed(list(model.modules())) if type(module).__name__ in layer_classes]
    has_meta_weights = any(gathered(any(weight.is_meta for weight in model.parameters())))
    filled: set[nn.Module] = set()
    for module in (*layers, model):
        if has_meta_weights:
            _broadcast_weights([child for child in module.modules() if child not in filled], device)
            filled.update(module.modules())
        # By default the root stays gathered after a pass with no backward, and no checkpoint could be loaded into it.
        fully_shard(module, mesh=device_mesh["data_parallel"], mp_policy=policy, reshard_after_forward=True)


def _broadcast_weights(modules: list[nn.Module], device: torch.device) -> None:
    """Gives these modules' direct parameters rank 0's values, on the device. Tied weights stay tied."""
    parameters = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
    copies: dict[int, nn.Parameter] = {}
    for module, name, weight in parameters:
        if id(weight) not in copies:
            value = (
                torch.empty_like(weight, device=device) if weight.is_meta else weight.detach().to(device)
            ).contiguous()
            torch.distributed.broadcast(value, 0)
            copies[id(weight)] = nn.Parameter(value, weight.requires_grad)
        setattr(module, name, copies[id(weight)])


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 over all devices, with checkpoints in one file that any other strategy can read."""

    def __init__(self, timeout: timedelta = timedelta(minutes=30)) -> None:
        """
        Args:
            timeout: How long a rank waits for the others, such as while the first one loads the model.
        """
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False, timeout=timeout)

    def setup_environment(self) -> None:
        lightning_internals.shard_over_all_devices(self)
        with lightning_internals.reusing_device_mesh():
            super().setup_environment()
