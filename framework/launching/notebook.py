"""`samerun.launch`: a function on several processes, from a notebook or a plain script."""

import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from framework import registry
from framework.distributed.launchers import current_launcher
from framework.errors import RunFailure, UsageError
from framework.launching.devices import plan_processes
from framework.launching.launcher import set_environment
from framework.launching.pickling import pickle_by_value
from framework.launching.processes import python_command, run_ranks
from framework.launching.worker import as_rank
from framework.source.record import inherit_sources, sources_in_use

T = TypeVar("T")


def launch(
    function: Callable[..., T], args: Sequence[Any] = (), *, nproc: int | None = None, device: str | None = None
) -> T:
    """Call `function(*args)` on `nproc` new processes that form a group. Returns what it gave on rank 0.

    They are started afresh, so it does no harm if this process has used a GPU. The function, and the classes and values
    that it uses, are copied to them.
    """
    if current_launcher().started_us:
        raise UsageError("This process is already one of a group. Call the function directly, without samerun.launch.")
    if not callable(function) or not isinstance(args, list | tuple) or device not in (None, "cpu", "cuda"):
        raise UsageError(
            'Give a function, a tuple of its arguments and keywords: launch(train, (0.1,), nproc=2, device="cpu").'
        )
    set_environment()
    count, device = plan_processes(nproc, device)
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        call = function, args, device, registry.registered(), sources_in_use()
        Path(scratch, "call").write_bytes(_dumps(call, "The function"))
        reading, writing = os.pipe()
        relay = threading.Thread(target=_show, args=(reading,), daemon=True)
        relay.start()
        try:
            ending = run_ranks(python_command(f"{__name__}:run_rank", scratch), count, output=writing)
        finally:
            os.close(writing)
            relay.join(5)  # a process that the function has left running may hold the pipe open
        if ending.signal is not None or ending.status > 128:
            raise KeyboardInterrupt
        if ending.status != 0:
            kind = UsageError if ending.status == 2 else RunFailure
            raise kind(ending.unreported or "The function has failed, for the reason that is printed above.")
        return pickle.loads(Path(scratch, "result").read_bytes())  # type: ignore[no-any-return]


def _show(descriptor: int) -> None:
    """A notebook shows what goes to `sys.stdout`, which is no file that another process could write to."""
    with open(descriptor, encoding="utf-8", errors="replace") as output:
        for line in output:
            print(line, end="", flush=True)


def _dumps(value: object, name: str) -> bytes:
    try:
        return pickle_by_value(value, "samerun.launch")
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise UsageError(
            f"{name} cannot be sent to another process: {error}. Keep open files, connections, locks and trainers "
            "inside the function."
        ) from None


def run_rank(scratch: str) -> int:
    from framework.distributed.group import join, leave

    def work() -> None:
        function, args, device, registered, sources = pickle.loads(Path(scratch, "call").read_bytes())
        inherit_sources(sources)
        for name, component in registered.items():
            registry.register(name, replace=True)(component)
        is_main = join(device).is_main
        result = function(*args)
        if is_main:
            Path(scratch, "result").write_bytes(_dumps(result, "What the function returned"))
        leave()

    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
    return as_rank(work)
