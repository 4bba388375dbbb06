"""What is due after a step: logging, evaluating, saving or stopping. Every rank comes to the same answer."""

import time
from dataclasses import dataclass
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, Signals
from typing import NamedTuple

import torch

from framework.checks.nonfinite import NonFiniteGuard
from framework.config.intervals import Interval
from framework.config.settings import Settings
from framework.distributed.signals import StopRequest
from framework.engine.updater import Updater
from framework.errors import abridge
from framework.metrics.step_result import StepResult
from framework.parallel.lagged_all_reduce import LAG
from framework.parallel.parallelism import Parallelism
from framework.run_folder.folder import RunFolder
from framework.state.progress import Progress
from framework.state.run_state import RunState


@dataclass
class Due:
    """What the loop has to do before the next step."""

    log: bool = False
    evaluate: bool = False  # by eval.every
    requested_evaluation: bool = False
    save: bool = False
    backup: bool = False  # by checkpoint.backup_every
    last_step: bool = False  # of the stage, or before a pause
    stop_requested: bool = False
    signal: Signals | None = None
    folder_moved: bool = False
    new_buffers: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())


class StepReport(NamedTuple):
    """What the ranks add up after a step. A flag is 0 or 1 on one rank, so its sum is positive if any has raised it."""

    loss: torch.Tensor | float
    grad_norm: torch.Tensor | float
    time_to_log: float
    time_to_evaluate: float
    time_to_save: float
    time_to_back_up: float
    folder_moved: float
    new_buffers: float
    waited_for_used_map: float
    stop_requested: float
    save_requested: float
    evaluation_requested: float
    sigint: float
    sigterm: float
    sigusr1: float
    sighup: float


class _Trigger:
    """One interval, which is either counted or timed."""

    def __init__(self, interval: Interval | None) -> None:
        self._counted = interval if interval and not interval.timed else None
        self._seconds = float(interval.amount) if interval and interval.timed else float("inf")
        self.restart_clock()

    def count_is_reached(self, progress: Progress) -> bool:
        return self._counted is not None and progress.is_due(self._counted)

    def time_is_up(self, now: float) -> bool:
        return now - self._last_done >= self._seconds

    def restart_clock(self) -> None:
        self._last_done = time.monotonic()


class Triggers:
    """Counted intervals need no agreement. Clocks, signals, requests and the loss differ by rank, and are reported."""

    def __init__(
        self,
        state: RunState,
        settings: Settings,
        parallelism: Parallelism,
        updater: Updater,
        stop: StopRequest,
        guard: NonFiniteGuard,
        folder: RunFolder,
    ) -> None:
        self._state, self._context, self._used = state, parallelism.context, parallelism.used
        self._buffers, self._reports = updater.buffers, updater.reports
        self._stop, self._guard, self._folder = stop, guard, folder
        self._log = _Trigger(settings.train.log_every)
        self._evaluate = _Trigger(settings.eval.interval(state.plan.epoch_length) if state.evaluates else None)
        self._save = _Trigger(settings.checkpoint.interval(state.plan.epoch_length))
        self._backup = _Trigger(settings.checkpoint.backup_every if settings.checkpoint.enabled else None)
        self._total = state.progress.total_iterations
        self.recent_loss: float | None = None

    def after(self, result: StepResult) -> Due:
        """Raises if a step turns out not to have been finite. If anything is due, all steps so far are known to be."""
        state, progress = self._state, self._state.progress
        due = Due(
            log=self._log.count_is_reached(progress),
            evaluate=self._evaluate.count_is_reached(progress),
            save=self._save.count_is_reached(progress),
            last_step=progress.iteration == self._total or state.at_pause,
        )
        self._reports.submit(result, self._report(result))
        self._read_reports(due, drain=False)
        due.requested_evaluation = state.evaluations.is_requested(progress.iteration)
        if due:
            self._read_reports(due, drain=True)
        if due.new_buffers and (names := self._buffers.take_in_unexpected()):
            state.deviations.add(
                "buffers",
                f"The model created the buffer {abridge(names, 4)} during training, so the ranks had different "
                "values of it for a few steps. To avoid that, register it in __init__ with the value None.",
            )
        return due

    def after_evaluation(self, due: Due) -> None:
        """Add what was requested during an evaluation. The ranks are together then, so they need not lag."""
        mine = self._state.current.take_requests()
        stop, save, evaluation = self._context.all_reduce_max(int(mine.stop), int(mine.save), int(mine.evaluation))
        self._grant(due, self._state.progress.iteration, stop, save, evaluation)

    def restart_clocks(self, due: Due) -> None:
        """Once the work is done, so that an evaluation longer than its interval still leaves time to train."""
        for trigger, is_done in ((self._log, due.log), (self._evaluate, due.evaluate), (self._save, due.save)):
            if is_done:
                trigger.restart_clock()

    def note_saved(self) -> None:
        """For whatever reason."""
        self._backup.restart_clock()

    def _report(self, result: StepResult) -> StepReport:
        now, signal, requests = time.monotonic(), self._stop.signal, self._state.current.take_requests()
        return StepReport(
            loss=result.loss(),
            grad_norm=result.grad_norm(),
            time_to_log=self._log.time_is_up(now),
            time_to_evaluate=self._evaluate.time_is_up(now),
            time_to_save=self._save.time_is_up(now),
            time_to_back_up=self._backup.time_is_up(now),
            folder_moved=self._folder.has_moved,
            new_buffers=self._buffers.has_unexpected,
            waited_for_used_map=self._used.has_waited,
            stop_requested=requests.stop,
            save_requested=requests.save,
            evaluation_requested=requests.evaluation,
            sigint=signal is SIGINT,
            sigterm=signal is SIGTERM,
            sigusr1=signal is SIGUSR1,
            sighup=signal is SIGHUP,
        )

    def _read_reports(self, due: Due, drain: bool) -> None:
        for result, sums in self._reports.results(drain):
            loss, grad_norm, *flags = sums
            self._guard.check_step(result, loss, grad_norm)
            if result.backwards:
                self.recent_loss = loss
            if any(flags):
                self._take_flags(due, result.iteration, StepReport(*sums))

    def _take_flags(self, due: Due, iteration: int, report: StepReport) -> None:
        due.log |= report.time_to_log > 0
        due.evaluate |= report.time_to_evaluate > 0
        due.save |= report.time_to_save > 0
        due.backup |= report.time_to_back_up > 0
        due.folder_moved |= report.folder_moved > 0
        due.new_buffers |= report.new_buffers > 0
        due.signal = due.signal or _signal_in(report)
        self._used.asks_hosts |= report.waited_for_used_map > 0
        self._grant(due, iteration, report.stop_requested, report.save_requested, report.evaluation_requested)

    def _grant(self, due: Due, asked_at: int, stop: float, save: float, evaluation: float) -> None:
        due.last_step |= stop > 0
        due.stop_requested |= stop > 0
        due.save |= save > 0
        if evaluation > 0 and self._state.evaluates:
            # An evaluation can steer the run, so even one process waits for as long as several may need.
            self._state.evaluations.request(asked_at + LAG)


def _signal_in(report: StepReport) -> Signals | None:
    if report.sigint:
        return SIGINT
    if report.sigterm:
        return SIGTERM
    if report.sigusr1:
        return SIGUSR1
    return SIGHUP if report.sighup else None
