"""Runs a module with a pretend GPU: a `cuda:0` whose tensors hold real values in the host's memory.

    python -m tests.pretend_gpu pytest tests/gpu
    python -m tests.pretend_gpu train fit --data PreferenceDM

It shows mixed devices, CUDA's autocast, the branches that libraries take on a GPU, and waits for the device. It says
nothing of speed, memory, streams, pinning, NCCL or real kernels. With PRETEND_GPUS=2, torch also counts `cuda:1`.
"""

import ctypes
import runpy
import sys
from importlib import import_module

from tests.pretend_gpu import build

if reason := build.obstacle():
    sys.exit(f"Error: {reason}.")

# The device has to be registered after torch's own libraries are loaded, and before torch itself is imported.
ctypes.CDLL(f"{build.TORCH}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
for library in (build.TORCH / "lib/libc10.so", build.TORCH / "lib/libtorch_cpu.so", build.library()):
    ctypes.CDLL(str(library))
import_module("tests.pretend_gpu.driver")
import_module("tests.pretend_gpu.flash_attention")

sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
