"""One pass over an evaluation set, with every sample on exactly one rank."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from framework.config.settings import TrainSettings
from framework.data.dealing import deal, why_samples_get_lost
from framework.data.grouping import Bins, per_sample
from framework.data.iterable import Dealt, IterableSource
from framework.data.loading import Batch, BatchRequest, Collate, IndexedSource, load
from framework.data.orders import Indices
from framework.data.stream_attributes import left_as_found
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.seeding import derive_key

ALL = range(sys.maxsize)


class EvaluationPass:
    """The set is cut the same way on any number of processes, and whole batches are dealt in turn. Nothing is padded.

    The keys leave the iteration out, so a checkpoint scores the same whenever it is evaluated.
    """

    _KIND = "evaluation"

    def __init__(self, split: str, dataset: Any, context: ProcessContext, seed: int, num_workers: int) -> None:
        self._name, self._dataset, self._context = f"The {self._KIND} set {split!r}", dataset, context
        self._key, self._workers = derive_key(seed, "evaluate", split), num_workers
        self._readers = max(num_workers, 1)

    def check_readers(self) -> None:
        """A collective."""
        if isinstance(self._dataset, IterableDataset):
            dealt = self._deal()
            if reason := why_samples_get_lost(dealt, self._name, self._key, self._context, self._workers):
                raise UsageError(reason)

    def _deal(self) -> Dealt:
        return deal(self._dataset, self._context.dp_size * self._readers)

    def batches(
        self, collate: Collate, batch_size: int | None, train: TrainSettings, numbers: range = ALL
    ) -> Generator[Batch, None, None]:
        """This rank's, which may be none. With no `batch_size`, they have the budget of a training pass."""
        is_stream = isinstance(self._dataset, IterableDataset)
        if batch_size is None and (is_stream or per_sample(self._dataset, "lengths") is None):
            raise UsageError(f"{self._name} has no `lengths` to batch it by tokens. Add those, or eval.batch_size.")
        mine = numbers[self._context.dp_rank :: self._context.dp_size]
        if is_stream and batch_size:
            return self._of_stream(collate, batch_size, mine)
        source = IndexedSource(self._dataset, collate, self._key)
        return load(source, self._requests(batch_size, train, mine), self._workers, self._context.on_accelerator)

    def _requests(self, size: int | None, train: TrainSettings, numbers: range) -> Iterator[BatchRequest]:
        length, order = len(self._dataset), None
        edges: range | Indices
        if size is not None and per_sample(self._dataset, "batch_groups") is None:
            edges = range(0, length + size, size)
        else:
            budget, key = (
                size or train.tokens_in_one_pass,
                f"train.{'micro_' * bool(train.micro_batch_tokens)}batch_tokens",
            )
            order, sizes = self._cut(Bins(self._dataset, self._name, None if size else budget, key), budget)
            edges = np.concatenate([[0], sizes.cumsum()])

        def request(number: int) -> BatchRequest:
            start, stop = int(edges[number]), min(int(edges[number + 1]), length)
            indices = np.arange(start, stop) if order is None else order[start:stop]
            return BatchRequest(number, start, stop, derive_key(self._key, "collate", number), indices)

        return map(request, range(numbers.start, min(numbers.stop, len(edges) - 1), numbers.step))

    def _cut(self, bins: Bins, budget: int) -> tuple[Indices, Indices]:
        """The samples' order, and the batches' sizes."""
        return bins.cut(np.arange(len(self._dataset)), budget)[:2]

    def _of_stream(self, collate: Collate, size: int, numbers: range) -> Generator[Batch, None, None]:
        rank, ranks, readers = self._context.dp_rank, self._context.dp_size, self._readers
        dealt, shards = self._deal(), range(rank * readers, (rank + 1) * readers)
        source = IterableSource(dealt, self._name, collate, self._key, shards=shards, num_shards=ranks * readers)
        requests = (
            BatchRequest(number, number * size, (number + 1) * size, derive_key(self._key, "collate", number))
            for number in numbers
        )
        ended = 0  # readers in a row that had nothing left
        with (
            left_as_found(dealt.dataset),
            closing(load(source, requests, self._workers, self._context.on_accelerator)) as batches,
        ):
            for batch in batches:
                ended = 0 if batch.size else ended + 1
                if ended == readers:
                    return
                if batch.size:
                    yield batch


class PredictionPass(EvaluationPass):
    """Batch after batch, the samples come in the dataset's order, so that their rows can be written as they come."""

    _KIND = "prediction"

    def _deal(self) -> Dealt:
        dataset, way = deal(self._dataset, 1)
        if way == "itself" and self._context.dp_size * self._readers > 1:
            raise UsageError(
                f"{self._name} splits itself, so its order depends on the number of readers. Predict with --nproc 1 "
                "and data.num_workers=0, or give a stream that does not split."
            )
        return Dealt(dataset, "positions")

    def _cut(self, bins: Bins, budget: int) -> tuple[Indices, Indices]:
        return np.arange(len(self._dataset)), bins.sizes_in_order(budget)
