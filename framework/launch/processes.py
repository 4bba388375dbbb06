"""One process for each rank on this machine: starting them, passing signals on, and ending them together."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.distributed.placement import STORE_FILE, Placement
from framework.distributed.signals import STOP_SIGNALS, die_with_parent
from framework.launch.devices import available_cores

_GRACE = 5.0  # seconds that the other ranks get to end by themselves, once one has
Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Ending:
    status: int
    pids: list[int]
    unreported: str | None = None  # the first cause, if the rank could not report it itself


def python_command(function: Callable[[str], int], argument: str) -> list[str]:
    """A command that exits with `function(argument)`.

    It imports with this process's path, so it finds the same modules, even in a checkout that was never installed.
    """
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "  # Ctrl-C during imports: no traceback
        f"sys.path[:] = {sys.path!r}; from {function.__module__} import {function.__name__} as main; "
        "sys.exit(main(sys.argv[1]))"
    )
    return [sys.executable, "-c", code, argument]


def run_ranks(command: Sequence[str], count: int) -> Ending:
    ranks: list[Process] = []
    received: list[int] = []
    earlier = {number: signal.signal(number, lambda got, _: received.append(got)) for number in STOP_SIGNALS}
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        try:
            for rank in range(count):
                ranks.append(_start(command, Placement("samerun", rank, count, rank, count), Path(scratch) / "store"))
            return _supervise(ranks, received)
        finally:
            _signal_all(ranks, signal.SIGKILL)
            for process in ranks:
                process.wait()
            for number, handler in earlier.items():
                signal.signal(number, handler)


def _start(command: Sequence[str], place: Placement, store: Path) -> Process:
    launcher = os.getpid()
    defaults = {"OMP_NUM_THREADS": str(max(available_cores() // place.size, 1))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # whatever the host's name resolves to
    environment = defaults | dict(os.environ) | place.as_environment() | {STORE_FILE: str(store)}

    def prepare() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        die_with_parent(launcher)

    return subprocess.Popen(
        command, env=environment, stdin=None if place.rank == 0 else subprocess.DEVNULL, preexec_fn=prepare
    )


def _supervise(ranks: list[Process], received: list[int]) -> Ending:
    pids, passed_on = [process.pid for process in ranks], 0
    while True:
        codes = [process.poll() for process in ranks]
        if received.count(signal.SIGINT) > 1:
            return Ending(128 + signal.SIGINT, pids)
        for number in received[passed_on:]:
            _signal_all(ranks, number)
            passed_on += 1
        if any(codes):
            break
        if None not in codes:
            return Ending(0, pids)
        time.sleep(0.02)
    # A rank in the training loop takes this as a request, and finishes its report. Any other ends at once.
    _signal_all(ranks, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    for process in ranks:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)  # a killed rank before those that noticed
    if -code in STOP_SIGNALS:
        return Ending(128 - code, pids)
    if code in (1, 2) or code - 128 in STOP_SIGNALS:
        return Ending(code, pids)
    return Ending(1, pids, _describe_death(rank, code))


def _describe_death(rank: int, code: int) -> str:
    if code > 0:
        return f"The process of rank {rank} exited with status {code}."
    hint = " That is often the system running out of memory." if -code == signal.SIGKILL else ""
    return f"The process of rank {rank} was killed by {signal.Signals(-code).name}.{hint}"


def _signal_all(ranks: list[Process], number: int) -> None:
    for process in ranks:
        process.send_signal(number)  # does nothing to one that has ended
