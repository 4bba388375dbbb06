"""Samples from two arrays in an HDF5 file."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from framework.data.datasets.samples import as_input, as_target, build_transform, check_same_length, locate
from framework.errors import UsageError, import_extra, suggest

_READ_WHOLE_UP_TO = 64 * 2**20  # bytes. From memory a row costs a fraction of what it does through h5py.


class HDF5Array:
    """One array of a file, row by row. Safe with loader workers, and not read whole when it is large."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key
        with self._open() as file:
            array = file.get(key)
            if not hasattr(array, "shape"):
                arrays: list[str] = []
                file.visititems(lambda name, item: arrays.append(name) if hasattr(item, "shape") else None)
                raise UsageError(f"{path} has no array {key!r}. {suggest(key, arrays)}")
            if array.dtype.kind not in "biuf" or not array.shape:
                raise UsageError(f"{self} holds {array.dtype} in shape {array.shape}. Store numbers, one sample a row.")
            self.shape: tuple[int, ...] = array.shape
            self.dtype = array.dtype
            self._whole = array[()] if array.nbytes <= _READ_WHOLE_UP_TO else None
        self._opened: tuple[int, Any] | None = None

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Any:
        if self._whole is not None:
            return self._whole[index]
        if self._opened is None or self._opened[0] != os.getpid():  # a handle must not cross a fork
            self._opened = os.getpid(), self._open()[self.key]
        try:
            return self._opened[1][index]
        except OSError as error:
            raise UsageError(f"Sample {index} of {self} cannot be read ({error}). Restore the file.") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _open(self) -> Any:
        h5py = import_extra("h5py", "h5py", "Reading HDF5 files")
        try:
            return h5py.File(self.path, "r")
        except OSError as error:
            raise UsageError(f"{self.path} does not open as HDF5 ({error}). Check that it is whole.") from None


class HDF5Dataset(Dataset[tuple[Any, torch.Tensor]]):
    def __init__(
        self,
        path: str | Path,
        inputs: str = "inputs",
        targets: str = "targets",
        channels_last: bool | None = None,
        transform: Any = None,
        root: str | Path | None = None,
    ) -> None:
        file = locate(path, root)
        self._inputs, self._targets = HDF5Array(file, inputs), HDF5Array(file, targets)
        check_same_length(str(self._inputs), len(self._inputs), repr(targets), len(self._targets))
        self._channels_last = has_channels_last(self._inputs) if channels_last is None else channels_last
        self._transform = build_transform(transform)

    @property
    def targets(self) -> Any:
        return self._targets[:]

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor]:
        return self._transform(as_input(self._inputs[index], self._channels_last)), as_target(self._targets[index])


def has_channels_last(array: HDF5Array) -> bool:
    """Whether these are images of bytes stored as height, width, channels."""
    if array.dtype != "uint8" or len(array.shape) < 4:
        return False
    first, last = array.shape[-3] <= 4, array.shape[-1] <= 4
    if first == last:
        raise UsageError(
            f"{array} has shape {array.shape}, and its channels could come first or last. "
            'Add "channels_last": True or False to its entry.'
        )
    return last
