"""What comes before the first step of a launch or a stage: the checks, and getting the ranks ready."""

import logging
import math
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

from framework.checks import before_training as checks
from framework.checks.config import check_config
from framework.checks.during_training import StillTheSame
from framework.checks.folds import check_fold_is_unseen
from framework.checks.losses import LossChecks
from framework.checks.micro_batches import (
    check_loss_separates,
    check_micro_batches,
    why_loss_spans_batch,
    why_one_micro_batch_each,
)
from framework.checks.skipping import check_past_is_unchanged
from framework.config.identity import changed_deciding_keys
from framework.distributed.watchdog import Watchdog
from framework.engine.auto_micro_batch import MicroBatchFitter
from framework.engine.run import Run
from framework.engine.triggers import StepReport
from framework.engine.updater import Updater
from framework.errors import UsageError
from framework.metrics.step_result import StepResult
from framework.nested import map_tensors
from framework.optim.combined import members_of
from framework.optim.fusing import unfuse
from framework.parallel.buffers import StepBuffers
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.session.folder import FolderSession
from framework.state.best_metric import default_monitor

logger = logging.getLogger(__name__)

_LEAVE_SCORES_ALONE = ("optim.", "train.", "eval.", "ema.")  # for the same weights


def prepare(run: Run, session: FolderSession) -> Updater:
    """Up to where every rank has the same weights, and is ready for a step."""
    trainer, state, settings = run.trainer, run.state, run.settings
    progress, weights, optimizers, deviations = state.progress, state.weights, state.optimizers, state.deviations
    state.provenance.overrides, saved_config = session.overrides, state.provenance.saved_config
    weights.first.announce()
    weights.first.check_copies(deviations.refuse)
    if run.folds and (cut := run.folds.record):
        check_fold_is_unseen(settings, cut)
    progress.refuse_if_past_end()
    if state.origin is not None and not state.stage.has_just_begun:
        logger.info("Resuming from %s, at iteration %d.", session.as_given(state.origin), progress.iteration)
    is_edited = _compare_with_checkpoint(run)
    _ = weights.built, optimizers.schedules  # both are made on first use, which must come before user code
    weights.schedule_free.train(optimizers.by_name.values())
    if progress.iteration == progress.total_iterations:
        state.evaluations.forget_pause_at(progress.iteration)
    _unfuse_for_bitwise(run)
    keys = [key.rpartition(".")[2] for key in state.stage.own_keys] if state.stage.has_just_begun else None
    with state.flags.restored(), state.attributes.restored(is_edited, keys):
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
    if saved_config and not state.stage.has_just_begun:
        check_past_is_unchanged(settings.train, saved_config, progress, state.data.loader)
    check_micro_batches(trainer, state.plan, run.context)
    StillTheSame(trainer, weights, optimizers).check()
    loss_spans_batch = why_loss_spans_batch(run.trainer) is not None
    run.parallelism.begin_training(weights.all_models, optimizers.by_name.values(), loss_spans_batch)
    buffers = StepBuffers(weights.all_models, run.context, deviations.refuse)
    reports = LaggedAllReduce[StepResult](run.context, len(StepReport._fields))
    loss_checks = LossChecks(trainer, optimizers, deviations.refuse)
    return Updater(weights, optimizers, settings, run.forward, run.callbacks, loss_checks, buffers, reports)


def _unfuse_for_bitwise(run: Run) -> None:
    """Fused kernels round an element by where in its tensor it lies."""
    if run.settings.train.bitwise:
        for optimizer in members_of(run.state.optimizers.by_name.values()):
            unfuse(optimizer)


def _compare_with_checkpoint(run: Run) -> bool:
    """Says what has changed since. Returns whether the config or the code has."""
    state, provenance, saved_config = run.state, run.state.provenance, run.state.provenance.saved_config
    is_elsewhere, files = run.context.on_main(lambda: (provenance.is_elsewhere, provenance.edited_files()))
    provenance.announce_changes(state.stage_has_ended, state.deviations.note)
    keys = changed_deciding_keys(saved_config, provenance.config) if saved_config else []
    if saved_config or state.will_be_loaded:
        run.data_check.compare(keys, is_elsewhere)
    state.best.may_have_new_meaning = bool(files) or not all(key.startswith(_LEAVE_SCORES_ALONE) for key in keys)
    return bool(keys or files) or state.stage.has_just_begun


