"""Tuning the host's allocator. It changes only how fast the model runs."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then faults on each of their pages."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
