"""Whether the loss depends on state that each rank has for itself, and so on the number of processes."""

import copy
import math
from collections.abc import Sequence

from framework.data.loading import Batch
from framework.engine.run import Run
from framework.engine.step import Step
from framework.errors import abridge
from framework.state.rollback import model_kept, no_side_effects


def check_rank_state(run: Run, step: Step, batches: Sequence[Batch]) -> None:
    """Before a launch's first step. A collective.

    Most of it is a running total for the log, or a cache. It matters if the loss depends on whose copy a rank gets.
    """
    names, take_last_ranks = run.attributes.take_other_ranks()
    if not names or run.context.all_reduce_max(run.attributes.has_iterators)[0]:
        return
    losses = []
    for change in (lambda: None, take_last_ranks):
        with no_side_effects(run), run.parallelism.uneven_calls():
            change()
            losses.append(step.first_loss(copy.deepcopy(batches)) or 0.0)
    if run.context.is_main and not math.isclose(*losses, rel_tol=run.numerics.rounding_tolerance):
        run.deviate(
            "rank_state",
            f"Each rank had its own {abridge(names, 4)}, and the loss depends on that, so it cannot be shared out "
            "among another number of processes. Resume on as many as before.",
        )


def check_micro_batches_are_apart(run: Run, step: Step, batches: Sequence[Batch]) -> None:
    """Before a launch's first step under `train.bitwise`. A collective.

    What one micro-batch leaves in an attribute reaches the next only if the same process runs both.
    """
    if not run.settings.train.bitwise or len(run.plan.largest_layout.micro_batches) < 2:
        return
    written = run.attributes.holders.of_each_batch.written
    if not written or run.context.all_reduce_max(run.attributes.has_iterators)[0]:
        return

    def loss_of(batch: Sequence[Batch]) -> float:
        with model_kept(run), run.parallelism.uneven_calls():
            return step.first_loss(copy.deepcopy(batch)) or 0.0

    losses = []
    for before in ([], batches[:1]):
        with no_side_effects(run):
            loss_of(before)
            losses.append(loss_of(batches[1:2]))
    is_finite = all(map(math.isfinite, losses))
    if run.context.is_main and is_finite and not math.isclose(*losses, rel_tol=run.numerics.rounding_tolerance):
        run.refuse(
            "The loss depends on what the micro-batch before has left in an attribute "
            f"({abridge(sorted(written), 4)}), so train.bitwise cannot give the same bits on another number of "
            "processes. Change it in after_step, or make it a buffer of the model."
        )
