"""Importing this makes `torch.cuda` answer as it would for one H100."""

import os
import types
import warnings
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.utils._pytree import tree_map_only

# These would look for a real driver if they were imported after the changes below.
for name in filter(find_spec, ("torch._dynamo", "bitsandbytes")):
    import_module(name)

MEMORY = 80 << 30
PROPERTIES = types.SimpleNamespace(major=9, minor=0, total_memory=MEMORY, name="pretend", multi_processor_count=132)
ANSWERS = {
    **dict.fromkeys("_lazy_init init set_device empty_cache synchronize manual_seed manual_seed_all".split()),
    **dict.fromkeys("set_rng_state set_rng_state_all reset_peak_memory_stats set_sync_debug_mode".split()),
    **dict.fromkeys("current_device max_memory_allocated memory_allocated".split(), 0),
    **dict.fromkeys("_exchange_device _maybe_exchange_device".split(), 0),
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "_is_in_bad_fork": False,
    "device_count": int(os.environ.get("PRETEND_GPUS", 1)),
    "get_device_capability": (9, 0),
    "get_device_name": "pretend",
    "get_device_properties": PROPERTIES,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "get_rng_state_all": [],
    "mem_get_info": (MEMORY, MEMORY),
}
for name, answer in ANSWERS.items():
    setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
torch.cuda.default_generators = (torch.Generator(),)
torch.accelerator.is_available = lambda: False
torch._C._cuda_clearCublasWorkspaces = lambda: None
torch._dynamo.config.disable = True  # Compiled code would need Triton. bitsandbytes compiles some of its own.
torch.autograd.set_multithreading_enabled(False)
warnings.filterwarnings("ignore", ".*pin_memory")

# The device has no allocator, so its storages can be neither copied nor saved as they are.
stock_deepcopy, stock_save = torch.Tensor.__deepcopy__, torch.save


def deepcopy(tensor, memo):
    return memo.setdefault(id(tensor), tensor.detach().clone()) if tensor.is_cuda else stock_deepcopy(tensor, memo)


def save(thing, *args, **kwargs):
    return stock_save(tree_map_only(torch.Tensor, torch.Tensor.cpu, thing), *args, **kwargs)


torch.Tensor.__deepcopy__, torch.save = deepcopy, save
