"""Batches from an `IterableDataset`, which can only be read from the front."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch.utils.data import get_worker_info

from framework.data.loading import Batch, BatchRequest, Collate, fingerprints_of
from framework.data.source_threads import sources_in_turn
from framework.data.stream_adapters import Adapted
from framework.data.stream_attributes import counters, set_counters
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.seeding import derive_key, one_thread, seed_generators
from framework.torch_compat import worker_info_hidden, worker_info_of

_END = object()


@dataclass(frozen=True)
class Cursor:
    """Where a reader stands. With a `state`, where it stood before its last sample."""

    epoch: int = 0  # passes over the dataset that it has finished
    offset: int = 0  # samples read in this pass
    position: int = 0  # samples read in all
    state: Any = None  # the dataset's own state_dict(), if it has one
    counters: Any = None  # if not, those of its attributes that had changed when this pass began


class Reader:
    """One dataset's samples, pass after pass if `endless`, each read under a seed of its own."""

    @sources_in_turn()
    def __init__(
        self, dataset: Any, name: str, key: int, cursor: Cursor, endless: bool, first_key: int | None = None
    ) -> None:
        """`first_key` takes the place of `key` for opening a pass and for its first sample."""
        self._dataset, self._name, self._key, self._endless = dataset, name, key, endless
        self._first_key = key if first_key is None else first_key
        self._stateful = endless and hasattr(dataset, "state_dict")
        self._epoch, self._offset, self.position = cursor.epoch, 0, cursor.position - cursor.offset
        self.cursor, self._counters = cursor, cursor.counters
        self._as_built = counters(dataset) if endless and not self._stateful else {}
        set_counters(dataset, cursor.counters or {})
        self._open(cursor.state)
        if cursor.state is None:
            self.skip_to(cursor.position)  # with no state of its own, the dataset is read again up to there
        else:
            # A generator's body starts at its first `next`, and may shuffle there. So that call gets the seed that
            # began the pass, and its sample is one that was trained on already.
            self._offset, self.position = cursor.offset, cursor.position
            self._next(seed_offset=0)

    @sources_in_turn()
    def skip_to(self, position: int) -> None:
        while self.position < position and self._next() is not _END:
            note_background_progress()

    @sources_in_turn()
    def take(self, count: int) -> list[Any]:
        samples = [self._next() for _ in range(count - 1)]
        if self._stateful:
            self.cursor = Cursor(self._epoch, self._offset, self.position, copy.deepcopy(self._dataset.state_dict()))
        samples.append(self._next())
        if not self._stateful or (isinstance(self._dataset, Adapted) and self._dataset.must_be_read_again):
            self.cursor = Cursor(self._epoch, self._offset, self.position, counters=self._counters)
        return [sample for sample in samples if sample is not _END]

    def _open(self, state: Any = None) -> None:
        seed_generators(derive_key(self._first_key, "epoch", self._epoch))
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._samples = iter(self._dataset)

    def _next(self, seed_offset: int | None = None) -> Any:
        offset = self._offset if seed_offset is None else seed_offset
        seed_generators(derive_key(self._key if offset else self._first_key, self._epoch, offset))
        sample = next(self._samples, _END)
        if sample is not _END:
            self._offset += 1
            self.position += 1
        elif self._endless:
            if self._offset == 0:
                raise UsageError(self._explain_empty())
            self._epoch, self._offset = self._epoch + 1, 0
            now = counters(self._dataset) if self._as_built else {}
            changed = {path: value for path, value in now.items() if self._as_built.get(path, value) != value}
            self._counters = changed or None
            self._open()
            return self._next()
        return sample

    def _explain_empty(self) -> str:
        if self._epoch > 0:
            return f"{self._name} is empty on its second pass. Make its __iter__ start again after it has ended."
        return f"{self._name} is empty: it gave no samples. Check its path and filters, and that every shard gets some."


class Dealt(NamedTuple):
    """A stream, and how its readers share it.

    "positions": all read the whole of it, and each keeps the positions that it is asked for.
    "shards": each gets a shard of its own, from `shard(num_shards, index)`.
    "itself": it gives each reader a part of its own.
    """

    dataset: Any
    way: Literal["positions", "shards", "itself"]


class IterableSource:
    """Each loader worker of each rank has a reader."""

    def __init__(
        self,
        dealt: Dealt,
        name: str,
        collate: Collate,
        key: int,
        *,
        shards: Sequence[int],
        num_shards: int,
        cursors: Sequence[Cursor] | None = None,
        seeded_alike: bool = False,
    ) -> None:
        """`shards` and `cursors` go by worker. Training gives cursors, and its readers never end."""
        (self._dataset, self._way), self._name, self._collate, self._key = dealt, name, collate, key
        self._shards, self._num_shards, self._cursors = shards, num_shards, cursors
        self._seeded_alike = seeded_alike
        self._reader: Reader | None = None

    @one_thread()
    def fetch(self, request: BatchRequest) -> Batch:
        # Many datasets split themselves by `get_worker_info()`. On top of our split, that would drop samples unseen.
        worker = info.id if (info := get_worker_info()) else 0
        splits = self._way == "itself"
        with (
            worker_info_of(self._shards[worker] % len(self._shards), self._dataset) if splits else worker_info_hidden()
        ):
            self._reader = reader = self._reader or self._open(worker)
            if self._way == "positions":
                reader.skip_to(request.start)
            samples = reader.take(request.stop - request.start)
        fingerprints = fingerprints_of(samples, request)
        seed_generators(request.collate_key)
        data = self._collate(samples) if samples else None
        return Batch(request.number, len(samples), data, cursor=reader.cursor, fingerprints=fingerprints)

    def _open(self, worker: int) -> Reader:
        dataset, name, key = self._dataset, self._name, self._key
        order_key = key
        if self._way != "positions":
            shard = self._shards[worker]
            seed_generators(key)
            dataset = dataset.shard(self._num_shards, shard) if self._way == "shards" else dataset
            key = key if self._seeded_alike else derive_key(key, "shard", shard)
            name = f"{name}'s shard {shard} of {self._num_shards} (one for each loader worker of each process)"
        cursor = self._cursors[worker] if self._cursors else Cursor()
        # One that splits itself may shuffle all its samples first, and all readers must then shuffle alike.
        first_key = order_key if self._way == "itself" else key
        return Reader(dataset, name, key, cursor, self._cursors is not None, first_key)
