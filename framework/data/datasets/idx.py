"""Samples from a pair of IDX files, the format of MNIST."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from framework.data.datasets.arrays import ArrayPairs
from framework.data.datasets.labels import Labels
from framework.data.datasets.samples import check_same_length, locate
from framework.errors import UsageError

# A file starts with two zero bytes and one for the type, then the number of axes and the length of each.
_TYPES = {
    b"\0\0\x08": "u1",
    b"\0\0\x09": "i1",
    b"\0\0\x0b": ">i2",
    b"\0\0\x0c": ">i4",
    b"\0\0\x0d": ">f4",
    b"\0\0\x0e": ">f8",
}


def read_idx(path: Path) -> npt.NDArray[Any]:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:3] not in _TYPES:
            raise ValueError("it does not start like one")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, _TYPES[data[:3]], offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UsageError(
            f"{path} is not a whole IDX file: {error}. Fetch it again, and end its name in .gz only if it is gzipped."
        ) from None


def idx_dataset(
    inputs: str | Path, targets: str | Path, transform: Any = None, root: str | Path | None = None
) -> ArrayPairs:
    files = locate(inputs, root), locate(targets, root)
    input_rows, target_rows = map(read_idx, files)
    check_same_length(str(inputs), len(input_rows), str(targets), len(target_rows))
    return ArrayPairs(input_rows, Labels(target_rows), False, transform, files)
