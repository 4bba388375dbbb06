"""Training from start to end. Every check comes before the first change to the run's folder."""

import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from framework.checks import trainer as trainer_checks
from framework.checks.config import check_config
from framework.checks.skipping import check_past_is_unchanged
from framework.config.identity import changed_deciding_keys
from framework.data.datasets.origins import trained_text
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.auto_micro_batch import fit_micro_batch, memory_advice
from framework.engine.deviation_stop import stop_if_deviated
from framework.engine.evaluator import evaluate_splits
from framework.engine.loop import Loop
from framework.engine.run import Run
from framework.engine.step import Step
from framework.errors import DamagedCheckpoint, UsageError, out_of_memory_advice
from framework.metrics.writer import MetricsWriter
from framework.mirror.mirror import MirrorTarget
from framework.mirror.mirroring import Mirroring
from framework.nested import map_tensors
from framework.optim.fusing import unfuse
from framework.parallel.parallelism import refuse_if_sharded_by_hand
from framework.run_folder.curves import PAUSED, checkpoint_name, evaluated, is_evaluation, read_rows
from framework.run_folder.json_files import Row
from framework.session.folder import FolderSession
from framework.session.starting_point import StartingPoint
from framework.state.rollback import user_state_kept
from framework.tracking.banner import log_model
from framework.tracking.relay import build_trackers

logger = logging.getLogger(__name__)


def train(run: Run, drive: Callable[[Loop], None] = Loop.train) -> None:
    """`drive` is for a replay, which takes the steps its own way."""
    with run.working():
        _train(run, drive)


def _train(run: Run, drive: Callable[[Loop], None]) -> None:
    mirror = MirrorTarget(url) if (url := run.settings.checkpoint.mirror) else None
    with FolderSession.hold(run.settings.out_dir, run.context, mirror=mirror) as session, ExitStack() as uploads:
        if not session.launched:  # the launcher does this before it calls `train`
            session.restore("train" if run.checkpointer.origin else run.settings.trainer_mode, run.provenance.config)
            start = StartingPoint(session, run.settings.trainer_mode)
            if run.checkpointer.origin is None:
                start.load_into(run.trainer)
            if drive is Loop.train:
                check_config(run)
        if mirror is not None and session.mirroring is None:
            raise UsageError(
                "checkpoint.mirror was set too late, for the run may have to come from there. Put it into the config "
                "file, or give it with --set."
            )
        trackers = build_trackers(run.settings.track if run.context.is_main else [])
        run.provenance.note_overrides(session.overrides)
        step = _prepare(run, session)
        watchdog, stop = Watchdog(run.settings.distributed.timeout), StopRequest()
        with session.watched_by(watchdog, stop):
            _sanity_check(run, watchdog)
            stop_if_deviated(run, session)
            with stop:
                _open_folder(run, session)
                metrics = MetricsWriter(run, session.folder, trackers)
                if session.mirroring is not None:
                    uploads.enter_context(_uploading(run, session.mirroring))
                # A failure is reported from the inside, while signals are still held off.
                loop = Loop(run, step, session, metrics, stop, watchdog)
                with closing(loop), session.reporting(), out_of_memory_advice(memory_advice(run)):
                    drive(loop)
        if run.is_finished and drive is Loop.train:
            run.weights.schedule_free.eval()
            run.seeder.seed_for("checkpoint", run.progress.iteration)  # as the last save left them
            run.current.take_logged()
            run.callbacks.after_training()
            metrics.add_logged()


def _uploading(run: Run, mirroring: Mirroring) -> AbstractContextManager[None]:
    start = run.saved if run.checkpointer.origin else None
    return mirroring.uploading(start, run.progress.samples, run.settings.checkpoint.keep)


def _prepare(run: Run, session: FolderSession) -> Step:
    progress = run.progress
    run.weights.announce()
    progress.refuse_if_past_end()
    if run.checkpointer.origin is not None:
        logger.info("Resuming from %s, at iteration %d.", session.as_given(run.checkpointer.origin), progress.iteration)
    saved_config = run.provenance.saved_config
    is_edited = _compare_with_checkpoint(run, saved_config)
    _ = run.weights.built, run.optimizers.schedules  # both are made on first use, which must come before user code
    run.weights.schedule_free.train(run.optimizers.by_name.values())
    if progress.iteration == progress.total_iterations:
        run.evaluations.forget_pause_at(progress.iteration)
    run.arithmetic.settle(run.parallelism.sharding is not None, run.note_unavoidable)
    for optimizer in run.optimizers.by_name.values() if run.arithmetic.is_shard_invariant else ():
        unfuse(optimizer)
    with run.flags.restored(), run.attributes.restored(is_edited):
        run.seeder.seed_for("before_training", 0)  # as at the first launch, so that a fixed mask stays fixed
        run.callbacks.before_training()
    if run.parallelism.sharding is None:
        refuse_if_sharded_by_hand(run.trainer.model)  # since it was built
    trainer_checks.check_methods(run)
    trainer_checks.check_class_numbers(run)
    trainer_checks.check_optimizers(run)
    trainer_checks.check_ddp_arguments(run.settings.distributed)
    trainer_checks.check_loss_separates(run)
    if run.plan.is_auto:
        fit_micro_batch(run)
    if news := run.plan.keep_cuts(trainer_checks.why_one_micro_batch_each(run)):
        logger.info("%s", news)
    run.data.seek(run.note_unavoidable)
    if saved_config:
        check_past_is_unchanged(run, saved_config)
    trainer_checks.check_micro_batches(run)
    return Step(run)


