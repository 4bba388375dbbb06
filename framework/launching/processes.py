"""One process for each rank on this machine: starting them, passing signals on, and ending them together."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from framework.distributed.launchers import CAUSE_FILE, STORE_FILE, Placement
from framework.distributed.signals import SHOW_STACKS, STOP_SIGNALS, die_with_parent, signals_to_handle
from framework.launching.devices import share_of_cores
from framework.launching.forking import Forked

_GRACE = 5.0  # seconds that the other ranks get to end by themselves, once one has
Process = subprocess.Popen[bytes] | Forked


@dataclass(frozen=True)
class Ending:
    """How a group of ranks has exited."""

    status: int
    first_pid: int  # that of the first rank on this machine
    unreported: str | None  # the first cause, if the rank could not report it itself
    signal: int | None  # the first that the launcher itself got


@dataclass(frozen=True)
class Share:
    """This machine's part in a job. Each machine starts as many ranks."""

    index: int = 0
    machines: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    is_called_off: Callable[[], bool] = lambda: False  # by another machine. The status here is then 0.


def outside_group(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables for a process that must not take itself for a rank of this one's group."""
    of_a_group = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "TORCHELASTIC_RUN_ID", CAUSE_FILE)
    return {name: value for name, value in environment.items() if name not in of_a_group}


def python_command(entry: str, argument: str) -> list[str]:
    """A command that calls the "module:function" with `argument`, and exits with its result.

    It imports with this process's path, so it finds the same modules, even in a checkout that was never installed.
    """
    code = (
        "import pkgutil, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "  # so Ctrl-C prints no traceback
        f"sys.path[:] = {sys.path!r}; sys.exit(pkgutil.resolve_name(sys.argv[1])(sys.argv[2]))"
    )
    return [sys.executable, "-c", code, entry, argument]


def run_ranks(
    command: Sequence[str] | Callable[[], int],
    count: int,
    quiet: bool = False,
    output: int | None = None,
    share: Share = Share(),
) -> Ending:
    """Run a command, or fork and call a function.

    `quiet` drops a command's stdout. `output` is a descriptor to take both that and its stderr.
    """
    ranks: list[Process] = []
    received: list[int] = []
    earlier = {number: signal.signal(number, lambda got, _: received.append(got)) for number in signals_to_handle()}
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        try:
            for rank in range(count):
                place = Placement(share.index * count + rank, share.machines * count, rank, count)
                given = {**share.environment, STORE_FILE: str(Path(scratch) / "store")}
                ranks.append(_start(command, place, given, quiet, output))
            status, unreported = _supervise(ranks, received, share)
        finally:
            _signal_all(ranks, signal.SIGKILL)
            for process in ranks:
                process.wait()
            for number, handler in earlier.items():
                signal.signal(number, handler)
    return Ending(status, ranks[0].pid, unreported, received[0] if received else None)


def _start(
    command: Sequence[str] | Callable[[], int], place: Placement, given: dict[str, str], quiet: bool, output: int | None
) -> Process:
    launcher = os.getpid()
    defaults = {"OMP_NUM_THREADS": str(share_of_cores(place.local_size))}
    if sys.platform == "linux" and place.size == place.local_size:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # whatever the host's name resolves to
    environment = defaults | dict(os.environ) | place.as_environment() | given
    if callable(command):
        return Forked(command, environment)

    def prepare() -> None:
        for number in signals_to_handle():
            signal.signal(number, signal.SIG_DFL)
        die_with_parent(launcher)

    stdin, stdout = subprocess.DEVNULL if place.rank or output else None, subprocess.DEVNULL if quiet else output
    # Python's own descriptors close anyway. Those left open are GPU leases, which must last as long as any rank does.
    return subprocess.Popen(
        command, env=environment, stdin=stdin, stdout=stdout, stderr=output, preexec_fn=prepare, close_fds=False
    )


def _supervise(ranks: list[Process], received: list[int], share: Share) -> tuple[int, str | None]:
    """The exit status, and the first cause if no rank has reported it."""
    passed_on = 0
    while True:
        codes = [process.poll() for process in ranks]
        if received.count(signal.SIGINT) > 1:
            return 128 + signal.SIGINT, None
        for number in received[passed_on:]:
            _signal_all(ranks, number)
            passed_on += 1
        if set(codes) == {0}:
            return 0, None
        if any(codes) or share.is_called_off():
            break
        time.sleep(0.02)
    # A rank in the training loop takes this as a request, and finishes its report. Any other ends at once.
    _signal_all(ranks, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    for process in ranks:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    if any(process.poll() is None for process in ranks):  # about to be killed, so let them say where they are
        _signal_all(ranks, SHOW_STACKS)
        time.sleep(0.5)
    if not any(codes):
        return 0, None
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)  # a killed rank before those that noticed
    if -code in STOP_SIGNALS:
        return 128 - code, None
    if code in (1, 2) or code - 128 in STOP_SIGNALS:
        return code, None
    return 1, _describe_death(share.index * len(ranks) + rank, code)


def _describe_death(rank: int, code: int) -> str:
    if code > 0:
        return f"The process of rank {rank} exited with status {code}."
    hint = " That is often the system running out of memory." if -code == signal.SIGKILL else ""
    return f"The process of rank {rank} was killed by {signal.Signals(-code).name}.{hint}"


def _signal_all(ranks: list[Process], number: int) -> None:
    for process in ranks:
        process.send_signal(number)  # does nothing to one that has ended
