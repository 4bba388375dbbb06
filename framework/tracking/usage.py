"""Where the time and the memory go on this rank."""

import logging
import resource
import sys
import time
from collections import deque
from typing import Any

import torch

from framework import device as devices

logger = logging.getLogger(__name__)

_STARVED_SHARE, _STARVED_SECONDS = 0.3, 10.0


class DataWait:
    """Entered around each fetch, it adds up how long the device had nothing to do.

    The host runs ahead of a GPU, so there its own wait says little. Two events in the GPU's queue tell the truth.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type != "cpu"
        self._pending: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0

    def __enter__(self) -> None:
        self._start = devices.record_event(self._device, timing=True) if self._on_gpu else time.perf_counter()

    def __exit__(self, *_: object) -> None:
        if self._on_gpu:
            self._pending.append((self._start, devices.record_event(self._device, timing=True)))
            self._add_passed()
        else:
            self._seconds += time.perf_counter() - self._start

    def take(self) -> float:
        """The seconds since the last call."""
        self._add_passed()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _add_passed(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000


class StarvationWarning:
    """Given once, when the wait for data is both a large share of the time and long enough to matter."""

    def __init__(self, num_workers: int) -> None:
        self._num_workers, self._given = num_workers, False
        self._waited = self._elapsed = 0.0
        self._is_first = True

    def note(self, waited: float, elapsed: float) -> None:
        if self._is_first:  # the loader's start lies in it
            self._is_first = False
            return
        self._waited, self._elapsed = self._waited + waited, self._elapsed + elapsed
        if not self._given and self._waited > max(_STARVED_SECONDS, _STARVED_SHARE * self._elapsed):
            self._given = True
            logger.warning(
                "Training has spent %.0f%% of its time waiting for data. If there are cores to spare, raise "
                "data.num_workers from %d: that changes no result. Otherwise make samples cheaper to load.",
                *(100 * self._waited / self._elapsed, self._num_workers),
            )


def peak_memory(device: torch.device) -> float:
    """In GiB, since the process began: what torch allocated on a GPU, or else the process's resident memory."""
    if device.type != "cpu":
        return devices.peak_memory(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
