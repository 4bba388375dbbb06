"""Batches cut straight from arrays, for the datasets where that gives what collating their samples would."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from framework.data.stream import Indices

Stack = Callable[[Indices], list[torch.Tensor]]
Function = TypeVar("Function", bound=Callable[..., Any])


def only_stacks(collate: Function) -> Function:
    """Marks a collate function that does what torch's own does, and so can be passed over."""
    vars(collate)["only_stacks"] = True
    return collate


def stacker(dataset: Any) -> Stack | None:
    """What makes a whole batch from its indices, or None if the dataset must be read sample by sample."""
    kind = type(dataset)  # exactly: a subclass may do more in its __getitem__
    if kind is TensorDataset and all(t.is_cpu and t.layout == torch.strided for t in dataset.tensors):
        return lambda indices: _rows_of(dataset.tensors, torch.from_numpy(indices))
    if kind is Subset and (inner := stacker(dataset.dataset)):
        if isinstance(span := dataset.indices, range):
            return lambda indices: inner(span.start + span.step * indices)
        chosen = np.asarray(dataset.indices, dtype=np.int64)
        return lambda indices: inner(chosen[indices])
    return dataset._stacker() if "_stacker" in vars(kind) else None


def _rows_of(tensors: Sequence[torch.Tensor], indices: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.index_select(0, indices) for tensor in tensors]
