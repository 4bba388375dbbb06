"""What is due after a step. Every rank comes to the same answer."""

import signal
import time
from typing import NamedTuple

from framework.distributed.signals import STOP_SIGNALS, StopRequest
from framework.engine.finite import FiniteGuard
from framework.engine.outcome import Outcome
from framework.engine.state import RunState
from framework.engine.step import Step
from framework.errors import abridge
from framework.run_folder.folder import RunFolder


class Due(NamedTuple):
    log: bool = False
    evaluate: bool = False
    save: bool = False
    last_step: bool = False  # of the run, or before a pause
    stop: signal.Signals | None = None
    moved: bool = False  # the run's folder has been renamed


class Agenda:
    """Counted intervals need no agreement. Clocks, signals and the loss differ by rank, and go through the ballot."""

    def __init__(self, state: RunState, stop: StopRequest, guard: FiniteGuard, step: Step, folder: RunFolder) -> None:
        self._state, self._stop, self._guard, self._folder = state, stop, guard, folder
        self._ballot, self._buffers = step.ballot, step.buffers
        settings, epoch_length = state.settings, state.feed.epoch_length
        evaluations = settings.eval.interval(epoch_length) if state.task.eval_data else None
        self._intervals = (settings.train.log_every, evaluations, settings.checkpoint.interval(epoch_length))
        self._last_done = [time.monotonic()] * len(self._intervals)
        self._total = state.total_iterations
        self.recent_loss: float | None = None

    def after(self, outcome: Outcome) -> Due:
        """Raises if a step turns out not to have been finite. If anything is due, all steps so far are known to be."""
        state, now = self._state, time.monotonic()
        position = (state.num_iterations, state.num_samples, outcome.layout.batch_size, state.feed.epoch_length)
        counted = [bool(interval and interval.is_due(*position)) for interval in self._intervals]
        timed = [
            bool(interval and interval.timed and now - last >= interval.amount)
            for interval, last in zip(self._intervals, self._last_done, strict=True)
        ]
        signalled = [number == self._stop.signal for number in STOP_SIGNALS]
        news = [self._folder.has_moved, self._buffers.has_unexpected, *signalled]
        self._ballot.cast(outcome, [outcome.loss(), outcome.grad_norm()], timed + news)
        wanted = self._count(counted + [False] * len(news), drain=False)
        last_step = state.num_iterations == self._total or state.at_pause
        if not (any(wanted) or last_step):
            return Due()
        log, evaluate, save, moved, has_new_buffers, *stops = self._count(wanted, drain=True)
        if has_new_buffers and (names := self._buffers.take_in_unexpected()):
            state.deviate(
                "buffers",
                f"The model has made {abridge(names, 4)} during training, and the ranks had their own for a few "
                "steps. Register such a buffer in __init__, as None, and they agree on it at once.",
            )
        stop = next((number for number, asked in zip(STOP_SIGNALS, stops, strict=True) if asked), None)
        return Due(log, evaluate, save, last_step, stop, moved)

    def restart_clocks(self, due: Due) -> None:
        """Once the work is done, so that an evaluation longer than its interval still leaves time to train."""
        for index in range(len(self._intervals)):
            if due[index]:
                self._last_done[index] = time.monotonic()

    def _count(self, wanted: list[bool], drain: bool) -> list[bool]:
        for outcome, (loss, grad_norm, *votes) in self._ballot.count(drain):
            self._guard.check_step(outcome, loss, grad_norm)
            self.recent_loss = loss
            wanted = [already or vote > 0 for already, vote in zip(wanted, votes, strict=True)]
        return wanted
