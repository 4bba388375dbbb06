"""Which files a dataset's samples come from."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from framework.data.datasets.sampling import Weighted
from framework.data.orders import Indices


class SourceFiles(NamedTuple):
    """Files in the order of their samples. A built-in dataset gives a list of these from `_source_files(indices)`."""

    folder: Path
    names: Sequence[str]
    are_large: bool = False  # each holds many samples
    labels: Sequence[int] | None = None  # what each file's place says about it: its class, or its clip


Chosen = Indices | slice  # the samples that are used


def large_files(files: Sequence[Path]) -> SourceFiles:
    paths = [file.absolute() for file in files]
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    return SourceFiles(folder, [str(path.relative_to(folder)) for path in paths], are_large=True)


def source_files(dataset: Any) -> list[SourceFiles]:
    """Those of every built-in dataset within it."""
    return list(_within(dataset, slice(None), outer=()))


def is_all_files(dataset: Any) -> bool:
    """Whether every sample comes from its `source_files`. A user's subclass may read anything."""
    if not type(dataset).__module__.startswith(("framework.", "torch.")):
        return False
    if isinstance(dataset, ConcatDataset):
        return all(map(is_all_files, dataset.datasets))
    if isinstance(dataset, Subset | Weighted):
        return is_all_files(dataset.dataset)
    return hasattr(type(dataset), "_source_files") and bool(dataset._source_files(slice(0)))


def _within(dataset: Any, chosen: Chosen, outer: tuple[int, ...]) -> Iterator[SourceFiles]:
    if id(dataset) in outer:
        return
    outer = (*outer, id(dataset))
    if type(dataset) is Subset and _has_file_a_sample(dataset):
        # A slice of a huge folder should not cost a read of all of it.
        yield from _within(dataset.dataset, np.unique(np.asarray(dataset.indices, np.int64)[chosen]), outer)
        return
    if hasattr(type(dataset), "_source_files"):
        # A user's subclass may number its samples otherwise.
        yield from dataset._source_files(chosen if type(dataset).__module__.startswith("framework.") else slice(None))
    for inner in _held_by(dataset):
        yield from _within(inner, slice(None), outer)


def _has_file_a_sample(dataset: Any) -> bool:
    """Large files are read whole anyway, and their samples may be too many to list."""
    if type(dataset) is Subset:
        return _has_file_a_sample(dataset.dataset)
    parts = dataset._source_files(slice(0)) if hasattr(type(dataset), "_source_files") else []
    return not all(files.are_large for files in parts)


def _held_by(dataset: Any) -> Iterator[Any]:
    """Its attributes that could be datasets, and the datasets in its lists and dicts."""
    slots = [name for kind in type(dataset).__mro__ for name in vars(kind).get("__slots__", ())]
    for value in [*getattr(dataset, "__dict__", {}).values(), *(getattr(dataset, name, None) for name in slots)]:
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            yield from (item for item in items if Dataset in type(item).__mro__)
        elif hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__"):
            yield value
