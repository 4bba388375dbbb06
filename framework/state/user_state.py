"""What the user's own `state_dict` methods give, which may differ from rank to rank."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.nested import copy_to_host, fingerprint, map_tensors
from framework.run_folder.deviations import Deviations
from framework.seeding import Seeder
from framework.shards import is_sharded
from framework.trainer_protocol import TrainerProtocol

State = dict[str, Any]
_OF_TRAINER = "The trainer's state_dict()"


def gather_states(mine: State, owner: str, context: ProcessContext) -> list[State]:
    """One copy if the ranks agree on it, or else one for each. A collective."""
    if context.world_size == 1:
        return [mine]
    sharded: list[str] = []
    rest = map_tensors(mine, lambda tensor, path: sharded.append(path) if is_sharded(tensor) else tensor, owner)
    if len(set(context.all_gather_object(fingerprint(rest)))) == 1:
        return [mine]
    if sharded:
        raise UsageError(
            f"{sharded[0]} is sharded, and the rest of that state differs by rank. Keep one of the two in a callback "
            "of its own."
        )
    return context.all_gather_object(copy_to_host(mine, owner))


def own_state(
    by_rank: Sequence[State], owner: str, context: ProcessContext, deviations: Deviations, iteration: int
) -> State:
    if len(by_rank) == context.world_size:
        return by_rank[context.rank]
    if len(by_rank) > 1:
        message = f"{owner} differed between the {len(by_rank)} ranks that saved it. All now take rank 0's."
        deviations.add(iteration, "rank_state", message, stops=False)
    return by_rank[0] if by_rank else {}


class TrainerState:
    def __init__(
        self, trainer: TrainerProtocol, seeder: Seeder, deviations: Deviations, context: ProcessContext
    ) -> None:
        self._trainer, self._seeder, self._deviations, self._context = trainer, seeder, deviations, context

    def snapshot(self) -> Callable[[], None]:
        """Returns what puts the present state back."""
        before = copy_to_host(self._trainer.state_dict(), _OF_TRAINER)

        def restore() -> None:
            if before:
                self._trainer.load_state_dict(before)

        return restore

    def state_dict(self) -> dict[str, Any]:
        return {"extra": gather_states(self._trainer.state_dict(), _OF_TRAINER, self._context)}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        by_rank = checkpoint.get("extra", []) if checkpoint.is_ours else []
        if mine := own_state(by_rank, _OF_TRAINER, self._context, self._deviations, checkpoint.iteration):
            with self._seeder.aside("load_state_dict"):
                self._trainer.load_state_dict(mine)
