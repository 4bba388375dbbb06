"""A forked process that can be handled like one that `subprocess` started."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping

from framework.distributed.launchers import current_launcher
from framework.distributed.signals import STOP_SIGNALS, die_with_parent, signals_to_handle, stop_signals_blocked


class Forked:
    """A child process that exits with what `work` returns, and does not outlive this one."""

    def __init__(self, work: Callable[[], int], environment: Mapping[str, str] | None = None) -> None:
        arguments = (work, os.getpid(), dict(environment or {}))
        self._process = multiprocessing.get_context("fork").Process(target=_begin, args=arguments)
        with stop_signals_blocked():  # until it has handlers of its own, so that none is lost on ours
            self._process.start()
        self.pid: int = self._process.pid  # type: ignore[assignment]

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _begin(work: Callable[[], int], parent: int, environment: dict[str, str]) -> None:
    die_with_parent(parent)
    for number in signals_to_handle():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.update(environment)
    current_launcher.cache_clear()
    atexit._clear()
    try:
        sys.exit(work())
    finally:
        atexit._run_exitfuncs()  # multiprocessing would not, and the user's loggers flush there
