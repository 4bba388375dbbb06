"""A copy of the state on the host, which a thread can write while training changes the original."""

import ctypes
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from framework.device import synchronize
from framework.nested import is_plain_tensor, map_tensors
from framework.shards import Rows, Sharding, is_sharded, local, memory_of, whole

_WORTH_PREPARING = 2**16  # bytes


class Snapshot:
    """Copies state into buffers that it reuses, because fresh memory costs more than the copy does."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}
        self.shards: dict[str, Rows] = {}  # by a key such as "model.head.weight"
        self.keys: dict[str, str] = {}  # by their paths in the state. Tied weights have one key.
        self._spare = defaultdict[tuple[Any, ...], list[torch.Tensor]](list)  # by their form
        self._preparing: threading.Thread | None = None

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Get buffers for tensors like these ahead of the first copy. A thread has the system hand their pages over."""
        buffers = []
        for tensor in tensors:
            if is_plain_tensor(tensor) and tensor.nbytes >= _WORTH_PREPARING:
                buffers.append(_buffer_for(tensor))
                self._spare[_form_of(tensor)].append(buffers[-1])
        self._preparing = threading.Thread(target=_touch, args=(buffers,), name="buffers", daemon=True)
        self._preparing.start()

    def take(self, state: Mapping[str, Any]) -> Any:
        """With this rank's rows in the place of a sharded tensor. The result is valid until the next call."""
        copies: dict[tuple[Any, ...], torch.Tensor] = {}
        key_of: dict[tuple[Any, ...], str] = {}
        self.shards, self.keys = {}, {}
        if self._preparing is not None:
            self._preparing.join()

        def copy(tensor: torch.Tensor, path: str) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            if is_sharded(tensor) and not Sharding.of(tensor).splits_rows_of(tensor):
                tensor = whole(tensor)
            if (identity := memory_of(tensor)) not in copies:  # tied weights are stored once
                copies[identity] = self._copy(local(tensor), path)
                if is_sharded(tensor):
                    key_of[identity] = self._add_shard(path, tensor, copies[identity])
            if identity in key_of:
                self.keys[path.removeprefix("checkpoint")] = key_of[identity]
            return copies[identity]

        copied = map_tensors(state, copy, "checkpoint")
        self._spare.clear()
        for device in {storage.device for storage, *_ in copies}:
            synchronize(device)  # waits for the copies off an accelerator
        return copied

    def _copy(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        buffer = self._buffers.get(path)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            spare = self._spare.get(_form_of(tensor))
            buffer = self._buffers[path] = spare.pop() if spare else _buffer_for(tensor)
        return buffer.copy_(tensor, non_blocking=True)

    def _add_shard(self, path: str, tensor: torch.Tensor, values: torch.Tensor) -> str:
        key = ".".join(re.findall(r"\['?(.*?)'?\]", path))
        while key in self.shards:
            key += "'"
        self.shards[key] = Rows(values, Sharding.of(tensor).rows(len(tensor)).start, tensor.shape)
        return key


def _form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)


def _touch(buffers: list[torch.Tensor]) -> None:
    for buffer in buffers:
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)  # `zero_` would start a second team of torch's threads
