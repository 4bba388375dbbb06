"""Streams, events, generators and memory figures, by device type. The rest of Samerun asks here.

torch gives every accelerator a module with the names of `torch.cuda`. `torch.accelerator` is newer than the oldest
torch that we support, and has no generators.
"""

import functools
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from framework.torch_compat import HAS_ACCELERATOR_API

CPU = torch.device("cpu")


def _module(device: torch.device | str) -> Any:
    return getattr(torch, device if isinstance(device, str) else device.type)


@functools.cache
def accelerator() -> str | None:
    """The type that this build of torch is made for, whether or not the machine has one. ROCm's is "cuda" too."""
    if not HAS_ACCELERATOR_API:
        return "cuda" if torch.backends.cuda.is_built() else None
    found = torch.accelerator.current_accelerator()
    # Apple's has neither a back end for collectives nor a generator to seed by position.
    return found.type if found is not None and hasattr(_module(found), "default_generators") else None


def count() -> int:
    """The accelerators that torch can use."""
    kind = accelerator()
    return int(_module(kind).device_count()) if kind and _module(kind).is_available() else 0


def current() -> torch.device:
    """The accelerator that this process has chosen, or the first, or else the CPU."""
    kind = accelerator()
    return torch.device(kind, _module(kind).current_device()) if kind and _is_available(kind) else CPU


@functools.cache
def _is_available(kind: str) -> bool:
    return bool(_module(kind).is_available())


def choose(index: int) -> torch.device:
    """Make this accelerator the process's own."""
    device = torch.device(accelerator() or "", index)
    _module(device).set_device(device)
    return device


def backend(device: torch.device) -> str:
    """torch.distributed's own for this type of device."""
    return dist.Backend.default_device_backend_map[device.type]


def toolkit() -> str | None:
    """What this torch is built with, such as "CUDA 12.8"."""
    if hip := torch.version.hip:
        return f"ROCm {hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else accelerator()


def generator(device: torch.device) -> torch.Generator:
    """An accelerator's global one."""
    _module(device).current_device()  # the generators are made with the device's context
    return _module(device).default_generators[device.index]  # type: ignore[no-any-return]


def name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else str(_module(device).get_device_name(device))


def total_memory(device: torch.device) -> int:
    return int(_module(device).get_device_properties(device).total_memory)


def peak_memory(device: torch.device) -> int:
    """The most bytes that torch has had allocated on an accelerator."""
    return int(_module(device).max_memory_allocated(device))


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        _module(device).empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        _module(device).synchronize(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a stream of its own. The host is ahead of the device, so the copy runs beside the step before."""
    compute, copies = _module(device).current_stream(device), _stream(device, "copies")
    pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    with _module(device).stream(copies):
        uploaded = pinned.to(device, non_blocking=True)
    compute.wait_stream(copies)  # makes the device wait, not the host
    uploaded.record_stream(compute)  # or the next upload could reuse its memory while this step still reads it
    return uploaded


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """What is queued in here runs after the device's work so far, and beside what is queued next."""
    side = _stream(device, "side")
    side.wait_stream(_module(device).current_stream(device))
    with _module(device).stream(side):
        yield


def way_back_to_stream(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Makes contexts in which the stream that is current now is so again."""
    if device.type == "cpu":
        return nullcontext
    return functools.partial(_module(device).stream, _module(device).current_stream(device))


@functools.cache
def _stream(device: torch.device, purpose: str) -> Any:
    return _module(device).Stream(device)


def record_event(device: torch.device, timing: bool = False) -> Any:
    """A mark in the device's queue of work, with `query`, `synchronize` and `elapsed_time`."""
    event = _module(device).Event(enable_timing=timing)
    event.record()
    return event


def wait_for_event(event: Any, device: torch.device) -> None:
    """Makes the current stream wait, and not the host."""
    _module(device).current_stream(device).wait_event(event)


def numbers_on_device(numbers: Sequence[Any], device: torch.device) -> torch.Tensor:
    """A few numbers, as float32 on the device. The host does not wait for the copy."""
    if device.type == "cpu":
        return torch.from_numpy(np.array(numbers, np.float32))  # a third of the time of torch.tensor
    return torch.tensor(numbers, dtype=torch.float32, pin_memory=True).to(device, non_blocking=True)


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


@functools.cache
def processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        model = re.search(r"model name.*: (.*)", file.read(4096))
        return f"{model and model[1]} {torch.backends.cpu.get_cpu_capability()}"
    return platform.processor()
