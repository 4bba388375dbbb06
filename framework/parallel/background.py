"""Work that goes on beside the backward pass: on a stream of its own, or for the CPU on a thread."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from framework import device as devices

Wait = Callable[[], object]


class Background:
    """Jobs run one after another, so collectives in them keep their order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "samerun-gradients")  # which starts with its first job

    def start(self, job: Callable[[], None]) -> Wait:
        """After all work so far. Keep the tensors that the job is given until the result has been called.

        That waits for the job. On an accelerator only the current stream waits, and the host goes on.
        """
        if self._device.type == "cpu":
            return self._thread.submit(job).result
        with devices.side_stream(self._device):
            job()
            done = devices.record_event(self._device)
        return functools.partial(devices.wait_for_event, done, self._device)
