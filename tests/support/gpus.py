"""Running a test on real GPUs, or on the simulated accelerator."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import accelerator
from tests.support.groups import in_group
from tests.support.project import PATIENCE, environment

VISIBLE = os.environ["SAMERUN_TEST_GPUS"]


class Gpus:
    """`env` has the variables with which a new process sees them."""

    def need(self, count):
        if self.count < count:
            pytest.skip(f"needs {count} GPU(s)")

    def call(self, processes, function, *args, **kwargs):
        """As `in_group` does, on devices. In new processes, because ours has hidden the GPUs."""
        self.need(1)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "call").write_bytes(pickle.dumps((function, args, kwargs)))
            code = f"from {__name__} import start_ranks; start_ranks({processes}, {scratch!r}, {self.count})"
            subprocess.run([sys.executable, "-c", code], env=environment(**self.env), check=True, timeout=3 * PATIENCE)
            return [pickle.loads(Path(scratch, str(rank)).read_bytes()) for rank in range(processes)]


class Real(Gpus):
    env = {"CUDA_VISIBLE_DEVICES": None if VISIBLE == "all" else VISIBLE}

    @functools.cached_property
    def count(self):
        command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        return int(subprocess.check_output(command, env=environment(**self.env)))


class Simulated(Gpus):
    count = 2

    def need(self, count):
        if reason := accelerator.why_unavailable():
            pytest.skip(reason)

    @property
    def env(self):
        return accelerator.environment()

    def call(self, processes, function, *args, **kwargs):
        self.need(processes)
        return in_group(processes, _with_simulated, max(processes, self.count), function, args, kwargs)


def _with_simulated(devices, function, args, kwargs):
    """In a forked process, which spares the import of torch."""
    accelerator.install(devices)
    return function(*args, **kwargs)


def start_ranks(processes, scratch, gpus):
    from framework.launching.processes import python_command, run_ranks

    entry = "_rank" if processes <= gpus else "_rank_on_a_shared_card"
    sys.exit(run_ranks(python_command(f"{__name__}:{entry}", scratch), processes).status)


def _rank_on_a_shared_card(scratch):
    """NCCL refuses two ranks of a host on one card. So each rank is a host of its own, and they talk over loopback."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"rank{os.environ['RANK']}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _rank(scratch)


def _rank(scratch):
    from framework.distributed.group import leave

    function, args, kwargs = pickle.loads(Path(scratch, "call").read_bytes())
    Path(scratch, os.environ["RANK"]).write_bytes(pickle.dumps(function(*args, **kwargs)))
    leave()


REAL, SIMULATED = Real(), Simulated()
ON_GPUS = pytest.mark.parametrize(
    "gpus", [pytest.param(SIMULATED, id="simulated"), pytest.param(REAL, id="real", marks=pytest.mark.gpu)]
)
