"""Samples that are the rows of two arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.labels import Labels, read_labels
from framework.data.datasets.samples import as_inputs, as_targets, build_transform, check_same_length, locate
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.stacking import Stack
from framework.data.stream import Indices
from framework.errors import UsageError


class ArrayPairs(Dataset[tuple[Any, torch.Tensor]]):
    """An array is anything with a `shape` that an array of indices picks rows from."""

    def __init__(self, inputs: Any, labels: Labels, channels_last: bool, transform: Any, files: Sequence[Path]) -> None:
        self._sources = large_files(files)
        self.classes, self.classes_are_inferred = labels.classes, labels.are_inferred
        self._inputs, self._targets, self._channels_last = inputs, labels.rows, channels_last
        self._transform = None if transform is None else build_transform(transform)

    @property
    def targets(self) -> Any:
        return self._targets[:]

    @property
    def stored_inputs(self) -> Any:
        return self._inputs

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [self._sources]

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor]:
        inputs = as_inputs(self._inputs[index][None], self._channels_last)[0]
        return self._transform(inputs) if self._transform else inputs, as_targets(self._targets[index][None])[0]

    def _stacker(self) -> Stack | None:
        """A transform draws from each sample's own seed, so it needs them one at a time."""

        def stack(indices: Indices) -> list[torch.Tensor]:
            return [as_inputs(self._inputs[indices], self._channels_last), as_targets(self._targets[indices])]

        return None if self._transform else stack


def has_channels_last(array: Any, name: object) -> bool:
    """Whether these are images of bytes stored as height, width, channels."""
    if array.dtype != "uint8" or len(array.shape) < 4:
        return False
    first, last = array.shape[-3] <= 4, array.shape[-1] <= 4
    if first == last:
        raise UsageError(
            f"{name} has shape {array.shape}, and its channels could come first or last. "
            'Add "channels_last": True or False to its entry.'
        )
    return bool(last)


def npy_dataset(
    inputs: str | Path,
    targets: str | Path,
    channels_last: bool | None = None,
    transform: Any = None,
    root: str | Path | None = None,
    classes: Sequence[Any] | None = None,
) -> ArrayPairs:
    """Two .npy files, which are memory-mapped."""
    files = locate(inputs, root), locate(targets, root)
    input_rows, target_rows = _map(files[0]), _map(files[1], kinds="biufSU")
    check_same_length(str(inputs), len(input_rows), str(targets), len(target_rows))
    channels_last = has_channels_last(input_rows, inputs) if channels_last is None else channels_last
    return ArrayPairs(input_rows, read_labels(target_rows, classes, targets), channels_last, transform, files)


def _map(file: Path, kinds: str = "biuf") -> Any:
    try:
        array = np.lib.format.open_memmap(file, "r")
        if array.dtype.kind not in kinds or not array.shape:
            raise ValueError(f"it holds {array.dtype} in shape {array.shape}")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(
            f"{file} is not an array of numbers ({error}). Write it with np.save, a sample a row."
        ) from None
    return np.asarray(array)
