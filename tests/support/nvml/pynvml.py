"""Stands in for NVML: four cards of 100 bytes. A file `used-<index>` in $NVML_STAND_IN says how many are in use."""

import os
from pathlib import Path
from types import SimpleNamespace

UUIDS = [f"GPU-{letter * 8}-0000" for letter in "dacb"]


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(UUIDS)


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return UUIDS[handle]


def nvmlDeviceGetName(handle):
    return "Slow" if handle == 0 and Path(os.environ["NVML_STAND_IN"], "mixed").exists() else "Fast"


def nvmlDeviceGetMemoryInfo(handle):
    file = Path(os.environ["NVML_STAND_IN"], f"used-{handle}")
    return SimpleNamespace(total=100, used=int(file.read_text()) if file.exists() else 0)
