"""Samples from two arrays in an HDF5 file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.datasets.arrays import ArrayPairs, has_channels_last
from framework.data.datasets.labels import read_labels
from framework.data.datasets.samples import check_same_length, locate
from framework.data.stream import Indices
from framework.errors import UsageError, import_extra, suggest

_READ_WHOLE_UP_TO = 64 * 2**20  # bytes. From memory a row costs a fraction of what it does through h5py.


class HDF5Array:
    """One array of a file, row by row. Safe with loader workers, and not read whole when it is large."""

    def __init__(self, path: Path, key: str, may_be_text: bool = False) -> None:
        self.path, self.key = path, key
        with self._open() as file:
            array = file.get(key)
            if not hasattr(array, "shape"):
                arrays: list[str] = []
                file.visititems(lambda name, item: arrays.append(name) if hasattr(item, "shape") else None)
                raise UsageError(f"{path} has no array {key!r}. {suggest(key, arrays)}")
            is_text = may_be_text and _h5py().check_string_dtype(array.dtype) is not None
            if not (is_text or array.dtype.kind in "biuf") or not array.shape:
                raise UsageError(f"{self} holds {array.dtype} in shape {array.shape}. Store numbers, one sample a row.")
            self.shape: tuple[int, ...] = array.shape
            self.dtype, self.files = array.dtype, [path, *_other_files(array)]
            self._whole = array[()] if array.nbytes <= _READ_WHOLE_UP_TO else None
        self._opened: tuple[int, Any] | None = None

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Indices) -> Any:
        if self._whole is not None:
            return self._whole[index]
        if isinstance(index, np.ndarray):  # h5py's own way wants them sorted, and is slower
            return np.stack([self[row] for row in index.tolist()])
        if self._opened is None or self._opened[0] != os.getpid():  # a handle must not cross a fork
            self._opened = os.getpid(), self._open()[self.key]
        try:
            return self._opened[1][index]
        except OSError as error:
            raise UsageError(f"Sample {index} of {self} cannot be read ({error}). Restore the file.") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _open(self) -> Any:
        try:
            return _h5py().File(self.path, "r")
        except OSError as error:
            raise UsageError(f"{self.path} does not open as HDF5 ({error}). Check that it is whole.") from None


def _other_files(array: Any) -> list[Path]:
    """An array may be a link into another file, or be put together from several."""
    holder = Path(array.file.filename)
    names = [source.file_name for source in array.virtual_sources()] if array.is_virtual else []
    return [holder, *(holder.parent / name for name in names if name != ".")]


def files_of(*arrays: HDF5Array) -> list[Path]:
    """Each once."""
    return list({file.resolve(): file for array in arrays for file in array.files}.values())


def other_array(array: Any, key: str) -> Any:
    """The one of that name in the same file, whole. None if there is none, or if `array` is not from HDF5."""
    if not isinstance(array, HDF5Array):
        return None
    with array._open() as file:
        return file[key][()] if hasattr(file.get(key), "shape") else None


def _h5py() -> Any:
    return import_extra("h5py", "h5py", "Reading HDF5 files")


def hdf5_dataset(
    path: str | Path,
    inputs: str = "inputs",
    targets: str = "targets",
    channels_last: bool | None = None,
    transform: Any = None,
    root: str | Path | None = None,
    classes: Sequence[Any] | None = None,
) -> ArrayPairs:
    file = locate(path, root)
    input_rows, target_rows = HDF5Array(file, inputs), HDF5Array(file, targets, may_be_text=True)
    check_same_length(str(input_rows), len(input_rows), repr(targets), len(target_rows))
    channels_last = has_channels_last(input_rows, input_rows) if channels_last is None else channels_last
    files = files_of(input_rows, target_rows)
    return ArrayPairs(input_rows, read_labels(target_rows, classes, target_rows), channels_last, transform, files)
