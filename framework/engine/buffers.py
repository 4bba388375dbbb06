"""Buffers move once a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.distributed.collectives import copy_from_rank_zero


class Buffers:
    """Every micro-batch starts from the step's buffers, and all ranks keep micro-batch 0's result.

    Otherwise BatchNorm's statistics would depend on the process count. Buffers that stay out of the state dict are
    caches, and are left alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def begin_step(self, will_rewind: bool) -> None:
        self._at_start = self._copies() if will_rewind else []
        self._first_result: list[torch.Tensor] = []
        self._passes = 0

    def before_forward(self) -> None:
        if self._passes == 1:
            self._first_result = self._copies()
        if self._passes >= 1:
            self._restore(self._at_start)
        self._passes += 1

    def end_step(self) -> None:
        if self._passes > 1:
            self._restore(self._first_result)
        copy_from_rank_zero(self.current())  # waits for rank 0, which has micro-batch 0

    def undo_step(self) -> None:
        self._restore(self._at_start)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Some modules update their buffers in eval mode too. How often a run evaluates must not change it."""
        before = self._copies()
        try:
            yield
        finally:
            self._restore(before)

    def current(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._slots]  # looked up anew: a module may rebind one

    def _copies(self) -> list[torch.Tensor]:
        return [buffer.detach().clone() for buffer in self.current()]

    @torch.no_grad()
    def _restore(self, values: list[torch.Tensor]) -> None:
        for (module, name), value in zip(self._slots, values, strict=True):
            buffer = getattr(module, name)
            if buffer.shape == value.shape:
                buffer.copy_(value)
            else:
                setattr(module, name, value.clone())
