"""Ranks decide together, a little late."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from framework.distributed.context import world

Tag = TypeVar("Tag")


class Ballot(Generic[Tag]):
    """Adds up a few numbers over the ranks each step, and gives the sums two steps later.

    By then they have arrived, so an ordinary step waits neither for the device nor for another rank.
    """

    def __init__(self) -> None:
        self._world = world()
        self._lag = 2 if self._world.size > 1 or self._world.device.type == "cuda" else 0
        self._open: deque[tuple[Tag, torch.Tensor, Any]] = deque()

    def cast(self, tag: Tag, on_device: Sequence[torch.Tensor], on_host: Sequence[float]) -> None:
        """Send this rank's numbers. `tag` stays here, and comes back with their sums."""
        on_gpu = self._world.device.type == "cuda"
        known = torch.tensor(on_host, dtype=torch.float32, pin_memory=on_gpu)
        votes = torch.cat([torch.stack(list(on_device)), known.to(self._world.device, non_blocking=True)])
        arrival: Any = dist.all_reduce(votes, async_op=True) if self._world.size > 1 else None
        if on_gpu:
            if arrival is not None:
                arrival.wait()  # makes the GPU's stream wait, not the host
            votes = votes.to("cpu", non_blocking=True)
            arrival = torch.cuda.Event()
            arrival.record()
        self._open.append((tag, votes, arrival))

    def count(self, drain: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """The sums that are old enough, or with `drain` all of them, which waits for every rank to finish its step."""
        while len(self._open) > (0 if drain else self._lag):
            tag, votes, arrival = self._open.popleft()
            if self._world.device.type == "cuda":
                arrival.synchronize()
            elif arrival is not None:
                arrival.wait()
            yield tag, votes.tolist()
