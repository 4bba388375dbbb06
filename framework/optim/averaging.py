"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from framework.config.settings import EmaSettings
from framework.nested import plain_name


class MovingAverage:
    """Averages the parameters that train. Frozen ones and buffers are the model's own."""

    def __init__(self, model: nn.Module, settings: EmaSettings) -> None:
        self._model, self._settings = model, settings
        self._parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._averages: dict[str, torch.Tensor] = {}
        self._updates = 0

    @torch.no_grad()
    def update(self) -> None:
        """After each step. A parameter's average starts from its value after its first."""
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._averages:
                self._averages[name] = _precise(parameter).clone()
        self._updates += 1
        decay = self._settings.decay
        if self._settings.warmup:  # forget the first steps quickly
            decay = min(decay, (1 + self._updates) / (10 + self._updates))
        if self._averages:
            live = [_precise(self._parameters[name]) for name in self._averages]
            torch._foreach_lerp_(list(self._averages.values()), live, 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        trained = {name: self._parameters[name].detach().clone() for name in self._averages}
        self._copy_to_model(self._averages)
        try:
            yield
        finally:
            self._copy_to_model(trained)

    @torch.no_grad()
    def _copy_to_model(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            self._parameters[name].copy_(value)

    def state_dict(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Under "ema" are the model's `weights` with the averages in their places, ready for `load_state_dict`."""
        averages = {self._parameters[name]: average for name, average in self._averages.items()}
        named = self._model.named_parameters(remove_duplicate=False)
        averaged = {plain_name(name): averages[parameter] for name, parameter in named if parameter in averages}
        return {"ema": {**weights, **averaged}, "ema_state": {"names": list(self._averages), "updates": self._updates}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """With no average in the checkpoint, a new one starts."""
        state = saved.get("ema_state", {"names": [], "updates": 0})
        self._updates = state["updates"]
        self._averages = {name: saved["ema"][name].to(self._parameters[name].device) for name in state["names"]}


def _precise(parameter: torch.Tensor) -> torch.Tensor:
    """In half precision a slow average would never move."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
