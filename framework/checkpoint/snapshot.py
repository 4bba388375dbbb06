"""A copy of the state on the host, which a thread can write while training changes the original."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from framework.device import synchronize
from framework.nested import map_tensors
from framework.shards import Rows, Sharding, is_sharded, local, memory_of, whole


class Snapshot:
    """Copies state into buffers that it reuses, because fresh memory costs more than the copy does."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}
        self.shards: dict[str, Rows] = {}  # by a key such as "model.head.weight"
        self.keys: dict[str, str] = {}  # by their paths in the state. Tied weights have one key.

    def take(self, state: Mapping[str, Any]) -> Any:
        """With this rank's rows in the place of a sharded tensor. The result is valid until the next call."""
        copies: dict[tuple[Any, ...], torch.Tensor] = {}
        key_of: dict[tuple[Any, ...], str] = {}
        self.shards, self.keys = {}, {}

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
        for device in {storage.device for storage, *_ in copies}:
            synchronize(device)  # waits for the copies off an accelerator
        return copied

    def _copy(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        buffer = self._buffers.get(path)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[path] = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
        return buffer.copy_(tensor, non_blocking=True)

    def _add_shard(self, path: str, tensor: torch.Tensor, values: torch.Tensor) -> str:
        key = ".".join(re.findall(r"\['?(.*?)'?\]", path))
        while key in self.shards:
            key += "'"
        self.shards[key] = Rows(values, Sharding.of(tensor).rows(len(tensor)).start, tensor.shape)
        return key
