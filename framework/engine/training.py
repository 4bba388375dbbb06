"""Training from start to end. Every check comes before the first change to the run's folder."""

import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from framework.checks import before_training as checks
from framework.checks.config import check_config
from framework.checks.during_training import StillTheSame
from framework.checks.losses import LossChecks
from framework.checks.micro_batches import (
    check_loss_separates,
    check_micro_batches,
    why_loss_spans_batch,
    why_one_micro_batch_each,
)
from framework.checks.skipping import check_past_is_unchanged
from framework.checks.stopping import stop_if_deviated
from framework.config.identity import changed_deciding_keys
from framework.data.datasets.origins import trained_text
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.auto_micro_batch import MicroBatchFitter, memory_advice
from framework.engine.loop import Loop
from framework.engine.run import Run
from framework.engine.triggers import StepReport
from framework.engine.updater import Updater
from framework.errors import DamagedCheckpoint, UsageError, out_of_memory_advice
from framework.metrics.step_result import StepResult
from framework.metrics.summary import Summary
from framework.metrics.writer import MetricsWriter
from framework.mirror.mirror import MirrorTarget
from framework.nested import map_tensors
from framework.optim.fusing import unfuse
from framework.parallel.buffers import StepBuffers
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.run_folder.curves import PAUSED, checkpoint_name, evaluated, is_evaluation, read_rows
from framework.run_folder.json_files import Row
from framework.session.folder import FolderSession
from framework.session.starting_point import StartingPoint
from framework.state.best_metric import BestMetric
from framework.tracking.banner import log_model
from framework.tracking.relay import build_trackers

logger = logging.getLogger(__name__)


def train(run: Run, drive: Callable[[Loop], None] = Loop.train) -> None:
    """`drive` is for a replay, which takes the steps its own way."""
    state, settings, context = run.state, run.settings, run.context
    mirror = MirrorTarget(url) if (url := settings.checkpoint.mirror) else None
    with run.working(), FolderSession.hold(settings.out_dir, context, mirror=mirror) as session, ExitStack() as uploads:
        if not session.launched:  # the launcher does this before it calls `train`
            session.restore("train" if state.origin else settings.trainer_mode, state.provenance.config)
            start = StartingPoint(session, settings.trainer_mode)
            if state.origin is None:
                start.load_into(run.trainer)
            if drive is Loop.train:
                check_config(run.trainer, run.callbacks, state.provenance)
        if mirror is not None and session.mirroring is None:
            raise UsageError(
                "checkpoint.mirror was set too late, for the run may have to come from there. Put it into the config "
                "file, or give it with --set."
            )
        trackers = build_trackers(settings.track if context.is_main else [])
        updater = _prepare(run, session)
        watchdog, stop = Watchdog(settings.distributed.timeout), StopRequest()
        with session.watched_by(watchdog, stop):
            _sanity_check(run, watchdog)
            stop_if_deviated(state.deviations, settings.train, session)
            with stop:
                _open_folder(run, session)
                summary = Summary(state, session.folder, run.data_check.digests, context.is_main)
                metrics = MetricsWriter(state, summary, session.folder, trackers, settings, context)
                if session.mirroring is not None:
                    saved, samples = state.saved if state.origin else None, state.progress.samples
                    uploads.enter_context(session.mirroring.uploading(saved, samples, settings.checkpoint.keep))
                loop = Loop(run, updater, session, metrics, stop, watchdog)
                # A failure is reported from the inside, while signals are still held off.
                with (
                    closing(loop),
                    session.reporting(),
                    out_of_memory_advice(memory_advice(state.plan, settings.train)),
                ):
                    drive(loop)
        if state.is_finished and drive is Loop.train:
            state.weights.schedule_free.eval()
            run.seeder.seed_for("checkpoint", state.progress.iteration)  # as the last save left them
            state.current.take_logged()
            run.callbacks.call("after_training")
            metrics.add_logged()


def _prepare(run: Run, session: FolderSession) -> Updater:
    """Up to where every rank has the same weights, and is ready for a step."""
    trainer, state, settings = run.trainer, run.state, run.settings
    progress, weights, optimizers, deviations = state.progress, state.weights, state.optimizers, state.deviations
    state.provenance.overrides, saved_config = session.overrides, state.provenance.saved_config
    weights.first.announce()
    weights.first.check_copies(deviations.refuse)
    progress.refuse_if_past_end()
    if state.origin is not None:
        logger.info("Resuming from %s, at iteration %d.", session.as_given(state.origin), progress.iteration)
    is_edited = _compare_with_checkpoint(run)
    _ = weights.built, optimizers.schedules  # both are made on first use, which must come before user code
    weights.schedule_free.train(optimizers.by_name.values())
    if progress.iteration == progress.total_iterations:
        state.evaluations.forget_pause_at(progress.iteration)
    if settings.train.bitwise:  # fused kernels round an element by where in its tensor it lies
        for optimizer in optimizers.by_name.values():
            unfuse(optimizer)
    with state.flags.restored(), state.attributes.restored(is_edited):
        run.seeder.seed_for("before_training", 0)  # as at the first launch, so that a fixed mask stays fixed
        run.callbacks.call("before_training")

    if run.parallelism.sharding is None:
        checks.refuse_if_sharded_by_hand(trainer.model)  # since it was built
    own_code = state.attributes.holders.all_own_code
    checks.check_methods(trainer, run.callbacks.of_user.values(), own_code, deviations.refuse)
    checks.check_class_numbers(trainer, own_code, deviations.refuse)
    checks.check_optimizers(trainer, weights, optimizers)
    checks.check_ddp_arguments(settings.distributed)
    check_loss_separates(trainer, state.plan)

    if state.plan.is_auto:
        MicroBatchFitter(state, settings, run.stepper, run.forward, run.rollback).fit()
    if news := state.plan.keep_cuts(why_one_micro_batch_each(trainer)):
        logger.info("%s", news)
    state.data.seek(deviations.note)
    if saved_config:
        check_past_is_unchanged(settings.train, saved_config, progress, state.data.loader)
    check_micro_batches(trainer, state.plan, run.context)
    StillTheSame(trainer, weights, optimizers).check()
    loss_spans_batch = why_loss_spans_batch(run.trainer) is not None
    run.parallelism.begin_training(weights.all_models, optimizers.by_name.values(), loss_spans_batch)
    buffers = StepBuffers(weights.all_models, run.context, deviations.refuse)
    reports = LaggedAllReduce[StepResult](run.context, len(StepReport._fields))
    loss_checks = LossChecks(trainer, len(optimizers.by_name) > 1, deviations.refuse)
    return Updater(weights, optimizers, settings, run.forward, run.callbacks, loss_checks, buffers, reports)


