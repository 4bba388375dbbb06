"""Walking the nested state that a checkpoint holds."""

import hashlib
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from framework.errors import UsageError
from framework.shards import local
from framework.torch_compat import WRAPPER_NAMES

_LEAVES = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def plain_name(path: str) -> str:
    """A module's or tensor's path, as it would be with no wrapper on the way."""
    return ".".join(part for part in path.split(".") if part not in WRAPPER_NAMES)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is simply numbers in memory."""
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_special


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


def leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    """The tensors, arrays and plain values within any object. A generator gives its state, and an image its pixels."""
    if isinstance(value, torch.Tensor | str | bytes | int | float | None):
        yield local(value) if isinstance(value, torch.Tensor) else value
    elif isinstance(value, GENERATORS):
        getter = getattr(value, "get_state", None) or getattr(value, "getstate", None)
        state = getter() if getter else value.bit_generator.state  # type: ignore[union-attr]
        yield _digest(state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode())
    elif hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        yield from leaves(array.tolist(), depth - 1) if array.dtype.kind in "OSU" else [array]
    elif depth > 0:
        members = value if isinstance(value, Mapping | list | tuple | deque) else getattr(value, "__dict__", {})
        for member in members.values() if isinstance(members, Mapping) else members:
            yield from leaves(member, depth - 1)


def copy_to_host(value: Any, path: str = "") -> Any:
    """A copy on the CPU that shares nothing with `value`."""
    return map_tensors(value, lambda tensor, _: tensor.to("cpu", copy=True), path)


def fingerprint(value: Any, path: str = "") -> str:
    """A short digest that differs if any bit of `value` does. Of a sharded tensor, only this rank's rows count."""
    return _digest(repr(map_tensors(value, _describe, path)).encode())


def _describe(tensor: torch.Tensor, _: str) -> str:
    data = local(tensor).to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {_digest(data.data)}"


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
