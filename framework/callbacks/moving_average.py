"""`ema`: an exponential moving average of the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from framework.callbacks.callback import Callback
from framework.checkpoint.mapped import release
from framework.checkpoint.names import under_every_name
from framework.checkpoint.parking import parked
from framework.config.settings import EmaSettings
from framework.nested import plain_name
from framework.shards import local
from framework.torch_compat import foreach_lerp_
from framework.trainer_protocol import TrainerProtocol


class MovingAverage(Callback):
    """Averages the parameters that train. Frozen ones and buffers are the model's own.

    It has a config key and checkpoint keys of its own, and runs before the trainer's `after_step`.
    """

    def __init__(self, model: nn.Module, settings: EmaSettings, step_was_skipped: Callable[[], bool]) -> None:
        self._model, self._settings, self._step_was_skipped = model, settings, step_was_skipped
        self._parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._averages: dict[str, torch.Tensor] = {}
        self._updates = 0

    @torch.no_grad()
    def after_step(self, trainer: TrainerProtocol) -> None:
        """A parameter's average starts from its value after its first step."""
        if self._step_was_skipped():
            return
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._averages:
                self._averages[name] = at_least_fp32(parameter).clone()
        self._updates += 1
        decay = self._settings.decay
        if self._settings.warmup:  # forget the first steps quickly
            decay = min(decay, (1 + self._updates) / (10 + self._updates))
        if self._averages:
            live = [at_least_fp32(local(self._parameters[name])) for name in self._averages]
            foreach_lerp_(list(map(local, self._averages.values())), live, 1 - decay)

    def evaluation_weights(self) -> Mapping[str, torch.Tensor]:
        return self._averages if self._settings.evaluate else {}

    def to_checkpoint(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Under "ema" are the model's `weights` with the averages in their places, ready for `load_state_dict`."""
        averaged = under_every_name(self._averages, self._model)
        return {"ema": {**weights, **averaged}, "ema_state": {"names": list(self._averages), "updates": self._updates}}

    def from_checkpoint(self, saved: Mapping[str, Any], trains: bool) -> None:
        """With no average in the checkpoint, a new one starts. A launch that does not train reads it only once."""
        state = saved.get("ema_state", {"names": [], "updates": 0})
        self._updates = state["updates"]
        averages = {name: saved["ema"][name] for name in state["names"]}
        if not trains and all(self._parameters[name].is_cpu for name in averages):
            self._averages = parked(averages)
            return
        self._averages = {}
        for name, average in averages.items():
            self._averages[name] = average.to(self._parameters[name].device, copy=True)
            release(average)


def at_least_fp32(parameter: torch.Tensor) -> torch.Tensor:
    """In half precision a slow average would never move."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
