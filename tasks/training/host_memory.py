"""Keeps a process's memory close to what its tensors need, for runs on a CPU that were set up to save memory."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 1 << 22


def release_large_blocks_at_once() -> None:
    """Makes glibc hand each large block back to the system when it is freed, from now on and in the whole process.

    By default it keeps blocks of up to 32 MB, and the holes between them can add up to more than a quantized model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
