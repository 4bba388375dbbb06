"""Moving a batch of any nesting to the device."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from framework.device import accelerator, upload


def to_device(value: Any, device: torch.device) -> Any:
    """Containers keep their types. Anything with a `.to` of its own, such as a graph, is asked to move itself."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
        return (
            upload(value, device) if is_plain and device.type == accelerator() else value.to(device, non_blocking=True)
        )
    if callable(getattr(value, "to", None)):
        moved = value.to(device)
        return value if moved is None else moved
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update({key: to_device(item, device) for key, item in value.items()})
    elif isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, to_device(getattr(value, field.name), device))  # it may be frozen
    return value
