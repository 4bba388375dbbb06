"""Calling the user's code on one micro-batch: seeded by its place in the run, and in mixed precision."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from framework.data.loading import Batch
from framework.distributed.watchdog import note_background_progress
from framework.metrics.losses import named_terms
from framework.optim.schedules import ONLY
from framework.parallel.buffers import StepBuffers
from framework.parallel.numerics import Numerics
from framework.parallel.parallelism import Parallelism
from framework.seeding import Seeder
from framework.state.current import Current
from framework.state.optimizers import Optimizers
from framework.trainer_protocol import is_overridden

Logged = dict[str, Any]


class Pass(NamedTuple):
    """A function, to be called for each of this rank's micro-batches."""

    function: Callable[[Any], Any]
    batches: Sequence[Batch]  # as they were loaded
    inputs: Sequence[Any]  # what the function gets for each
    place: tuple[Any, ...]  # the iteration, and which of its backward passes comes next


class Objective(NamedTuple):
    """What one backward pass differentiates."""

    losses: Pass
    count: Callable[[Any], Any]  # as `Trainer.loss_count`
    phase: str  # the optimizer's name

    def only(self, part: slice) -> "Objective":
        batches, inputs = self.losses.batches[part], self.losses.inputs[part]
        return self._replace(losses=self.losses._replace(batches=batches, inputs=inputs))


class Forward:
    """All forward passes go through here: a step's, an evaluation's, and those that only try something out."""

    def __init__(
        self, seeder: Seeder, numerics: Numerics, parallelism: Parallelism, current: Current, optimizers: Optimizers
    ) -> None:
        self.seeder, self.parallelism = seeder, parallelism
        self._numerics, self._current, self._optimizers = numerics, current, optimizers

    def call(self, function: Callable[[Any], Any], batch: Batch, argument: Any) -> tuple[Any, Logged]:
        """Its result, and what it has logged. The generators stay as they are."""
        with self._numerics.forward_pass():
            return self._current.call_with(batch, function, argument)

    def map(self, calls: Pass, buffers: StepBuffers) -> Iterator[tuple[Any, Logged]]:
        """With no backward pass to follow."""
        for batch, argument in zip(calls.batches, calls.inputs, strict=True):
            buffers.before_forward()
            self.seeder.seed_for_step("forward", *calls.place, batch.number)
            with torch.no_grad():
                result = self.parallelism.call(functools.partial(self.call, calls.function, batch, argument))
            note_background_progress()  # sampling for a whole step may take longer than the watchdog allows
            yield result

    def counts(self, objective: Objective) -> list[Any]:
        """These come before the losses, because counting may prepare a batch."""
        losses, counts = objective.losses, []
        if not is_overridden(objective.count):  # the default is spared the seeding
            return [None] * len(losses.batches)
        for batch, argument in zip(losses.batches, losses.inputs, strict=True):
            self.seeder.seed_for_step("forward", *losses.place, batch.number)
            counts.append(objective.count(argument))
        return counts

    def loss(self, objective: Objective, index: int) -> tuple[dict[str, torch.Tensor], Logged]:
        """The terms of one of this rank's micro-batches."""
        function, batches, inputs, place = objective.losses
        self.seeder.seed_for_step("forward", *place, batches[index].number)
        loss, logged = self.call(function, batches[index], inputs[index])
        return named_terms(loss, self.seeder.device, objective.phase or "loss"), logged

    def in_phase(self, name: str) -> AbstractContextManager[None]:
        """The other optimizers' parameters are frozen, so that no gradient is computed or sent for them."""
        return nullcontext() if name == ONLY else self._others_frozen(name)

    @contextmanager
    def _others_frozen(self, name: str) -> Iterator[None]:
        held = [p.requires_grad_(False) for p in self._optimizers.parameters_beside(name) if p.requires_grad]
        outer, self._current.phase = self._current.phase, name
        try:
            yield
        finally:
            self._current.phase = outer
            for parameter in held:
                parameter.requires_grad_(True)