def sanity_check(run: Run, watchdog: Watchdog) -> dict[str, float]:
    """Try what would otherwise first happen far into the run: evaluating, and saving. Returns the metrics."""
    state, iteration = run.state, run.state.progress.iteration
    schedules, produced = state.optimizers.schedules, dict[str, float]()
    state.data.loader.check_readable()
    for interval in (
        run.settings.train.log_every,
        run.settings.eval.every,
        run.settings.checkpoint.every,
        run.settings.pause_at,
    ):
        if interval is not None and interval.unit == "tok":
            state.plan.tokens_at(state.progress.samples)  # which refuses samples of uneven length
    if state.will_be_loaded:
        map_tensors({"model": run.trainer.model.state_dict(), **schedules.state_dict()}, lambda t, _: t, "checkpoint")
        state.user_state.check_callbacks_can_be_saved()
    # A new stage or an edit may give the monitored metric another meaning, which only a whole evaluation shows.
    is_edited = state.best.may_have_new_meaning and state.evaluations.evaluated_at == iteration
    is_whole = bool(state.stage.own_keys) if state.stage.has_just_begun else is_edited and not state.stage_has_ended
    is_whole &= state.best.evaluation is not None
    with run.rollback.user_state_kept(), tempfile.TemporaryDirectory() as scratch:  # which also tries load_state_dict
        if state.evaluates:
            produced = run.evaluator.evaluate(
                lambda: Path(scratch),
                lambda split: watchdog.beat(f"evaluating {split}", iteration),
                first_only=not is_whole,
            )
    changed_splits, monitor = set(run.data_check.changed_splits), state.best.monitor or default_monitor(produced) or ""
    changed_splits |= {benchmark.split for benchmark in run.callbacks.benchmarks if benchmark.has_changed}
    if is_whole and monitor in produced.keys() & state.evaluations.last_values.keys():
        tolerance = max(run.numerics.rounding_tolerance, 1e-2)  # the stage before may have had other hardware
        if not math.isclose(produced[monitor], state.evaluations.last_values[monitor], rel_tol=tolerance):
            changed_splits.add(monitor.partition("/")[0])
    starts_again = state.best.settle(produced, schedules.follow_metric, changed_splits, iteration)
    if starts_again and state.stage_has_ended:  # no later evaluation will come
        state.evaluations.evaluated_at = 0
    return produced


def check_stage(run: Run, is_tried_out: bool) -> None:
    """For a trainer that has been built only to see whether its stage would work."""
    trainer, state = run.trainer, run.state
    with run.working():
        _ = state.optimizers.schedules
        checks.check_optimizers(trainer, state.weights, state.optimizers)
        check_loss_separates(trainer, state.plan)
        state.data.loader.check_readable()
        if not is_tried_out:  # it is about to be trained, which shows the rest
            return
        check_config(trainer, run.callbacks, state.provenance)
        check_micro_batches(trainer, state.plan, run.context)
        _unfuse_for_bitwise(run)
        spans_batch = why_loss_spans_batch(trainer) is not None
        run.parallelism.begin_training(state.weights.all_models, state.optimizers.by_name.values(), spans_batch)
        has_history = state.evaluation_may_steer() or any(
            map(run.callbacks.is_heard, ("before_training", "after_step"))
        )
        _try_first_loss(run, has_history)
        if not has_history:
            sanity_check(run, Watchdog(run.settings.distributed.timeout))


def _try_first_loss(run: Run, has_history: bool) -> None:
    """A trainer that `has_history` may lack what earlier steps make for it. Then only a failure in a layer counts."""
    state, failure = run.state, None
    steps = state.data.loader.steps(range(1), state.plan.start)
    with closing(steps), state.flags.restored(), run.parallelism.uneven_calls():
        batches = (
            next(steps)
            if not state.plan.is_auto
            else [state.data.loader.trial_batch(min(2, state.plan.largest_layout.batch_size))]
        )
        try:
            run.stepper.first_loss(batches)
        except Exception as error:
            last_file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if not has_history or (isinstance(error, RuntimeError) and last_file.match("torch/nn/modules/*.py")):
                failure = f"{type(error).__name__}: {error}"
    for theirs in filter(None, run.context.all_gather_object(failure)):  # waits for every rank's attempt
        raise UsageError(f"The loss of the stage's first batch cannot be computed. {theirs}")
