"""The training data, where that is an `IterableDataset`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.data.dealing import deal, why_samples_get_lost
from framework.data.iterable import Cursor, Dealt, IterableSource
from framework.data.loading import Batch, BatchRequest, Collate, Source
from framework.data.stream_adapters import Adapted
from framework.data.stream_attributes import left_as_found
from framework.data.training import NAME, Deviate, TrainLoader
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.nested import copy_to_host


class IterableLoader(TrainLoader):
    """Keeps each reader's cursor as of its last batch that was trained on, however far it has read ahead."""

    def __init__(
        self, dataset: Any, settings: Settings, plan: BatchPlan, context: ProcessContext, collate: Collate
    ) -> None:
        super().__init__(dataset, settings, plan, context, collate)
        if settings.train.bitwise:
            raise UsageError(
                "train.bitwise needs a dataset with random access: the order of an IterableDataset depends on the "
                "number of processes. Give the dataset __getitem__ and __len__ instead, or turn train.bitwise off."
            )
        if settings.train.batch_tokens:
            raise UsageError(
                "train.batch_tokens needs a dataset with random access and `lengths`, and this is an IterableDataset. "
                "For tar shards or rows, use the built-in webdataset or table. Or give train.batch_size."
            )
        if settings.train.max_unreadable:
            raise UsageError("A stream cannot go on after an error, so train.max_unreadable cannot work. Take it out.")
        if settings.train.skip_samples:
            raise UsageError("A stream's samples have no indices for train.skip_samples. Use train.skip_steps.")
        if self.length is None:
            settings.check_without_epochs()
        self._workers = max(settings.data.num_workers, 1)
        self._cursors = [Cursor()] * self._workers
        self._turn = 0  # the reader that makes the next batch

    @property
    def _num_shards(self) -> int:
        return self._workers * sum(1 for share in self._plan.largest_layout.shares if share)

    @cached_property
    def _dealt(self) -> Dealt:
        layout = self._plan.largest_layout
        loads = {sum(len(layout.micro_batches[number]) for number in share) for share in layout.shares if share}
        return deal(
            self.dataset, self._num_shards, in_step=len(loads) == 1 and len(set(map(len, layout.micro_batches))) == 1
        )

    def trial_batch(self, size: int) -> Batch:
        return self._first_samples(size, self._collate)

    def _first_samples(self, count: int, collate: Collate) -> Batch:
        dealt = deal(self.dataset, 1, in_step=True)
        source = IterableSource(dealt, NAME, collate, self._key, shards=[0], num_shards=1, cursors=[Cursor()])
        with left_as_found(dealt.dataset):
            return source.fetch(BatchRequest(0, 0, count, self._key))

    def check_readable(self) -> None:
        if hasattr(self._dealt.dataset, "state_dict"):
            copy_to_host(self._dealt.dataset.state_dict(), "The training set's state_dict()")
        if self._dealt.way == "itself" and not all(self._plan.largest_layout.shares):
            raise UsageError(
                f"{NAME} splits itself, and the part of a process that gets no micro-batch would never be read. Lower "
                "train.micro_batch_size, or use fewer processes."
            )
        if self._cursors[0] == Cursor():  # only reading tells whether a stream is empty
            self._first_samples(1, len)
        workers = self._settings.data.num_workers
        if reason := why_samples_get_lost(self._dealt, NAME, self._key, self._context, workers):
            raise UsageError(reason)

    def _source(self) -> Source:
        # A new loader asks its worker 0 first, so that one takes over from the reader whose turn it is.
        readers = [(self._turn + worker) % self._workers for worker in range(self._workers)]
        shards = [self._context.dp_rank * self._workers + reader for reader in readers]
        cursors = [self._cursors[reader] for reader in readers]
        return IterableSource(
            self._dealt, NAME, self._collate, self._key, shards=shards, num_shards=self._num_shards, cursors=cursors
        )

    def _note(self, batch: Batch) -> Batch:
        self._cursors[self._turn] = batch.cursor
        self._turn = (self._turn + 1) % self._workers
        return batch

    def state_dict(self) -> dict[str, Any]:
        cursors = [copy_to_host(vars(cursor), "The training set's cursor") for cursor in self._cursors]
        readers = self._context.gather_shares({"turn": self._turn, "cursors": cursors})  # waits for every rank's
        return super().state_dict() | {"readers": readers, "num_shards": self._num_shards, "dealt_by": self._dealt.way}

    @contextmanager
    def position_kept(self) -> Iterator[None]:
        cursors, turn = list(self._cursors), self._turn
        try:
            with left_as_found(self._dealt.dataset):
                yield
        finally:
            self._cursors, self._turn = cursors, turn

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate, position: int) -> None:
        super().load_state_dict(state, deviate, position)
        if "readers" not in state:
            raise UsageError("The training set has become an IterableDataset since the checkpoint. Start a new run.")
        by_rank = [[Cursor(**cursor) for cursor in rank["cursors"]] for rank in state["readers"]]
        furthest = max((cursor for cursors in by_rank for cursor in cursors), key=lambda c: (c.epoch, c.position))
        way = state["dealt_by"]
        if way is None and self._dealt.dataset is self.dataset and self._dealt.way != "itself":
            way = self._dealt.way  # it was not recorded, and a plain stream has only one
        if way == "positions" and isinstance(self._dealt.dataset, Adapted):
            self._dealt = self._dealt._replace(way="positions")  # which is slower than a split, and is the same run
        if way == self._dealt.way == "positions":  # all readers walk the same path, so any can go on from any other
            self._cursors = [furthest] * self._workers
        elif (way, len(by_rank), len(by_rank[0]), state["num_shards"]) == (
            self._dealt.way,
            self._context.dp_size,
            self._workers,
            self._num_shards,
        ):
            self._cursors, self._turn = by_rank[self._context.dp_rank], state["readers"][self._context.dp_rank]["turn"]
        else:
            self._cursors = [Cursor(epoch=furthest.epoch + 1)] * self._workers
            deviate(
                "stream",
                f"The training set was sharded for {len(by_rank)} process(es) with {len(by_rank[0])} reader(s) each. "
                "It is now dealt out in another way, and cannot go on where it was. So it starts a new pass, and this "
                "is no longer exactly the same run.",
            )
