"""`train.max_unreadable`: the training samples that could not be read, and were replaced."""

import logging
from collections.abc import Iterable, Mapping

from framework.distributed.context import ProcessContext
from framework.errors import RunFailure, abridge

logger = logging.getLogger(__name__)


class Unreadable:
    def __init__(self, limit: int, context: ProcessContext) -> None:
        self._limit, self._context, self._indices = limit, context, set[int]()

    def note(self, reasons: Mapping[int, str]) -> None:
        for index in sorted(reasons.keys() - self._indices):
            logger.warning("%s Another sample takes its place, as train.max_unreadable allows.", reasons[index])
        self.add(reasons)

    def add(self, indices: Iterable[int]) -> None:
        self._indices.update(indices)
        if len(self._indices) > self._limit:
            raise RunFailure(
                f"{len(self._indices)} training samples cannot be read, and train.max_unreadable is {self._limit}: "
                f"{abridge(sorted(self._indices), 12)}. `samerun check` lists them all. Fix them, or raise the limit."
            )

    def of_all_ranks(self) -> list[int]:
        """A collective. Between saves, each rank counts those that it has met itself."""
        for theirs in self._context.all_gather_object(self._indices) if self._limit else ():
            self.add(theirs)
        return sorted(self._indices)
