"""The training loop."""

import logging
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from framework.checks.during_training import NoUpdateCheck, StillTheSame, check_first_step
from framework.checks.journal import Journaling
from framework.checks.micro_batches import why_loss_spans_batch
from framework.checks.nonfinite import NonFiniteGuard
from framework.checks.ranks import check_ranks_agree
from framework.checks.stopping import stop_if_deviated
from framework.data.loading import Batch
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.inference import EvaluationInterrupted
from framework.engine.probes import Probes
from framework.engine.run import Run
from framework.engine.saving import Saver
from framework.engine.triggers import Due, Triggers
from framework.engine.updater import Updater
from framework.errors import FolderLost, Interrupted, RunFailure
from framework.metrics.step_result import StepResult
from framework.metrics.writer import MetricsWriter
from framework.parallel.compiling import warn_if_nothing_ran_compiled
from framework.session.folder import FolderSession
from framework.tracking.profiling import Profiler

logger = logging.getLogger(__name__)

_PROBED_STEPS = 3


class Loop:
    """Takes steps, and between them logs, evaluates, saves and stops."""

    def __init__(
        self,
        run: Run,
        updater: Updater,
        session: FolderSession,
        metrics: MetricsWriter,
        stop: StopRequest,
        watchdog: Watchdog,
    ) -> None:
        self.run, self.session, self.metrics, self.stop, self.watchdog = run, session, metrics, stop, watchdog
        state, settings, context = run.state, run.settings, run.context
        self.state, self.progress, self.folder, self.context = state, state.progress, session.folder, context
        self.updater = updater
        self.guard = NonFiniteGuard(state, settings, context)
        self.triggers = Triggers(state, settings, run.parallelism, updater, stop, self.guard, self.folder)
        self.journal = Journaling(state, settings, run.numerics, run.parallelism, run.rollback, self.folder)
        self.saver = Saver(state, settings, run.parallelism, session, self.guard, self.journal)
        self.profiler = Profiler(settings.train.profile, self.folder, context.rank)
        iterations = range(self.progress.iteration, self.progress.total_iterations)
        self.batches = state.data.steps(iterations, self.progress.samples, state.attributes.holders)
        self._still_the_same = StillTheSame(run.trainer, state.weights, state.optimizers)
        self._updates = NoUpdateCheck(state, context.is_main)
        self._steps, self._has_saved = 0, False  # in this launch and stage
        self.next_stage_follows = False

    def train(self) -> None:
        due = self.make_pending_evaluation()
        while not (due.last_step or self.state.best.out_of_patience):
            due = self.do_what_is_due(self.run_iteration())
        if self.state.stage_has_ended and not (self.state.stage.is_last or self.state.at_pause or due.stop_requested):
            self.end_stage()
        else:
            self.finish()

    def run_iteration(self) -> StepResult:
        self.profiler.before_step(self.progress.iteration + 1)
        self.beat("loading data")
        with self.metrics.data_wait:
            batches = next(self.batches)
        self.beat("in forward, backward or the update")
        if self._steps < _PROBED_STEPS:
            self.probe(batches)
        self.journal.before_step(batches)
        result = self.run.stepper.take(batches, self.updater)
        self.journal.after_step(result)
        self.stop_if_deviated()
        self._steps += 1
        if self._steps == 1:
            self.state.attributes.note_hooks()
        self.state.advance(batches)
        self.run.callbacks.call("after_step")
        self.state.attributes.find_new_generators()
        self.session.note_imports()
        self.metrics.write_images()
        self._still_the_same.check()
        self._updates.after(result)
        if self._steps == 1:
            self.after_first_step(result)
        return result

    def probe(self, batches: Sequence[Batch]) -> None:
        """Before the first steps of a launch."""
        run, is_bitwise, is_shared = self.run, self.run.settings.train.bitwise, self.context.dp_size > 1
        probes = Probes(run.stepper, self.state, run.rollback, self.context, run.numerics.rounding_tolerance)
        if self._steps == 0:
            probes.check_loaded_rank_state(batches)
            if is_bitwise:
                probes.check_micro_batches_are_apart(batches)
            if run.stepper.has_own_step and (is_bitwise or is_shared) and not why_loss_spans_batch(run.trainer):
                probes.check_step_ignores_dealing(batches)
        elif self._steps == _PROBED_STEPS - 1 and run.stepper.has_own_step and is_shared:
            probes.check_running_numbers(batches)

    def after_first_step(self, result: StepResult) -> None:
        if self.context.is_main:
            check_first_step(self.state, self.run.trainer, saves=self.state.will_be_loaded)
            if result.updated:
                warn_if_nothing_ran_compiled(self.run.trainer.model)
            self.saver.prepare()

    def do_what_is_due(self, result: StepResult) -> Due:
        due = self.triggers.after(result)
        self.metrics.display.step(self.progress.iteration, self.progress.samples, self.triggers.recent_loss)
        if due.log or due.last_step or result.wants_row:
            self.metrics.step(result)
        elif self.state.current.has_row:
            self.metrics.values_that_are_due()
        if due:
            self.evaluate_and_save(due)
            self.triggers.restart_clocks(due)
            self.metrics.release()
        if self.saver.writer.wait(timeout=0):  # raises if a save in the background has failed
            self.metrics.summary.write()
        if self.session.mirroring is not None:
            self.session.mirroring.check()
        return due

    # Evaluating and saving.

    def make_pending_evaluation(self) -> Due:
        """Make the evaluation that a stop has put off, or that the run needs because it now ends here."""
        state, history, iteration = self.state, self.state.evaluations, self.progress.iteration
        self.stop_if_deviated()
        due = Due(
            evaluate=history.is_scheduled,
            requested_evaluation=history.is_requested(iteration),
            save=True,
            last_step=iteration == self.progress.total_iterations or state.at_pause,
        )
        if history.is_owed(iteration):
            self.journal.before_put_off_evaluation(self.run.stepper.first_loss)
        if history.is_owed(iteration) or (due.last_step and state.evaluates and history.evaluated_at < iteration):
            self.evaluate_and_save(due)
        return due

    def evaluate_and_save(self, due: Due) -> None:
        state, improved = self.state, False
        wants_evaluation = due.evaluate or due.requested_evaluation or due.last_step
        must_move = due.folder_moved and not due.last_step
        if not (wants_evaluation or due.save or due.backup or due.signal or must_move):
            return
        with self.metrics.display.paused():
            self.journal.catch_up()
            self.stop_if_deviated()
            state.evaluations.is_scheduled = due.evaluate and state.evaluates  # for the checkpoint, if we must stop
            if wants_evaluation and state.evaluates and not (due.signal or must_move):
                try:
                    improved = self.evaluate(due)
                except EvaluationInterrupted as interruption:
                    due.signal = interruption.signal
            is_end = due.last_step or due.signal or must_move or state.best.out_of_patience
            is_kept = bool(due.save or improved or is_end)
            if is_kept or due.backup:
                self.save(is_backup=not is_kept)
            if due.signal or must_move:
                self.leave(due.signal)

    def evaluate(self, due: Due) -> bool:
        """Returns whether it is a new best.

        Only those of eval.every count for patience and plateaus, so that a run can be made longer. That of a pause is
        logged, and no more.
        """
        run, state, progress, folder, started = self.run, self.state, self.progress, self.folder, time.perf_counter()
        name = progress.checkpoint_name
        for_pause = not (due.evaluate or due.requested_evaluation or state.stage_has_ended)
        self.guard.check_state()
        self.context.on_main(lambda: folder.set_predictions_aside(folder.train_predictions, name))
        state.current.take_logged()  # the step's, which are not this evaluation's
        with run.rollback.user_state_kept() if for_pause else self.undone_if_interrupted():
            values = run.evaluator.evaluate(lambda: folder.train_predictions / name, self.poll, not for_pause)
        state.evaluations.note_done(progress.iteration, for_pause)
        point = {"iter": progress.iteration, "samples": progress.samples, "checkpoint": name}
        improved = not for_pause and state.best.update(values, point, counts_for_patience=due.evaluate)
        if due.evaluate:
            state.optimizers.schedules.observe(state.best.score(values))
        self.metrics.evaluation(values, started, improved, for_pause)
        if not for_pause:
            run.seeder.seed_for("after_evaluation", progress.iteration)
            run.callbacks.call("after_evaluation", values)
            state.attributes.find_new_generators()
            self.metrics.add_logged()
            self.triggers.after_evaluation(due)
        return improved

    @contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """The resume makes such an evaluation again, from its start."""
        restore = self.run.rollback.snapshot_user_state()
        try:
            yield
        except EvaluationInterrupted:
            restore()
            raise

    def save(self, is_backup: bool = False) -> None:
        if not self._has_saved:
            self._has_saved = True
            check_ranks_agree(self.state.weights, self.state.deviations, self.context)
        self.stop_if_deviated()
        if self.run.settings.checkpoint.enabled or (self.state.stage_has_ended and self.state.will_be_loaded):
            self.beat("saving")
            self.saver.save(is_backup)
            self.triggers.note_saved()
        else:
            self.guard.check_state()

    # Ending.

    def end_stage(self) -> None:
        """Its last step has been evaluated and saved."""
        self.state.origin = self.session.store.ref(self.progress.checkpoint_name)  # also if a fork has copied it here
        self.finish_saving()
        [number] = self.context.all_reduce_max(self.stop.signal or 0)  # also waits until the checkpoint is safe
        if number:
            self.leave(signal.Signals(number))
        self.metrics.end_stage()
        self.hand_over()
        self.next_stage_follows = True

    def finish(self) -> None:
        """At the end of the run, or at a pause."""
        state, summary = self.state, self.metrics.summary
        self.finish_saving()
        if not (state.is_finished or state.at_pause):
            summary.note_stop_was_requested()
        self.metrics.end("finished" if state.is_finished else "stopped")
        if state.is_finished:
            summary.announce_finish(saves=self.run.settings.checkpoint.enabled)
        else:
            logger.info(
                "Paused at iteration %d. %s", self.progress.iteration, self.session.advice_to_go_on(paused=True)
            )
        self.hand_over()

    def leave(self, number: signal.Signals | None) -> NoReturn:
        """After a signal, or with none because the folder has been renamed."""
        iteration = self.progress.iteration
        self.finish_saving()
        self.metrics.end("stopped")
        flags = "" if number else f" --out_dir {shlex.quote(str(self.folder.path))}"
        advice = self.session.advice_to_go_on(flags) if self.state.origin else "Saving is turned off."
        if number is not None:
            logger.info("Stopped by %s at iteration %d. %s", number.name, iteration, advice)
        self.hand_over()
        if number is not None:
            raise Interrupted(number)
        raise FolderLost(
            f"The run's folder has moved from {self.folder.given_path} to {self.folder.path}. The trainer's own code "
            f"would still write to the old place, so the run has stopped in the new one, at iteration {iteration}. "
            + advice
        )

    def finish_saving(self) -> None:
        self.beat("finishing the last save")
        self.profiler.close()
        self.saver.writer.wait()
        self.journal.close()

    def hand_over(self) -> None:
        """Leave the next launch a loss to check itself against, and the mirror up to date."""
        if self.state.origin is not None and self._has_saved and not self.state.stage_has_ended:
            self.context.barrier()  # waits until the checkpoint is safe, whatever the trainer's code does next
            self.beat("computing the next loss, for the resume check")
            self.journal.look_ahead(self.run.stepper.first_loss, self.batches)
        if self.session.mirroring is not None:  # after a signal there is little time, so older checkpoints are left
            self.session.mirroring.wait(
                lambda: self.stop.signal is None,
                self.run.settings.distributed.timeout,
                lambda: self.beat("uploading to the mirror"),
            )
        self.context.barrier()  # waits for rank 0's files: the caller may read them, or exit and so end the other ranks

    def stop_if_deviated(self) -> None:
        if self.state.deviations.unaccepted:
            self.metrics.summary.write()
            stop_if_deviated(self.state.deviations, self.run.settings.train, self.session)

    def beat(self, activity: str) -> None:
        self.watchdog.beat(activity, self.progress.iteration)

    def poll(self, split: str) -> signal.Signals | None:
        self.beat(f"evaluating {split}")
        return self.stop.signal

    def close(self) -> None:
        """However the loop ended. A save under way gets a moment, because it is good whatever came after."""
        with closing(self.batches), closing(self.metrics), closing(self.profiler), suppress(RunFailure):
            self.saver.writer.wait(timeout=3)
            self.journal.close()
