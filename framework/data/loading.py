"""Turning requests for batches into batches, in this process or in loader workers."""

import functools
import os
import pickle
from collections.abc import Callable, Generator, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from framework.data.fingerprints import Fingerprint, fingerprint_sample
from framework.data.plain_datasets import only_looks_up
from framework.data.stacking import stacker
from framework.data.stream import Indices
from framework.distributed.signals import obey_only, stop_signals_blocked
from framework.errors import UsageError
from framework.seeding import has_new_generators, one_thread, position_keys, seed_generators

Collate = Callable[[list[Any]], Any]
StandIns = Callable[[int, int], Iterable[int]]  # from a position and its key, the indices that could take its place


class BatchRequest(NamedTuple):
    """All that decides a batch, so that it is the same whichever process makes it."""

    number: int
    start: int
    stop: int
    collate_key: int
    indices: Indices | None = None
    fingerprinted: int = 0  # how many of its first samples


class Batch(NamedTuple):
    number: int
    size: int  # 0 once an IterableDataset has ended
    data: Any
    indices: Indices | None = None  # in the dataset, if it has random access
    cursor: Any = None  # where an IterableDataset's reader stands afterwards
    fingerprints: dict[str, Fingerprint] | None = None  # by a sample's place in the batch, or for the whole of it
    unreadable: dict[int, str] | None = None  # why each sample that was replaced could not be read, by its index


class Source(Protocol):
    def fetch(self, request: BatchRequest) -> Batch:
        """The user's code runs on one thread, as in a worker: on more, a large sum would round differently."""


class IndexedSource:
    """Batches from a dataset with random access."""

    def __init__(self, dataset: Any, collate: Collate, key: int, stand_ins: StandIns | None = None) -> None:
        self._dataset, self._collate, self._key, self._stand_ins = dataset, collate, key, stand_ins
        self._only_stacks = hasattr(collate, "only_stacks")
        self._stack = stacker(dataset) if self._only_stacks else None

    def fetch(self, request: BatchRequest) -> Batch:
        assert request.indices is not None
        if self._stack is not None:
            columns, size = self._stack(request.indices), len(request.indices)
            first = [[column[row] for column in columns] for row in range(min(request.fingerprinted, size))]
            return Batch(request.number, size, columns, request.indices, None, fingerprints_of(first, request))
        # On the class: a wrapper that passes unknown attributes on to its inner dataset has not opted in.
        is_whole = hasattr(type(self._dataset), "fetch_batch")
        if not is_whole and self._stand_ins is None and only_looks_up(self._dataset):
            return self._look_up(request)
        fetch = self._fetch_whole if is_whole else self._fetch_seeded
        batch = fetch(request)
        return fetch(request) if has_new_generators() else batch

    @one_thread()
    def _fetch_whole(self, request: BatchRequest) -> Batch:
        keys = position_keys(self._key, request.start, request.stop)
        seed_generators(request.collate_key)
        data = self._dataset.fetch_batch(request.indices, keys)
        whole = {f"all {len(keys)}": fingerprint_sample(data)} if request.fingerprinted else None
        return Batch(request.number, len(keys), data, request.indices, None, whole)

    def _look_up(self, request: BatchRequest) -> Batch:
        assert request.indices is not None
        samples = list(map(self._read, request.indices.tolist()))
        fingerprints = fingerprints_of(samples, request)
        data = self._collate(samples) if self._only_stacks else self._collate_seeded(samples, request)
        return Batch(request.number, len(samples), data, request.indices, None, fingerprints)

    @one_thread()
    def _fetch_seeded(self, request: BatchRequest) -> Batch:
        assert request.indices is not None
        keys = position_keys(self._key, request.start, request.stop)
        indices, samples, unreadable = request.indices, [], dict[int, str]()
        for place, (index, key) in enumerate(zip(indices.tolist(), keys.tolist(), strict=True)):
            try:
                samples.append(self.sample(index, key))
            except (UsageError, RuntimeError) as error:
                if self._stand_ins is None:
                    raise
                unreadable[index], indices = str(error), indices.copy()
                indices[place], sample = self._first_readable(
                    self._stand_ins(request.start + place, key), key, unreadable
                )
                samples.append(sample)
        fingerprints = fingerprints_of(samples, request)
        data = self._collate_seeded(samples, request)
        return Batch(request.number, len(samples), data, indices, None, fingerprints, unreadable)

    @one_thread()
    def _collate_seeded(self, samples: list[Any], request: BatchRequest) -> Any:
        seed_generators(request.collate_key)
        return self._collate(samples)

    def _first_readable(self, candidates: Iterable[int], key: int, unreadable: dict[int, str]) -> tuple[int, Any]:
        for index in (index for index in candidates if index not in unreadable):
            try:
                return index, self.sample(index, key)
            except (UsageError, RuntimeError) as error:
                unreadable[index] = str(error)
        raise UsageError(
            f"{next(iter(unreadable.values()))} No sample that could take its place can be read either. `samerun "
            "check` lists all that cannot."
        )

    def sample(self, index: int, key: int) -> Any:
        seed_generators(key)
        return self._read(index)

    def _read(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except UsageError:
            raise
        except Exception as error:
            raise RuntimeError(f"Sample {index} of {type(self._dataset).__name__} failed to load: {error!r}") from error


def fingerprints_of(samples: list[Any], request: BatchRequest) -> dict[str, Fingerprint] | None:
    """Before they are collated, so that they do not depend on how the step is cut into micro-batches."""
    if not request.fingerprinted:
        return None
    return {str(place): fingerprint_sample(sample) for place, sample in enumerate(samples[: request.fingerprinted])}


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


def load(
    source: Source, requests: Iterable[BatchRequest], num_workers: int, pin_memory: bool
) -> Generator[Batch, None, None]:
    """The batches, in the order of the requests. Workers take the requests in turn."""
    if num_workers == 0:
        yield from map(source.fetch, requests)
        return
    loader = DataLoader(
        _InWorker(source),
        batch_size=None,
        sampler=requests,
        collate_fn=_PickledOrExplained,
        num_workers=num_workers,
        pin_memory=pin_memory,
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

    def __getitem__(self, request: BatchRequest) -> Batch | UsageError:
        try:
            return self._source.fetch(request)
        except UsageError as error:
            return error  # if raised, torch would fold a traceback into its message


class _PickledOrExplained:
    """A worker pickles its result on a thread that only prints a failure, and the rank would then wait for ever."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (bytes(ForkingPickler.dumps(self._result)),)
        except Exception as error:
            is_memory = "shared memory" in str(error) or "shm" in str(error) or isinstance(error, OSError)
            fix = "Give /dev/shm more room" if is_memory else "Keep lambdas, generators and open files out of a batch"
            return UsageError, (
                f"A loader worker cannot send its batch: {error}. {fix}, or set data.num_workers to 0.",
            )


def _start_worker(parent: int, _: int) -> None:
    obey_only(parent)
