"""Training and evaluating from start to end. Every check comes before the first change to the run's folder."""

import logging
import math
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

from framework.distributed.collectives import barrier, on_rank_zero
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
from framework.engine.numerics import set_numerics, set_tf32
from framework.engine.records import Records
from framework.engine.session import Session
from framework.engine.state import RunState
from framework.engine.step import Step
from framework.errors import UsageError, out_of_memory_advice
from framework.nested import map_tensors
from framework.optim.schedules import by_name
from framework.run_folder.checkpoints import FILE_NAME, run_of
from framework.run_folder.curves import PAUSED, checkpoint_name, evaluated, is_evaluation, read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, append_row
from framework.tracking.banner import log_model
from framework.tracking.progress import format_metrics
from framework.tracking.relay import build_trackers

logger = logging.getLogger(__name__)


def train(state: RunState) -> None:
    _take_numerics(state)
    with Session.hold(_out_dir(state)) as session:
        if not session.launched and session.resumes(state.settings.trainer_mode) and state.origin is None:
            session.load_newest(state.task)
        trackers = build_trackers(state.settings.track if world().rank == 0 else [])
        state.overrides = session.overrides
        step = _prepare(state)
        watchdog, stop = Watchdog(state.settings.distributed.timeout), StopRequest()
        with session.watched_by(watchdog, stop):
            _rehearse(state, watchdog)
            with stop:
                _open_folder(state, session)
                records = Records(state, session.folder, trackers)
                # A failure is reported from the inside, while signals are still held off.
                loop = Loop(state, step, records, stop, watchdog, in_script=not session.launched)
                with closing(loop), session.reporting(), out_of_memory_advice(memory_advice(state)):
                    loop.run()
        if state.is_finished:
            state.weights.schedule_free.eval()
            state.seed_for("checkpoint", state.num_iterations)  # as the last save left them
            state.notes = {}
            state.task.after_training()
            records.add_notes()


def _take_numerics(state: RunState) -> None:
    set_numerics(state.settings.train, state.token)
    if world().device.type != "cpu":
        set_tf32(state.settings.train)


def _prepare(state: RunState) -> Step:
    task = state.task
    state.weights.announce()
    state.take_up_position()
    _ = state.weights.built, state.schedules
    state.weights.schedule_free.train(by_name(task.optimizer).values())
    if state.books.paused_at == state.num_iterations == state.total_iterations:
        state.books.evaluated_at = 0  # the pause has become the end, whose evaluation counts
    with state.flags_restored():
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
    task, settings, produced = state.task, state.settings, {}
    state.feed.rehearse()
    if settings.checkpoint.enabled:
        map_tensors({"model": task.model.state_dict(), **state.schedules.state_dict()}, lambda t, _: t, "checkpoint")
    with state.own_state_kept():  # or a resume would differ
        if settings.eval.enabled:
            with tempfile.TemporaryDirectory() as scratch:
                produced = evaluate_splits(state, lambda: Path(scratch), _beating(watchdog, state), rehearsal=True)
    state.selection.settle(produced, state.schedules.follow_metric)


def _beating(watchdog: Watchdog, state: RunState) -> Pulse:
    return lambda split: watchdog.beat(f"evaluating {split}", state.num_iterations)


def _open_folder(state: RunState, session: Session) -> None:
    barrier()  # waits until every rank has passed every check
    forks = state.origin is not None and not session.holds(state.origin)
    with session.room_made(state.origin, state.num_samples, _least_checkpoint_size(state)) as attempt:
        if state.origin is not None and forks:
            best = state.selection.best
            session.adopt(state.origin, state.checkpoint_name, best["checkpoint"] if best else None)
        session.begin_training(state.config, state.num_iterations, lambda: state.code)
    if state.origin is not None and (forks or attempt is not None):
        _replace_pruned_best(state, session.folder)
    log_model(state.task.model)
    layout, length = state.feed.layout_at(state.num_samples), state.feed.epoch_length
    logger.info(
        "Training for %d iterations. The next has %d samples, in %d micro-batch(es). An epoch has %s samples.",
        *(state.total_iterations, layout.batch_size, len(layout.micro_batches), length or "an unknown number of"),
    )


def _least_checkpoint_size(state: RunState) -> int:
    """In bytes. Only a fresh start asks for it: a resume may have nothing left to save."""
    if state.origin is not None or not state.settings.checkpoint.enabled:
        return 0
    saves_frozen = state.settings.checkpoint.save_frozen
    return sum(p.nbytes for p in state.task.model.parameters() if p.requires_grad or saves_frozen)


def _replace_pruned_best(state: RunState, folder: RunFolder) -> None:
    """A run that goes back may have pruned the best of that time since. Patience still follows its score."""
    selection, best = state.selection, state.selection.best

    def kept_evaluations() -> list[Row] | None:
        if best is None or (folder.path / best["checkpoint"] / FILE_NAME).exists():
            return None
        rows = (row for row in read_rows(folder.metrics) if is_evaluation(row) and not row.get(PAUSED))
        kept = (row for row in rows if (folder.path / checkpoint_name(row) / FILE_NAME).exists())
        return [row for row in kept if row["iter"] <= state.books.evaluated_at]

    if (rows := on_rank_zero(kept_evaluations)) is None or best is None:
        return
    selection.best = None
    for row in rows:
        metrics = {name: math.nan if value is None else value for name, value in evaluated(row).items()}
        point = {"iter": row["iter"], "samples": row["samples"], "checkpoint": checkpoint_name(row)}
        selection.update(metrics, point, counts_for_patience=False)
    if world().rank == 0:
        successor: Row | None = selection.best
        logger.warning(
            "The best checkpoint up to here, that of iteration %d, is no longer on disk. The best is now %s.",
            *(best["iter"], f"that of iteration {successor['iter']}" if successor else "chosen among those to come"),
        )


def evaluate(state: RunState) -> dict[str, float]:
    if not state.task.eval_data:
        raise UsageError("There is nothing to evaluate. Add a split to data.evaluate, or override build_eval_data.")
    _take_numerics(state)
    with Session.hold(_out_dir(state)) as session:
        state.weights.announce()
        session.begin_evaluation(state.config)
        file, folder, watchdog = state.weights_file, session.folder, Watchdog(state.settings.distributed.timeout)
        name = file.parent.name if file and run_of(file) else f"iter[{state.num_iterations}]_sap[{state.num_samples}]"
        if file and not session.holds(file):  # other runs' checkpoints have the same names
            name = f"{(run_of(file) or file).name}-{zlib.crc32(bytes(run_of(file) or file)):08x}/{name}"
        on_rank_zero(lambda: folder.set_predictions_aside(folder.eval_predictions, name))
        with session.watched_by(watchdog, None), session.reporting():
            metrics = evaluate_splits(state, lambda: folder.eval_predictions / name, _beating(watchdog, state))
        logger.info("%s:  %s", name, format_metrics(metrics))
        if world().rank == 0:
            row = {"checkpoint": file and str(file), "iter": state.num_iterations, "samples": state.num_samples}
            append_row(folder.eval_rows, row | metrics)
        return metrics


def _out_dir(state: RunState) -> Path:
    if state.settings.out_dir is None:
        raise UsageError('The run has no folder for its files. Add "out_dir" to the config.')
    return state.settings.out_dir
