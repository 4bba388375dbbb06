"""Tar shards in WebDataset's layout, with random access."""

import functools
import hashlib
import io
import json
import logging
import os
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.data.datasets.fields import FieldDataset, Paths, expand, length_of
from framework.data.datasets.image_folder import check_image_options, image_to_tensor
from framework.data.datasets.images import decode_image
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.tar_index import TarIndex
from framework.data.orders import Indices, Order
from framework.errors import UsageError, suggest
from framework.seeding import derive_key, random_state, shuffled
from framework.user_cache import write_to_cache

logger = logging.getLogger(__name__)

_IMAGES = {"avif", "bmp", "gif", "jpe", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"}
_AT_ONCE, _SPREAD = 8, 256  # shards that are read side by side, and the places by which a sample may move in its own


def webdataset(
    path: Paths,
    inputs: str | None = None,
    targets: str | None = None,
    size: int | Sequence[int] | None = None,
    channels: int = 3,
    decode: bool = True,
    lengths: Any = None,
    order: str = "random",
    transform: Any = None,
    root: str | Path | None = None,
) -> "TarShards":
    if order not in ("random", "shards"):
        raise UsageError(f'"order" cannot be {order!r}. {suggest(order, ("random", "shards"))}')
    kind = TarShards if order == "random" else TarShardsInTurn
    return kind(expand(path, root), inputs, targets, size, channels, decode, lengths, transform)


class TarShards(FieldDataset):
    """A field is named by its files' suffix. "jpg;png" takes the first of those that a sample has."""

    def __init__(
        self,
        shards: Sequence[Path],
        inputs: str | None,
        targets: str | None,
        size: int | Sequence[int] | None,
        channels: int,
        decode: bool,
        lengths: Any,
        transform: Any,
    ) -> None:
        super().__init__(inputs, targets, lengths, transform)
        self._size = check_image_options(channels, size) if size is not None or channels != 3 else None
        self._channels, self._decodes = channels, decode
        # Each process takes them in another order, so that the ranks share the work of indexing.
        indexed = {number: TarIndex(shards[number]) for number in shuffled(len(shards), os.getpid()).tolist()}
        self._shards = [indexed[number] for number in range(len(shards))]
        self._starts = [0, *accumulate(shard.count for shard in self._shards)]
        if skipped := sum(shard.skipped for shard in self._shards):
            logger.info("Skipped %d file(s) in the shards that are hidden, are metadata or have no suffix.", skipped)
        for name in (name for name in (inputs, targets, lengths) if isinstance(name, str) and name != "__key__"):
            for shard in self._shards:
                if shard.count and not set(_choices(name)) & set(shard.fields):
                    raise UsageError(f"{shard.shard} has no field {name!r}. {suggest(name, shard.fields)}")

    def __len__(self) -> int:
        return self._starts[-1]

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files([Path(shard.shard) for shard in self._shards])]

    def _read(self, index: int, names: Sequence[str] | None) -> list[Any]:
        shard = self._shards[number := bisect_right(self._starts, index) - 1]
        wanted = None if names is None else {choice for name in names for choice in _choices(name)}
        key, stored = shard.read(index - self._starts[number], wanted)

        def value(name: str) -> Any:
            if name == "__key__":
                return key
            if (field := next((choice for choice in _choices(name) if choice in stored), None)) is None:
                raise UsageError(
                    f"Sample {index}, {key} in {shard.shard}, has no {name}. Add it, or take the sample out."
                )
            return self._decode(field, stored[field], f"Sample {index}, {key}.{field} in {shard.shard},")

        return [{name: value(name) for name in ("__key__", *stored)}] if names is None else list(map(value, names))

    def _decode(self, field: str, data: bytes, what: str) -> Any:
        if not self._decodes:
            return data
        if (kind := field.rpartition(".")[2]) in _IMAGES:
            return image_to_tensor(decode_image(io.BytesIO(data), what), self._channels, self._size)
        try:
            if kind == "npy":
                return torch.from_numpy(np.load(io.BytesIO(data)))
            if kind in ("cls", "cls2", "class", "count", "id", "index", "inx"):
                return int(data.decode("utf-8-sig"))
            if kind in ("txt", "text", "transcript"):
                return data.decode("utf-8-sig")
            return json.loads(data) if kind == "json" else data
        except (ValueError, TypeError, EOFError) as error:
            raise UsageError(f'{what} is not a readable {kind} ({error}). Fix it, or set "decode" to False.') from None

    def _lengths_of(self, field: str) -> Any:
        """Measuring reads every sample, so the result is kept beside each shard's index."""
        tag = hashlib.sha256(repr((field, self._decodes, self._size, self._channels)).encode()).hexdigest()[:8]

        def of_shard(number: int) -> Any:
            file, start = self._shards[number].file.with_suffix(f".{tag}"), self._starts[number]
            with suppress(FileNotFoundError):
                if len(kept := np.fromfile(file, "<i8")) == self._shards[number].count:
                    return kept
            indices = range(start, self._starts[number + 1])
            measured = np.array([length_of(self._read(index, [field])[0]) for index in indices], "<i8")
            write_to_cache(file, [measured.tobytes()])
            return measured

        found = {number: of_shard(number) for number in shuffled(len(self._shards), os.getpid()).tolist()}
        return np.concatenate([found[number] for number in range(len(found))])


@functools.cache
def _choices(name: str) -> list[str]:
    return [choice.strip().lstrip(".").lower() for choice in name.split(";")]


class TarShardsInTurn(TarShards):
    """For a slow disk: an epoch goes through a few shards at a time, each from its front to its end."""

    def epoch_indices(self, epoch: int, key: int) -> Order:
        return _ShardOrder(np.array(self._starts), key)


class _ShardOrder(Order):
    def __init__(self, starts: Indices, key: int) -> None:
        self._starts, self._key, self._shards = starts, key, shuffled(len(starts) - 1, key)
        ends = np.diff(starts)[self._shards].cumsum()
        self._edges = np.concatenate([[0], ends[_AT_ONCE - 1 : -1 : _AT_ONCE], ends[-1:]])
        self._turn = functools.lru_cache(maxsize=2)(self._mix)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def at(self, positions: Indices) -> Indices:
        turns = np.searchsorted(self._edges, positions, side="right") - 1
        indices = np.empty_like(positions)
        for places in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(turns)) + 1):
            turn = int(turns[places[0]])
            indices[places] = self._turn(turn)[positions[places] - self._edges[turn]]
        return indices

    def _mix(self, turn: int) -> Indices:
        shards = [np.arange(*self._starts[n : n + 2]) for n in self._shards[turn * _AT_ONCE :][:_AT_ONCE]]
        draws = random_state(derive_key(self._key, turn))
        times = [(np.arange(len(s)) + _SPREAD * draws.random_sample(len(s))) / (len(s) + _SPREAD) for s in shards]
        return np.concatenate(shards)[np.argsort(np.concatenate(times), kind="stable")]
