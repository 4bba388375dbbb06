"""A real Ray cluster on this machine, in a network of its own, because Ray may look for a cloud's services."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.parts import closed_network, within
from tests.support.project import environment, wait_for

ADDRESS = "127.0.0.1:6379"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": ADDRESS,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "made-up-for-this-cluster",
    "RAY_memory_monitor_refresh_ms": "0",  # other tests may be using the memory
    "RAY_worker_niceness": "0",  # at Ray's 15, other tests would leave its workers almost no processor time
    # A dead node is noticed in seconds, and a busy one still has half a minute to answer.
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
}


class Node:
    """`ray start`, with all that it starts."""

    def __init__(self, command, log):
        with log.open("w") as output:
            self._process = subprocess.Popen(command, env=environment(), stdout=output, stderr=output)

        def has_started():
            assert self._process.poll() is None, log.read_text()
            return "--block" in log.read_text()

        wait_for(has_started, "a node of Ray")

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []

    def ranks(self):
        def is_rank(process):
            with suppress(psutil.Error):
                return "SAMERUN_CAUSE_FILE" in process.environ()

        return list(filter(is_rank, self.processes()))

    @property
    def id(self):
        [raylet] = (process for process in self.processes() if process.name() == "raylet")
        return re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]

    def kill(self):
        """As a power cut does. All are frozen first, so that none gets to say that another has died."""
        processes = self.processes()
        self._process.kill()
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    end(process)
        self._process.wait()


class RayCluster:
    def __init__(self, network, home, undo):
        settings = _SETTINGS | {"RAY_TMPDIR": home, "PYTHONUNBUFFERED": "1"}
        self.enter = [*within(network), "env", *(f"{name}={value}" for name, value in settings.items())]
        self._home, self._undo, self._count = home, undo, 0
        self.head = self._start(["--head", "--port=6379", "--include-dashboard=false"], 2, [])

    def add_node(self, cpus=2, gpus=0, hides=None):
        """`hides` is a folder in whose place it has an empty one, as a machine that does not mount it."""
        mount = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hides] if hides else []
        cards = ["env", f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(gpus)))}"]  # which Ray only counts
        return self._start([f"--address={ADDRESS}", f"--num-gpus={gpus}"], cpus, cards + mount)

    def _start(self, flags, cpus, before):
        self._count += 1
        flags += [f"--num-cpus={cpus}", "--node-ip-address=127.0.0.1", "--object-store-memory=80000000", "--block"]
        flags += ["--min-worker-port=0", "--max-worker-port=0"]  # any, because the nodes share one network
        node = Node([*self.enter, *before, *RAY, "start", *flags], self._home / f"node-{self._count}.log")
        self._undo.callback(node.kill)
        return node


@contextmanager
def ray_cluster():
    """With a head of two CPUs."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed")
    with ExitStack() as undo:
        home = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
        yield RayCluster(undo.enter_context(closed_network()), home, undo)
