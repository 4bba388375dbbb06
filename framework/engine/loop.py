"""The training loop."""

import logging
import signal
import time
from contextlib import closing, suppress
from typing import NoReturn

from framework.checkpoint.writing import CheckpointWriter
from framework.distributed.collectives import barrier
from framework.distributed.context import world
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.agenda import Agenda, Due
from framework.engine.evaluation import EvaluationCutShort, evaluate_splits
from framework.engine.finite import FiniteGuard
from framework.engine.records import Records
from framework.engine.state import RunState
from framework.engine.step import Step
from framework.errors import Interrupted, RunFailure
from framework.run_folder.checkpoints import FILE_NAME
from framework.tracking.profiling import Profiler

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, state: RunState, step: Step, records: Records, stop: StopRequest, watchdog: Watchdog) -> None:
        self.state, self.step, self.records, self.stop, self.watchdog = state, step, records, stop, watchdog
        self.folder = folder = records.folder
        self.guard = FiniteGuard(state)
        self.agenda = Agenda(state, stop, self.guard, step.ballot)
        self.writer = CheckpointWriter(folder, state.settings.checkpoint.keep, self.guard.check_saved)
        self.profiler = Profiler(state.settings.train.profile, folder.profile)
        self.steps = state.feed.steps(range(state.num_iterations, state.total_iterations), state.num_samples)

    def run(self) -> None:
        state = self.state
        at_end = state.num_iterations == state.total_iterations or state.at_pause
        if state.books.evaluation_due or (
            at_end and self.evaluates and state.books.evaluated_at < state.num_iterations
        ):
            self.evaluate_and_save(Due(evaluate=state.books.evaluation_due, save=True, last_step=at_end))

        while not (at_end or state.selection.out_of_patience):
            self.profiler.before_step(state.num_iterations + 1)
            self.beat("loading data")
            with self.records.data_wait:
                micro_batches = next(self.steps)
            self.beat("in forward, backward or the update")
            outcome = self.step(micro_batches)
            state.finish_step()
            state.task.after_step()

            due = self.agenda.after(outcome)
            at_end = due.last_step
            self.records.display.step(state.num_iterations, state.num_samples, self.agenda.recent_loss)
            if due.log or due.last_step:
                self.records.step(outcome)
            if due.evaluate or due.save or due.last_step or due.stop:
                with self.records.display.paused():
                    self.evaluate_and_save(due)
            if any(due):
                self.agenda.restart_clocks(due)
                self.records.release()
            if self.writer.wait(timeout=0):  # raises if a save in the background has failed
                self.records.summarize("running")

        self.beat("finishing the last save")
        self.profiler.close()
        self.writer.wait()
        self.records.finish()
        barrier()  # waits for rank 0's files, which after_training and the caller may read

    def evaluate_and_save(self, due: Due) -> None:
        state, stop, improved = self.state, due.stop, False
        state.books.evaluation_due = due.evaluate and self.evaluates  # so it stays in the checkpoint, if we must stop
        if (due.evaluate or due.last_step) and self.evaluates and not stop:
            try:
                improved = self.evaluate(on_schedule=due.evaluate)
            except EvaluationCutShort as cut:
                stop = cut.signal
        if due.save or due.last_step or stop or improved or state.selection.out_of_patience:
            self.save()
        if stop:
            self.leave(stop)

    def evaluate(self, on_schedule: bool) -> bool:
        """Returns whether it is a new best. Only scheduled evaluations steer the run, so that it can be extended."""
        state, started = self.state, time.perf_counter()
        self.guard.check_state()
        metrics = evaluate_splits(state, self.folder.train_predictions / state.checkpoint_name, self.pulse)
        state.books.evaluation_due, state.books.evaluated_at = False, state.num_iterations
        point = {"iter": state.num_iterations, "samples": state.num_samples, "checkpoint": state.checkpoint_name}
        improved = state.selection.update(metrics, point, counts_for_patience=on_schedule)
        if on_schedule:
            state.schedules.observe(state.selection.score(metrics))
        self.records.evaluation(metrics, started, improved)
        state.seed_for("after_evaluation", state.num_iterations)
        state.task.after_evaluation(metrics)
        return improved

    def save(self) -> None:
        state = self.state
        if state.settings.checkpoint.enabled:
            self.beat("saving")
            content, file = state.collect(), self.folder.path / state.checkpoint_name / FILE_NAME
            if world().rank == 0:
                self.writer.start(content, file, state.selection.protected)
                logger.debug("Saving %s", file)
            state.weights_file = state.origin = file
        else:
            self.guard.check_state()

    def leave(self, number: signal.Signals) -> NoReturn:
        self.profiler.close()
        self.writer.wait()
        self.records.end("stopped")
        saved = "Go on with --trainer_mode train_resume." if self.state.origin else "Saving is turned off."
        logger.info("Stopped by %s at iteration %d. %s", number.name, self.state.num_iterations, saved)
        barrier()  # waits until the checkpoint is safe: once one rank exits, the rest are killed
        raise Interrupted(number)

    @property
    def evaluates(self) -> bool:
        return self.state.settings.eval.enabled and bool(self.state.task.eval_data)

    def beat(self, phase: str) -> None:
        self.watchdog.beat(phase, self.state.num_iterations)

    def pulse(self, split: str) -> signal.Signals | None:
        self.beat(f"evaluating {split}")
        return self.stop.signal

    def close(self) -> None:
        """However the loop ended. A save under way gets a moment, because it is good whatever came after."""
        with closing(self.steps), closing(self.records), closing(self.profiler), suppress(RunFailure):
            self.writer.wait(timeout=3)
