"""Weights that stay in their file until they are copied, and take no memory afterwards.

A page of a mapped file counts as the process's memory from its first reading until the whole file is closed. Loading a
model would so take twice its size.
"""

import copy
import ctypes
import mmap
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framework.torch_compat import has_own_loading

_LEAST_BYTES = 2**16
_MAPPED = WeakIdKeyDictionary()


def note_mapped(content: Any) -> None:
    """For what `torch.load(mmap=True)` has just returned: a state dict, or a dict of them."""
    for value in content.values() if isinstance(content, Mapping) else ():
        for tensor in value.values() if isinstance(value, Mapping) else [value]:
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided:
                _MAPPED[tensor] = None


def release(tensor: torch.Tensor) -> None:
    """Give a mapped tensor's pages back. If it is used again, they are read again, so nobody may have written to it."""
    if tensor in _MAPPED and _LEAST_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes():
        first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((end - first) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """glibc keeps the freed blocks that lie between live ones, and seldom finds that a new tensor fits into one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def loading_into(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Gives the weights to load. A model's own code for that could keep a tensor or write to it, and so gets copies."""
    if not any(torch.is_tensor(value) and value in _MAPPED for value in weights.values()):
        yield weights
    elif any(map(has_own_loading, model.modules())):
        yield _out_of_the_file(weights)
    else:
        with _ReleasingCopies():
            yield weights


def _out_of_the_file(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    copies = cast(dict[str, Any], copy.copy(weights))  # with its modules' versions
    shared: dict[int, Any] = {}  # so that tied weights stay tied
    for key, value in weights.items():
        if not torch.is_tensor(value):
            copies[key] = copy.deepcopy(value, shared)
        elif value in _MAPPED:
            copies[key] = copy.deepcopy(value, shared)
            release(value)
    return copies


class _ReleasingCopies(TorchFunctionMode):
    """Within it, each mapped tensor is released once it has been copied, as `load_state_dict` does with `copy_`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.copy_ and torch.is_tensor(args[-1]):
            release(args[-1])
        return result
