"""Whether two datasets have the same samples in the same order, as far as a few show, and whatever augments them."""

import math
from contextlib import closing
from typing import Any

import numpy as np
import torch

from framework.data.fingerprints import Fingerprint, are_alike, fingerprint_sample
from framework.data.loading import Batch, BatchRequest, load
from framework.seeding import derive_key, generators_kept, one_thread, seed_generators

_SAMPLES, _LARGEST_LABEL, _ROUNDING = 16, 16, 1e-4


class Glimpse:
    """Some samples of a dataset, each read under two seeds. A part that differs between those is augmented."""

    def __init__(self, dataset: Any, in_worker: bool) -> None:
        """A dataset that loader workers will read is read in one, so that they inherit no file that it has opened."""
        source, request = _ReadingTwice(dataset), BatchRequest(0, 0, 0, 0)
        with generators_kept(torch.device("cpu")), closing(load(source, [request], int(in_worker), False)) as batches:
            reads: dict[int, tuple[Fingerprint, Fingerprint]] = next(batches).data
        parts = min((len(read) for both in reads.values() for read in both), default=0)
        steady = [n for n in range(parts) if all(one[n] == other[n] for one, other in reads.values())]
        self._parts = {n: {index: one[n] for index, (one, _) in reads.items()} for n in steady}
        self._last = parts - 1
        first = next(iter(reads.values()), ([], []))[0]
        self.is_augmented = any(_is_array(first[n]) for n in range(parts) if n not in steady)

    def agreement(self, other: "Glimpse", first_part: int = 0) -> list[bool]:
        """For each part of a sample that neither augments, and that has one shape in both: whether it is the same."""
        found = []
        shared = self._parts.keys() & other._parts.keys() if self._last == other._last else set()
        for n in shared - set(range(first_part)):
            pairs = [
                (mine, other._parts[n][index]) for index, mine in self._parts[n].items() if index in other._parts[n]
            ]
            if not any(_is_array(mine) and mine[0] != theirs[0] for mine, theirs in pairs):
                found.append(all(are_alike([mine], [theirs], _ROUNDING, arrays_only=False) for mine, theirs in pairs))
        return found

    @property
    def labels(self) -> list[str]:
        """The last part of each sample, if that is small. Unlike the inputs, it is the same for any method."""
        last = list(self._parts.get(self._last, {}).values()) if self._last > 0 else []
        if any(_is_array(part) and math.prod(part[0]) > _LARGEST_LABEL for part in last):
            return []
        return [f"{shape} {total:.4g}" for shape, total, _ in last]


def _is_array(part: list[Any]) -> bool:
    """And no text or lone number, which may be a path or a time."""
    return isinstance(part[0], list) and len(part[0]) > 0


class _ReadingTwice:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @one_thread()
    def fetch(self, request: BatchRequest) -> Batch:
        reads = {}
        for index in np.unique(np.linspace(0, len(self._dataset) - 1, _SAMPLES).astype(np.int64)).tolist():
            try:
                reads[index] = self._read(index, 0), self._read(index, 1)
            except Exception:  # training says what is wrong with it, if it gets there
                continue
        return Batch(0, 1, reads)

    def _read(self, index: int, turn: int) -> Fingerprint:
        seed_generators(derive_key(turn, "glimpse", index))
        return fingerprint_sample(self._dataset[index])
