"""What `Trainer.take_step` is given."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from framework.data.loading import Batch
from framework.engine.forward import Objective, Pass
from framework.engine.step_guard import StepGuard
from framework.errors import UsageError, abridge, suggest
from framework.optim.schedules import ONLY
from framework.trainer_protocol import TrainerProtocol

_UNGUARDED = nullcontext()


class Work(Protocol):
    """Does what a `Step` is asked for: the `Updater` in earnest, or a `Rehearsal`."""

    @property
    def phases(self) -> Collection[str]: ...

    def map(self, calls: Pass) -> list[Any]: ...
    def gather(self, by_number: Mapping[int, Any]) -> list[Any]: ...
    def backward(self, objective: Objective) -> None: ...
    def grad_norm(self, phase: str) -> torch.Tensor: ...
    def apply(self, phase: str) -> bool: ...
    def update(self, objective: Objective) -> bool: ...


class Step:
    """One iteration, as `Trainer.take_step` gets it. See docs/guides/custom-steps.md.

    Every rank must call the same methods in the same order. With several optimizers, `phase` names the one that a call
    is for.
    """

    def __init__(
        self, trainer: TrainerProtocol, batches: Sequence[Batch], iteration: int, work: Work, guard: StepGuard | None
    ) -> None:
        self._trainer, self._batches, self._iteration = trainer, batches, iteration
        self._work, self._guard = work, guard
        self._backwards = 0

    @property
    def batches(self) -> list[Any]:
        """This rank's micro-batches, as a list, on the device. It is empty if there are fewer of them than ranks."""
        return self._watched([batch.data for batch in self._batches])

    @property
    def numbers(self) -> list[int]:
        """The place of each of this rank's micro-batches in a list that `gather` returns."""
        return [batch.number for batch in self._batches]

    def map(self, function: Callable[[Any], Any], batches: Iterable[Any] | None = None) -> list[Any]:
        """Return the function's result for each of `batches`, which by default are this rank's micro-batches.

        It runs without gradients, in mixed precision, and under the seed of that micro-batch's next forward pass. It
        may call any model any number of times, sharded or not.
        """
        calls = self._pass(function, batches, "map")
        with self._calling("map"):
            return self._watched(self._work.map(calls))

    def gather(self, values: Iterable[Any]) -> list[Any]:
        """From a value for each of this rank's micro-batches, make a list of those of all micro-batches, in order.

        Every rank gets the same list, of copies with no gradients.
        """
        by_number = dict(zip(self.numbers, self._one_each(values, "gather"), strict=True))
        with self._calling("gather"):
            return self._work.gather(by_number)

    def backward(
        self,
        batches: Iterable[Any] | None = None,
        loss: Callable[[Any], Any] | None = None,
        *,
        count: Callable[[Any], Any] | None = None,
        phase: str | None = None,
    ) -> None:
        """Set the gradients to those of the mean loss over the whole step, on all ranks. They are not clipped yet.

        `batches` has an item for each of this rank's micro-batches, and by default these themselves. `loss` is called
        with each, and so is `count`. Their defaults are the trainer's `compute_loss` and `loss_count`.
        """
        objective = self._objective(batches, loss, count, phase, "backward")
        with self._calling("backward", objective.phase):
            self._work.backward(objective)

    def grad_norm(self, *, phase: str | None = None) -> torch.Tensor:
        """Return the norm of the gradients. Under `train.bitwise` it has the same bits, sharded or not."""
        name = self._phase(phase, "grad_norm")
        with self._calling("grad_norm", name):
            return self._work.grad_norm(name)

    def apply(self, *, phase: str | None = None) -> bool:
        """Clip the gradients, call `before_update`, and step the optimizer.

        Returns False if there was no gradient, or if `train.on_nonfinite` or `skip_spikes` has skipped the update.
        """
        name = self._phase(phase, "apply")
        with self._calling("apply", name):
            return self._work.apply(name)

    def update(
        self,
        batches: Iterable[Any] | None = None,
        loss: Callable[[Any], Any] | None = None,
        *,
        count: Callable[[Any], Any] | None = None,
        phase: str | None = None,
    ) -> bool:
        """`backward`, and then `apply`."""
        objective = self._objective(batches, loss, count, phase, "update")
        with self._calling("update", objective.phase):
            return self._work.update(objective)

    def _watched(self, items: list[Any]) -> list[Any]:
        return self._guard.watched(self.numbers, items) if self._guard else items

    def _calling(self, method: str, phase: str = ONLY) -> AbstractContextManager[None]:
        return self._guard.calling(method, phase) if self._guard else _UNGUARDED

    def _objective(
        self,
        batches: Iterable[Any] | None,
        loss: Callable[[Any], Any] | None,
        count: Callable[[Any], Any] | None,
        phase: str | None,
        method: str,
    ) -> Objective:
        losses = self._pass(self._trainer.compute_loss if loss is None else loss, batches, method)
        self._backwards += 1
        return Objective(losses, self._trainer.loss_count if count is None else count, self._phase(phase, method))

    def _pass(self, function: Callable[[Any], Any], batches: Iterable[Any] | None, method: str) -> Pass:
        if not callable(function):
            raise UsageError(
                f"step.{method} was given a {type(function).__name__} where it needs a function, which it calls for "
                "each micro-batch."
            )
        inputs = [batch.data for batch in self._batches] if batches is None else self._one_each(batches, method)
        place = (self._iteration, f"turn {self._backwards}") if self._backwards else (self._iteration,)
        return Pass(function, self._batches, inputs, place)

    def _one_each(self, values: Iterable[Any], method: str) -> list[Any]:
        is_one_value = isinstance(values, torch.Tensor | Mapping | str) or not isinstance(values, Iterable)
        listed = [] if is_one_value else (self._guard.listed if self._guard else list)(values)
        if is_one_value or len(listed) != len(self._batches):
            given = f"one {type(values).__name__}" if is_one_value else f"{len(listed)} item(s)"
            raise UsageError(
                f"step.{method} was given {given}, and this rank has {len(self._batches)} micro-batch(es). Give a list "
                "with an item for each of step.batches, such as step.map returns."
            )
        return listed

    def _phase(self, phase: str | None, method: str) -> str:
        name, phases = ONLY if phase is None else phase, self._work.phases
        if name in phases:
            return name
        if phase is None:
            raise UsageError(f"There are several optimizers, so give step.{method} a phase: {abridge(phases, 8)}.")
        if ONLY in phases:
            raise UsageError(f"The one optimizer has no name, so leave phase={phase!r} out of step.{method}.")
        raise UsageError(f"The phase {phase!r} is not an optimizer. {suggest(phase, phases)}")
