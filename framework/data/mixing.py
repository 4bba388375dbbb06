"""The order of a weighted mixture: each source is read pass after pass, and the sources take even turns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from framework.data.orders import Indices, Order


class Stretch(NamedTuple):
    """The part of a run from one change of the weights to the next."""

    start: int  # its first position
    counts: list[int]  # by source: its samples in any run of `sum(counts)` positions
    drawn: list[int]  # by source: its samples before this stretch

    def turns(self, positions: Indices) -> list[tuple[Indices, Indices]]:
        """For each source: at which of these positions it has the turn, and how often it has had it before each."""
        total, turns = sum(self.counts), []
        is_large = total * (int(positions.max(initial=0)) + 2) >= 2**62  # Python's integers do not overflow
        places, free = (positions - self.start).astype(object if is_large else np.int64), np.ones(len(positions), bool)
        for count, drawn in zip(self.counts, self.drawn, strict=True):
            # It takes its turns evenly among the places that the sources before it have left.
            before, after = (((places + step) * count + total // 2) // max(total, 1) for step in (0, 1))
            turns.append((free & (after > before), (before + drawn).astype(np.int64)))
            places, total, free = places - before, total - count, free & (after == before)
        return turns

    def followed_by(self, start: int, counts: list[int]) -> "Stretch":
        drawn = [int(before[0]) for _, before in self.turns(np.array([start]))]
        return Stretch(start, counts, (drawn + [0] * len(counts))[: len(counts)])


class InTurns(Order):
    """One epoch. A source's passes go on across epochs and stretches, so no sample returns before all have come."""

    def __init__(
        self, ends: Sequence[int], stretches: Sequence[Stretch], epoch: range, pass_of: Callable[[int, int], Order]
    ) -> None:
        """`pass_of` gives the order of a source's pass, by their numbers."""
        self._firsts, self._sizes = [0, *ends[:-1]], np.diff(ends, prepend=0).tolist()
        self._stretches, self._epoch, self._pass_of = stretches, epoch, pass_of

    def __len__(self) -> int:
        return len(self._epoch)

    def at(self, positions: Indices) -> Indices:
        positions, indices = positions + self._epoch.start, np.zeros_like(positions)
        which = np.searchsorted([stretch.start for stretch in self._stretches], positions, side="right") - 1
        for number in np.unique(which).tolist():
            places = np.flatnonzero(which == number)
            turns = self._stretches[number].turns(positions[places])
            for source, (has_turn, drawn) in enumerate(turns[: len(self._sizes)]):
                indices[places[has_turn]] = self._of_source(source, drawn[has_turn])
        return indices

    def _of_source(self, source: int, drawn: Indices) -> Indices:
        size, indices = self._sizes[source], np.empty_like(drawn)
        order = np.argsort(passes := drawn // size, kind="stable")
        numbers, starts = np.unique(passes[order], return_index=True)
        for number, mine in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            indices[mine] = self._pass_of(source, number).at(drawn[mine] % size)
        return self._firsts[source] + indices
