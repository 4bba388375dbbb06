"""Training from start to end. Every check comes before the first change to the run's folder."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from framework.checks.config import check_config
from framework.checks.stopping import stop_if_deviated
from framework.data.datasets.origins import trained_text
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.announcing import announce_stage
from framework.engine.auto_micro_batch import memory_advice
from framework.engine.loop import Loop
from framework.engine.preparing import prepare, sanity_check
from framework.engine.run import Run
from framework.errors import DamagedCheckpoint, UsageError, out_of_memory_advice
from framework.metrics.summary import Summary
from framework.metrics.writer import MetricsWriter
from framework.mirror.mirror import MirrorTarget
from framework.run_folder.curves import PAUSED, checkpoint_name, evaluated, is_evaluation, read_rows
from framework.run_folder.json_files import Row
from framework.session.folder import FolderSession
from framework.session.starting_point import StartingPoint
from framework.state.best_metric import BestMetric
from framework.state.stage_change import StageEnd
from framework.tracking.banner import log_model
from framework.tracking.relay import Relay, build_trackers

logger = logging.getLogger(__name__)


def train(trainer: Any, drive: Callable[[Loop], None] = Loop.train) -> None:
    """`drive` is for a replay, which takes the steps its own way."""
    with ExitStack() as stack:
        launch = _Launch(trainer, stack, drive)
        while end := launch.train_stage(trainer._run):
            with launch.session.reporting():
                launch.session.provide(end.checkpoint)
                trainer._samerun_stages.begin_next(end)


class _Launch:
    """What lasts from one stage to the next. It holds no part of a stage, so that each can be freed."""

    def __init__(self, trainer: Any, stack: ExitStack, drive: Callable[[Loop], None]) -> None:
        settings, context = trainer._run.settings, trainer._run.context
        mirror = MirrorTarget(url) if (url := settings.checkpoint.mirror) else None
        self.session = session = stack.enter_context(FolderSession.hold(settings.out_dir, context, mirror=mirror))
        if not session.launched:  # the launcher does this before it calls `train`
            _start_script(trainer, session, is_replay=drive is not Loop.train)
        if mirror is not None and session.mirroring is None:
            raise UsageError(
                "checkpoint.mirror was set too late, for the run may have to come from there. Put it into the config "
                "file, or give it with --set."
            )
        self._relay = Relay(build_trackers(settings.track if context.is_main else []))
        self._stack, self._drive, self._stop, self._has_begun = stack, drive, StopRequest(), False
        self._signals = ExitStack()

    def train_stage(self, run: Run) -> StageEnd | None:
        """Returns its end, if the next stage is to follow."""
        state, settings, session = run.state, run.settings, self.session
        with run.working():
            updater, watchdog = prepare(run, session), Watchdog(settings.distributed.timeout)
            with session.watched_by(watchdog, self._stop):
                trial_evaluation = sanity_check(run, watchdog)
                stop_if_deviated(state.deviations, settings.train, session)
                if not self._has_begun:
                    self._begin(run)
                announce_stage(run)
                summary = Summary(
                    state, session.folder, run.data_check.digests, run.context.is_main, run.settings.train.folds
                )
                metrics = MetricsWriter(state, summary, session.folder, self._relay, settings, run.context)
                loop = Loop(run, updater, session, metrics, self._stop, watchdog)
                loop.journal.trial_evaluation = trial_evaluation
                advice = memory_advice(state.plan, settings.train)
                # A failure is reported from the inside, while signals are still held off.
                with closing(loop), session.reporting(), out_of_memory_advice(advice):
                    self._drive(loop)
            if loop.next_stage_follows:
                return StageEnd.of(state)
            self._signals.close()
            if state.is_finished and self._drive is Loop.train:
                _after_training(run, metrics)
        return None

    def _begin(self, run: Run) -> None:
        """Every check has passed. From here on, a signal waits for a save."""
        state, session, self._has_begun = run.state, self.session, True
        self._stack.enter_context(self._signals).enter_context(self._stop)
        _open_folder(run, session)
        if session.mirroring is not None:
            saved, samples = state.saved if state.origin else None, state.progress.samples
            self._stack.enter_context(session.mirroring.uploading(saved, samples, run.settings.checkpoint.keep))
        self._stack.callback(self._relay.close, 2)


def _start_script(trainer: Any, session: FolderSession, is_replay: bool) -> None:
    """Loading may build the trainer anew, for another stage, so its run is looked up each time."""
    mode, is_loaded = trainer._run.settings.trainer_mode, trainer._run.state.origin is not None
    session.restore("train" if is_loaded else mode, trainer._run.state.provenance.whole_config)
    start = StartingPoint(session, mode)
    if not is_loaded:
        start.load_into(trainer)
    if is_replay:
        return
    check_config(trainer, trainer._run.callbacks, trainer._run.state.provenance)
    if trainer._samerun_stages is not None:
        trainer._samerun_stages.check_from_script()


def _after_training(run: Run, metrics: MetricsWriter) -> None:
    state = run.state
    state.weights.schedule_free.eval()
    run.seeder.seed_for("checkpoint", state.progress.iteration)  # as the last save left them
    state.current.take_logged()
    run.callbacks.call("after_training")
    metrics.add_logged()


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
        config = provenance.whole_config
        session.begin_training(config, progress.iteration, lambda: provenance.code, state.plan.cut_for)
    if origin is not None and (forks or attempt is not None):
        _replace_pruned_best(state.best, state.evaluations.evaluated_at, session)
    log_model(model)
    for name, auxiliary in state.weights.auxiliary.items():
        logger.info("%s: %s parameters, frozen.", name, f"{sum(p.numel() for p in auxiliary.parameters()):,}")
    if run.context.is_main and (text := trained_text(run.trainer.train_data, 0)):
        logger.info("The first sample: %s", text)
    run.parallelism.announce()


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
