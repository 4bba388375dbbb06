"""Before each collective of a sharded model, the ranks agree on which it is.

FSDP expects every rank to call the same units in the same order, and otherwise hangs, or mixes up their weights. Here a
rank that has no work left joins the collectives of the others. That pads a step or an evaluation without running any of
the user's code. The agreement is between the hosts, so nobody waits for a device.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from framework.distributed.context import ProcessContext
from framework.errors import UsageError

_MEET, GATHER, REDUCE = range(_ACTIONS := 3)
PATIENCE = timedelta(seconds=20)
_NOTHING = -(2**62)


class Request(NamedTuple):
    unit: int
    action: int
    parameters: Sequence[bool] = ()  # which of the unit's have a gradient


class Lockstep:
    def __init__(
        self, context: ProcessContext, names: Sequence[str], most_parameters: int, join: Callable[[Request], None]
    ) -> None:
        """`names` are the units'. `join` takes part in another rank's collective."""
        self._context, self._names, self._most_parameters, self._join = context, names, most_parameters, join
        self._group = _own_group(context)
        self.is_training = False  # otherwise ranks that want different units take turns
        self.is_expected = False  # whether Samerun made this call of the model, and so knows that all ranks will come

    def agree(self, request: Request) -> Request:
        """Returns once it is this request's turn, with the parameters that any rank has named."""
        while (agreed := self._exchange(request)) is not None and agreed[:2] != request[:2]:
            self._join(agreed)
        assert agreed is not None
        return agreed

    def finish(self) -> None:
        """Join the collectives of the other ranks, until each of them has called this too."""
        while (agreed := self._exchange(None)) is not None:
            self._join(agreed)

    def meet(self) -> None:
        """Before a collective that no rank can join without knowing its tensor."""
        self.agree(Request(0, _MEET))

    def _exchange(self, mine: Request | None) -> Request | None:
        """The highest of the ranks' requests."""
        ranks = self._context.world_size
        if ranks == 1:
            return mine
        numbers = [_NOTHING, _NOTHING, 1]
        if mine is not None:
            code = (mine.unit * _ACTIONS + mine.action) * ranks + self._context.rank
            numbers = [code, -code, 0, *mine.parameters]
        message = torch.tensor(numbers + [0] * (3 + self._most_parameters - len(numbers)))
        work = dist.all_reduce(message, dist.ReduceOp.MAX, self._group, async_op=True)
        self._wait(work, is_bounded=mine is not None and not self.is_expected)  # for every rank's next request
        highest, minus_lowest, any_has_finished, *parameters = message.tolist()
        if highest == _NOTHING:
            return None
        unit, action = divmod(highest // ranks, _ACTIONS)
        if action == _MEET and any_has_finished:
            raise UsageError(
                f"Rank {highest % ranks} wants a number that is computed from a sharded weight or gradient, and not "
                "every rank does. Compute it on every rank, in a method such as after_step."
            )
        if self.is_training and highest // ranks != -minus_lowest // ranks:
            raise UsageError(
                f"The ranks call different units of the sharded model: {self._describe(-minus_lowest)}, while "
                f"{self._describe(highest)}. In training, all micro-batches must call the same units in the same "
                "order. In distributed.shard.modules, name only modules that always run, such as those around these."
            )
        return Request(unit, action, list(map(bool, parameters)))

    def _describe(self, code: int) -> str:
        request, rank = divmod(code, self._context.world_size)
        unit, action = divmod(request, _ACTIONS)
        name = self._names[unit]
        return f"rank {rank} " + ("reads a weight", f"needs {name}", f"is in the backward pass of {name}")[action]

    @staticmethod
    def _wait(work: Any, is_bounded: bool) -> None:
        if not is_bounded:
            work.wait()
            return
        try:
            work.wait(PATIENCE)
        except RuntimeError as error:
            raise UsageError(
                "This rank has used the sharded model, and the other ranks, which have the rest of its weights, have "
                f"not come within {PATIENCE.seconds} s. Use it on every rank. One rank alone may call it in a method "
                "such as after_evaluation, unless the others wait for it in a barrier."
            ) from error


@functools.cache
def _own_group(context: ProcessContext) -> Any:
    """So that no message of ours can be taken for one of the user's."""
    return context.new_host_group()
