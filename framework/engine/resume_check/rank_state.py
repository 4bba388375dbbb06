"""State that differed between the ranks which saved it, when a run goes on with another number of them."""

import math
from collections.abc import Sequence

from framework.data.loading import Batch
from framework.engine.run_parts import Run
from framework.engine.step import Step
from framework.engine.undo.side_effects import no_side_effects
from framework.errors import abridge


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
            losses.append(step.first_loss(batches) or 0.0)
    if run.context.is_main and not math.isclose(*losses, rel_tol=run.numerics.rounding_tolerance):
        run.deviate(
            "rank_state",
            f"Each rank had its own {abridge(names, 4)}, and the loss depends on that, so it cannot be shared out "
            "among another number of processes. Resume on as many as before.",
        )
