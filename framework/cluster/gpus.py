"""This machine's GPUs, by NVML. They go by UUID, because NVML and CUDA can number them differently."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from framework.errors import UsageError, abridge, import_extra
from framework.launching.devices import visible_gpus


class GpuFault(Exception):
    """A card that does not answer, such as one that has fallen off the bus."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    label: str  # its index in nvidia-smi, or a MIG instance's name
    model: str
    handle: Any = field(compare=False)

    def memory_in_use(self) -> float | None:
        """As a share. None where NVML has no figures: with unified memory, or for a MIG card inside a container."""
        nvml = _nvml()
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(self.handle)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION):
                return None
            raise GpuFault(str(error)) from None
        return float(memory.used / memory.total) if memory.total else None


def _nvml() -> ModuleType:
    return import_extra("pynvml", "nvidia-ml-py", "Leasing GPUs")


def installed() -> list[Gpu]:
    """In nvidia-smi's order. None without a driver."""
    nvml = _nvml()
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError:
        return []
    found = []
    for index in range(count):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            found.append(Gpu(nvml.nvmlDeviceGetUUID(handle), str(index), nvml.nvmlDeviceGetName(handle), handle))
        except nvml.NVMLError:  # one that has fallen off the bus, or that is not ours to see
            continue
    return found


def allowed() -> list[Gpu]:
    """Those inside CUDA_VISIBLE_DEVICES."""
    entries = visible_gpus()
    gpus = [] if entries == [] else installed()
    if entries is None or not gpus:
        return gpus
    # CUDA counts the fastest card first, and otherwise as NVML does, by their place on the bus.
    same_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.model for gpu in gpus}) == 1
    if not same_order and any(entry.isdecimal() for entry in entries):
        raise UsageError(
            "CUDA_VISIBLE_DEVICES lists indices, but this machine has GPUs of several kinds, which CUDA and nvidia-smi "
            "may number differently. List UUIDs (nvidia-smi -L), or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return named(entries, gpus, "CUDA_VISIBLE_DEVICES")


def named(names: Sequence[str], gpus: Sequence[Gpu], where: str) -> list[Gpu]:
    """By index, by the start of a UUID, or by a MIG instance's UUID."""
    chosen: list[Gpu] = []
    for name in names:
        found = [gpu for gpu in gpus if name == gpu.label or (name.startswith("GPU-") and gpu.uuid.startswith(name))]
        if len(found := found or _mig_instance(name)) != 1:
            present = abridge((gpu.label for gpu in gpus), 16) or "none"
            raise UsageError(f"{where} names {name!r}, which is not one GPU of this machine. It has: {present}.")
        if found[0] in chosen:
            raise UsageError(f"{where} names GPU {found[0].label} twice. List each once.")
        chosen += found
    return chosen


def _mig_instance(name: str) -> list[Gpu]:
    try:
        return [Gpu(name, name, "MIG", _nvml().nvmlDeviceGetHandleByUUID(name))] if name.startswith("MIG-") else []
    except _nvml().NVMLError:
        return []
