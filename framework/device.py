"""Streams, events, generators and memory figures, by device type. The rest of Samerun asks here.

torch gives every accelerator a module with the names of `torch.cuda`. `torch.accelerator` is newer than the oldest
torch that we support, and has no generators.
"""

from typing import Any

import torch

CPU = torch.device("cpu")


def _module(device: torch.device | str) -> Any:
    return getattr(torch, device if isinstance(device, str) else device.type)


def generator(device: torch.device) -> torch.Generator:
    """An accelerator's global one."""
    _module(device).current_device()  # the generators are made with the device's context
    return _module(device).default_generators[device.index]  # type: ignore[no-any-return]


def name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else str(_module(device).get_device_name(device))


def record_event(device: torch.device, timing: bool = False) -> Any:
    """A mark in the device's queue of work, with `query`, `synchronize` and `elapsed_time`."""
    event = _module(device).Event(enable_timing=timing)
    event.record()
    return event


class HostCopy:
    """A few numbers on their way to the host, which goes on meanwhile."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._arrival = None if tensor.is_cpu else record_event(tensor.device)

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def read(self) -> list[float]:
        """Waits for the copy, and for no work that was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()
