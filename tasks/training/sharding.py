"""Shards a model with FSDP2, under Lightning's `ModelParallelStrategy`."""

from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard

from datamodules.core.errors import PacklightError


def shard(model: Any, device_mesh: Any) -> None:
    """Shards each layer on its own, and the embeddings and the head together as the model's own weights."""
    if isinstance(model, FSDPModule):
        return
    if device_mesh["tensor_parallel"].size() > 1:
        raise PacklightError("Tensor parallelism is not supported. Set the strategy's tensor_parallel_size to 1.")
    mesh = device_mesh["data_parallel"]
    layer_classes = set(model._no_split_modules or ())
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layer_classes:
            fully_shard(module, mesh=mesh)
    # By default the root stays gathered after a pass with no backward, and a checkpoint could not be loaded into it.
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 over all devices, with checkpoints in one file that any other strategy can read."""

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()
