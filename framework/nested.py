"""Walking the nested state that a checkpoint holds."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from framework.errors import UsageError

_LEAVES = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)


def map_tensors(value: Any, convert: Callable[[torch.Tensor, str], Any], path: str = "") -> Any:
    """Copy `value` into types that `torch.load(weights_only=True)` opens, with `convert(tensor, path)` for tensors."""
    if isinstance(value, torch.Tensor):
        return convert(value.detach(), path)
    if isinstance(value, np.generic):  # a schedule written with np.cos makes the learning rate one
        value = value.item()
    if type(value) in _LEAVES:
        return value
    if isinstance(value, list | tuple):
        items = [map_tensors(item, convert, f"{path}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        copied = {
            map_tensors(key, convert, path): map_tensors(item, convert, f"{path}[{key!r}]")
            for key, item in value.items()
        }
        if hasattr(value, "_metadata"):  # a module's state dict carries the versions of its layers there
            copied = OrderedDict(copied)
            vars(copied)["_metadata"] = value._metadata
        return copied
    raise UsageError(
        f"{path} is of type {type(value).__name__}, which a checkpoint cannot hold, because it must open without "
        "running code. Convert it to tensors, numbers, strings, lists, tuples and dicts."
    )


def copy_to_host(value: Any, path: str = "") -> Any:
    """A copy on the CPU that shares nothing with `value`."""
    return map_tensors(value, lambda tensor, _: tensor.to("cpu", copy=True), path)


def fingerprint(value: Any, path: str = "") -> str:
    """A short digest that differs if any bit of `value` does."""
    return _digest(repr(map_tensors(value, _describe, path)).encode())


def _describe(tensor: torch.Tensor, _: str) -> str:
    data = tensor.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {_digest(data.data)}"


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
