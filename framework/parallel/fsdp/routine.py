"""Most micro-batches make the collectives that the last did, and then no rank needs to wait for an agreement.

A gather harms nobody, so on a routine all ranks just make it. A sum of gradients cannot be taken back. So each rank
says that it has come to one, goes on, and makes it one unit later, when the others' word has arrived. A rank that
wants anything else keeps joining the routine's gathers and objects to its next sum, at which all ranks leave it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

MEET, GATHER, REDUCE, GATHER_WITHOUT_GRAPH = range(ACTIONS := 4)


class Request(NamedTuple):
    """The collective that a rank wants next."""

    unit: int  # counted through all models
    action: int
    parameters: Sequence[bool] = ()  # which of the unit's have a gradient


Act = Callable[[Request], None]  # makes the collective that the ranks have agreed on


class Routine:
    """The collectives of one optimizer's micro-batches, once two in a row have made the same."""

    def __init__(self, units: range) -> None:
        """It can have only these units, so that no rank is asked to join a model that it has deleted."""
        self.requests: list[Request] = []
        self._units, self._last = units, list[Request]()

    def learn(self, agreed: list[Request]) -> None:
        """From a wave in which the ranks have agreed on every collective. They all have the same list."""
        can_be_joined = all(request.action != MEET and request.unit in self._units for request in agreed)
        self.requests, self._last = agreed if can_be_joined and agreed == self._last else [], agreed

    def forget(self) -> None:
        self.requests, self._last = [], []


class _Announced(NamedTuple):
    """A sum that has been put off."""

    request: Request
    act: Act | None  # None if this rank only joins
    message: torch.Tensor
    work: Any


class Follower:
    """This rank's way along a routine, in one wave."""

    def __init__(self, routine: Routine, group: dist.ProcessGroup, most_parameters: int, join: Act) -> None:
        self._ahead, self._announced = deque(routine.requests), deque[_Announced]()
        self._group, self._most_parameters, self._join = group, most_parameters, join
        self._skipped = deque[Request]()  # the gathers for the graph that went by before this rank wanted them
        self.is_broken = False  # the same on every rank

    def follows(self, request: Request, act: Act | None = None) -> bool:
        """Whether the routine has this next. Then a gather can be made at once, and `act` will be called for a sum."""
        if not self._ahead or self._ahead[0][:2] != request[:2]:
            return False
        self._ahead.popleft()
        if request.action == REDUCE:
            self._announce(request, act, objects=False)
        return True

    def leave(self, has_finished: bool) -> list[tuple[Request, Act]]:
        """Joins in until all ranks leave. Returns this rank's sums that are still to be agreed on."""
        while self._ahead:
            request = self._ahead.popleft()
            if request.action == REDUCE:
                self._announce(request, None, objects=not has_finished)
            else:
                self._join(request)
                self._skipped += [request] if request.action == GATHER else []
        while self._announced and not self.is_broken:
            self._settle_oldest()
        unsettled, self._announced = self._announced, deque()
        for announced in unsettled:
            announced.work.wait()
        return [(announced.request, announced.act) for announced in unsettled if announced.act is not None]

    def catches_up(self, request: Request) -> bool:
        """Whether this is a gather that the others have had already, and so must join."""
        if is_behind := bool(self._skipped) and self._skipped[0] == request:
            self._skipped.popleft()
        return is_behind

    def _announce(self, request: Request, act: Act | None, objects: bool) -> None:
        flags = [objects, act is not None, *request.parameters]
        message = torch.tensor(flags + [False] * (2 + self._most_parameters - len(flags)), dtype=torch.uint8)
        work = dist.all_reduce(message, dist.ReduceOp.MAX, self._group, async_op=True)
        self._announced.append(_Announced(request, act, message, work))
        if len(self._announced) > 1:
            self._settle_oldest()

    def _settle_oldest(self) -> None:
        request, act, message, work = self._announced[0]
        work.wait()  # for every rank to have come to that sum
        any_objects, any_wants_it, *parameters = map(bool, message.tolist())
        if any_objects or not any_wants_it:
            self.is_broken = True
            self._ahead.clear()
        else:
            self._announced.popleft()
            (act or self._join)(request._replace(parameters=parameters))