def _compare_with_checkpoint(run: Run) -> bool:
    """Says what has changed since. Returns whether the config or the code has."""
    state, provenance, saved_config = run.state, run.state.provenance, run.state.provenance.saved_config
    is_elsewhere, files = run.context.on_main(lambda: (provenance.is_elsewhere, provenance.edited_files()))
    provenance.announce_changes(state.is_finished, state.deviations.note)
    keys = changed_deciding_keys(saved_config, provenance.config) if saved_config else []
    if saved_config or run.settings.checkpoint.enabled:
        run.data_check.compare(keys, is_elsewhere)
    return bool(keys or files)


def _sanity_check(run: Run, watchdog: Watchdog) -> None:
    """Try what would otherwise first happen far into the run: evaluating, and saving."""
    state, iteration = run.state, run.state.progress.iteration
    schedules, produced = state.optimizers.schedules, dict[str, float]()
    state.data.loader.check_readable()
    if run.settings.checkpoint.enabled:
        map_tensors({"model": run.trainer.model.state_dict(), **schedules.state_dict()}, lambda t, _: t, "checkpoint")
        state.user_state.check_callbacks_can_be_saved()
    with run.rollback.user_state_kept(), tempfile.TemporaryDirectory() as scratch:  # which also tries load_state_dict
        if state.evaluates:
            produced = run.evaluator.evaluate(
                lambda: Path(scratch), lambda split: watchdog.beat(f"evaluating {split}", iteration), first_only=True
            )
    starts_again = state.best.settle(produced, schedules.follow_metric, run.data_check.changed_splits, iteration)
    if starts_again and state.is_finished:  # no later evaluation will come
        state.evaluations.evaluated_at = 0


def _open_folder(run: Run, session: FolderSession) -> None:
    state, model, origin, progress = run.state, run.trainer.model, run.state.origin, run.state.progress
    run.context.barrier()  # waits until every rank has passed every check
    forks = origin is not None and not session.store.holds(origin)
    if session.mirroring is not None and origin is not None and not forks:
        for name in state.best.protected:  # those of an earlier checkpoint, if the newest was damaged
            with suppress(DamagedCheckpoint):
                session.mirroring.fetch(name)
    least_bytes = 0  # of a checkpoint. Only a fresh start asks for them: a resume may have nothing left to save.
    if origin is None and run.settings.checkpoint.enabled:
        least_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad or run.settings.saves_frozen)
    with session.room_made(origin, progress.samples, least_bytes) as attempt:
        if origin is not None and forks and run.context.is_main:
            best = state.best.evaluation
            session.store.copy_in(origin, progress.checkpoint_name, best["checkpoint"] if best else None)
        provenance = state.provenance
        session.begin_training(provenance.config, progress.iteration, lambda: provenance.code, state.plan.cut_for)
    if origin is not None and (forks or attempt is not None):
        _replace_pruned_best(state.best, state.evaluations.evaluated_at, session)
    log_model(model)
    for name, auxiliary in state.weights.auxiliary.items():
        logger.info("%s: %s parameters, frozen.", name, f"{sum(p.numel() for p in auxiliary.parameters()):,}")
    if run.context.is_main and (text := trained_text(run.trainer.train_data, 0)):
        logger.info("The first sample: %s", text)
    run.parallelism.announce()
    layout, length = state.plan.layout_at(progress.samples), state.plan.epoch_length
    logger.info(
        "Training for %d iterations. The next has %d samples, in %d micro-batch(es). An epoch has %s samples.",
        *(progress.total_iterations, layout.batch_size, len(layout.micro_batches), length or "an unknown number of"),
    )


def _replace_pruned_best(search: BestMetric, evaluated_at: int, session: FolderSession) -> None:
    """A run that goes back may have pruned the best of that time since."""
    best, store = search.evaluation, session.store

    def kept_evaluations() -> list[Row] | None:
        if best is None or store.exists(best["checkpoint"]):
            return None
        rows = (row for row in read_rows(session.folder.metrics) if is_evaluation(row) and not row.get(PAUSED))
        return [
            row for row in rows if search.since < row["iter"] <= evaluated_at and store.exists(checkpoint_name(row))
        ]

    if (rows := session.context.on_main(kept_evaluations)) is None or best is None:
        return
    search.choose_again(
        (
            {name: math.nan if value is None else value for name, value in evaluated(row).items()},
            {"iter": row["iter"], "samples": row["samples"], "checkpoint": checkpoint_name(row)},
        )
        for row in rows
    )
    if session.context.is_main:
        successor = search.evaluation
        logger.warning(
            "The best checkpoint up to here, that of iteration %d, is no longer on disk. The best is now %s.",
            *(best["iter"], f"that of iteration {successor['iter']}" if successor else "chosen among those to come"),
        )
