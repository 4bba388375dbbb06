"""The signals that ask a run to save and stop, and making sure that no process outlives its parent."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType

from framework.distributed.launchers import current_launcher

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SHOW_STACKS = signal.SIGURG  # ignored by a process that has not asked for it
_PR_SET_PDEATHSIG = 1


def signals_to_handle() -> list[signal.Signals]:
    """The stop signals to set a handler for. Under nohup, SIGHUP is ignored, and stays so in every process."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


class StopRequest:
    """Turns a stop signal into a flag, `signal`, while entered, so that the ranks can agree on a step to stop at."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    def __enter__(self) -> "StopRequest":
        numbers = signals_to_handle() if threading.current_thread() is threading.main_thread() else ()
        self._earlier = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number)
        # Our launcher's ranks get one Ctrl-C twice, from the terminal and passed on, so there the launcher counts.
        if number == signal.SIGINT and not current_launcher().handles_signals:
            signal.signal(signal.SIGINT, self._earlier[signal.SIGINT])  # so that a second one quits


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, even by kill -9."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before we asked
        os._exit(1)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process forked in here is deaf to the stop signals from its first instruction. Ours arrive afterwards."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def obey_only(parent: int) -> None:
    """For a loader worker forked with the stop signals blocked.

    A signal to the whole group must leave it running, because its rank needs a few more batches before it saves.
    Its rank's own `terminate()` must still end it.
    """
    die_with_parent(parent)

    def wait_for_parent() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    if sys.platform == "linux":
        threading.Thread(target=wait_for_parent, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
