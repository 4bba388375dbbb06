"""Around a `take_step` that the user wrote: keeping its result the same on any number of processes.

Its own code runs on every rank, with the same random numbers and without gradients. Only the methods of `Step` know
about micro-batches, so whatever would go around them is made to work or is refused here.
"""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from framework.checkpoint.frozen import checksum
from framework.distributed.context import ProcessContext
from framework.engine.forward import Forward
from framework.errors import UsageError, abridge
from framework.parallel.buffers import Buffers
from framework.seeding import generator_states, set_generator_states
from framework.torch_compat import version_of


class RanksParted(UsageError):
    """Raised on all ranks together."""


class StepGuard:
    """For one iteration."""

    def __init__(
        self, models: nn.Module, forward: Forward, context: ProcessContext, iteration: int, compares_buffers: bool
    ) -> None:
        """`compares_buffers` waits for the device, so it is for a few steps only."""
        self._models, self._seeder, self._parallelism = models, forward.seeder, forward.parallelism
        self._context, self._iteration, self._compares_buffers = context, iteration, compares_buffers
        self._is_open = False  # whether take_step's own code is running
        self._is_in_backward = False
        self._calls = self._loops = 0
        self._open_loops: list[object] = []
        self._written_in_loops: set[str] = set()

    @contextmanager
    def around_take_step(self, before_optimizer: Callable[[Optimizer], None]) -> Iterator[None]:
        """`before_optimizer` hears of each optimizer that take_step steps by itself."""

        def hook(optimizer: Optimizer, *_: Any) -> None:
            stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            if self._is_open and not stepped.isdisjoint(self._models.parameters()):
                self._check_loops()
                before_optimizer(optimizer)

        self._is_open = True
        try:
            with torch.no_grad(), register_optimizer_step_pre_hook(hook):
                yield
        except RuntimeError as error:
            if "does not require grad" not in str(error) or self._is_in_backward:
                raise
            raise UsageError(
                "take_step and step.map run without gradients. For those of the weights, call step.backward, which "
                "sums them over the ranks. For those of an input, use `with torch.enable_grad():`.\n"
                f"torch says: {error}"
            ) from error
        finally:
            self._is_open = False
        self._check_loops()
        self.meet("the end of take_step")

    @contextmanager
    def calling(self, method: str, phase: str) -> Iterator[None]:
        """Around a method of `Step`."""
        if not self._is_open:
            raise UsageError(
                f"step.{method} belongs in take_step itself, where every rank comes to it once. It cannot be called "
                "from a loss, from a function of step.map, from a callback, or after the iteration."
            )
        self._check_loops()
        self.meet(f"step.{method}({phase and f'phase={phase!r}'})")
        self._is_open, self._calls, self._loops = False, self._calls + 1, 0
        self._is_in_backward = method != "map"  # and stays so if that raises
        try:
            with torch.enable_grad():
                yield
        finally:
            self._is_open = True
        self._is_in_backward = False
        if method == "map":  # which has left the generators as this rank's last micro-batch did
            self._seeder.seed_for("after map", self._iteration, self._calls)

    def meet(self, place: str) -> None:
        """Waits for every rank to come to the same place. The hosts do that, and no device is waited for."""
        self._parallelism.wait_for_calls()
        if self._context.world_size == 1:
            return
        buffers = self._buffers() if self._compares_buffers else {}
        mine = place, {name: checksum(buffer) for name, buffer in buffers.items()}
        code = zlib.crc32(repr(mine).encode())
        highest, minus_lowest = self._context.all_reduce_max(code, -code)
        if highest != -minus_lowest:
            self._explain(mine)

    def _explain(self, mine: tuple[str, dict[str, Any]]) -> None:
        (first, of_first), *others = self._context.all_gather_object(mine)
        for rank, (place, _) in enumerate(others, start=1):
            if place != first:
                raise RanksParted(
                    f"In take_step, rank 0 has come to {first}, and rank {rank} to {place}. Every rank must call the "
                    "same methods of the step. Decide from what step.gather gives, which is the same on all."
                )
        names = sorted({name for _, theirs in others for name, _ in theirs.items() ^ of_first.items()})
        raise RanksParted(
            f"take_step has given each rank its own values of the buffer {abridge(names, 4)}, so the result depends on "
            "the process count. Call models in step.map, and compute a buffer from what step.gather gives."
        )

    def _buffers(self) -> dict[str, torch.Tensor]:
        current = Buffers(self._models).current()
        return {".".join(filter(None, slot)): buffer for slot, buffer in current.items() if buffer is not None}

    # Loops over `step.batches`, and over what `step.map` returns.

    def watched(self, numbers: Sequence[int], items: list[Any]) -> list[Any]:
        return _PerMicroBatch(items, functools.partial(self._each, numbers))

    def _each(self, numbers: Sequence[int], items: list[Any]) -> Iterator[Any]:
        """Each turn of a loop draws by its micro-batch's number, and the code after the loop as if there was none."""
        if not self._is_open or len(items) != len(numbers):  # the list may have been kept, or added to
            yield from items
            return
        self._loops += 1
        loop, key = self._loops, object()
        if not self._open_loops:
            self._before_loops = generator_states(self._seeder.device), self._versions()
        self._open_loops.append(key)
        try:
            for number, item in zip(numbers, items, strict=True):
                self._seeder.seed_for("loop", self._iteration, self._calls, loop, number)
                yield item
        finally:  # also for a loop that is left early, where no error could be raised
            if key in self._open_loops:
                self._end_loops(self._open_loops.index(key))

    def listed(self, values: Iterable[Any]) -> list[Any]:
        outer = len(self._open_loops)
        items = list(values)
        self._end_loops(outer)
        return items

    def _end_loops(self, first: int) -> None:
        """That one, and all that began after it: `zip` runs only one of its iterators to the end."""
        ended, self._open_loops = self._open_loops[first:], self._open_loops[:first]
        if ended and not self._open_loops:
            generators, versions = self._before_loops
            set_generator_states(generators, self._seeder.device)
            self._written_in_loops |= {name for name, _ in self._versions().items() - versions.items()}

    def _check_loops(self) -> None:
        if self._open_loops:
            raise UsageError(
                "A method of the step was called in a loop over micro-batches, whose length depends on the process "
                "count. Each method goes through all micro-batches by itself, so call it outside the loop."
            )
        if self._written_in_loops:
            raise UsageError(
                f"A loop over micro-batches has changed {abridge(sorted(self._written_in_loops), 4)}, and each rank "
                "has only some of them. Call models in step.map, get gradients from step.backward, and "
                "compute other values from what step.gather gives."
            )

    def _versions(self) -> dict[str, tuple[int, int]]:
        parameters = dict(self._models.named_parameters())
        gradients = {f"the gradient of {name}": p.grad for name, p in parameters.items() if p.grad is not None}
        tensors = {**self._buffers(), **parameters, **gradients}
        return {name: (id(tensor), version_of(tensor)) for name, tensor in tensors.items()}


class _PerMicroBatch(list[Any]):
    """A list whose loops the guard sees."""

    __slots__ = ("_each",)

    def __init__(self, items: list[Any], each: Callable[[list[Any]], Iterator[Any]]) -> None:
        super().__init__(items)
        self._each = each

    def __iter__(self) -> Iterator[Any]:
        return self._each(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list."""
        return list, (self[:],)
