"""Ends a job that has stopped making progress, and says where each rank was."""

import ctypes
import faulthandler
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import RawValue
from typing import NoReturn

from framework.distributed import failures
from framework.distributed.launchers import placement
from framework.distributed.signals import SHOW_STACKS
from framework.errors import abridge

logger = logging.getLogger(__name__)

_TICK = 0.25
_STDERR = 2


@functools.cache
def _background() -> "ctypes.c_ulonglong":
    """Shared with loader workers that are forked later. Made on first use, so that each forked trial has its own."""
    return RawValue(ctypes.c_ulonglong)


def note_background_progress() -> None:
    """For work that is getting somewhere although no step ends, such as reading a stream up to where it was."""
    _background().value += 1


class Watchdog:
    """A thread that ends the job if the loop has not called `beat` for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.is_armed: Callable[[], bool] = lambda: True
        self._thread_id = threading.get_ident()
        self.beat("starting", 0)
        _background()

    def beat(self, phase: str, iteration: int) -> None:
        """Note progress, and what comes next."""
        self._phase, self._iteration, self._last = phase, iteration, time.monotonic()

    @contextmanager
    def watching(self, log_descriptor: Callable[[], int | None], before_exit: Callable[[], None]) -> Iterator[None]:
        done = threading.Event()
        self._log_descriptor, self._before_exit = log_descriptor, before_exit
        self._last = time.monotonic()
        self._answer_without_gil()
        thread = threading.Thread(target=self._watch, args=(done,), name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            faulthandler.unregister(SHOW_STACKS)

    def _answer_without_gil(self) -> None:
        """A call that hangs while it holds the GIL stops our thread too, so the launcher asks for the stacks by signal.

        Not faulthandler's timer: that also fires when a suspended job wakes, and reading live stacks can crash it.
        """
        faulthandler.register(SHOW_STACKS, file=self._log_descriptor() or _STDERR)

    def _watch(self, done: threading.Event) -> None:
        ticked, background = time.monotonic(), _background().value
        while not done.wait(_TICK):
            was_suspended = time.monotonic() - ticked > 8 * _TICK  # by Ctrl-Z, or by Slurm
            if was_suspended or background != _background().value:
                self._last = time.monotonic()
            ticked, background = time.monotonic(), _background().value
            if time.monotonic() - self._last > _TICK and self._in_debugger():
                self._last = time.monotonic()
                continue
            self._answer_without_gil()  # again, because the log may have been opened since
            idle = time.monotonic() - self._last
            if (idle > self._timeout and self.is_armed()) or self._others_say("stalled", idle):
                self._report_stall(idle)
            if self._others_say("alive", idle):
                with suppress(RuntimeError):
                    failures.count(f"alive/{placement().rank}", 1)
            # NCCL never notices that a peer has left. The wait lets a rank that does notice leave by itself.
            if self._others_say("status", idle) and not done.wait(3):
                self._exit()

    def _others_say(self, topic: str, idle: float) -> bool:
        if placement().size == 1 or idle < 2 * _TICK:  # a healthy job puts no load on the store
            return False
        try:
            return failures.count(topic) > 0
        except RuntimeError:
            return False

    def _in_debugger(self) -> bool:
        frames = traceback.walk_stack(sys._current_frames()[self._thread_id])
        return any(frame.f_code.co_name in ("interaction", "do_wait_suspend") for frame, _ in frames)  # pdb, pydevd

    def _report_stall(self, idle: float) -> NoReturn:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._thread_id]))
        logger.error(
            "No progress for %.0f s (distributed.timeout is %g; raise it if that is too short). "
            "Rank %d is at step %d, %s:\n%s",
            *(idle, self._timeout, placement().rank, self._iteration, self._phase, stack),
        )
        if placement().size > 1:
            with suppress(RuntimeError):
                failures.count("failed", 1)  # so that no rank reports the connections that are about to break
                # Waits for the other ranks' stacks: once one rank exits, the rest are killed.
                if silent := failures.unresponsive_ranks("stalled", 4):
                    logger.error(
                        "No answer from rank %s. It is frozen, or in a call that holds the GIL.", abridge(silent, 8)
                    )
        self._exit()

    def _exit(self) -> NoReturn:
        self._before_exit()
        os._exit(1)  # the main thread is stuck, so nothing gentler ends the process
