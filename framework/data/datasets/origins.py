"""Where a sample comes from, through the datasets that only choose or join others."""

import bisect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from framework.data.datasets.sampling import Weighted


def file_of(dataset: Any, index: int) -> str | None:
    """The sample's file, if its dataset has a `file_of(index)`."""
    return _ask("file_of", dataset, index)


def trained_text(dataset: Any, index: int) -> str | None:
    """The sample as text with the trained parts marked, if it is a conversation."""
    return _ask("_trained_text", dataset, index)


def _ask(method: str, dataset: Any, index: int) -> str | None:
    if hasattr(type(dataset), method):
        return str(getattr(dataset, method)(index))
    if isinstance(dataset, Subset):
        return _ask(method, dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, Weighted):
        return _ask(method, dataset.dataset, index)
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _ask(method, dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return None


def parts_of(dataset: Any) -> Iterator[Any]:
    """Itself, and all the datasets within it."""
    yield dataset
    for inner in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        yield from parts_of(inner)
    if isinstance(dataset, Subset | Weighted):
        yield from parts_of(dataset.dataset)


def tokenizer_of(dataset: Any) -> Any:
    """The `tokenizer` that it has, if that can decode."""
    found = (getattr(part, "tokenizer", None) for part in parts_of(dataset))
    return next((tokenizer for tokenizer in found if hasattr(tokenizer, "decode")), None)
