"""Windows over a flat file of token ids, which is memory-mapped and never read whole."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.samples import locate
from framework.errors import UsageError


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
            tokens = np.load(file, mmap_mode="r") if file.suffix == ".npy" else np.memmap(file, dtype, mode="r")
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise ValueError(f"it holds {tokens.dtype} in shape {tokens.shape}")
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UsageError(f'{file} is not a flat array of token ids ({error}). Check it, and "dtype".') from None
        self._tokens = tokens[int(span[0] * len(tokens)) : int(span[1] * len(tokens))]
        self._context, self._stride = context, stride

    def __len__(self) -> int:
        to_predict = len(self._tokens) - 1
        if to_predict <= 0:
            return 0
        to_reach_the_end = -(-max(to_predict - self._context, 0) // self._stride) + 1
        return min(to_reach_the_end, -(-to_predict // self._stride))

    def __getitem__(self, index: int) -> torch.Tensor:
        start = range(len(self))[index] * self._stride
        return torch.from_numpy(np.array(self._tokens[start : start + self._context + 1], dtype=np.int64))
