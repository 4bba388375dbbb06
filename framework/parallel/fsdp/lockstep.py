"""Before each collective of a sharded model, the ranks agree on which it is.

FSDP expects every rank to call the same units in the same order, and otherwise hangs, or mixes up their weights. Here a
rank that has no work left joins the collectives of the others. That pads a step or an evaluation without running any of
the user's code. The agreement is between the hosts, so nobody waits for a device. An ordinary step follows a routine,
and so does not wait for the hosts either: see `routine.py`.

All sharded models of a process share one lockstep. A number that is computed from a weight does not tell which model it
comes from, and one trainer's code may call another trainer's model.
"""

import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.fsdp.routine import (
    ACTIONS,
    GATHER,
    GATHER_WITHOUT_GRAPH,
    MEET,
    REDUCE,
    Act,
    Follower,
    Request,
    Routine,
)
from framework.shards import is_sharded, whole

logger = logging.getLogger(__name__)

PATIENCE = timedelta(seconds=20)  # before a warning
_NOTHING = -(2**62)
_URGENCY = {GATHER_WITHOUT_GRAPH: 0, GATHER: 1, REDUCE: 2, MEET: 2}  # the lowest goes first
_CODES = 6  # in a message: for each urgency, the highest request and minus the lowest
_ON_EVERY_RANK = (
    "Use it on every rank. One rank alone may call it in a method such as after_evaluation, unless the others wait for "
    "it in a barrier."
)


