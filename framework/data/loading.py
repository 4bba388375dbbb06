"""Turning requests for batches into batches, in this process or in loader workers."""

import functools
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from framework.data.stacking import stacker
from framework.data.stream import Indices
from framework.distributed.context import world
from framework.distributed.signals import obey_only, stop_signals_blocked
from framework.errors import UsageError
from framework.seeding import one_thread, position_keys, seed_generators

Collate = Callable[[list[Any]], Any]


class Request(NamedTuple):
    """All that decides a batch, so that it is the same whichever process makes it."""

    number: int
    start: int
    stop: int
    collate_key: int
    indices: Indices | None = None


class Batch(NamedTuple):
    number: int
    size: int  # 0 once an IterableDataset has ended
    data: Any
    indices: Indices | None = None  # in the dataset, if it has random access
    cursor: Any = None  # where an IterableDataset's reader stands afterwards


class Source(Protocol):
    def fetch(self, request: Request) -> Batch:
        """The user's code runs on one thread, as in a worker: on more, a large sum would round differently."""


class IndexedSource:
    """Batches from a dataset with random access."""

    def __init__(self, dataset: Any, collate: Collate, key: int) -> None:
        self._dataset, self._collate, self._key = dataset, collate, key
        self._stack = stacker(dataset) if hasattr(collate, "only_stacks") else None

    def fetch(self, request: Request) -> Batch:
        assert request.indices is not None
        if self._stack is not None:
            return Batch(request.number, len(request.indices), self._stack(request.indices), request.indices)
        return self._fetch_seeded(request)

    @one_thread()
    def _fetch_seeded(self, request: Request) -> Batch:
        assert request.indices is not None
        keys = position_keys(self._key, request.start, request.stop)
        # On the class: a wrapper that passes unknown attributes on to its inner dataset has not opted in.
        if hasattr(type(self._dataset), "fetch_batch"):
            seed_generators(request.collate_key)
            return Batch(request.number, len(keys), self._dataset.fetch_batch(request.indices, keys), request.indices)
        samples = [self._sample(*pair) for pair in zip(request.indices.tolist(), keys.tolist(), strict=True)]
        seed_generators(request.collate_key)
        return Batch(request.number, len(samples), self._collate(samples), request.indices)

    def _sample(self, index: int, key: int) -> Any:
        seed_generators(key)
        try:
            return self._dataset[index]
        except UsageError:
            raise
        except Exception as error:
            raise RuntimeError(f"Sample {index} of {type(self._dataset).__name__} failed to load: {error!r}") from error


def check_dataset(dataset: Any, name: str) -> int | None:
    """A dataset's length, if it has one. Refuses what is empty or no dataset."""
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, str | dict | torch.Tensor) or not (indexed or isinstance(dataset, IterableDataset)):
        raise UsageError(
            f"{name} is a {type(dataset).__name__}. It should be a dataset with __getitem__ and __len__, or an "
            "IterableDataset. Samerun makes the loader."
        )
    length = len(dataset) if hasattr(dataset, "__len__") else None
    if length == 0:
        raise UsageError(f"{name} is empty: its {type(dataset).__name__} has no samples. Check its path and filters.")
    return length


def load(source: Source, requests: Iterable[Request], num_workers: int) -> Generator[Batch, None, None]:
    """The batches, in the order of the requests. Workers take the requests in turn."""
    if num_workers == 0:
        yield from map(source.fetch, requests)
        return
    loader = DataLoader(
        _InWorker(source),
        batch_size=None,
        sampler=requests,
        collate_fn=lambda batch: batch,
        num_workers=num_workers,
        pin_memory=world().device.type == "cuda",
        worker_init_fn=functools.partial(_start_worker, os.getpid()),
        multiprocessing_context="fork",  # nothing is pickled, so datasets may hold lambdas and local classes
    )
    with stop_signals_blocked():
        results = iter(loader)
    try:
        for result in results:
            if isinstance(result, UsageError):
                raise result
            yield result
    finally:
        del results  # ends the workers now, even while a traceback holds on to this frame


class _InWorker(Dataset[Batch | UsageError]):
    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, request: Request) -> Batch | UsageError:
        try:
            return self._source.fetch(request)
        except UsageError as error:
            return error  # if raised, torch would fold a traceback into its message


def _start_worker(parent: int, _: int) -> None:
    obey_only(parent)
