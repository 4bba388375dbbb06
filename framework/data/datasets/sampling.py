"""Datasets that choose what an epoch holds: several sets joined, and weighted samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import ConcatDataset, Dataset, Subset

from framework.data import orders
from framework.data.grouping import per_sample
from framework.data.mixing import InTurns, Stretch
from framework.data.orders import OWN_ORDER, HeldShuffle, Indices, Order, PassOfSource, Shuffle, epoch_key
from framework.data.stacking import Stack, stacker
from framework.errors import UsageError
from framework.seeding import derive_key, random_state


class Mixture(ConcatDataset[Any]):
    """With `weights`, each set has that share of the run, and no sample comes twice before all of its set have."""

    transient = ("_stretches", "_key", "_seed", "orders")  # the checkpoint's position in the data has them

    def __init__(
        self, datasets: Sequence[Any], weights: Any, epoch_length: int | None, where: str, names: Any = None
    ) -> None:
        super().__init__(datasets)
        self.names, self._arguments = _checked_names(names, len(datasets), where), (weights, epoch_length, where)
        sizes = [len(dataset) for dataset in datasets]
        shares = _probabilities(sizes if weights is None else weights, len(sizes), "datasets", where)
        edges = np.rint(shares.cumsum() * _epoch_length(epoch_length, len(self), where)).astype(np.int64)
        self._counts = np.diff(edges, prepend=0)
        if ((self._counts == 0) & (shares > 0)).any():
            raise UsageError(f"{where}.weights leave a set with no sample in an epoch. Raise {where}.epoch_length.")
        takes_turns = weights is not None or epoch_length is not None
        self._stretches = [Stretch(0, self._counts.tolist(), [0] * len(sizes))] if takes_turns else None
        self._key = self._seed = 0
        self.sizes, self.orders = sizes, list(range(len(sizes)))  # a set keeps its order from stage to stage

    def epoch_indices(self, epoch: int, key: int) -> Indices | Order:
        length = int(self._counts.sum())
        self._key = self._key if epoch else key  # a pass outlasts an epoch, so all take the key of the first
        order: Order = _Shuffled(self.cumulative_sizes, self._counts, key)
        if self._stretches is not None:
            span = range(epoch * length, (epoch + 1) * length)
            order = InTurns(self.cumulative_sizes, self._stretches, span, self._pass_of)
        return order.as_held() if max(len(order), len(self)) <= orders.LONGEST_HELD else order

    def only(self, indices: Indices) -> "Mixture":
        """The same mixture of these samples."""
        sources, firsts = self.sources_at(indices.tolist()), [0, *self.cumulative_sizes]
        parts = [Subset(part, (indices[sources == n] - firsts[n]).tolist()) for n, part in enumerate(self.datasets)]
        weights = self._arguments[0]
        for name in (name for name, part in zip(self.names, parts, strict=True) if weights is not None and not part):
            raise UsageError(f"This fold holds out all of the set {name!r}, which has a weight. Leave the weights out.")
        return Mixture(parts, *self._arguments, self.names)

    def sources_at(self, indices: Sequence[int]) -> Indices:
        """The number of the set that each of these samples comes from."""
        return np.searchsorted(self.cumulative_sizes, indices, side="right")

    def _pass_of(self, source: int, number: int) -> Order:
        size, order = self.sizes[source], self.orders[source]
        if order != OWN_ORDER:
            return PassOfSource(size, self._key, order, number)
        kind = HeldShuffle if size <= orders.LONGEST_HELD else Shuffle
        return kind(size, epoch_key(self._seed, number))

    @property
    def counts(self) -> list[int]:
        """Each set's samples in an epoch."""
        return self._counts.tolist()  # type: ignore[no-any-return]

    def keep_orders(self, saved: list[int], seed: int) -> None:
        self.orders, self._seed = list(saved), seed

    @property
    def stretches(self) -> list[list[Any]] | None:
        return None if self._stretches is None else list(map(list, self._stretches))

    def go_on(self, saved: list[list[Any]] | None, position: int) -> None:
        """From a checkpoint's `stretches`, with this mixture's weights from `position` on.

        A run that has shuffled each epoch on its own goes on like that, because nothing says what each set has given.
        """
        counts = self.counts
        self._stretches = [stretch for stretch in map(Stretch._make, saved or ()) if stretch.start <= position] or None
        if self._stretches and self._stretches[-1].counts != counts:
            self._stretches.append(self._stretches[-1].followed_by(position, counts))


