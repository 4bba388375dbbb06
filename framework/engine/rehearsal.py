"""Running `take_step` only as far as its first backward pass, to learn what that would differentiate.

The resume check, `micro_batch_size: "auto"`, BatchNorm's statistics and a replay all need a loss outside a real step.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NoReturn

from torch import nn

from framework.distributed.context import ProcessContext
from framework.engine.forward import Forward, Objective, Pass
from framework.engine.step_guard import StepGuard
from framework.parallel.buffers import StepBuffers
from framework.parallel.gathering import gather_in_order


class Reached(BaseException):
    """Ends the rehearsal. It is no `Exception`, so that the user's code lets it pass."""


class Rehearsal:
    """Stands in for the `Updater`, and leaves the optimizers and the gradients alone. The caller undoes the rest."""

    def __init__(
        self,
        phases: Collection[str],
        models: nn.Module,
        forward: Forward,
        guard: StepGuard | None,
        context: ProcessContext,
        at_backward: Callable[[Objective], None],
    ) -> None:
        """With a `context` of one process, this rank rehearses alone, as if the others had the same micro-batches."""
        self.phases, self._models, self._forward, self._guard, self._context = phases, models, forward, guard, context
        self._at_backward, self.has_reached_backward = at_backward, False

    @cached_property
    def _buffers(self) -> StepBuffers:
        return StepBuffers(self._models, self._context, refuse=lambda message: None)  # the real step will refuse

    def map(self, calls: Pass) -> list[Any]:
        assert self._guard is not None, "the default step maps nothing"
        self._buffers.begin_passes(len(calls.batches))
        results = [result for result, _ in self._forward.map(calls, self._buffers)]
        self._guard.meet("the end of step.map")  # a rank that has met an error says so there
        self._buffers.end_passes()
        return results

    def gather(self, by_number: Mapping[int, Any]) -> list[Any]:
        copies = self._forward.parallelism.context.dp_size // self._context.dp_size
        return gather_in_order(by_number, self._context) * copies

    def backward(self, objective: Objective) -> NoReturn:
        self.has_reached_backward = True
        self._at_backward(objective)  # here, while any `with` block of the user's is still open
        raise Reached

    update = backward

    def apply(self, phase: object) -> NoReturn:
        raise Reached

    grad_norm = before_optimizer_steps = apply
