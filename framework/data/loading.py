"""Turning requests for batches into batches, in this process or in loader workers."""

import functools
import os
import pickle
from collections.abc import Callable, Generator, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from framework.data.fingerprints import Fingerprint, fingerprint_sample
from framework.data.reach import generators_in_reach
from framework.data.stacking import stacker
from framework.data.stream import Indices
from framework.distributed.signals import obey_only, stop_signals_blocked
from framework.errors import UsageError
from framework.seeding import (
    GlobalGenerator,
    has_new_generators,
    listed_keys,
    one_thread,
    position_keys,
    seed_generators,
    seeding_in_turn,
)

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
        self._is_in_doubt = False

    def fetch(self, request: BatchRequest) -> Batch:
        assert request.indices is not None
        if self._stack is not None:
            columns, size = self._stack(request.indices), len(request.indices)
            first = [[column[row] for column in columns] for row in range(min(request.fingerprinted, size))]
            return Batch(request.number, size, columns, request.indices, None, fingerprints_of(first, request))
        # On the class: a wrapper that passes unknown attributes on to its inner dataset has not opted in.
        is_whole = hasattr(type(self._dataset), "fetch_batch")
        fetch = self._fetch_whole if is_whole else self._fetch_samples
        batch = fetch(request)
        return fetch(request) if has_new_generators() else batch

    @one_thread()
    def _fetch_whole(self, request: BatchRequest) -> Batch:
        keys = position_keys(self._key, request.start, request.stop)
        seed_generators(request.collate_key)
        data = self._dataset.fetch_batch(request.indices, keys)
        whole = {f"all {len(keys)}": fingerprint_sample(data)} if request.fingerprinted else None
        return Batch(request.number, len(keys), data, request.indices, None, whole)

    @one_thread()
    def _fetch_samples(self, request: BatchRequest) -> Batch:
        assert request.indices is not None
        keys = listed_keys(self._key, request.start, request.stop)
        seeding = seeding_in_turn([*keys, request.collate_key], self._generators_for(len(keys)))
        indices, samples, unreadable = request.indices, [], dict[int, str]()
        for index, _ in zip(indices.tolist(), seeding, strict=False):
            try:
                samples.append(self._read(index))
            except (UsageError, RuntimeError) as error:
                if self._stand_ins is None:
                    raise
                place, unreadable[index], indices = len(samples), str(error), indices.copy()
                candidates = self._stand_ins(request.start + place, keys[place])
                indices[place], sample = self._first_readable(candidates, keys[place], unreadable)
                samples.append(sample)
        fingerprints = fingerprints_of(samples, request)
        if self._only_stacks:  # which can reach no more than the samples do
            next(seeding)
            data = _stacked(samples) or self._collate(samples)
        else:
            seed_generators(request.collate_key)
            data = self._collate(samples)
        return Batch(request.number, len(samples), data, indices, None, fingerprints, unreadable)

    def _generators_for(self, num_samples: int) -> set[GlobalGenerator] | None:
        """For each batch anew, since a dataset may gain a transform. One in doubt is not worth another look."""
        generators = None if self._is_in_doubt else generators_in_reach(self._dataset, num_samples)
        self._is_in_doubt = generators is None
        return generators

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


def _stacked(samples: list[Any]) -> list[torch.Tensor] | None:
    """What torch's collate function makes of tuples of tensors, sooner. None leaves it all to that, errors too."""
    if not samples or type(samples[0]) is not tuple or get_worker_info():  # where it stacks into shared memory
        return None
    for part in samples[0]:
        if type(part) is not torch.Tensor or part.layout != torch.strided or part.is_nested:
            return None
    try:
        return list(map(torch.stack, zip(*samples, strict=True)))
    except (RuntimeError, TypeError, ValueError):
        return None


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
