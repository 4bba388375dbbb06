"""Stands in for NVML: four cards of 100 bytes. A file `used-<index>` in $NVML_STAND_IN says how many are in use.

A file `error-<index>` has the code of the error that a question about that card's memory gets.
"""

import os
from pathlib import Path
from types import SimpleNamespace

UUIDS = [f"GPU-{letter * 8}-0000" for letter in "dacb"]
NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION, NVML_ERROR_GPU_IS_LOST = 3, 4, 15


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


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
    if (error := Path(os.environ["NVML_STAND_IN"], f"error-{handle}")).exists():
        raise NVMLError(int(error.read_text()))
    file = Path(os.environ["NVML_STAND_IN"], f"used-{handle}")
    return SimpleNamespace(total=100, used=int(file.read_text()) if file.exists() else 0)
