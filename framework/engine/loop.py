"""The training loop."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from framework.checkpoint.sharded_writing import ShardedWriter
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writing import CheckpointWriter
from framework.checks.journal import Journaling
from framework.checks.nonfinite import NonFiniteGuard
from framework.checks.ranks import check_micro_batches_are_apart, check_rank_state
from framework.checks.trainer import NoUpdateCheck, check_first_step, check_ranks_agree, check_resumable
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.deviation_stop import stop_if_deviated
from framework.engine.evaluator import evaluate_splits
from framework.engine.inference import EvaluationInterrupted
from framework.engine.run import Run
from framework.engine.step import Step
from framework.engine.triggers import Due, Triggers
from framework.errors import FolderLost, Interrupted, RunFailure
from framework.metrics.step_result import StepResult
from framework.metrics.writer import MetricsWriter
from framework.parallel.compiling import warn_if_nothing_ran_compiled
from framework.session.folder import FolderSession
from framework.state.rollback import UserStateSnapshot, user_state_kept
from framework.tracking.profiling import Profiler

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        run: Run,
        step: Step,
        session: FolderSession,
        metrics: MetricsWriter,
        stop: StopRequest,
        watchdog: Watchdog,
    ) -> None:
        self.run, self.step, self.metrics, self.stop, self.watchdog = run, step, metrics, stop, watchdog
        self.progress, self.folder = run.progress, metrics.folder
        self.guard = NonFiniteGuard(run)
        self.triggers = Triggers(run, step, stop, self.guard, self.folder)
        self.store = CheckpointStore(self.folder)
        keep, self._is_sharded = run.settings.checkpoint.keep, run.parallelism.sharding is not None
        self.writer = (
            ShardedWriter(self.store, keep, self.guard.check_saved, run.context, session.owners.has_this_rank)
            if self._is_sharded
            else CheckpointWriter(self.store, keep, self.guard.check_saved)
        )
        self.mirroring = session.mirroring
        if self.mirroring is not None:
            self.writer.on_saved = self.mirroring.note_saved
        self.profiler = Profiler(run.settings.train.profile, self.folder, run.context.rank)
        self.journal = Journaling(run, self.folder)
        iterations = range(self.progress.iteration, self.progress.total_iterations)
        self.batches = run.data.steps(iterations, self.progress.samples, run.attributes.holders)
        self._first_iteration = self.progress.iteration + 1
        self._session, self._updates, self._has_saved = session, NoUpdateCheck(run), False

    def train(self) -> None:
        due = self.make_pending_evaluation()
        while not (due.last_step or self.run.best.out_of_patience):
            due = self.do_what_is_due(self.take_step())
        self.finish_saving()
        self.journal.close()
        self.metrics.finish()
        self.look_ahead()
        self.finish_uploading()
        self.run.context.barrier()  # waits for rank 0's files, which after_training and the caller may read

    def make_pending_evaluation(self) -> Due:
        """Make the evaluation that a stop has put off, or that the run needs because it now ends here."""
        run, history, iteration = self.run, self.run.evaluations, self.progress.iteration
        self.stop_if_deviated()
        due = Due(
            evaluate=history.is_scheduled,
            requested_evaluation=history.is_requested(iteration),
            save=True,
            last_step=iteration == self.progress.total_iterations or run.at_pause,
        )
        if history.is_owed(iteration):
            self.journal.before_put_off_evaluation(self.step)
        if history.is_owed(iteration) or (due.last_step and run.evaluates and history.evaluated_at < iteration):
            self.evaluate_and_save(due)
        return due

    def take_step(self) -> StepResult:
        self.profiler.before_step(self.progress.iteration + 1)
        self.beat("loading data")
        with self.metrics.data_wait:
            micro_batches = next(self.batches)
        self.beat("in forward, backward or the update")
        if self.progress.iteration + 1 == self._first_iteration:
            check_rank_state(self.run, self.step, micro_batches)
            check_micro_batches_are_apart(self.run, self.step, micro_batches)
        self.journal.before_step(micro_batches)
        result = self.step(micro_batches)
        self.journal.after_step(result)
        self.stop_if_deviated()
        if result.iteration == self._first_iteration:
            self.run.attributes.note_hooks()
        self.run.finish_step()
        self.run.callbacks.after_step()
        self.run.attributes.find_new_generators()
        self.metrics.write_images()
        self.step.check_nothing_is_replaced()
        self._updates.after(result)
        if result.iteration == self._first_iteration and self.run.context.is_main:
            check_first_step(self.run)
            if result.updated:
                warn_if_nothing_ran_compiled(self.run.trainer.model)
            if self.run.settings.checkpoint.enabled and not self._is_sharded:
                self.writer.prepare(self.run.saved_tensors())
        return result

    def do_what_is_due(self, result: StepResult) -> Due:
        due = self.triggers.after(result)
        self.metrics.display.step(self.progress.iteration, self.progress.samples, self.triggers.recent_loss)
        if due.log or due.last_step:
            self.metrics.step(result)
        elif self.run.current.is_at_mark:
            self.metrics.values_at_mark()
        if due:
            self.evaluate_and_save(due)
            self.triggers.restart_clocks(due)
            self.metrics.release()
        if self.writer.wait(timeout=0):  # raises if a save in the background has failed
            self.metrics.summarize("running")
        if self.mirroring is not None:
            self.mirroring.check()
        return due

    def evaluate_and_save(self, due: Due) -> None:
        run, improved = self.run, False
        wants_evaluation = due.evaluate or due.requested_evaluation or due.last_step
        must_move = due.folder_moved and not due.last_step
        if not (wants_evaluation or due.save or due.backup or due.signal or must_move):
            return
        with self.metrics.display.paused():
            self.journal.catch_up()
            self.stop_if_deviated()
            run.evaluations.schedule(due.evaluate and run.evaluates)  # so it stays in the checkpoint, if we must stop
            if wants_evaluation and run.evaluates and not (due.signal or must_move):
                try:
                    improved = self.evaluate(due)
                except EvaluationInterrupted as interruption:
                    due.signal = interruption.signal
            is_kept = bool(due.save or due.last_step or due.signal or must_move or improved or run.best.out_of_patience)
            if is_kept or due.backup:
                self.save(is_backup=not is_kept)
            if due.signal or must_move:
                self.leave(due.signal)

    def evaluate(self, due: Due) -> bool:
        """Returns whether it is a new best.

        Only those of eval.every count for patience and plateaus, so that a run can be made longer. That of a pause is
        logged, and no more.
        """
        run, progress, folder, started = self.run, self.progress, self.folder, time.perf_counter()
        name = progress.checkpoint_name
        for_pause = not (due.evaluate or due.requested_evaluation or run.is_finished)
        self.guard.check_state()
        run.context.on_main(lambda: folder.set_predictions_aside(folder.train_predictions, name))
        run.current.take_logged()  # the step's, which are not this evaluation's
        with user_state_kept(run) if for_pause else self.undone_if_interrupted():
            values = evaluate_splits(
                run, lambda: folder.train_predictions / name, self.poll, is_followed_up=not for_pause
            )
        run.evaluations.note_done(progress.iteration, for_pause)
        point = {"iter": progress.iteration, "samples": progress.samples, "checkpoint": name}
        improved = not for_pause and run.best.update(values, point, counts_for_patience=due.evaluate)
        if due.evaluate:
            run.optimizers.schedules.observe(run.best.score(values))
        self.metrics.evaluation(values, started, improved, for_pause)
        if not for_pause:
            run.seeder.seed_for("after_evaluation", progress.iteration)
            run.callbacks.after_evaluation(values)
            run.attributes.find_new_generators()
            self.metrics.add_logged()
            self.triggers.after_evaluation(due)
        return improved

    @contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """The resume makes such an evaluation again, from its start."""
        before = UserStateSnapshot(self.run)
        try:
            yield
        except EvaluationInterrupted:
            before.restore()
            raise

    def save(self, is_backup: bool = False) -> None:
        run, name = self.run, self.progress.checkpoint_name
        if not self._has_saved:
            self._has_saved = True
            check_ranks_agree(run)
        self.stop_if_deviated()
        if not run.settings.checkpoint.enabled:
            self.guard.check_state()
            return
        self.beat("saving")
        if self._is_sharded:
            run.trainer.model.zero_grad()  # to make room for the copy. The next step would drop them anyway.
        run.backups.note_save(name, is_backup)
        content = run.state_dict()
        if run.context.is_main or self._is_sharded:
            self.writer.wait_for_turn(warns=run.context.is_main)
            self.journal.catch_up()  # now that the last checkpoint's folder is there, and before it is pruned
            self.writer.start(content, run.saved)
            self.journal.after_save()
        run.checkpointer.note_saved(self.store.ref(name))
        self.triggers.note_saved()
        logger.debug("Saving %s", run.checkpointer.origin)
        # Only now, so that the steps up to here are not lost. A finished run has no resume to fear.
        for problem in [] if run.is_finished else list(check_resumable(run)):
            self.writer.wait()
            run.context.barrier()  # waits until the checkpoint is safe: once one rank exits, the rest are killed
            run.refuse(problem)

    def finish_saving(self) -> None:
        self.beat("finishing the last save")
        self.profiler.close()
        self.writer.wait()

    def finish_uploading(self) -> None:
        """After a signal there may be little time, so older checkpoints are left for the next launch."""
        if self.mirroring is not None:
            patience = self.run.settings.distributed.timeout
            self.mirroring.wait(
                lambda: self.stop.signal is None, patience, lambda: self.beat("uploading to the mirror")
            )

    def leave(self, number: signal.Signals | None) -> NoReturn:
        """After a signal, or with none because the folder has been renamed."""
        iteration = self.progress.iteration
        self.finish_saving()
        self.journal.close()
        self.metrics.end("stopped")
        flags = "--trainer_mode train_resume" + ("" if number else f" --out_dir {self.folder.path}")
        advice = f"Go on with {flags}." if self.run.checkpointer.origin else "Saving is turned off."
        if number is not None:
            logger.info("Stopped by %s at iteration %d. %s", number.name, iteration, advice)
        self.look_ahead()
        self.finish_uploading()
        self.run.context.barrier()  # waits until the checkpoint is safe: once one rank exits, the rest are killed
        if number is not None:
            raise Interrupted(number)
        raise FolderLost(
            f"The run's folder has moved from {self.folder.given_path} to {self.folder.path}. The trainer's own code "
            f"would still write to the old place, so the run has stopped in the new one, at iteration {iteration}. "
            + advice
        )

    def look_ahead(self) -> None:
        if self.run.checkpointer.origin is not None and self._has_saved and not self.run.is_finished:
            self.run.context.barrier()  # waits until the checkpoint is safe, whatever the trainer's code does next
            self.beat("computing the next loss, for the resume check")
            self.journal.look_ahead(self.step, self.batches)

    def stop_if_deviated(self) -> None:
        if self.run.deviations.unaccepted:
            self.metrics.summarize("running")
            stop_if_deviated(self.run, self._session)

    def beat(self, activity: str) -> None:
        self.watchdog.beat(activity, self.progress.iteration)

    def poll(self, split: str) -> signal.Signals | None:
        self.beat(f"evaluating {split}")
        return self.stop.signal

    def close(self) -> None:
        """However the loop ended. A save under way gets a moment, because it is good whatever came after."""
        with closing(self.batches), closing(self.metrics), closing(self.profiler), suppress(RunFailure):
            self.writer.wait(timeout=3)
            self.journal.close()
