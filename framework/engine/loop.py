"""The training loop."""

import logging
import signal
import time
from contextlib import closing, nullcontext, suppress
from typing import NoReturn

from framework.checkpoint.writing import CheckpointWriter
from framework.distributed.collectives import barrier, on_rank_zero
from framework.distributed.context import world
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.agenda import Agenda, Due
from framework.engine.checks import check_ranks_agree, check_resumable, check_stray_parameters
from framework.engine.evaluation import EvaluationCutShort, evaluate_splits
from framework.engine.finite import FiniteGuard
from framework.engine.outcome import Outcome
from framework.engine.records import Records
from framework.engine.self_check import SelfCheck
from framework.engine.state import RunState
from framework.engine.step import Step
from framework.errors import FolderLost, Interrupted, RunFailure
from framework.run_folder.checkpoints import FILE_NAME
from framework.tracking.profiling import Profiler

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, state: RunState, step: Step, records: Records, stop: StopRequest, watchdog: Watchdog, in_script: bool
    ) -> None:
        self.state, self.step, self.records, self.stop, self.watchdog = state, step, records, stop, watchdog
        self.folder = folder = records.folder
        self.guard = FiniteGuard(state)
        self.agenda = Agenda(state, stop, self.guard, step, folder)
        self.writer = CheckpointWriter(folder, state.settings.checkpoint.keep, self.guard.check_saved)
        self.profiler = Profiler(state.settings.train.profile, folder)
        self.self_check = SelfCheck(state, folder)
        self.steps = state.feed.steps(range(state.num_iterations, state.total_iterations), state.num_samples)
        self._in_script, self._first_iteration = in_script, state.num_iterations + 1
        self._has_saved, self._warnings = False, set[str]()

    def run(self) -> None:
        state = self.state
        self.stop_if_deviated()
        if state.books.evaluation_due:
            self.self_check.before_put_off_evaluation(self.step)
        at_end = state.num_iterations == state.total_iterations or state.at_pause
        if state.books.evaluation_due or (
            at_end and self.evaluates and state.books.evaluated_at < state.num_iterations
        ):
            self.evaluate_and_save(Due(evaluate=state.books.evaluation_due, save=True, last_step=at_end))

        while not (at_end or state.selection.out_of_patience):
            outcome = self.take_step()
            due = self.agenda.after(outcome)
            at_end = due.last_step
            self.records.display.step(state.num_iterations, state.num_samples, self.agenda.recent_loss)
            if due.log or due.last_step:
                self.records.step(outcome)
            if due.evaluate or due.save or due.last_step or due.stop or due.moved:
                with self.records.display.paused():
                    self.evaluate_and_save(due)
            if any(due):
                self.agenda.restart_clocks(due)
                self.records.release()
            if self.writer.wait(timeout=0):  # raises if a save in the background has failed
                self.records.summarize("running")

        self.finish_saving()
        self.self_check.close()
        self.records.finish()
        self.look_ahead()
        barrier()  # waits for rank 0's files, which after_training and the caller may read

    def take_step(self) -> Outcome:
        state = self.state
        self.profiler.before_step(state.num_iterations + 1)
        self.beat("loading data")
        with self.records.data_wait:
            micro_batches = next(self.steps)
        self.beat("in forward, backward or the update")
        self.self_check.before_step(micro_batches)
        outcome = self.step(micro_batches)
        self.self_check.after_step(outcome)
        self.stop_if_deviated()
        state.finish_step()
        state.task.after_step()
        if outcome.iteration == self._first_iteration and world().rank == 0:
            check_stray_parameters(state)
        return outcome

    def evaluate_and_save(self, due: Due) -> None:
        state, stop, improved = self.state, due.stop, False
        self.self_check.catch_up()
        self.stop_if_deviated()
        moved = due.moved and not due.last_step
        state.books.evaluation_due = due.evaluate and self.evaluates  # so it stays in the checkpoint, if we must stop
        if (due.evaluate or due.last_step) and self.evaluates and not (stop or moved):
            try:
                improved = self.evaluate(on_schedule=due.evaluate)
            except EvaluationCutShort as cut:
                stop = cut.signal
        if due.save or due.last_step or stop or moved or improved or state.selection.out_of_patience:
            self.save()
        if stop or moved:
            self.leave(stop)

    def evaluate(self, on_schedule: bool) -> bool:
        """Returns whether it is a new best.

        Only scheduled evaluations steer the run, so that it can be extended. That of a pause is logged, and no more.
        """
        state, started, name = self.state, time.perf_counter(), self.state.checkpoint_name
        paused = not on_schedule and not state.is_finished
        self.guard.check_state()
        on_rank_zero(lambda: self.folder.set_predictions_aside(self.folder.train_predictions, name))
        with state.own_state_kept() if paused else nullcontext():
            metrics = evaluate_splits(state, lambda: self.folder.train_predictions / name, self.pulse)
        state.books.evaluation_due, state.books.evaluated_at = False, state.num_iterations
        state.books.paused_at = state.num_iterations if paused else None
        point = {"iter": state.num_iterations, "samples": state.num_samples, "checkpoint": name}
        improved = not paused and state.selection.update(metrics, point, counts_for_patience=on_schedule)
        if on_schedule:
            state.schedules.observe(state.selection.score(metrics))
        self.records.evaluation(metrics, started, improved, paused)
        if not paused:
            state.seed_for("after_evaluation", state.num_iterations)
            state.notes = {}
            state.task.after_evaluation(metrics)
            self.records.add_notes()
        return improved

    def save(self) -> None:
        state = self.state
        if not self._has_saved:
            self._has_saved = True
            check_ranks_agree(state)
            self.stop_if_deviated()
        if not state.settings.checkpoint.enabled:
            self.guard.check_state()
            return
        self.beat("saving")
        content = state.collect()
        if world().rank == 0:
            for warning in set(check_resumable(state)) - self._warnings:
                self._warnings.add(warning)
                logger.warning("%s", warning)
            self.writer.wait()
            self.self_check.catch_up()  # now that the last checkpoint's folder is there, and before it is pruned
            self.writer.start(content, state.checkpoint_name, state.selection.protected)
            self.self_check.after_save()
        state.weights_file = state.origin = self.folder.path / state.checkpoint_name / FILE_NAME
        logger.debug("Saving %s", state.origin)

    def finish_saving(self) -> None:
        self.beat("finishing the last save")
        self.profiler.close()
        self.writer.wait()

    def leave(self, number: signal.Signals | None) -> NoReturn:
        """After a signal, or with none because the folder has been renamed."""
        state = self.state
        self.finish_saving()
        self.self_check.close()
        self.records.end("stopped")
        saved = "Go on with --trainer_mode train_resume." if state.origin else "Saving is turned off."
        if number is not None:
            logger.info("Stopped by %s at iteration %d. %s", number.name, state.num_iterations, saved)
        self.look_ahead()
        barrier()  # waits until the checkpoint is safe: once one rank exits, the rest are killed
        if number is not None:
            raise Interrupted(number)
        raise FolderLost(
            f"The run's folder has moved from {self.folder.given_path} to {self.folder.path}. The trainer's own code "
            f"would still write to the old place, so the run has stopped in the new one, at iteration "
            f"{state.num_iterations}. {saved.replace('train_resume', f'train_resume --out_dir {self.folder.path}')}"
        )

    def look_ahead(self) -> None:
        if self.state.origin is not None and self._has_saved and not self.state.is_finished:
            barrier()  # waits until the checkpoint is safe, whatever the trainer's code does next
            self.beat("computing the next loss, for the resume check")
            self.self_check.look_ahead(self.step, self.steps, keeps_weights=self._in_script)

    def stop_if_deviated(self) -> None:
        if self.state.deviations.has_new and self.state.settings.train.on_deviation == "stop" and world().rank == 0:
            self.records.summarize("running")
            self.state.deviations.raise_if_new()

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
            self.self_check.close()
