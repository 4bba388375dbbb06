"""Calling the trainer and its callbacks at each callback point, and saving the callbacks' state."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from framework.callbacks.building import POINTS, build_callbacks, overrides
from framework.callbacks.callback import Callback, MicroBatchObserver
from framework.checkpoint.names import under_every_name
from framework.checkpoint.store import Checkpoint
from framework.distributed.context import ProcessContext
from framework.nested import copy_to_host, fingerprint, map_tensors
from framework.parallel.buffers import Buffers, BufferSnapshot
from framework.parallel.parallelism import Parallelism
from framework.run_folder.deviations import Deviations
from framework.seeding import Seeder
from framework.shards import local
from framework.state.progress import Progress
from framework.state.user_state import gather_states, own_state
from framework.trainer_protocol import TrainerProtocol, is_overridden

logger = logging.getLogger(__name__)


class CallbackRunner:
    """At each point: the built-in callbacks, then the trainer's own method, then `train.callbacks` in their order."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        entries: Sequence[Any],
        seeder: Seeder,
        progress: Progress,
        deviations: Deviations,
        context: ProcessContext,
        parallelism: Parallelism,
    ) -> None:
        self._trainer, self._seeder, self._progress = trainer, seeder, progress
        self._deviations, self._context, self._parallelism = deviations, context, parallelism
        self.by_key = build_callbacks(entries, seeder)
        self.observers: list[MicroBatchObserver] = [
            c for c in self.by_key.values() if isinstance(c, MicroBatchObserver)
        ]
        self._built_in: list[Callback] = []
        self._listeners = {
            point: {key: callback for key, callback in self.by_key.items() if overrides(callback, point)}
            for point in POINTS
        }

    def add_built_in(self, callback: Callback) -> None:
        """One that draws no random numbers, and whose state another part of the run saves."""
        self._built_in.append(callback)

    def setup(self) -> None:
        self._call_listeners("setup")

    def before_training(self) -> None:
        self._call_all("before_training")

    def before_update(self, turn: int) -> None:
        self._call_all("before_update", turn=turn)

    def after_step(self) -> None:
        self._call_all("after_step")

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        self._call_all("after_evaluation", metrics)

    def after_training(self) -> None:
        self._call_all("after_training")

    def _call_all(self, point: str, *arguments: Any, turn: int = 0) -> None:
        for callback in self._built_in:
            getattr(callback, point)(self._trainer, *arguments)
        if is_overridden(method := getattr(self._trainer, point)):
            with self._parallelism.uneven_calls():
                method(*arguments)
        self._call_listeners(point, *arguments, turn=turn)

    def _call_listeners(self, point: str, *arguments: Any, turn: int = 0) -> None:
        iteration = 0 if point == "before_training" else self._progress.iteration  # every launch draws alike
        for key, callback in self._listeners[point].items():
            with self._own_seed(key, point, iteration, turn), self._parallelism.uneven_calls():
                getattr(callback, point)(self._trainer, *arguments)

    def _own_seed(self, key: str, *place: int | str) -> AbstractContextManager[None]:
        return self._seeder.aside("callback", key, *place) if self.by_key[key]._draws_random_numbers else nullcontext()

    @contextmanager
    def evaluating(self, model: nn.Module, is_followed_up: bool) -> Iterator[None]:
        """Calls `before_evaluation`, which may swap weights in and count on `after_evaluation` to swap them out.

        Where that call will not come, because the evaluation is no part of the run or is cut short, this undoes it.
        """
        if not self._listeners["before_evaluation"]:
            yield
            return
        undo = self._snapshot(model)
        try:
            self._call_listeners("before_evaluation")
            yield
        except BaseException:
            undo()
            raise
        if not is_followed_up:
            undo()

    def _snapshot(self, model: nn.Module) -> Callable[[], None]:
        weights = {p: local(p.detach()).to("cpu", copy=True) for p in model.parameters()}
        buffers = BufferSnapshot(Buffers(model, with_caches=True))
        restore_states = self.snapshot_states()

        def undo() -> None:
            for parameter, value in weights.items():
                local(parameter.data).copy_(value)
            buffers.restore()
            restore_states()

        return undo

    @property
    def of_user(self) -> dict[str, Callback]:
        return {key: callback for key, callback in self.by_key.items() if callback._state_follows_batches}

    def snapshot_states(self) -> Callable[[], None]:
        """Returns what puts back those that have changed by then."""
        states = {key: copy_to_host(callback.state_dict(), _owner(key)) for key, callback in self.of_user.items()}

        def restore() -> None:
            for key, state in states.items():
                if state and fingerprint(self.by_key[key].state_dict()) != fingerprint(state):
                    self._load_one(key, state)

        return restore

    @property
    def follow_evaluations(self) -> bool:
        """Whether any of the user's code is told of an evaluation, and so may let it steer the run."""
        of_trainer = is_overridden(self._trainer.after_evaluation)
        return of_trainer or bool(self._listeners["before_evaluation"] or self._listeners["after_evaluation"])

    def evaluation_weights(self) -> dict[str, torch.Tensor]:
        """Where two callbacks have one for the same name, the later wins."""
        return _weights_of([*self._built_in, *self.by_key.values()])

    def check_states(self) -> None:
        for key, callback in self.by_key.items():
            map_tensors(callback.state_dict(), lambda tensor, _: tensor, _owner(key))

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for key, callback in self.by_key.items():
            if not overrides(callback, "state_dict"):
                continue
            state, may_differ = callback.state_dict(), callback._state_follows_batches
            states[key] = gather_states(state, _owner(key), self._context) if may_differ else [state]
        weights = _weights_of(list(self.by_key.values()))
        return {"callbacks": states, "evaluation_weights": weights and under_every_name(weights, self._trainer.model)}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.is_ours:
            return
        for key, by_rank in checkpoint.get("callbacks", {}).items():
            if key in self.by_key:
                self._load_one(
                    key, own_state(by_rank, _owner(key), self._context, self._deviations, checkpoint.iteration)
                )
            else:
                logger.info("The config no longer has the callback %s, so its saved state is left behind.", key)

    def _load_one(self, key: str, state: dict[str, Any]) -> None:
        if overrides(self.by_key[key], "state_dict"):
            with self._own_seed(key, "load_state_dict"):
                self.by_key[key].load_state_dict(state)


def _owner(key: str) -> str:
    return f"The state_dict() of the callback {key}"


def _weights_of(callbacks: Sequence[Callback]) -> dict[str, torch.Tensor]:
    return {name: value for callback in callbacks for name, value in callback.evaluation_weights().items()}
