"""Training and evaluating from start to end. Every check comes before the first change to the run's folder."""

import logging
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

from framework.distributed.collectives import barrier
from framework.distributed.context import world
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.checks import (
    check_ddp_arguments,
    check_loss_separates,
    check_micro_batches,
    check_modes,
    check_optimizers,
)
from framework.engine.evaluation import Pulse, evaluate_splits
from framework.engine.fitting import fit_micro_batch, memory_advice
from framework.engine.loop import Loop
from framework.engine.records import Records
from framework.engine.session import Session
from framework.engine.state import EXTRA, RunState
from framework.engine.step import Step
from framework.errors import UsageError, out_of_memory_advice
from framework.nested import copy_to_host, map_tensors
from framework.optim.groups import freeze
from framework.run_folder.checkpoints import run_of
from framework.run_folder.json_files import append_row
from framework.tracking.banner import log_model
from framework.tracking.progress import format_metrics
from framework.tracking.relay import build_trackers

logger = logging.getLogger(__name__)


def train(state: RunState) -> None:
    with Session.hold(_out_dir(state)) as session:
        if not session.launched and session.resumes(state.settings.trainer_mode) and state.origin is None:
            session.load_newest(state.task)
        trackers = build_trackers(state.settings.track if world().rank == 0 else [])
        step = _prepare(state)
        watchdog = Watchdog(state.settings.distributed.timeout)
        with session.watched_by(watchdog):
            _rehearse(state, watchdog)
            with StopRequest() as stop:
                _open_folder(state, session)
                # A failure is reported from the inside, while signals are still held off.
                loop = Loop(state, step, Records(state, session.folder, trackers), stop, watchdog)
                with closing(loop), session.reporting(), out_of_memory_advice(memory_advice(state)):
                    loop.run()
        if state.is_finished:
            state.task.after_training()


def _prepare(state: RunState) -> Step:
    task = state.task
    state.weights.announce()
    state.take_up_position()
    if not task.model.training:  # as pretrained models arrive. Parts that the user set apart stay as they are.
        task.model.train()
        freeze(task.model, state.settings.optim.freeze)
    state.seed_for("before_training", state.num_iterations)
    task.before_training()
    check_modes(task.model)
    check_optimizers(state)
    check_ddp_arguments(state)
    check_loss_separates(state)
    if state.fits_micro_batch:
        fit_micro_batch(state)
    state.seek_data()
    check_micro_batches(state)
    return Step(state)


def _rehearse(state: RunState, watchdog: Watchdog) -> None:
    """Try what would otherwise first happen far into the run: evaluating, and saving."""
    task, settings = state.task, state.settings
    state.feed.rehearse()
    if settings.checkpoint.enabled:
        map_tensors({"model": task.model.state_dict(), **state.schedules.state_dict()}, lambda t, _: t, "checkpoint")
    extra, produced = copy_to_host(task.state_dict(), EXTRA), {}
    if settings.eval.enabled:
        with tempfile.TemporaryDirectory() as scratch:
            produced = evaluate_splits(state, Path(scratch), _beating(watchdog, state), rehearsal=True)
    if extra:
        task.load_state_dict(extra)  # the rehearsal must leave no trace, or a resume would differ
    state.selection.settle(produced, state.schedules.follow_metric)


def _beating(watchdog: Watchdog, state: RunState) -> Pulse:
    return lambda split: watchdog.beat(f"evaluating {split}", state.num_iterations)


def _open_folder(state: RunState, session: Session) -> None:
    barrier()  # waits until every rank has passed every check
    session.make_room(state.origin, state.num_samples)
    if state.origin is not None and not session.holds(state.origin):
        best = state.selection.best
        session.adopt(state.origin, state.checkpoint_name, best["checkpoint"] if best else None)
    session.begin_training(state.config, state.num_iterations)
    log_model(state.task.model)
    layout, length = state.feed.layout_at(state.num_samples), state.feed.epoch_length
    logger.info(
        "Training for %d iterations. The next has %d samples, in %d micro-batch(es). An epoch has %s samples.",
        *(state.total_iterations, layout.batch_size, len(layout.micro_batches), length or "an unknown number of"),
    )


def evaluate(state: RunState) -> dict[str, float]:
    if not state.task.eval_data:
        raise UsageError("There is nothing to evaluate. Add a split to data.evaluate, or override build_eval_data.")
    with Session.hold(_out_dir(state)) as session:
        state.weights.announce()
        session.begin_evaluation(state.config)
        file, watchdog = state.weights_file, Watchdog(state.settings.distributed.timeout)
        name = file.parent.name if file and run_of(file) else f"iter[{state.num_iterations}]_sap[{state.num_samples}]"
        if file and not session.holds(file):  # other runs' checkpoints have the same names
            name = f"{(run_of(file) or file).name}-{zlib.crc32(bytes(run_of(file) or file)):08x}/{name}"
        with session.watched_by(watchdog), session.reporting():
            metrics = evaluate_splits(state, session.folder.eval_predictions / name, _beating(watchdog, state))
        logger.info("%s:  %s", name, format_metrics(metrics))
        if world().rank == 0:
            row = {"checkpoint": file and str(file), "iter": state.num_iterations, "samples": state.num_samples}
            append_row(session.folder.eval_rows, row | metrics)
        return metrics


def _out_dir(state: RunState) -> Path:
    if state.settings.out_dir is None:
        raise UsageError('The run has no folder for its files. Add "out_dir" to the config.')
    return state.settings.out_dir
