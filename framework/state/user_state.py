"""What the `state_dict` methods of the trainer and its callbacks give, which may differ from rank to rank."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from framework.callbacks.building import overrides
from framework.callbacks.runner import CallbackRunner
from framework.checkpoint.names import under_every_name
from framework.checkpoint.store import Checkpoint
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.nested import copy_to_host, fingerprint, map_tensors
from framework.seeding import Seeder
from framework.shards import is_sharded
from framework.state.deviations import Deviations
from framework.trainer_protocol import TrainerProtocol

logger = logging.getLogger(__name__)

State = dict[str, Any]
_OF_TRAINER = "The trainer's state_dict()"


class UserState:
    """A checkpoint has one copy of each state if the ranks agree on it, and else one for each rank."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        callbacks: CallbackRunner,
        seeder: Seeder,
        deviations: Deviations,
        context: ProcessContext,
    ) -> None:
        self._trainer, self._callbacks, self._seeder = trainer, callbacks, seeder
        self._deviations, self._context = deviations, context

    def snapshot(self) -> Callable[[], None]:
        """Returns what puts the present states back."""
        before = copy_to_host(self._trainer.state_dict(), _OF_TRAINER)
        restore_callbacks = self.snapshot_callbacks()

        def restore() -> None:
            if before:
                self._trainer.load_state_dict(before)
            restore_callbacks()

        return restore

    def snapshot_callbacks(self) -> Callable[[], None]:
        callbacks = self._callbacks.of_user
        states = {key: copy_to_host(callback.state_dict(), _owner(key)) for key, callback in callbacks.items()}

        def restore() -> None:
            for key, state in states.items():
                if state and fingerprint(callbacks[key].state_dict()) != fingerprint(state):
                    self._callbacks.load_state(key, state)

        return restore

    def check_callbacks_can_be_saved(self) -> None:
        for key, callback in self._callbacks.by_key.items():
            map_tensors(callback.state_dict(), lambda tensor, _: tensor, _owner(key))

    def state_dict(self) -> dict[str, Any]:
        of_trainer, states = self._gather(self._trainer.state_dict(), _OF_TRAINER), {}
        for key, callback in self._callbacks.by_key.items():
            if overrides(callback, "state_dict"):
                state = callback.state_dict()
                states[key] = self._gather(state, _owner(key)) if key in self._callbacks.of_user else [state]
        weights = self._callbacks.evaluation_weights(with_built_in=False)
        evaluated = weights and under_every_name(weights, self._trainer.model)
        return {"extra": of_trainer, "callbacks": states, "evaluation_weights": evaluated}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        if mine := self._own(checkpoint["extra"], _OF_TRAINER, checkpoint.iteration):
            with self._seeder.aside("load_state_dict"):
                self._trainer.load_state_dict(mine)
        for key, by_rank in checkpoint["callbacks"].items():
            if key in self._callbacks.by_key:
                self._callbacks.load_state(key, self._own(by_rank, _owner(key), checkpoint.iteration))
            else:
                logger.info("The config no longer has the callback %s, so its saved state is left behind.", key)

    def _gather(self, mine: State, owner: str) -> list[State]:
        """A collective."""
        if self._context.world_size == 1:
            return [mine]
        sharded: list[str] = []
        rest = map_tensors(mine, lambda tensor, path: sharded.append(path) if is_sharded(tensor) else tensor, owner)
        if len(set(self._context.all_gather_object(fingerprint(rest)))) == 1:
            return [mine]
        if sharded:
            raise UsageError(
                f"{sharded[0]} is sharded, and the rest of that state differs by rank. Keep one of the two in a "
                "callback of its own."
            )
        return self._context.all_gather_object(copy_to_host(mine, owner))

    def _own(self, by_rank: Sequence[State], owner: str, iteration: int) -> State:
        if len(by_rank) == self._context.world_size:
            return by_rank[self._context.rank]
        if len(by_rank) > 1:
            message = f"{owner} differed between the {len(by_rank)} ranks that saved it. All now take rank 0's."
            self._deviations.note("rank_state", message, iteration)
        return by_rank[0] if by_rank else {}


def _owner(key: str) -> str:
    return f"The state_dict() of the callback {key}"