class _Shuffled(Order):
    """An epoch that has so many samples of each set."""

    def __init__(self, ends: Sequence[int], counts: Indices, key: int) -> None:
        self._counts, self._firsts, self._key = counts, [0, *ends[:-1]], key
        self._sets = [
            Shuffle(size, derive_key(key, "set", n)) for n, size in enumerate(np.diff(ends, prepend=0).tolist())
        ]

    def __len__(self) -> int:
        return int(self._counts.sum())

    def at(self, positions: Indices) -> Indices:
        places, indices = Shuffle(len(self), self._key).at(positions), np.empty_like(positions)
        for order, first, count, end in zip(self._sets, self._firsts, self._counts, self._counts.cumsum(), strict=True):
            mine = (end - count <= places) & (places < end)
            indices[mine] = first + order.at((places[mine] - (end - count)) % len(order))
        return indices

    def as_held(self) -> Indices:
        sets = zip(self._sets, self._firsts, self._counts, strict=True)
        parts = [first + np.resize(order.as_held(), count) for order, first, count in sets]  # repeated as needed
        return random_state(self._key).permutation(np.concatenate(parts))


class Weighted(Dataset[Any]):
    """An epoch is drawn with replacement. `weights` has one for each sample, is a function of the dataset that gives
    those, or is "balanced", which makes all classes equally likely."""

    def __init__(self, dataset: Any, weights: Any, epoch_length: int | None, where: str) -> None:
        self._is_balanced, self._arguments = isinstance(weights, str) and weights == "balanced", (epoch_length, where)
        if self._is_balanced:
            _, classes, counts = np.unique(_targets(dataset, where), return_inverse=True, return_counts=True)
            weights = 1 / counts[classes.ravel()]
        self.dataset, self._epoch_length = dataset, _epoch_length(epoch_length, len(dataset), where)
        self._chances = _probabilities(
            weights(dataset) if callable(weights) else weights, len(dataset), "samples", where
        )

    def epoch_indices(self, epoch: int, key: int) -> Indices:
        return random_state(key).choice(len(self), self._epoch_length, p=self._chances)

    def only(self, indices: Indices) -> "Weighted":
        """The same choice among these samples."""
        weights = "balanced" if self._is_balanced else self._chances[indices]
        return Weighted(Subset(self.dataset, indices.tolist()), weights, *self._arguments)

    @property
    def lengths(self) -> Any:
        return per_sample(self.dataset, "lengths")

    @property
    def batch_groups(self) -> Any:
        return per_sample(self.dataset, "batch_groups")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def _stacker(self) -> Stack | None:
        return stacker(self.dataset)


def _targets(dataset: Any, where: str) -> npt.NDArray[Any]:
    if isinstance(dataset, Subset):
        return _targets(dataset.dataset, where).take(dataset.indices, axis=0)
    if not hasattr(dataset, "targets"):
        raise UsageError(f'{where}.weights: "balanced" needs a dataset with `targets`. Give a weight for each sample.')
    return np.asarray(dataset.targets)


def _probabilities(weights: Any, count: int, of: str, where: str) -> npt.NDArray[np.float64]:
    values = np.asarray(weights)
    if (
        values.dtype.kind not in "biuf"
        or values.shape != (count,)
        or not (values.min() >= 0 and 0 < values.sum() < np.inf)
    ):
        raise UsageError(
            f"{where}.weights should be a number for each of the {count} {of}, none negative and not all zero, "
            f"not {np.array2string(values, threshold=8)}."
        )
    return values.astype(np.float64) / values.sum(dtype=np.float64)  # type: ignore[no-any-return]


def _checked_names(names: Any, count: int, where: str) -> list[str]:
    if names is None:
        return list(map(str, range(count)))
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
    if not is_text or not len(set(names)) == len(names) == count:
        raise UsageError(f"{where}.names should be a different name for each of the {count} datasets, not {names!r}.")
    return list(names)


def _epoch_length(given: int | None, default: int, where: str) -> int:
    if given is not None and not (isinstance(given, int) and given > 0):
        raise UsageError(f"{where}.epoch_length should be a positive integer, not {given!r}.")
    return given or default
