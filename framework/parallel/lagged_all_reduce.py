"""An all-reduce of a few numbers each step, whose result is read two steps later."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch

from framework.device import HostCopy, numbers_on_device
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
            uploaded = numbers_on_device(numbers[len(on_device) :], self._context.device)
            self._unsent.append((tag, torch.cat([torch.stack(on_device), uploaded])))
        elif self._lag:
            self._unsent.append((tag, numbers_on_device(list(map(float, numbers)), self._context.device)))
        else:
            self._sent.append((tag, list(map(float, numbers)).copy))

    def unsent(self) -> torch.Tensor | None:
        """The latest numbers, for a caller that has an all-reduce to make anyway. It then calls `note_sent`."""
        return self._unsent[0][1] if self._unsent else None

    def note_sent(self, sums: torch.Tensor) -> None:
        if self._unsent:
            self._receive(self._unsent.pop()[0], sums)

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
