"""`gradual_unfreezing`: parts of the model start to train one after another (Howard and Ruder, 2018)."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from framework.callbacks.callback import Callback
from framework.config.settings import Length, Patterns, Section
from framework.config.validation import validate
from framework.errors import UsageError
from framework.optim.groups import frozen_by
from framework.trainer_protocol import TrainerProtocol


class _Stage(Section):
    """Which parameters thaw, and when."""

    match: Patterns
    at: Length


class GradualUnfreezing(Callback):
    """Each stage's parameters are frozen until its point. Of several stages that match one, the earliest thaws it."""

    _draws_random_numbers = _state_follows_batches = False

    def __init__(self, stages: Sequence[dict[str, Any]]) -> None:
        if not isinstance(stages, list | tuple):
            raise UsageError('gradual_unfreezing.stages should be a list, like [{"match": "body", "at": "2ep"}].')
        self._stages = [
            (validate(_Stage, stage, ("gradual_unfreezing", "stages", str(number))).match, stage["at"])
            for number, stage in enumerate(stages)
        ]

    def before_training(self, trainer: TrainerProtocol) -> None:
        for_good, self._waiting = frozen_by(trainer.model, trainer.settings.optim.freeze), []
        for patterns, at in self._stages:
            parts = frozen_by(trainer.model, patterns, "gradual_unfreezing.stages") - for_good
            if not parts:
                raise UsageError(
                    f"optim.freeze keeps all of {' and '.join(patterns)} frozen for the whole run, so "
                    "gradual_unfreezing cannot train it. Take it out of optim.freeze: a stage freezes its own parts."
                )
            _set_training(parts, False)
            self._waiting.append((at, parts))
        self.after_step(trainer)

    def after_step(self, trainer: TrainerProtocol) -> None:
        for at, parts in self._waiting:
            if trainer.has_reached(at):
                _set_training(parts, True)
        self._waiting = [(at, parts) for at, parts in self._waiting if not trainer.has_reached(at)]


def _set_training(parts: set[nn.Parameter | nn.Module], trains: bool) -> None:
    for part in parts:
        if isinstance(part, nn.Module):
            part.train(trains)
        else:
            part.requires_grad_(trains)
