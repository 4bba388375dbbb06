"""The endless stream of sample indices: epoch after epoch, each in an order of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from framework.data import orders
from framework.data.orders import OWN_ORDER, Indices, Order, PassOfSource, Shuffle, epoch_key
from framework.errors import UsageError
from framework.seeding import generators_kept, seed_generators

# (epoch, key) -> that epoch's indices, or None for a shuffle of the whole dataset
EpochIndices = Callable[[int, int], Any]
_BLOCK = 2**16  # positions of a computed order that are worked out together


class IndexStream:
    """Any stretch of it can be read directly, so a resumed run seeks and never replays."""

    def __init__(self, dataset_length: int, seed: int, epoch_indices: EpochIndices) -> None:
        self._dataset_length, self._seed, self._epoch_indices = dataset_length, seed, epoch_indices
        first = self._from_trainer(0)
        self.order = OWN_ORDER  # or another, if an earlier stage had the set in a mixture
        self.is_chosen = first is not None
        self.epoch_length = dataset_length if first is None else len(first)
        self.holds_orders = max(self.epoch_length, dataset_length) <= orders.LONGEST_HELD
        self._latest = None if first is None else (0, first)
        self._block: tuple[tuple[int, int], Indices] | None = None

    def indices(self, start: int, stop: int) -> Indices:
        """The dataset indices at these positions, which may span any number of epochs."""
        pieces = []
        while start < stop:
            pieces.append(self._onwards(*divmod(start, self.epoch_length))[: stop - start])
            start += len(pieces[-1])
        return pieces[0].copy() if len(pieces) == 1 else np.concatenate(pieces)

    def forget_from(self, position: int) -> None:
        """Ask again for any epoch that begins there or later. Its order was worked out ahead, from older data."""
        if self._latest is not None and self._latest[0] * self.epoch_length >= position:
            self._latest = self._block = None

    def whole_epoch(self, epoch: int) -> Indices:
        order = self._epoch(epoch)
        return order.at(np.arange(len(order))) if isinstance(order, Order) else order

    def _onwards(self, epoch: int, offset: int) -> Indices:
        """Some indices from there on."""
        if not isinstance(order := self._epoch(epoch), Order):
            return order[offset:]
        first = offset - offset % _BLOCK
        if self._block is None or self._block[0] != (epoch, first):
            self._block = (epoch, first), order.at(np.arange(first, min(first + _BLOCK, len(order))))
        return self._block[1][offset - first :]

    def _epoch(self, epoch: int) -> Indices | Order:
        if self._latest is None or self._latest[0] != epoch:
            order = self._from_trainer(epoch)
            if order is None:
                order = self._shuffle(epoch)
            if len(order) != self.epoch_length:
                raise UsageError(
                    f"epoch_indices gave {len(order)} indices for epoch {epoch} and {self.epoch_length} for epoch 0. "
                    "A position in the run can only be found if all epochs are equally long, so make them so."
                )
            self._latest = epoch, order
        if self.holds_orders and isinstance(self._latest[1], Order):
            self._latest = epoch, self._latest[1].as_held()
        return self._latest[1]

    def _shuffle(self, epoch: int) -> Order:
        if self.order == OWN_ORDER:
            return Shuffle(self._dataset_length, self._key(epoch))
        return PassOfSource(self._dataset_length, self._key(0), self.order, epoch)

    def _key(self, epoch: int) -> int:
        return epoch_key(self._seed, epoch)

    def _from_trainer(self, epoch: int) -> Indices | Order | None:
        with generators_kept(torch.device("cpu")):  # it may be asked in the middle of other code, for the run's length
            seed_generators(self._key(epoch))  # so that a plain torch.randperm is a function of the key too
            given = self._epoch_indices(epoch, self._key(epoch))
        if given is None or isinstance(given, Order):
            return given
        order = np.asarray(given)
        valid = order.ndim == 1 and order.size and order.dtype.kind in "iu"
        if not valid or order.min() < 0 or order.max() >= self._dataset_length:
            raise UsageError(
                f"epoch_indices should return a non-empty list of integers from 0 to {self._dataset_length - 1}. "
                f"For epoch {epoch} it gave {np.array2string(order, threshold=8)}."
            )
        return order.astype(np.int64, copy=False)
