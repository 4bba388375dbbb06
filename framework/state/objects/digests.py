"""Telling quickly whether content has changed. torch's count of writes cannot: it misses those through `.data`."""

import zlib
from typing import Any

import numpy as np
import torch

from framework.nested import is_plain_tensor
from framework.shards import is_sharded, local
from framework.state.objects.tables import is_table_class

_BLOCK = 1021  # words. A prime, so that rows which change places do not stay within their blocks.
_SUMMED_FROM = 2**18  # bytes


def digest(array: Any) -> tuple[Any, ...]:
    """Of a tensor or an array. A large one is first added up block by block, where it lies, at the memory's speed."""
    if is_table_class(type(array)):
        frame = array.to_frame() if array.ndim == 1 else array
        columns = (frame.index, *(column for _, column in frame.items()))
        return repr(list(frame.columns)), *(digest(column.to_numpy()) for column in columns)
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            return array.shape, zlib.crc32(repr(array.tolist()).encode(errors="replace"))
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if len(data) >= _SUMMED_FROM:
            edge = len(data) - len(data) % (8 * _BLOCK)
            data = np.concatenate([data[:edge].view(np.int64).reshape(-1, _BLOCK).sum(1).view(np.uint8), data[edge:]])
        return array.shape, str(array.dtype), zlib.crc32(data.data)
    return tuple(array.shape), str(array.dtype), _of_tensor(local(array.detach()))


def _of_tensor(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        return _of_tensor(tensor.coalesce().values()) ^ _of_tensor(tensor.coalesce().indices())
    if not is_plain_tensor(tensor) or not tensor.numel():
        return 0
    data = tensor.resolve_conj().contiguous().flatten()
    data = (data if data.stride(0) == 1 else data.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    if len(data) >= _SUMMED_FROM:
        data = data.clone() if data.storage_offset() % 8 else data
        edge = len(data) - len(data) % (8 * _BLOCK)
        data = torch.cat([data[:edge].view(torch.int64).view(-1, _BLOCK).sum(1).view(torch.uint8), data[edge:]])
    return zlib.crc32(data.cpu().numpy().data)


def digest_of_encoded(value: Any) -> int:
    """Of what a checkpoint can hold. It is the same on all ranks for a sharded tensor, whose rows are not."""

    def described(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return tuple(part.shape) if is_sharded(part) else digest(part)
        if isinstance(part, dict):
            return {key: described(item) for key, item in part.items()}
        return list(map(described, part)) if isinstance(part, list | tuple) else part

    return zlib.crc32(ascii(described(value)).encode())
