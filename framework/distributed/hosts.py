"""Telling apart hosts and containers that have the same name. Does not import torch."""

from contextlib import suppress
from pathlib import Path
from typing import Literal


def namespace_identity(kind: Literal["net", "mnt"]) -> str:
    """The same for the processes that share a network, or their mounts, until a reboot. Empty except on Linux."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns", kind).readlink())
    return ""
