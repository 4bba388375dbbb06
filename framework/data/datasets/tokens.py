"""Windows over a flat file of token ids, which is memory-mapped and never read whole."""

import codecs
import re
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.samples import locate
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.errors import UsageError

_CONTAINERS = {
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write",
    b"\x1f\x8b\x08": "a gzip archive",
    b"\x89HDF": "an HDF5 file",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy file whose name does not end in .npy",
}
_CONTROL_BYTE, _SPACE = re.compile(rb"[\x00-\x08\x0e-\x19]"), re.compile(rb"\s")


class TokenWindows(Dataset[torch.Tensor]):
    """A sample is `context` tokens and the one after them. `span` is the part of the file to use, as two fractions.

    With the default `stride` every token but the first is predicted once, so the last window may be shorter.
    """

    def __init__(
        self,
        path: str | Path,
        context: int,
        stride: int | None = None,
        span: tuple[float, float] = (0, 1),
        dtype: str = "uint16",
        root: str | Path | None = None,
    ) -> None:
        file, stride = locate(path, root), context if stride is None else stride
        if not all(isinstance(number, int) and number > 0 for number in (context, stride)):
            raise UsageError(f'"context" and "stride" should be positive integers, not {context!r} and {stride!r}.')
        if not (isinstance(span, list | tuple) and len(span) == 2 and 0 <= span[0] < span[1] <= 1):
            raise UsageError(f'"span" should be two rising fractions of the file, like [0, 0.9], not {span!r}.')
        try:
            if file.suffix != ".npy":
                _check_is_raw(file, np.dtype(dtype).itemsize)
            tokens = np.load(file, mmap_mode="r") if file.suffix == ".npy" else np.memmap(file, dtype, mode="r")
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise ValueError(f"it holds {tokens.dtype} in shape {tokens.shape}")
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UsageError(f'{file} is not a flat array of token ids ({error}). Check it, and "dtype".') from None
        self._tokens = tokens[int(span[0] * len(tokens)) : int(span[1] * len(tokens))]
        self.context, self._stride, self._sources = context, stride, large_files([file])

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [self._sources]

    def __len__(self) -> int:
        to_predict = len(self._tokens) - 1
        if to_predict <= 0:
            return 0
        to_reach_the_end = -(-max(to_predict - self.context, 0) // self._stride) + 1
        return min(to_reach_the_end, -(-to_predict // self._stride))

    def __getitem__(self, index: int) -> torch.Tensor:
        start = range(len(self))[index] * self._stride
        return torch.from_numpy(np.array(self._tokens[start : start + self.context + 1], dtype=np.int64))


def _check_is_raw(file: Path, id_size: int) -> None:
    """Any bytes can be read as ids, and a model would train on them."""
    with file.open("rb") as stream:
        start = stream.read(2**16)
    if id_size == 1:  # a model of bytes
        return
    fix = 'save the ids with np.array(ids, "uint16").tofile("ids.bin"), or with np.save'
    for signature, kind in _CONTAINERS.items():
        if start.startswith(signature):
            raise UsageError(f"{file} is {kind}, not a flat array of token ids. Load it, and {fix}.")
    is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and file.suffix.lower() != ".bin"
    # Ids of two bytes or more are full of control bytes: each small id has one.
    looks_like_text = not _CONTROL_BYTE.search(start) and (_SPACE.search(start) or (start[64:] and start.isascii()))
    if is_utf_16 or looks_like_text:
        raise UsageError(
            f'{file} is text, not token ids. Tokenize it, and {fix}. To train on its bytes, set "dtype" to "uint8".'
        )
