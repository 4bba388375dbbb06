"""Rehearsals that show whether the loss depends on which process has which micro-batches."""

import copy
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress

from framework.data.loading import Batch
from framework.engine.stepper import Stepper
from framework.errors import abridge
from framework.parallel.gathering import gather_in_order
from framework.parallel.parallelism import Parallelism
from framework.state.rollback import Rollback
from framework.state.run_state import RunState


class Probes:
    """Every method is a collective, and comes before the step that has these micro-batches. Rank 0 judges."""

    def __init__(
        self, stepper: Stepper, state: RunState, rollback: Rollback, parallelism: Parallelism, tolerance: float
    ) -> None:
        self._stepper, self._rollback, self._parallelism = stepper, rollback, parallelism
        self._plan, self._attributes, self._deviations = state.plan, state.attributes, state.deviations
        self._context, self._tolerance = parallelism.context, tolerance

    def check_loaded_rank_state(self, batches: Sequence[Batch]) -> None:
        """Most such state is a total for the log, or a cache. It matters if the loss depends on whose a rank gets."""
        names, take_last_ranks = self._attributes.take_other_ranks()
        if names and self._loss_changes_with(take_last_ranks, batches):
            self._deviations.add(
                "rank_state",
                f"Each rank had its own {abridge(names, 4)}, and the loss depends on that, so it cannot be shared out "
                "among another number of processes. Resume on as many as before.",
            )

    def check_running_numbers(self, batches: Sequence[Batch]) -> None:
        """A baseline, say, that `take_step` has computed from its own rank's micro-batches."""
        names, take_last_ranks = self._attributes.numbers_of_last_rank()
        if names and self._loss_changes_with(take_last_ranks, batches):
            self._deviations.add(
                "rank_state",
                f"Each rank has its own {abridge(names, 4)}, and the loss depends on that, so the result depends on "
                "the process count. Compute it from what step.gather gives.",
            )

    def _loss_changes_with(self, change: Callable[[], object], batches: Sequence[Batch]) -> bool:
        if not self._can_rehearse():
            return False
        losses = []
        for prepare in (lambda: None, change):
            with self._rollback.no_side_effects(), self._parallelism.uneven_calls():
                prepare()
                losses.append(self._stepper.first_loss(copy.deepcopy(batches)) or 0.0)
        return self._context.is_main and not self._are_close(*losses)

    def check_micro_batches_are_apart(self, batches: Sequence[Batch]) -> None:
        """What one micro-batch leaves in an attribute reaches the next only if the same process runs both."""
        written = self._attributes.holders.of_each_batch.written
        if len(self._plan.largest_layout.micro_batches) < 2 or not written or not self._can_rehearse():
            return
        if self._differ(*(self._last_loss(batches, [earlier, slice(1, 2)]) for earlier in (slice(0), slice(1)))):
            self._deviations.refuse(
                "The loss depends on what the micro-batch before has left in an attribute "
                f"({abridge(sorted(written), 4)}), so train.bitwise cannot give the same bits on another number of "
                "processes. Change it in after_step, or make it a buffer of the model."
            )

    def check_step_ignores_dealing(self, batches: Sequence[Batch]) -> None:
        """Each rank gets two micro-batches once more. `step.gather` lists each once, so no loss may change."""
        if len(self._plan.largest_layout.micro_batches) < 2 or not self._can_rehearse():
            return
        others = self._last_of_other_ranks(batches)
        more = [*batches[:1], *others[-1:], *batches] if batches else []
        loss_with = functools.partial(self._last_loss, parts=[slice(-1, None)])
        losses = loss_with(batches), loss_with(more)
        if not self._context.all_reduce_max(self._differ(*losses))[0]:
            return
        again = loss_with(batches), loss_with(more)  # a step that samples on a server, say, never repeats itself
        if self._context.is_main and all(map(self._are_close, losses, again)):
            self._deviations.add(
                "rank_state",
                "In take_step, the loss of one micro-batch depends on which others its rank has, so the result depends "
                "on the process count. Compute a mean, a sum or a count from what step.gather gives, and draw random "
                "numbers for a micro-batch in step.map.",
            )

    def _last_of_other_ranks(self, batches: Sequence[Batch]) -> list[Batch]:
        last = {batch.number: batch._replace(cursor=None) for batch in batches[-1:]}
        if self._context.dp_size == 1 or self._context.all_reduce_max(not _can_be_sent(last))[0]:
            return []
        return [batch for batch in gather_in_order(last, self._context) if batch.number not in last]

    def _last_loss(self, batches: Sequence[Batch], parts: Sequence[slice]) -> float:
        """Rehearses the step, and computes the loss of the first micro-batch in each of `parts`. NaN if it has none."""
        with self._rollback.no_side_effects():
            objective = None
            with suppress(Exception):  # all ranks raise together, and the real step will show any error that matters
                objective = self._stepper.rehearse([copy.deepcopy(batch) for batch in batches])
            for part in parts:
                with self._rollback.models_kept(), self._parallelism.uneven_calls():
                    loss = self._stepper.loss_of(objective and objective.only(part))
        return math.nan if loss is None else loss

    def _differ(self, one: float, other: float) -> bool:
        return self._context.is_main and math.isfinite(one + other) and not self._are_close(one, other)

    def _are_close(self, one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=self._tolerance)

    def _can_rehearse(self) -> bool:
        return not self._context.all_reduce_max(self._attributes.has_iterators)[0]


def _can_be_sent(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    return True
