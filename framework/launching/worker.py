"""The entry of every rank, whoever started it."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from framework.distributed import failures
from framework.distributed.launchers import current_launcher
from framework.distributed.signals import die_with_parent, signals_to_handle
from framework.errors import Interrupted, recurring_failures
from framework.launching.project import import_project
from framework.launching.request import LaunchRequest

logger = logging.getLogger(__name__)

Adapter = Callable[[type, dict[str, Any]], dict[str, Any]]


def run_rank(request_as_json: str) -> int:
    return run_worker(LaunchRequest.from_json(request_as_json))


def run_worker(request: LaunchRequest, adapt: Adapter | None = None) -> int:
    """Returns the exit status. `adapt` gets the trainer class and its config, and returns the config to use."""

    def work() -> None:
        from framework.logs.capture import show_debug_records

        if request.verbose:
            show_debug_records()
        request.check()
        with lasting_imports():
            with recurring_failures():
                project = import_project(request)  # first: it may set torch's variables
            import torch._dynamo  # noqa: F401  # every optimizer would

            from framework.launching.driver import drive
        drive(project, request, adapt)

    return as_rank(work)


def as_rank(work: Callable[[], None]) -> int:
    """Do it with the logs captured, and with a failure reported once for all ranks. Returns the exit status."""
    from framework.logs.capture import capture_logs  # late, to keep the launcher light

    launcher = current_launcher()
    if (agent := launcher.agent()) is not None:
        die_with_parent(agent)
    if not launcher.handles_signals:  # or else a signal simply kills the rank, and the launcher does the rest
        for number in signals_to_handle():
            signal.signal(number, _quit)
    with capture_logs(launcher.place.rank, launcher.place.size):
        try:
            work()
            return 0
        except Interrupted as stop:
            status = int(stop.code or 0)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not error.code:
                return 0
            status = failures.report(error, logger.error)
    if launcher.place.size > 1:
        _exit_now(status)  # tearing down a group that has lost a rank can hang
    return status


@contextmanager
def lasting_imports() -> Iterator[None]:
    """The collector would search torch's objects again and again, for a third of a short process's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _quit(number: int, _: FrameType | None) -> None:
    """Outside the training loop there is nothing to save."""
    if session := getattr(sys.modules.get("framework.session.folder"), "FolderSession", None):
        session.note_stopped()
    _exit_now(128 + number)


def _exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, RuntimeError):
            stream.flush()
    os._exit(status)