class Lockstep:
    """The ranks' agreement, through one small all-reduce between the hosts for each request."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self._group = context.new_host_group()  # so that no message of ours can be taken for one of the user's
        self._names: list[str] = []
        self._joins: list[weakref.WeakMethod[Act]] = []
        self._most_parameters, self._timeout = 0, timedelta(0)
        self._is_training = False  # otherwise ranks that want different units take turns
        self._agreed: list[Request] = []  # in this wave of training
        self._follower: Follower | None = None
        self.builds_graph = False  # whether the gather to come is for a forward pass with gradients
        self.is_expected = False  # whether Samerun made this call of the model, and so knows that all ranks will come

    def add_units(self, names: Sequence[str], most_parameters: int, join: Act, timeout: float) -> int:
        """Takes in a model on every rank, and returns the number of its first unit.

        `join` is the model's method that takes part in another rank's collective. It does not keep the model alive.
        """
        first = len(self._names)
        self._names += names
        self._joins += [weakref.WeakMethod(join)] * len(names)
        self._most_parameters = max(self._most_parameters, most_parameters)
        self._timeout = max(self._timeout, timedelta(seconds=timeout))
        return first

    @contextmanager
    def training(self, routine: Routine) -> Iterator[None]:
        """Around a wave of micro-batches, which must end with `finish`."""
        follower = Follower(routine, self._group, self._most_parameters, self._join) if routine.requests else None
        self._is_training, self._agreed, self._follower = True, [], follower
        try:
            yield
        finally:
            self._is_training, self._follower = False, None
        if follower is None:
            routine.learn(self._agreed)
        elif follower.is_broken or self._agreed:
            routine.forget()

    def agree_to_gather(self, unit: int) -> None:
        """Returns once it is this unit's turn."""
        request = Request(unit, GATHER_WITHOUT_GRAPH if self._is_training and not self.builds_graph else GATHER)
        if self._follower is None or not self._follower.follows(request):
            self._leave_routine()
            is_behind = self._follower is not None and self._follower.catches_up(request)
            self._agree(request._replace(action=GATHER_WITHOUT_GRAPH) if is_behind else request)

    def reduce(self, request: Request, act: Act) -> None:
        """Calls `act` with the parameters that any rank has named: now, or at the latest in `finish`."""
        if self._follower is None or not self._follower.follows(request, act):
            self._leave_routine()
            act(self._agree(request))

    def finish(self) -> None:
        """Join the collectives of the other ranks, until each of them has called this too."""
        self._leave_routine(has_finished=True)
        while (agreed := self._exchange(None)) is not None:
            self._join(agreed)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """For the user's code, which may not be asking on every rank. No rank can join without knowing the tensor."""
        if is_sharded(tensor):
            self._leave_routine()
            self._agree(Request(0, MEET))
        return whole(tensor)  # type: ignore[no-any-return]

    def _leave_routine(self, has_finished: bool = False) -> None:
        for request, act in self._follower.leave(has_finished) if self._follower else ():
            act(self._agree(request))

    def _agree(self, request: Request) -> Request:
        """Returns once it is this request's turn, with the parameters that any rank has named."""
        while (agreed := self._exchange(request)) is not None and agreed[:2] != request[:2]:
            self._join(agreed)
        assert agreed is not None
        return agreed

    def _join(self, request: Request) -> None:
        if (join := self._joins[request.unit]()) is None:
            raise UsageError("Another rank uses a sharded model that this rank has deleted. Keep it on every rank.")
        join(request)

    def _exchange(self, mine: Request | None) -> Request | None:
        if self._context.world_size == 1:
            return mine
        agreed = self._highest(mine)
        if agreed is not None and self._is_training:
            self._agreed.append(Request(agreed.unit, agreed.action))
        return agreed

    def _highest(self, mine: Request | None) -> Request | None:
        """The highest of the ranks' most urgent requests.

        In training, gathers that add nothing to the graph come first, as for `generate`. The other ranks join them, and
        so meet again at the next request that must be the same on all. Sums come last, because a rank that still has
        a unit from such a call does not ask for it again.
        """
        ranks = self._context.world_size
        numbers = [_NOTHING] * _CODES + [mine is None]
        if mine is not None:
            code, place = (mine.unit * ACTIONS + mine.action) * ranks + self._context.rank, 2 * _URGENCY[mine.action]
            numbers[place : place + 2] = code, -code
            numbers += mine.parameters
        message = torch.tensor(numbers + [0] * (_CODES + 1 + self._most_parameters - len(numbers)))
        work = dist.all_reduce(message, dist.ReduceOp.MAX, self._group, async_op=True)
        if mine is None or self.is_expected:
            work.wait()  # for every rank's next request
        else:
            self._wait(work)
        numbers = message.tolist()
        any_has_finished, *parameters = numbers[_CODES:]
        if not (wanted := [code for code in numbers[:_CODES] if code != _NOTHING]):
            return None
        highest, minus_lowest = wanted[:2]
        unit, action = divmod(highest // ranks, ACTIONS)
        if action == MEET and any_has_finished:
            raise UsageError(
                f"Rank {highest % ranks} wants a number that is computed from a sharded weight or gradient, and not "
                "every rank does. In compute_loss that happens once a rank has run out of micro-batches. Compute it on "
                "every rank, in a method such as after_step."
            )
        if self._is_training and action != GATHER_WITHOUT_GRAPH and highest // ranks != -minus_lowest // ranks:
            raise UsageError(
                f"The ranks call different units of the sharded model: {self._describe(-minus_lowest)}, while "
                f"{self._describe(highest)}. In training, all micro-batches must call the same units in the same "
                "order. In distributed.shard.modules, name only modules that always run, such as those around these. "
                "Or make the uneven calls in step.map."
            )
        return Request(unit, action, list(map(bool, parameters)))

    def _describe(self, code: int) -> str:
        request, rank = divmod(code, self._context.world_size)
        unit, action = divmod(request, ACTIONS)
        name = self._names[unit]
        return f"rank {rank} " + ("reads a weight", f"needs {name}", f"is in the backward pass of {name}")[action]

    def _wait(self, work: Any) -> None:
        """After a use of the model by the user's code. The others may be slow, or may never come."""
        if _ends_within(work, min(PATIENCE, self._timeout)):
            return
        if self._timeout > PATIENCE:
            logger.warning(
                "This rank has used the sharded model, and has waited %.0f s for the other ranks. If they are only "
                "slow, the run will go on. If not, it ends after distributed.timeout. %s",
                *(PATIENCE.total_seconds(), _ON_EVERY_RANK),
            )
            if _ends_within(work, self._timeout - PATIENCE):
                return
        raise UsageError(
            "This rank has used the sharded model, and the other ranks, which have the rest of its weights, have not "
            f"come within distributed.timeout ({self._timeout.total_seconds():g} s). {_ON_EVERY_RANK}"
        )


def _ends_within(work: Any, limit: timedelta) -> bool:
    try:
        work.wait(max(limit, timedelta(milliseconds=1)))  # to torch, zero means no limit
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises again if the collective itself has failed, as when a rank has died
    return True


@functools.cache
def lockstep_of(context: ProcessContext) -> Lockstep:
    """The one of this process. A collective, the first time."""
    return Lockstep(context)
