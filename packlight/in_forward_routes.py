"""The routes for a caller that is already inside the `forward` of a model's body, as `share_prefixes` is.

These routes return hidden states. They call neither the head nor the body's own hooks, since FSDP and DeepSpeed gather
and free weights in those hooks, and the call that is under way still needs its weights.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from packlight import routes
from packlight.attention import Paths
from packlight.batches import Batch
from packlight.forward_patches import changed
from packlight.head_outputs import Read
from packlight.model_view import ModelView
from packlight.module_index import ModuleIndex, Named, module_index_of


class BodyView(ModelView):
    """A `ModelView` that caches what it finds, and so is valid for only one call of the model's body."""

    @property
    def entry(self) -> nn.Module:
        """The module that the head calls. OPT's head bypasses the body, and calls the decoder inside it."""
        return getattr(self.body, "decoder", self.body)

    @cached_property
    def module_index(self) -> ModuleIndex:
        return module_index_of(self.body)

    @cached_property
    def hooked(self) -> list[Named]:
        return self.module_index.hooked()

    @cached_property
    def fsdp_state(self) -> Any:
        """The FSDP2 state of a sharded module inside the body, or None if no module is sharded."""
        return next((module._get_fsdp_state() for _, module in self.hooked if isinstance(module, FSDPModule)), None)

    @cached_property
    def gathers_weights(self) -> bool:
        """Whether the body's layers gather their weights from all ranks, under FSDP2 or DeepSpeed's ZeRO-3."""
        return self.fsdp_state is not None or hasattr(self._embedding, "ds_id")

    @property
    def gathered_dtype(self) -> torch.dtype | None:
        return self.fsdp_state and self.fsdp_state._mp_policy.param_dtype

    @property
    def device(self) -> torch.device:
        """The device that computes, even if FSDP offloads its shards to the host."""
        mesh = getattr(self._embedding, "device_mesh", None)
        return super().device if mesh is None else torch.empty(0, device=mesh.device_type).device


def tree(view: BodyView, batch: Batch, read: Read, paths: Paths) -> Tensor:
    return _states(view, routes.tree_pass(view, view.entry.forward, batch, paths))[0, read.index]


def tokenwise(view: BodyView, batch: Batch, read: Read) -> Tensor:
    states = _states(view, routes.tokenwise_pass(view, view.entry.forward, batch))
    return states[read.sequence, batch["position_ids"].flatten()[read.index]]


def padded(view: BodyView, batch: Batch, read: Read) -> Tensor:
    """Runs the stock body on rows that are padded or that hold several sequences each."""
    inputs = {name: value for name, value in batch.items() if name not in ("paths", "last_index")}
    return _stock(view, **inputs).flatten(0, 1)[read.index]


def alone(view: BodyView, batch: Batch, read: Read) -> Tensor:
    """Runs the stock body on each sequence of a padded batch. Returns every token's state, whatever `read` says."""
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    return torch.cat([_stock(view, input_ids=ids[mask][None])[0] for ids, mask in rows])


def _stock(view: BodyView, **inputs: Any) -> Tensor:
    with changed(view.body):
        return _states(view, view.entry.forward(**inputs | {"use_cache": False}))


def _states(view: BodyView, output: Any) -> Tensor:
    return output[0].to(view.device).float()
