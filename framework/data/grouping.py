"""Steps whose samples belong together: of like length under a budget of tokens, or of one group.

Lengths fall into bins that are a tenth apart, and a sample counts as the longest of its bin. An epoch's order is sorted
by group and bin, with ties left as they came, and cut into steps. So the steps' sizes follow from how many samples each
bin has, and their members from the epoch's order. Like the seeds, this is part of the checkpoint format.
"""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from framework.data.orders import Indices
from framework.data.stream import IndexStream
from framework.errors import UsageError


def per_sample(dataset: Any, name: str) -> Any:
    """A dataset's `lengths` or `batch_groups`, also through those that only choose or join samples. Or None."""
    if (own := getattr(dataset, name, None)) is not None:
        return np.asarray(own)
    if isinstance(dataset, Subset) and (inner := per_sample(dataset.dataset, name)) is not None:
        return inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [per_sample(part, name) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    return None


class Cut(NamedTuple):
    order: Indices
    sizes: Indices  # of the steps
    widths: Indices  # the length that each step's samples count as


class Bins:
    def __init__(self, dataset: Any, name: str, tokens: int | None, key: str = "") -> None:
        """`tokens` is the most that a sample may have, by the setting `key`. With None, each counts as one."""
        lengths = np.ones(len(dataset), np.int8) if tokens is None else _lengths(dataset, name, tokens, key)
        edges = [1]
        while edges[-1] <= lengths.max():
            edges.append(edges[-1] + max(edges[-1] // 10, 1))
        from_longest = len(edges) - np.searchsorted(edges, lengths, side="right")
        kinds, numbers = np.unique(_groups(dataset, name) * (len(edges) + 1) + from_longest, return_inverse=True)
        self.of_sample = numbers.astype(np.min_scalar_type(len(kinds)))  # small, for a quick sort
        self._groups, self._widths = kinds // (len(edges) + 1), np.ones(len(kinds), np.int64)
        np.maximum.at(self._widths, numbers, lengths)

    def digest(self) -> int:
        return zlib.crc32(self.of_sample.tobytes() + self._widths.tobytes())

    def alike(self, index: int, among: Indices) -> Indices:
        """Those of its bin. If it is alone there, those of its group that are no longer."""
        bins, own = self.of_sample[among], self.of_sample[index]
        same = among[(bins == own) & (among != index)]
        return same if len(same) else among[(bins >= own) & (self._groups[bins] == self._groups[own])]  # type: ignore[no-any-return]

    def steps(self, order: Indices, budget: int) -> tuple[Indices, Indices]:
        """Their sizes and widths, by group and then from the longest. One that is not full takes from the next bins."""
        counts = np.bincount(self.of_sample[order], minlength=len(self._widths))
        runs, room = list[list[int]](), 0  # each run is a size, a width, and how many steps have those
        for number, (count, width) in enumerate(zip(counts.tolist(), self._widths.tolist(), strict=True)):
            room *= number > 0 and self._groups[number] == self._groups[number - 1]
            if taken := min(room, count):
                runs[-1][0], room = runs[-1][0] + taken, room - taken
            if count > taken:
                size = budget // width
                full, rest = divmod(count - taken, size)
                runs += [[size, width, full], [rest, width, int(rest > 0)]]
                room = size - rest if rest else 0
        sizes, widths, repeats = np.array(runs).T
        return sizes.repeat(repeats), widths.repeat(repeats)

    def sizes_in_order(self, budget: int) -> Indices:
        """Of batches that leave the dataset's order as it is. Each ends where the group changes, or when it is full."""
        groups, widths = self._groups.tolist(), self._widths.tolist()
        sizes, group, width = list[int](), None, 0
        for number in self.of_sample.tolist():
            width = max(width, widths[number])
            if groups[number] != group or (sizes[-1] + 1) * width > budget:
                sizes.append(0)
                group, width = groups[number], widths[number]
            sizes[-1] += 1
        return np.array(sizes)

    def cut(self, order: Indices, budget: int) -> Cut:
        """Each step comes at about the time at which its samples came in `order`."""
        sizes, widths = self.steps(order, budget)
        places, starts = np.argsort(self.of_sample[order], kind="stable"), sizes.cumsum() - sizes
        turns = np.argsort(places[starts + sizes // 2], kind="stable")
        sizes, shifts = sizes[turns], starts[turns] - (sizes[turns].cumsum() - sizes[turns])
        return Cut(order[places[np.arange(len(order)) + shifts.repeat(sizes)]], sizes, widths[turns])


def _lengths(dataset: Any, name: str, most: int, key: str) -> Indices:
    if (lengths := per_sample(dataset, "lengths")) is None:
        raise UsageError(
            f"{name} has no `lengths`, which {key} needs. Give the dataset that attribute, with a number for each "
            'sample. The built-in webdataset and table take "lengths" in their entry.'
        )
    is_whole = lengths.dtype.kind in "iu" or (lengths.dtype.kind == "f" and (lengths == lengths.round()).all())
    if lengths.shape != (len(dataset),) or not is_whole or lengths.min() < 0:
        raise UsageError(
            f"{name} should have a whole number in `lengths` for each of its {len(dataset)} samples, and has "
            f"{np.array2string(lengths, threshold=8)}."
        )
    if len(over := np.flatnonzero(lengths > most)):
        raise UsageError(
            f"{name} has {len(over)} sample(s) over {key}, which is {most}. The first is sample {over[0]}, of length "
            f"{lengths[over[0]]:.0f}, and the longest has {lengths.max():.0f}. Raise it, or cut or drop those samples."
        )
    return np.maximum(lengths, 1).astype(np.int64)  # type: ignore[no-any-return]


def _groups(dataset: Any, name: str) -> Any:
    if (groups := per_sample(dataset, "batch_groups")) is None:
        return 0
    if groups.shape[:1] != (len(dataset),) or groups.dtype.kind not in "biufUS":
        raise UsageError(f"{name} should have a number or a string in `batch_groups` for each of its samples.")
    return np.unique(groups, axis=0, return_inverse=True)[1].ravel()


@dataclass(frozen=True)
class _Epoch:
    order: Indices
    edges: Indices  # the offset of each step, and the epoch's length
    widths: Indices


class GroupedSteps:
    """The run's stream of samples, step by step. No step reaches into the next epoch."""

    def __init__(self, stream: IndexStream, bins: Bins, budget: int) -> None:
        self._stream, self.bins, self.budget, self._length = stream, bins, budget, stream.epoch_length
        self._epoch = functools.lru_cache(maxsize=2)(self._cut)  # the loader may be an epoch ahead of the loop
        self.steps_before = functools.lru_cache(maxsize=8)(self._steps_before)  # each step asks for the run's end
        self._counts: dict[int, int] = {}

    def forget(self) -> None:
        """The orders have changed."""
        self._epoch.cache_clear()
        self.steps_before.cache_clear()
        self._counts.clear()

    def _cut(self, epoch: int) -> _Epoch:
        order, sizes, widths = self.bins.cut(self._stream.whole_epoch(epoch), self.budget)
        return _Epoch(order, np.concatenate([[0], sizes.cumsum()]), widths)

    def step_at(self, position: int) -> tuple[int, int]:
        """Its size and its width."""
        epoch, offset = self._epoch(position // self._length), position % self._length
        number = int(np.searchsorted(epoch.edges, offset, side="right"))
        return int(epoch.edges[number]) - offset, int(epoch.widths[number - 1])

    def kinds(self) -> Iterator[tuple[int, int]]:
        """The sizes and widths that the first epoch has."""
        sizes, widths = self.bins.steps(self._stream.whole_epoch(0), self.budget)
        return iter(set(zip(sizes.tolist(), widths.tolist(), strict=True)))

    def indices(self, start: int, stop: int) -> Indices:
        """Within one epoch."""
        return self._epoch(start // self._length).order[start % self._length :][: stop - start]

    def _steps_before(self, position: int) -> int:
        """Those that begin before it."""
        epochs, offset = divmod(position, self._length)
        whole = sum(map(self._count, range(epochs))) if self._stream.is_chosen else epochs * self._count(0)
        return whole + (int(np.searchsorted(self._epoch(epochs).edges, offset)) if offset else 0)

    def position_after(self, steps: int) -> int:
        epoch = 0
        while steps >= self._count(epoch):
            steps, epoch = steps - self._count(epoch), epoch + 1
        return epoch * self._length + (int(self._epoch(epoch).edges[steps]) if steps else 0)

    def _count(self, epoch: int) -> int:
        """Epochs differ only if the trainer or the dataset chooses their samples."""
        epoch = epoch if self._stream.is_chosen else 0
        if epoch not in self._counts:
            self._counts[epoch] = len(self.bins.steps(self._stream.whole_epoch(epoch), self.budget)[0])
        return self._counts[epoch]
