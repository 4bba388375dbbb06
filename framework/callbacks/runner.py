"""Calling the trainer and its callbacks at each callback point."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from framework.callbacks.building import POINTS, build_callbacks, overrides
from framework.callbacks.callback import Benchmark, Callback, MicroBatchObserver, UpdateJudge
from framework.parallel.parallelism import Parallelism
from framework.seeding import Seeder
from framework.trainer_protocol import TrainerProtocol, is_overridden


class CallbackRunner:
    """At each point: the built-in callbacks, then the trainer's own method, then `train.callbacks` in their order."""

    def __init__(
        self, trainer: TrainerProtocol, entries: Sequence[Any], seeder: Seeder, parallelism: Parallelism
    ) -> None:
        self._trainer, self._seeder, self._parallelism = trainer, seeder, parallelism
        self.by_key = build_callbacks(entries, seeder)
        self.of_user = {key: callback for key, callback in self.by_key.items() if callback._state_follows_batches}
        self.observers: list[MicroBatchObserver] = [
            callback for callback in self.by_key.values() if isinstance(callback, MicroBatchObserver)
        ]
        self.judges = [callback for callback in self.by_key.values() if isinstance(callback, UpdateJudge)]
        self.benchmarks = [callback for callback in self.by_key.values() if isinstance(callback, Benchmark)]
        self.built_in: list[Callback] = []  # these draw no random numbers, and another part of the run saves them
        self._listeners = {
            point: {key: callback for key, callback in self.by_key.items() if overrides(callback, point)}
            for point in POINTS
        }

    def call(self, point: str, *arguments: Any, update: int = 0) -> None:
        """`update` counts the earlier calls of `before_update` in this step."""
        for callback in self.built_in:
            getattr(callback, point)(self._trainer, *arguments)
        if self._trainer_listens(point):
            with self._parallelism.uneven_calls():
                getattr(self._trainer, point)(*arguments)
        for key, callback in self._listeners[point].items():
            iteration = 0 if point == "before_training" else self._trainer.num_iterations  # every launch draws alike
            with self._own_seed(key, point, iteration, update), self._parallelism.uneven_calls():
                getattr(callback, point)(self._trainer, *arguments)

    def is_heard(self, point: str) -> bool:
        """Whether the trainer or any of `train.callbacks` does something there."""
        return self._trainer_listens(point) or bool(self._listeners[point])

    def why_to_skip(self, phase: str, loss: float, grad_norm: float) -> str | None:
        """Every judge is asked, for each notes the step."""
        reasons = [judge.why_to_skip(self._trainer, phase, loss, grad_norm) for judge in self.judges]
        return next(filter(None, reasons), None)

    def _trainer_listens(self, point: str) -> bool:
        return point not in ("setup", "before_evaluation") and is_overridden(getattr(self._trainer, point))

    def _own_seed(self, key: str, *place: int | str) -> AbstractContextManager[None]:
        return self._seeder.aside("callback", key, *place) if self.by_key[key]._draws_random_numbers else nullcontext()

    def evaluation_weights(self, with_built_in: bool = True) -> dict[str, torch.Tensor]:
        """Where two callbacks have one for the same name, the later wins."""
        callbacks = [*(self.built_in if with_built_in else ()), *self.by_key.values()]
        return {name: value for callback in callbacks for name, value in callback.evaluation_weights().items()}

    def load_state(self, key: str, state: dict[str, Any]) -> None:
        if overrides(self.by_key[key], "state_dict"):
            with self._own_seed(key, "load_state_dict"):
                self.by_key[key].load_state_dict(state)
