"""Ranks decide together, a little late."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from framework.device import HostCopy
from framework.distributed.collectives import sum_over_ranks
from framework.distributed.context import world
from framework.distributed.signals import STOP_SIGNALS

Tag = TypeVar("Tag")
SEATS = 7 + len(STOP_SIGNALS)  # the numbers that a rank casts


class Ballot(Generic[Tag]):
    """Adds up a few numbers over the ranks each step, and gives the sums two steps later.

    By then they have arrived, so an ordinary step waits neither for the device nor for another rank.
    """

    def __init__(self) -> None:
        self._world = world()
        self._on_gpu = self._world.device.type != "cpu"
        self._lag = 2 if self._world.size > 1 or self._on_gpu else 0
        self._unsent: list[tuple[Tag, torch.Tensor]] = []  # the latest at most
        self._sent: deque[tuple[Tag, Callable[[], list[float]]]] = deque()

    def cast(self, tag: Tag, on_device: Sequence[torch.Tensor], on_host: Sequence[float]) -> None:
        """Give this rank's numbers. `tag` stays here, and comes back with their sums."""
        self._send()
        if self._on_gpu:
            known = torch.tensor(on_host, dtype=torch.float32, pin_memory=True)
            votes = torch.cat([torch.stack(list(on_device)), known.to(self._world.device, non_blocking=True)])
            self._unsent.append((tag, votes))
            return
        numbers = [*map(float, on_device), *on_host]
        if self._lag:
            self._unsent.append((tag, torch.tensor(numbers, dtype=torch.float32)))
        else:
            self._sent.append((tag, numbers.copy))

    @contextmanager
    def riding(self, carrier: torch.Tensor) -> Iterator[None]:
        """Around a backward pass in which DDP averages `carrier.grad`. That saves the numbers their own message."""
        carrier.grad = self._unsent[0][1] * self._world.size if self._unsent else None
        yield
        if self._unsent:
            assert carrier.grad is not None
            self._receive(self._unsent.pop()[0], carrier.grad)

    def count(self, drain: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """The sums that are old enough, or with `drain` all of them, which waits for every rank to finish its step."""
        if drain:
            self._send()
        while len(self._sent) + len(self._unsent) > (0 if drain else self._lag):
            tag, read = self._sent.popleft()
            yield tag, read()

    def _send(self) -> None:
        if self._unsent:
            tag, votes = self._unsent.pop()
            self._receive(tag, sum_over_ranks(votes))

    def _receive(self, tag: Tag, sums: torch.Tensor) -> None:
        self._sent.append((tag, HostCopy(sums).read))
