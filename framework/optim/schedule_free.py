"""Optimizers with `train()` and `eval()`, which step from one set of weights and are evaluated at another."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class ScheduleFree:
    """Does nothing for other optimizers."""

    def __init__(self) -> None:
        self._training: list[Any] = []

    def train(self, optimizers: Iterable[Any]) -> None:
        self._training = [
            optimizer
            for optimizer in optimizers
            if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
        ]
        for optimizer in self._training:
            optimizer.train()

    def eval(self) -> None:
        """For good, once a run has finished."""
        optimizers, self._training = self._training, []
        for optimizer in optimizers:
            optimizer.eval()

    def _stepped(self) -> list[torch.Tensor]:
        groups = ((optimizer, group) for optimizer in self._training for group in optimizer.param_groups)
        return [
            parameter for optimizer, group in groups for parameter in group["params"] if parameter in optimizer.state
        ]

    @contextmanager
    def evaluated(self) -> Iterator[list[torch.Tensor]]:
        """Gives the parameters that it has moved.

        They come back from a copy: `train()` would round them, and so evaluating would change the run.
        """
        optimizers, trained = self._training, [(p, p.detach().clone()) for p in self._stepped()]
        self.eval()
        try:
            yield [parameter for parameter, _ in trained]
        finally:
            self.train(optimizers)
            with torch.no_grad():
                for parameter, value in trained:
                    parameter.copy_(value)
