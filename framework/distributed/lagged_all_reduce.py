"""An all-reduce of a few numbers each step, whose result is read two steps later."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from framework.device import HostCopy
from framework.distributed.context import ProcessContext

Tag = TypeVar("Tag")
LAG = 2  # steps


class LaggedAllReduce(Generic[Tag]):
    """By then the sums have arrived, so an ordinary step waits neither for the device nor for another rank."""

    def __init__(self, context: ProcessContext, size: int) -> None:
        self._context, self.size = context, size
        self._lag = LAG if context.world_size > 1 or context.on_accelerator else 0
        self._unsent: list[tuple[Tag, torch.Tensor]] = []  # the latest at most
        self._sent: deque[tuple[Tag, Callable[[], list[float]]]] = deque()

    def submit(self, tag: Tag, numbers: Sequence[float | torch.Tensor]) -> None:
        """Give this rank's numbers, the tensors among them first. `tag` stays here, and comes back with the sums."""
        self._send()
        if self._context.on_accelerator:
            on_device = [number for number in numbers if isinstance(number, torch.Tensor)]
            on_host = torch.tensor(numbers[len(on_device) :], dtype=torch.float32, pin_memory=True)
            uploaded = on_host.to(self._context.device, non_blocking=True)
            self._unsent.append((tag, torch.cat([torch.stack(on_device), uploaded])))
        elif self._lag:
            self._unsent.append((tag, torch.tensor(list(map(float, numbers)), dtype=torch.float32)))
        else:
            self._sent.append((tag, list(map(float, numbers)).copy))

    @contextmanager
    def sent_as_gradient_of(self, parameter: torch.Tensor) -> Iterator[None]:
        """Around a backward pass in which DDP averages that gradient. This saves the numbers a message of their own."""
        parameter.grad = self._unsent[0][1] * self._context.dp_size if self._unsent else None
        yield
        if self._unsent:
            assert parameter.grad is not None
            self._receive(self._unsent.pop()[0], parameter.grad)

    def results(self, drain: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """The sums that are old enough, or with `drain` all of them, which waits for every rank to finish its step."""
        if drain:
            self._send()
        while len(self._sent) + len(self._unsent) > (0 if drain else self._lag):
            tag, read = self._sent.popleft()
            yield tag, read()

    def _send(self) -> None:
        if self._unsent:
            tag, numbers = self._unsent.pop()
            self._receive(tag, self._context.all_reduce_sum(numbers))

    def _receive(self, tag: Tag, sums: torch.Tensor) -> None:
        self._sent.append((tag, HostCopy(sums).read))
