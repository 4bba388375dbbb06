"""Orders of an epoch that are computed by position, because they are too long to hold."""

from typing import Any

import numpy as np
import numpy.typing as npt

from framework.seeding import keyed_permutation, shuffled

Indices = npt.NDArray[np.int64]
LONGEST_HELD = 20_000_000  # samples. Up to here an order is shuffled whole, in about a second.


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
