"""Where values lie in memory. That changes how fast the model runs."""

import ctypes
import os
import platform

import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then faults on each of their pages."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)


def to_channels_last(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.ndim in _CHANNELS_LAST:  # a convolution's output follows its weight
            parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[parameter.ndim])
