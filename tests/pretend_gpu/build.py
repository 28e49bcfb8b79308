"""Compiles `device.cpp` against the installed torch, once. Importing this does not import torch."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(find_spec("torch").origin).parent


def obstacle():
    """Why this machine cannot have the pretend GPU. It is empty if it can."""
    if not version("torch").startswith("2.13.") or (TORCH / "lib/libtorch_cuda.so").exists() or sys.platform != "linux":
        return f"the pretend GPU needs a CPU build of torch 2.13 for Linux, and this is {version('torch')}"
    return "" if shutil.which("g++") else "the pretend GPU needs the C++ compiler g++"


def library():
    """The compiled device. It is kept in torch's folder for extensions, under a digest of what it was made from."""
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {version('torch')}".encode()).hexdigest()[:12]
    path = Path(os.environ.get("TORCH_EXTENSIONS_DIR", Path.home() / ".cache/torch_extensions"), f"pretend-{key}.so")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", SOURCE, *flags, "-o", path.with_suffix(".partial")], check=True)
            path.with_suffix(".partial").rename(path)
    return path
