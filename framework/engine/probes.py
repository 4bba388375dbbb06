"""Before a launch's first step: whether the loss depends on state that each rank has for itself."""

import copy
import math
from collections.abc import Sequence

from framework.data.loading import Batch
from framework.engine.stepper import Stepper
from framework.errors import abridge
from framework.parallel.parallelism import Parallelism
from framework.state.rollback import Rollback
from framework.state.run_state import RunState


def check_rank_state(
    stepper: Stepper,
    batches: Sequence[Batch],
    state: RunState,
    rollback: Rollback,
    parallelism: Parallelism,
    tolerance: float,
) -> None:
    """Most such state is a total for the log, or a cache. It matters if the loss depends on whose copy a rank gets."""
    names, take_last_ranks = state.attributes.take_other_ranks()
    if not names or parallelism.context.all_reduce_max(state.attributes.has_iterators)[0]:
        return
    losses = []
    for change in (lambda: None, take_last_ranks):
        with rollback.no_side_effects(), parallelism.uneven_calls():
            change()
            losses.append(stepper.first_loss(copy.deepcopy(batches)) or 0.0)
    if parallelism.context.is_main and not math.isclose(*losses, rel_tol=tolerance):
        state.deviations.add(
            "rank_state",
            f"Each rank had its own {abridge(names, 4)}, and the loss depends on that, so it cannot be shared out "
            "among another number of processes. Resume on as many as before.",
        )


def check_micro_batches_are_apart(
    stepper: Stepper,
    batches: Sequence[Batch],
    state: RunState,
    rollback: Rollback,
    parallelism: Parallelism,
    tolerance: float,
) -> None:
    """What one micro-batch leaves in an attribute reaches the next only if the same process runs both."""
    if len(state.plan.largest_layout.micro_batches) < 2:
        return
    written = state.attributes.holders.of_each_batch.written
    if not written or parallelism.context.all_reduce_max(state.attributes.has_iterators)[0]:
        return
    losses = []
    for earlier in (slice(0), slice(1)):
        with rollback.no_side_effects():
            objective = stepper.rehearse(copy.deepcopy(batches))
            for part in (earlier, slice(1, 2)):
                with rollback.models_kept(), parallelism.uneven_calls():
                    loss = stepper.loss_of(objective and objective.only(part))
            losses.append(loss or 0.0)
    is_finite = all(map(math.isfinite, losses))
    if parallelism.context.is_main and is_finite and not math.isclose(*losses, rel_tol=tolerance):
        state.deviations.refuse(
            "The loss depends on what the micro-batch before has left in an attribute "
            f"({abridge(sorted(written), 4)}), so train.bitwise cannot give the same bits on another number of "
            "processes. Change it in after_step, or make it a buffer of the model."
        )
