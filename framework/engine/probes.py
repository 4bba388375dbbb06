"""Rehearsals that show whether the loss depends on which process has which micro-batches."""

import copy
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress

from framework.data.loading import Batch
from framework.distributed.context import ProcessContext
from framework.engine.forward import Objective
from framework.engine.stepper import Stepper
from framework.errors import abridge
from framework.parallel.gathering import gather_in_order
from framework.state.rollback import Rollback
from framework.state.run_state import RunState


class Probes:
    """Every method is a collective, and comes before the step that has these micro-batches. Rank 0 judges."""

    def __init__(
        self, stepper: Stepper, state: RunState, rollback: Rollback, context: ProcessContext, tolerance: float
    ) -> None:
        self._stepper, self._rollback = stepper, rollback
        self._plan, self._attributes, self._deviations = state.plan, state.attributes, state.deviations
        self._context, self._tolerance = context, tolerance

    def check_loaded_rank_state(self, batches: Sequence[Batch]) -> None:
        """Most such state is a total for the log, or a cache. It matters only if it changes the loss."""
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
        as_it_is = functools.partial(self._loss, batches, [slice(1)])
        return self._can_rehearse() and self._differ(as_it_is, functools.partial(as_it_is, change))

    def check_micro_batches_are_apart(self, batches: Sequence[Batch]) -> None:
        """What one micro-batch leaves in an attribute reaches the next only if the same process runs both."""
        written = self._attributes.holders.of_each_batch.written
        if len(self._plan.largest_layout.micro_batches) < 2 or not written or not self._can_rehearse():
            return
        alone, after_another = ([earlier, slice(1, 2)] for earlier in (slice(0), slice(1)))
        if self._differ(lambda: self._loss(batches, alone), lambda: self._loss(batches, after_another)):
            self._deviations.refuse(
                "The loss depends on what the micro-batch before has left in an attribute "
                f"({abridge(sorted(written), 4)}), so train.bitwise cannot give the same bits on another number of "
                "processes. Change it in after_step, or make it a buffer of the model."
            )

    def check_step_ignores_dealing(self, batches: Sequence[Batch]) -> None:
        """Gives each rank its first micro-batch twice, and another rank's too, which may change no loss.

        `step.gather` hides that, because it lists each number once. Only a look at the rank's own list shows it.
        """
        if len(self._plan.largest_layout.micro_batches) < 2 or not self._can_rehearse():
            return
        others = self._last_of_other_ranks(batches)
        more = [*batches[:1], *others[-1:], *batches] if batches else []
        last = [slice(-1, None)]
        if self._differ(lambda: self._loss(batches, last), lambda: self._loss(more, last)):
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

    def _loss(
        self, batches: Sequence[Batch], parts: Sequence[slice], prepare: Callable[[], object] = lambda: None
    ) -> float:
        """Computes the loss of the first micro-batch in each of `parts`, and returns the last. NaN if there is none."""

        def measure(objective: Objective) -> float | None:
            for part in parts:
                with self._rollback.models_kept():
                    loss = self._stepper.loss_of(objective.only(part))
            return loss

        loss = None
        with self._rollback.no_side_effects(), suppress(Exception):  # the real step will show any error that matters
            prepare()
            loss = self._stepper.first_loss([copy.deepcopy(batch) for batch in batches], measure)
        return math.nan if loss is None else loss

    def _differ(self, one: Callable[[], float], other: Callable[[], float]) -> bool:
        """Only if each also repeats itself, which a step that samples on a server, say, never does."""
        is_close, losses = functools.partial(math.isclose, rel_tol=self._tolerance), (one(), other())
        is_suspect = self._context.is_main and math.isfinite(sum(losses)) and not is_close(*losses)
        if not self._context.all_reduce_max(is_suspect)[0]:
            return False
        return all(map(is_close, losses, (one(), other()))) and is_suspect

    def _can_rehearse(self) -> bool:
        """Not where that might leave a trace."""
        is_too_large = self._stepper.has_own_step and not self._rollback.can_undo_attributes()
        return not self._context.all_reduce_max(self._attributes.has_iterators or is_too_large)[0]


def _can_be_sent(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    return True
