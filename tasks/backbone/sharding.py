"""FSDP2, for Lightning's `ModelParallelStrategy`."""

from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from datamodules.errors import PacklightError
from tasks.backbone.model import Backbone


def shard(backbone: Backbone, device_mesh: Any) -> None:
    """Shards each layer on its own. The embeddings and head belong to the backbone, whose forward pass uses them."""
    if isinstance(backbone, FSDPModule):
        return
    if device_mesh["tensor_parallel"].size() > 1:
        raise PacklightError("Tensor parallelism is not supported. Set the strategy's tensor_parallel_size to 1.")
    mesh = device_mesh["data_parallel"]
    layer_classes = set(backbone.model._no_split_modules or ())
    for module in reversed(list(backbone.modules())):
        if type(module).__name__ in layer_classes:
            fully_shard(module, mesh=mesh)
    # By default the root stays gathered after a pass with no backward, and a checkpoint could not be loaded into it.
    fully_shard(backbone, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(backbone, "generate")


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 over all devices, with checkpoints in one file that any other strategy can read."""

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()
