"""Orders of an epoch that are computed by position, because they are too long to hold."""

from typing import Any

import numpy as np
import numpy.typing as npt

from framework.seeding import derive_key, keyed_permutation, shuffled

Indices = npt.NDArray[np.int64]
LONGEST_HELD = 20_000_000  # samples. Up to here an order is shuffled whole, in about a second.


# The series of shuffles of a set that is trained on alone. Those of the sets in a mixture count from 0.
OWN_ORDER = -1


class Order:
    """What `epoch_indices` may give in the place of an array."""

    def __len__(self) -> int:
        raise NotImplementedError

    def at(self, positions: Indices) -> Indices:
        raise NotImplementedError

    def as_held(self) -> Indices:
        """The order that this epoch has in a run which holds all its orders, as those of earlier releases did."""
        return self.at(np.arange(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> Indices:
        return self.as_held()


class Shuffle(Order):
    def __init__(self, length: int, key: int) -> None:
        self._length, self._key = length, key

    def __len__(self) -> int:
        return self._length

    def at(self, positions: Indices) -> Indices:
        return keyed_permutation(positions, self._length, self._key)

    def as_held(self) -> Indices:
        return shuffled(self._length, self._key)


class HeldShuffle(Shuffle):
    """As a run has it that holds its epochs whole, for a mixture that goes on with such a run's pass."""

    def at(self, positions: Indices) -> Indices:
        return self.as_held()[positions]


class PassOfSource(Order):
    """One pass over a set, as a mixture makes it. A pass outlasts an epoch, so `key` is that of the first epoch."""

    def __init__(self, length: int, key: int, order: int, number: int) -> None:
        self._length, self._key = length, derive_key(key, "source", order, number)

    def __len__(self) -> int:
        return self._length

    def at(self, positions: Indices) -> Indices:
        return keyed_permutation(positions, self._length, self._key)


def epoch_key(seed: int, epoch: int) -> int:
    return derive_key(seed, "epoch", epoch)
