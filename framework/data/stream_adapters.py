"""Other libraries' streams, made to follow our rules: Samerun splits them, and each pass is a function of its seed."""

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from framework.seeding import generator_positions


class Adapted(IterableDataset[Any]):
    """`files` counts the parts that it can be split into without reading them."""

    files: int
    must_be_read_again = False  # on a resume, even if it has a state

    def __init__(self, original: Any) -> None:
        self._original, self._parts, self._index, self._epoch = original, 1, 0, 0

    def shard(self, num_shards: int, index: int) -> "Adapted":
        part = copy.copy(self)
        part._parts, part._index = num_shards, index
        return part

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    @property
    def _part(self) -> int:
        """It moves on with each pass, so that the samples of a small part do not come more often than the others."""
        return (self._index + self._epoch) % self._parts


def adapted(dataset: Any) -> Any:
    """Any other stream stays as it is, and so does a subclass that reads in a way of its own."""
    wds, datasets = sys.modules.get("webdataset"), sys.modules.get("datasets")
    reads = getattr(type(dataset), "__iter__", None)
    if wds and reads is wds.DataPipeline.__iter__:
        return _Pipeline(dataset)
    if reads is getattr(getattr(datasets, "IterableDataset", None), "__iter__", False):
        shuffles = "BufferShuffledExamplesIterable" in _step_names(dataset._ex_iterable)
        return _Rows(dataset) if shuffles else _SeekableRows(dataset)
    return dataset


class _Pipeline(Adapted):
    """WebDataset's. Its splitters are left out, and its shuffles are seeded where they would use the clock."""

    def __init__(self, original: Any) -> None:
        import webdataset as wds

        super().__init__(original)
        source = original.pipeline[0]
        self._resamples = type(source) is wds.ResampledShards
        self.files = sys.maxsize if self._resamples else len(source.urls) if type(source) is wds.SimpleShardList else 0

    def __iter__(self) -> Iterator[Any]:
        import webdataset as wds

        splitters = (wds.split_by_node, wds.split_by_worker, wds.shardlists.single_node_only)
        pipeline = copy.copy(self._original)
        pipeline.pipeline = [self._seeded(stage) for stage in pipeline.pipeline if stage not in splitters]
        if self._resamples:
            pipeline.pipeline[0] = _Resampled(pipeline.pipeline[0], random.Random(random.getrandbits(64)))
        elif self._parts > 1:
            pipeline.pipeline[0] = list(pipeline.pipeline[0])[self._part :: self._parts]
        return iter(pipeline)  # type: ignore[no-any-return]

    def _seeded(self, stage: Any) -> Any:
        import webdataset as wds

        if isinstance(stage, wds.detshuffle):
            (stage := copy.copy(stage)).epoch += self._epoch
        elif getattr(stage, "f", None) is wds.filters._shuffle and stage.kw.get("seed") is None and len(stage.args) < 3:
            stage = copy.copy(stage)
            stage.kw = stage.kw | {"rng": random.Random(random.getrandbits(64))}
        return stage


class _Resampled(IterableDataset[dict[str, str]]):
    def __init__(self, original: Any, draws: random.Random) -> None:
        self._original, self._draws = original, draws

    def __iter__(self) -> Iterator[dict[str, str]]:
        return ({"url": self._draws.choice(self._original.urls)} for _ in range(self._original.nshards))


class _Rows(Adapted):
    """A stream of Hugging Face's `datasets`. Its state lacks a shuffle's buffer, so a resume reads up to there."""

    # Each part would count for itself, and the parts together would be other rows than the whole is.
    _COUNTING = ("Take", "Skip", "Step", "Cycling", "RandomlyCycling", "Horizontally")

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        counts = any(name.startswith(self._COUNTING) for name in _step_names(original._ex_iterable))
        self.files = 0 if counts else original.num_shards
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        source = self._original if self._parts == 1 else self._original.shard(self._parts, self._part)
        self._rows = rows = object.__new__(type(source))  # copy.copy would give it the very same __dict__
        vars(rows).update(vars(source))
        # The original's epoch is in memory that all loader workers share. `_distributed` is split_dataset_by_node's.
        rows._epoch, rows._distributed = epoch, None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)  # type: ignore[no-any-return]


class _SeekableRows(_Rows):
    """A resume jumps to its state, unless that would change a random draw.

    Interleaving, a filter and a batched map work on other rows than the one that is asked for, under that one's seed.
    After a jump they would do that work again under another seed.
    """

    def __iter__(self) -> Iterator[Any]:
        rows = super().__iter__()
        return (
            self._watching_for_draws(rows) if any(map(_works_on_other_rows, _steps(self._rows._ex_iterable))) else rows
        )

    def _watching_for_draws(self, rows: Iterator[Any]) -> Iterator[Any]:
        while not self.must_be_read_again:
            before = generator_positions()
            if (row := next(rows, None)) is None:
                return
            self.must_be_read_again = generator_positions() != before
            yield row
        yield from rows

    def state_dict(self) -> Any:
        return self._rows.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._rows.load_state_dict(state)


def _works_on_other_rows(step: Any) -> bool:
    return type(step).__name__.startswith(("Cycling", "RandomlyCycling", "Filtered")) or getattr(step, "batched", False)


def _step_names(last: Any) -> list[str]:
    return [type(step).__name__ for step in _steps(last)]


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for inner in getattr(step, "ex_iterables", None) or filter(None, [getattr(step, "ex_iterable", None)]):
        yield from _steps(inner)