def _compare_with_checkpoint(run: Run, saved_config: dict[str, Any]) -> bool:
    """Says what has changed since. Returns whether the config or the code has."""
    provenance, config = run.provenance, run.provenance.config
    is_elsewhere, files = run.context.on_main(lambda: (provenance.is_elsewhere, provenance.edited_files()))
    provenance.announce_changes(run.is_finished)
    keys = changed_deciding_keys(saved_config, config) if saved_config else []
    if saved_config or run.settings.checkpoint.enabled:
        run.data_check.compare(keys, is_elsewhere, run.progress.iteration)
    cut_short = (
        {"eval.batch_size", "train.batch_size", "train.micro_batch_size"} if run.settings.eval.max_batches else set()
    )
    if run.settings.eval.batch_size:
        cut_short &= {"eval.batch_size"}
    if {"eval.max_batches", *cut_short}.intersection(keys):
        run.data_check.changed_splits = set(run.trainer.eval_data)
    return bool(keys or files)


def _sanity_check(run: Run, watchdog: Watchdog) -> None:
    """Try what would otherwise first happen far into the run: evaluating, and saving."""
    schedules, produced = run.optimizers.schedules, dict[str, float]()
    run.data.loader.check_readable(run.note_unavoidable)
    if run.settings.checkpoint.enabled:
        map_tensors({"model": run.trainer.model.state_dict(), **schedules.state_dict()}, lambda t, _: t, "checkpoint")
        run.callbacks.check_states()
    with user_state_kept(run), tempfile.TemporaryDirectory() as scratch:  # which also tries load_state_dict
        if run.evaluates:
            produced = evaluate_splits(
                run,
                lambda: Path(scratch),
                lambda split: watchdog.beat(f"evaluating {split}", run.progress.iteration),
                first_only=True,
            )
    starts_again = run.best.settle(
        produced, schedules.follow_metric, run.data_check.changed_splits, run.progress.iteration
    )
    if starts_again and run.is_finished:  # no later evaluation will come
        run.evaluations.evaluated_at = 0


def _open_folder(run: Run, session: FolderSession) -> None:
    origin, progress = run.checkpointer.origin, run.progress
    run.context.barrier()  # waits until every rank has passed every check
    forks = origin is not None and not session.store.holds(origin)
    if session.mirroring is not None and origin is not None and not forks:
        for name in run.best.protected:  # those of an earlier checkpoint, if the newest was damaged
            with suppress(DamagedCheckpoint):
                session.mirroring.fetch(name)
    with session.room_made(origin, progress.samples, _least_checkpoint_size(run)) as attempt:
        if origin is not None and forks and run.context.is_main:
            best = run.best.evaluation
            session.store.copy_in(origin, progress.checkpoint_name, best["checkpoint"] if best else None)
        session.begin_training(run.provenance.config, progress.iteration, lambda: run.provenance.code, run.plan.cut_for)
    if origin is not None and (forks or attempt is not None):
        _replace_pruned_best(run, session)
    log_model(run.trainer.model)
    if run.context.is_main and (text := trained_text(run.trainer.train_data, 0)):
        logger.info("The first sample: %s", text)
    run.parallelism.announce()
    layout, length = run.plan.layout_at(progress.samples), run.plan.epoch_length
    logger.info(
        "Training for %d iterations. The next has %d samples, in %d micro-batch(es). An epoch has %s samples.",
        *(progress.total_iterations, layout.batch_size, len(layout.micro_batches), length or "an unknown number of"),
    )


def _least_checkpoint_size(run: Run) -> int:
    """In bytes. Only a fresh start asks for it: a resume may have nothing left to save."""
    if run.checkpointer.origin is not None or not run.settings.checkpoint.enabled:
        return 0
    saves_frozen = run.settings.saves_frozen
    return sum(p.nbytes for p in run.trainer.model.parameters() if p.requires_grad or saves_frozen)


def _replace_pruned_best(run: Run, session: FolderSession) -> None:
    """A run that goes back may have pruned the best of that time since."""
    best, store = run.best.evaluation, session.store

    def kept_evaluations() -> list[Row] | None:
        if best is None or store.exists(best["checkpoint"]):
            return None
        rows = (row for row in read_rows(session.folder.metrics) if is_evaluation(row) and not row.get(PAUSED))
        rows = (row for row in rows if run.best.since < row["iter"] <= run.evaluations.evaluated_at)
        return [row for row in rows if store.exists(checkpoint_name(row))]

    if (rows := run.context.on_main(kept_evaluations)) is None or best is None:
        return
    run.best.choose_again(
        (
            {name: math.nan if value is None else value for name, value in evaluated(row).items()},
            {"iter": row["iter"], "samples": row["samples"], "checkpoint": checkpoint_name(row)},
        )
        for row in rows
    )
    if run.context.is_main:
        successor = run.best.evaluation
        logger.warning(
            "The best checkpoint up to here, that of iteration %d, is no longer on disk. The best is now %s.",
            *(best["iter"], f"that of iteration {successor['iter']}" if successor else "chosen among those to come"),
        )
