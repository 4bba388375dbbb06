"""What a user tells a study's running commands from another terminal. It goes through a file in the study's folder."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from framework.cluster import gpus
from framework.cluster.leases import GpuPool, split_names
from framework.run_folder.json_files import Row, append_row

logger = logging.getLogger(__name__)

_FILE = "orders.jsonl"


def give_order(folder: Path, halt: bool, add_gpus: str | None, remove_gpus: str | None) -> None:
    """GPUs go by UUID, so the order concerns this machine's commands alone."""
    order = {"halt": halt, "add": _uuids(add_gpus, "--add_gpus"), "remove": _uuids(remove_gpus, "--remove_gpus")}
    append_row(folder / _FILE, order)


def _uuids(names: str | None, flag: str) -> Sequence[str]:
    return [] if names is None else [gpu.uuid for gpu in gpus.named(split_names(names), gpus.installed(), flag)]


class ControlFile:
    """Reads the instructions that a user gives from now on."""

    def __init__(self, folder: Path) -> None:
        self._file, self._read = folder / _FILE, 0
        self._take()

    def obey(self, pool: GpuPool | None) -> bool:
        """Returns whether one says to halt."""
        orders = self._take()
        for order in orders:
            if order["halt"]:
                logger.info("Halting after the running trials.")
            if pool is not None:
                pool.change(order["add"], order["remove"])
            elif order["add"] or order["remove"]:
                logger.warning("This command leases no GPUs, so none can be added or removed. Start it with --gpus.")
        return any(order["halt"] for order in orders)

    def _take(self) -> list[Row]:
        lines = self._file.read_bytes().split(b"\n")[self._read : -1] if self._file.exists() else []
        self._read += len(lines)
        return list(map(json.loads, lines))
