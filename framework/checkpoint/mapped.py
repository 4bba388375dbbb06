"""Weights that stay in their file until they are copied, and take no memory afterwards.

A page of a mapped file counts as the process's memory from its first reading until the whole file is closed. Loading a
model would so take twice its size.
"""

import ctypes
import mmap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framework.torch_compat import count_of_writes

_LEAST_BYTES = 2**16
_MAPPED = WeakIdKeyDictionary()


def note_mapped(content: Any) -> None:
    """For what `torch.load(mmap=True)` has just returned: a state dict, or a dict of them."""
    for value in content.values() if isinstance(content, Mapping) else ():
        for tensor in value.values() if isinstance(value, Mapping) else [value]:
            if _has_own_pages(tensor):
                _MAPPED[tensor] = tensor.data_ptr(), count_of_writes(tensor)


def _has_own_pages(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return is_plain and _LEAST_BYTES <= value.nbytes == value.untyped_storage().nbytes()


def release(tensor: torch.Tensor) -> None:
    """Give a mapped tensor's pages back, unless it was written to. If it is used again, they are read again."""
    if tensor in _MAPPED and _MAPPED[tensor] == (tensor.data_ptr(), count_of_writes(tensor)):
        first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((end - first) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


class ReleasingCopies(TorchFunctionMode):
    """Within it, each mapped tensor is released once it has been copied, as `load_state_dict` does with `copy_`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.copy_ and torch.is_tensor(args[-1]):
            release(args[-1])
        return result
