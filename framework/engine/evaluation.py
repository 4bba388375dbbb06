"""An evaluation outside training: `--trainer_mode eval`, and `Trainer.evaluate`."""

import logging
import math
import zlib

from framework.checkpoint.store import CheckpointStore
from framework.config.identity import changed_deciding_keys
from framework.distributed.watchdog import Watchdog
from framework.engine.evaluator import OF_THE_MACHINE
from framework.engine.run import Run
from framework.errors import UsageError, abridge
from framework.run_folder.json_files import append_row
from framework.session.folder import FolderSession
from framework.state.run_state import RunState
from framework.tracking.progress import format_metrics

logger = logging.getLogger(__name__)


def evaluate(run: Run) -> dict[str, float]:
    if not run.trainer.eval_data:
        raise UsageError("There is nothing to evaluate. Add a split to data.evaluate, or override build_eval_data.")
    with run.working(), FolderSession.hold(run.settings.out_dir, run.context) as session:
        run.state.weights.first.announce()
        session.begin_evaluation(run.state.provenance.config)
        edited = run.state.provenance.edited_files() if run.context.is_main else []
        if edited:
            logger.warning(
                "Code that has changed since the checkpoint, and may change its scores: %s", abridge(edited, 20)
            )
        folder, name, progress = session.folder, name_of_weights(run.state, session.store), run.state.progress
        run.context.on_main(lambda: folder.set_predictions_aside(folder.eval_predictions, name))
        watchdog = Watchdog(run.settings.distributed.timeout)
        with session.watched_by(watchdog, None), session.reporting():
            metrics = run.evaluator.evaluate(
                lambda: folder.eval_predictions / name,
                lambda split: watchdog.beat(f"evaluating {split}", progress.iteration),
            )
            if edited and session.launched:
                _check_scores_are_the_runs(run, metrics, edited)
        logger.info("%s:  %s", name, format_metrics(metrics))
        if run.context.is_main:
            origin = run.state.weights_origin
            row = {
                "checkpoint": origin and session.as_given(origin),
                "iter": progress.iteration,
                "samples": progress.samples,
            }
            append_row(folder.eval_rows, row | ({"changed_code": edited} if edited else {}) | metrics)
        return metrics


def _check_scores_are_the_runs(run: Run, metrics: dict[str, float], edited: list[str]) -> None:
    """With the same config, another score means that the edit has made another model of these weights."""
    provenance, evaluations = run.state.provenance, run.state.evaluations
    if run.settings.accept_deviation or evaluations.evaluated_at != run.state.progress.iteration:
        return
    if changed_deciding_keys(provenance.saved_config, provenance.config):
        return
    tolerance = max(run.numerics.rounding_tolerance, 1e-2)  # the run may have had a GPU
    differing = [
        f"{name} is {metrics[name]:.4g}, and was {then:.4g}"
        for name, then in evaluations.last_values.items()
        if name in metrics and math.isfinite(then) and not OF_THE_MACHINE.search(name)
        if not math.isclose(metrics[name], then, rel_tol=tolerance, abs_tol=1e-6)
    ]
    if differing:
        raise UsageError(
            f"This checkpoint does not score as it did in training: {'; '.join(differing[:3])}. Since then "
            f"{abridge(edited, 8)} has changed. Restore that code, of which the run's folder has a copy in code/. "
            "To record the scores of the edited code, give --accept_deviation."
        )


def name_of_weights(state: RunState, store: CheckpointStore) -> str:
    origin, progress = state.weights_origin, state.progress
    name = origin.name if origin and origin.run else f"iter[{progress.iteration}]_sap[{progress.samples}]"
    if origin and not store.holds(origin):  # other runs' checkpoints have the same names
        source = origin.run or origin.file
        return f"{source.name}-{zlib.crc32(bytes(source)):08x}/{name}"
    return name
