"""Knowing a dataset again by a few of its samples, which are always read under the same seeds."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from framework.data.dealing import deal
from framework.data.fingerprints import Fingerprint, are_alike, fingerprint_sample
from framework.data.iterable import IterableSource
from framework.data.loading import Batch, BatchRequest, load
from framework.data.stream_attributes import left_as_found
from framework.seeding import derive_key, has_new_generators, one_thread, seed_generators

_OF_INDEXED, _OF_STREAM = 32, 4  # samples
_PATIENCE = 3  # seconds for one dataset, after which the samples so far must do


def probe(dataset: Any, seed: int, in_worker: bool) -> str:
    """Fingerprints by index, as JSON. Each sample is read twice, and what differs even then is left out.

    A dataset that loader workers will read is read in one, so that they inherit no file that it has opened.
    """
    source = _Probe(dataset, derive_key(seed, "probe"))
    with closing(load(source, [BatchRequest(0, 0, 0, 0)], int(in_worker), pin_memory=False)) as batches:
        return json.dumps(next(batches).data)


def differing_samples(then: str, now: str, tolerance: float) -> tuple[list[str], int]:
    """The indices of those that differ, and how many were compared."""
    old, new = json.loads(then), json.loads(now)
    both = [index for index in old if index in new]
    return [index for index in both if not _agree(old[index], new[index], tolerance)], len(both)


def _agree(one: list[Any], other: list[Any], tolerance: float) -> bool:
    pairs = [(mine, theirs) for mine, theirs in zip(one, other, strict=False) if mine and theirs]
    return len(one) == len(other) and all(are_alike([a], [b], tolerance, arrays_only=False) for a, b in pairs)


class _Probe:
    def __init__(self, dataset: Any, key: int) -> None:
        self._dataset, self._key = dataset, key

    @one_thread()
    def fetch(self, request: BatchRequest) -> Batch:
        is_stream = isinstance(self._dataset, IterableDataset)
        return Batch(0, 1, self._of_stream() if is_stream else self._of_indexed())

    def _of_indexed(self) -> dict[int, Any]:
        found, deadline, length = dict[int, Any](), time.monotonic() + _PATIENCE, len(self._dataset)
        for index in np.unique(np.linspace(0, length - 1, _OF_INDEXED).astype(np.int64)).tolist():
            if time.monotonic() < deadline:
                found |= _steady(lambda index=index: [(index, self._sample(index))])  # type: ignore[misc]
        return found

    def _sample(self, index: int) -> Any:
        seed_generators(derive_key(self._key, index))
        sample = self._dataset[index]
        if has_new_generators():
            seed_generators(derive_key(self._key, index))
            return self._dataset[index]
        return sample

    def _of_stream(self) -> dict[int, Any]:
        def read() -> Iterable[tuple[int, Any]]:
            dealt = deal(self._dataset, 1)
            source = IterableSource(dealt, "The dataset", list, self._key, shards=[0], num_shards=1)
            with left_as_found(dealt.dataset):
                return enumerate(source.fetch(BatchRequest(0, 0, _OF_STREAM, self._key)).data or ())

        return _steady(read)


def _steady(read: Callable[[], Iterable[tuple[int, Any]]]) -> dict[int, list[Any]]:
    """A sample may carry what is new each time, such as how long it took to load."""
    try:
        first, again = ({index: fingerprint_sample(sample) for index, sample in read()} for _ in range(2))
    except Exception:  # training says what is wrong with it, if it gets there
        return {}
    return {
        index: _common(first[index], again[index]) for index in first if len(first[index]) == len(again.get(index, ()))
    }


def _common(one: Fingerprint, other: Fingerprint) -> list[Any]:
    return [mine if mine == theirs else None for mine, theirs in zip(one, other, strict=True)]
