"""Batches from an `IterableDataset`, which can only be read from the front."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from framework.data.loading import Batch, BatchRequest, Collate, fingerprints_of
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.seeding import derive_key, one_thread, seed_generators
from framework.torch_compat import worker_info_hidden

_END = object()


@dataclass(frozen=True)
class Cursor:
    """Where a reader stands. With a `state`, where it stood before its last sample."""

    epoch: int = 0  # passes over the dataset that it has finished
    offset: int = 0  # samples read in this pass
    position: int = 0  # samples read in all
    state: Any = None  # the dataset's own state_dict(), if it has one


class Reader:
    """One dataset's samples, pass after pass if `endless`, each read under a seed of its own."""

    def __init__(self, dataset: Any, name: str, key: int, cursor: Cursor, endless: bool) -> None:
        self._dataset, self._name, self._key, self._endless = dataset, name, key, endless
        self._stateful = endless and hasattr(dataset, "state_dict")
        self._epoch, self._offset, self.position = cursor.epoch, 0, cursor.position - cursor.offset
        self.cursor = cursor
        self._open(cursor.state)
        if cursor.state is None:
            self.skip_to(cursor.position)  # with no state of its own, the dataset is read again up to there
        else:
            # A generator's body starts at its first `next`, and may shuffle there. So that call gets the seed that
            # began the pass, and its sample is one that was trained on already.
            self._offset, self.position = cursor.offset, cursor.position
            self._next(seed_offset=0)

    def skip_to(self, position: int) -> None:
        while self.position < position and self._next() is not _END:
            note_background_progress()

    def take(self, count: int) -> list[Any]:
        samples = [self._next() for _ in range(count - 1)]
        if self._stateful:
            self.cursor = Cursor(self._epoch, self._offset, self.position, copy.deepcopy(self._dataset.state_dict()))
        samples.append(self._next())
        if not self._stateful:
            self.cursor = Cursor(self._epoch, self._offset, self.position)
        return [sample for sample in samples if sample is not _END]

    def _open(self, state: Any = None) -> None:
        seed_generators(derive_key(self._key, "epoch", self._epoch))
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._samples = iter(self._dataset)

    def _next(self, seed_offset: int | None = None) -> Any:
        seed_generators(derive_key(self._key, self._epoch, self._offset if seed_offset is None else seed_offset))
        sample = next(self._samples, _END)
        if sample is not _END:
            self._offset += 1
            self.position += 1
        elif self._endless:
            if self._offset == 0:
                raise UsageError(self._explain_empty())
            self._epoch, self._offset = self._epoch + 1, 0
            self._open()
            return self._next()
        return sample

    def _explain_empty(self) -> str:
        if self._epoch > 0:
            return f"{self._name} is empty on its second pass. Make its __iter__ start again after it has ended."
        return f"{self._name} is empty: it gave no samples. Check its path and filters, and that every shard gets some."


@contextmanager
def left_as_found(dataset: Any) -> Iterator[None]:
    """A stream that keeps its position would otherwise begin its next pass where this one broke off."""
    stateful = isinstance(dataset, IterableDataset) and hasattr(dataset, "state_dict")
    state = copy.deepcopy(dataset.state_dict()) if stateful else None
    try:
        yield
    finally:
        if stateful:
            dataset.load_state_dict(state)


def has_shards(dataset: Any) -> bool:
    return hasattr(dataset, "shard")


class IterableSource:
    """Each loader worker of each rank has a reader.

    If the dataset has `shard(num_shards, index)`, every reader gets a shard of its own. If not, all read the whole
    dataset, and each keeps the positions that it is asked for.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        collate: Collate,
        key: int,
        *,
        shards: Sequence[int],
        num_shards: int,
        cursors: Sequence[Cursor] | None = None,
    ) -> None:
        """`shards` and `cursors` go by worker. Training gives cursors, and its readers never end."""
        self._dataset, self._name, self._collate, self._key = dataset, name, collate, key
        self._shards, self._num_shards, self._cursors = shards, num_shards, cursors
        self._reader: Reader | None = None

    @one_thread()
    def fetch(self, request: BatchRequest) -> Batch:
        # Many datasets split themselves by `get_worker_info()`. On top of our split, that would drop samples unseen.
        with worker_info_hidden() as worker:
            self._reader = reader = self._reader or self._open(worker)
            if not has_shards(self._dataset):
                reader.skip_to(request.start)
            samples = reader.take(request.stop - request.start)
        fingerprints = fingerprints_of(samples, request)
        seed_generators(request.collate_key)
        data = self._collate(samples) if samples else None
        return Batch(request.number, len(samples), data, cursor=reader.cursor, fingerprints=fingerprints)

    def _open(self, worker: int) -> Reader:
        dataset, name, key = self._dataset, self._name, self._key
        if has_shards(dataset):
            shard = self._shards[worker]
            seed_generators(key)
            dataset, key = dataset.shard(self._num_shards, shard), derive_key(key, "shard", shard)
            name = f"{name}'s shard {shard} of {self._num_shards} (one for each loader worker of each process)"
        cursor = self._cursors[worker] if self._cursors else Cursor()
        return Reader(dataset, name, key, cursor, endless=self._cursors is not None)
