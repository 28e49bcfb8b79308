"""Counts what a block of code asks of torch: its operations, its arithmetic, its memory and its waits for a GPU."""

import traceback
import weakref
from collections import Counter
from itertools import islice

import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import fit

# The size of these operations' results depends on the values, so the host has to wait for them.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "bincount", "allclose")


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]


class Calls(TorchDispatchMode):
    """Counts the operations that compute something, by name."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        self.calls[name] += not function.is_view
        self.note(name, args, kwargs or {}, result)
        return result

    def note(self, name, args, kwargs, result):
        pass


class Waits(Calls):
    def __init__(self):
        super().__init__()
        self.waits = []

    def note(self, name, args, kwargs, result):
        if waits(name, args, kwargs, result):
            callers = [f"{frame.f_code.co_name}:{line}" for frame, line in islice(traceback.walk_stack(None), 6)]
            self.waits.append((name, callers))


class Cost(Calls):
    """The multiplications, and the most bytes that the tensors which were made in the block took at one time."""

    def __init__(self):
        super().__init__()
        self.products, self.peak = 0, 0
        self._live, self._bytes = set(), 0

    def note(self, name, args, kwargs, result):
        self.products += products(name, args, result)
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args, kwargs) if not tensor.is_sparse}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result) if not tensor.is_sparse):
            if id(storage) not in given and id(storage) not in self._live:
                self._live.add(id(storage))
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._bytes)

    def _free(self, key, size):
        self._live.discard(key)
        self._bytes -= size


class MeterFirstStep(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.meter = Cost().__enter__()

    def on_after_backward(self, trainer, module):
        self.meter.__exit__(None, None, None)


def cost(module, data, **options):
    """Trains one step. Gives its gradients, and the meter of its forward and backward pass."""
    callback = MeterFirstStep()
    return fit(module, data, [callback], max_steps=1, **options).gradients, callback.meter


def products(name, args, result):
    """The multiplications in a product of matrices, or in the CPU's causal attention."""
    if name in ("mm", "addmm", "bmm"):
        return result.numel() * args[-1].shape[-2]
    if not name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        return 0
    query, key = args[1:3] if name.endswith("backward") else args[:2]
    return (
        (5 if name.endswith("backward") else 2) * query.numel() * key.shape[2] * (1 - key.shape[2] / query.shape[2] / 2)
    )


def waits(name, args, kwargs, result):
    """Whether CUDA would make the host wait, as it does for any blocking copy between the two."""
    if not any(word in name for word in (*WAITING, "copy", "index", "lift_fresh")):
        return False
    devices = {tensor.device.type for tensor in tensors_in(args, result)}
    if "cuda" not in devices:
        return False
    if name in ("_to_copy", "copy_"):
        is_blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        return "cpu" in devices and (is_blocking or result.is_cpu)
    if name.startswith(("index_put", "_index_put")) or name == "index":
        return any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(args[1]))
    return name == "lift_fresh" or any(word in name for word in WAITING)
