"""One pass over an evaluation set, with every sample on exactly one rank."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from framework.data.iterable import IterableSource, left_as_found
from framework.data.loading import Batch, BatchRequest, Collate, IndexedSource, Source, load
from framework.distributed.context import ProcessContext
from framework.seeding import derive_key


def evaluation_batches(
    split: str, dataset: Any, collate: Collate, context: ProcessContext, *, seed: int, batch_size: int, num_workers: int
) -> Generator[Batch, None, None]:
    """This rank's batches, which may be none.

    The set is cut the same way on any number of processes, and whole batches are dealt in turn. Nothing is padded.
    The keys leave the iteration out, so a checkpoint scores the same whenever it is evaluated.
    """
    rank, ranks, size = context.dp_rank, context.dp_size, batch_size
    key = derive_key(seed, "evaluate", split)
    length = None if isinstance(dataset, IterableDataset) else len(dataset)
    readers = max(num_workers, 1)

    def requests() -> Iterator[BatchRequest]:
        for number in itertools.count(rank, ranks):
            start, stop, collate_key = number * size, (number + 1) * size, derive_key(key, "collate", number)
            if length is None:
                yield BatchRequest(number, start, stop, collate_key)
            elif start < length:
                yield BatchRequest(number, start, min(stop, length), collate_key, np.arange(start, min(stop, length)))
            else:
                return

    source: Source
    if length is None:
        shards = range(rank * readers, (rank + 1) * readers)
        source = IterableSource(dataset, split, collate, key, shards=shards, num_shards=ranks * readers)
    else:
        source = IndexedSource(dataset, collate, key)
    ended = 0  # readers in a row that had nothing left
    with left_as_found(dataset), closing(load(source, requests(), num_workers, context.on_accelerator)) as batches:
        for batch in batches:
            ended = 0 if batch.size else ended + 1
            if ended == readers:
                return
            if batch.size:
                yield batch
