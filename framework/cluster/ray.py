"""`samerun submit --to ray` and `--executor ray`. Ray itself is imported only once one of them is used."""

import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from framework.cluster.interface import Cluster, refuse_secrets, variables
from framework.cluster.ray_pods import ShippedRun
from framework.config.secrets import masked
from framework.distributed.signals import StopRequest
from framework.errors import UsageError, import_extra
from framework.launching.devices import plan_processes
from framework.launching.peeking import peek
from framework.launching.request import LaunchRequest
from framework.logs.capture import announcing
from framework.source.snapshot import take_snapshot

if TYPE_CHECKING:
    from framework.cluster.ray_queue import RayQueue

logger = logging.getLogger(__name__)

_KEEP_IT_IN_THE_SHELL = (
    "Ray's list of jobs would show it, as a part of this command. Put it into a variable of your shell, pass that on "
    "with --env NAME, and read it from os.environ in your config."
)
_INSTALL = "pip install 'ray[train]>=2.61' cloudpickle"


@dataclass(frozen=True)
class RaySettings(Cluster):
    address: str | None = None
    env: Sequence[str] = ()
    retries: int = 6

    def check_command(self, request: LaunchRequest) -> None:
        refuse_secrets(request, variables([entry for entry in self.env if "=" in entry]), _KEEP_IT_IN_THE_SHELL)

    def queue(self, nproc: int | None, device: str | None) -> "RayQueue":
        plan_processes(nproc, "cpu")  # checks its range
        version = import_extra("ray", "ray", "Running on Ray", _INSTALL).__version__
        if tuple(map(int, version.split(".")[:2])) < (2, 61):
            raise UsageError(f"Ray {version} is too old. On Python 3.11 or newer, and on every node, run: {_INSTALL}")
        from framework.cluster.ray_queue import RayQueue

        return RayQueue(self, nproc, device)

    def submit(self, request: LaunchRequest) -> int:
        """Stays until the run has ended, because Ray ends the workers of a command that has left."""
        request.check()
        self.check_command(request)
        folder, queue = request.folder.path, self.queue(request.nproc, request.device)
        mirror = _mirror_of(request) if request.trains else None
        if "runtime_resources" in folder.parts and mirror is None:
            raise UsageError(
                f"The run's folder, {folder}, is in a copy of the project that Ray deletes. Give an --out_dir that "
                "every node mounts, or give the run a checkpoint.mirror."
            )
        work, is_stopping = _shipped(replace(request, device=self.device(request.device))), False
        with announcing(), StopRequest() as stop, closing(queue.start(work, folder, {}, mirror is None)) as job:
            logger.info("Sent to Ray. The run lasts as long as this command, and Ctrl-C saves and stops it.")
            while (status := job.poll()) is None:
                if stop.signal and not is_stopping:
                    job.stop()
                    is_stopping = True
                time.sleep(0.02)
            if mirror is not None and status not in (1, 2):
                logger.info("The run is in its mirror, %s, whichever node has trained it.", masked(mirror))
        return 128 + stop.signal if stop.signal and status > 128 else status


def _mirror_of(request: LaunchRequest) -> str | None:
    with suppress(UsageError):  # the workers report that, unless they have what this machine lacks
        return peek(request).mirror
    return None


def _shipped(request: LaunchRequest) -> ShippedRun:
    config = request.config
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        copy = Path(request.snapshot or take_snapshot(config.project, config.path, Path(scratch)))
        files = {str(file.relative_to(copy)): file.read_bytes() for file in copy.rglob("*.py")}
    absolute = replace(request, config_file=str(config.path), out_dir=str(request.folder.path))
    return ShippedRun(absolute, Path.cwd(), files)
