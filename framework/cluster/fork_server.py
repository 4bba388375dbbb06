"""A process that has imported torch and done nothing else. Each job is forked from it, so it starts at once and clean.

multiprocessing's fork server would run the user's script again in every job, and leave jobs running after a kill -9.
"""

import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeVar

from framework.cluster.pickled_call import PickledCall
from framework.distributed.signals import STOP_SIGNALS
from framework.errors import RunFailure, UsageError, import_for_search
from framework.launching.forking import Forked
from framework.launching.launcher import set_environment
from framework.launching.processes import outside_group, python_command
from framework.launching.worker import lasting_imports

Result = TypeVar("Result")

_PRELOADED = ("framework.launching.driver", "cloudpickle", "threadpoolctl")
_MOST_DESCRIPTORS = 250
_GONE = "The process that starts the trials has died. Run the same command again."


class Child:
    """The caller's side. The job is killed when this is closed, or when the caller ends."""

    def __init__(self, pickled: PickledCall, environment: Mapping[str, str], descriptors: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        self._line, self._status = Connection(ours.detach()), None
        try:
            with theirs:
                socket.send_fds(start(), [b"."], [theirs.fileno(), *descriptors])
            self._line.send((pickled, outside_group(environment)))
        except OSError:
            raise RunFailure(_GONE) from None

    def poll(self, timeout: float | None = 0) -> int | None:
        """Its exit status once it has ended, or 128 + the signal that killed it."""
        if self._status is None and self._line.poll(timeout):
            try:
                self._status = self._line.recv()
            except (EOFError, OSError):
                _connect.cache_clear()
                raise RunFailure(_GONE) from None
        return self._status

    def stop(self) -> None:
        with suppress(OSError):
            self._line.send(signal.SIGTERM)

    def close(self) -> None:
        self._line.close()


def start() -> socket.socket:
    """Once for each process. Call it early, and torch is imported while the caller goes on."""
    return _connect(os.getpid())[0]


@functools.cache
def _connect(_: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    import_for_search("threadpoolctl")
    import_for_search("cloudpickle")
    set_environment()
    ours, theirs = socket.socketpair()
    with theirs:
        command = python_command(f"{__name__}:serve", str(theirs.fileno()))
        # A session of its own, so that Ctrl-C goes to the caller alone, which stops the jobs in good order.
        process = subprocess.Popen(
            command,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return ours, process


def call(function: Callable[[], Result]) -> Result:
    """Its result, from a process of its own, so that the caller imports neither torch nor the user's code."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        answer, output = Path(scratch, "answer"), Path(scratch, "output")
        status = Child(PickledCall.pack(functools.partial(_answer, function, answer), output), os.environ).poll(None)
        if status != 0:
            raise RunFailure(output.read_text(errors="replace").strip() or f"A process ended with status {status}.")
        result: Result | Exception = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _answer(function: Callable[[], object], file: Path) -> int:
    from framework.distributed.failures import describe

    try:
        result = function()
    except Exception as error:
        result = (UsageError if isinstance(error, UsageError) else RunFailure)(describe(error))
    file.write_bytes(pickle.dumps(result))
    return 0


def serve(descriptor: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a scheduler signals all, and the jobs need time to save
    with lasting_imports():
        for module in _PRELOADED:
            importlib.import_module(module)
        # Optimizers need torch._dynamo. On torch 2.3 its import counts the GPUs for good, before a job has its lease.
        if not importlib.import_module("framework.torch_compat").CACHES_DEVICE_COUNT:
            importlib.import_module("torch._dynamo")
    door, jobs = socket.socket(fileno=int(descriptor)), dict[Connection, Forked]()
    while True:
        for ready in wait([door, *jobs], timeout=0.005 if jobs else None):
            if isinstance(ready, Connection):
                _pass_on_signal(ready, jobs[ready])
            elif descriptors := socket.recv_fds(door, 1, _MOST_DESCRIPTORS)[1]:
                line = Connection(descriptors[0])
                with suppress(EOFError, OSError):
                    jobs[line] = Forked(functools.partial(_begin, *line.recv()))
                for lease in descriptors[1:]:
                    os.close(lease)  # the job has it now, and no later one may
            else:
                os._exit(0)  # the caller has ended, and the kernel kills the jobs
        for line, job in list(jobs.items()):
            if (status := job.poll()) is not None:
                del jobs[line]
                with line, suppress(OSError):
                    line.send(status if status >= 0 else 128 - status)


def _pass_on_signal(line: Connection, job: Forked) -> None:
    try:
        job.send_signal(line.recv())
    except (EOFError, OSError):
        job.send_signal(signal.SIGKILL)


def _begin(pickled: PickledCall, environment: dict[str, str]) -> int:
    """Make up for what the libraries did when they were imported."""
    numpy, torch, threadpoolctl = (sys.modules[name] for name in ("numpy", "torch", "threadpoolctl"))
    os.environ.clear()
    os.environ.update(environment)
    if (threads := environment.get("OMP_NUM_THREADS", "")).isdecimal():
        threadpoolctl.threadpool_limits(int(threads), "blas")
        torch.set_num_threads(int(threads))
    numpy.random.seed()
    torch.default_generator.seed()
    return pickled.run()
