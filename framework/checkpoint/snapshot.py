"""A copy of the state on the host, which a thread can write while training changes the original."""

import ctypes
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from framework.checkpoint.pinned import pinned_like
from framework.device import accelerator, synchronize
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
        buffers = self._add_spares(list(filter(_is_large, tensors)))
        self._preparing = threading.Thread(target=_touch, args=(buffers,), name="buffers", daemon=True)
        self._preparing.start()

    def _add_spares(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        on_host, on_device = [t for t in tensors if t.is_cpu], [t for t in tensors if not t.is_cpu]
        buffers = [*map(_buffer_for, on_host), *pinned_like(on_device)]
        for tensor, buffer in zip(on_host + on_device, buffers, strict=True):
            self._spare[_form_of(tensor)].append(buffer)
        return buffers

    def _pin_what_is_missing(self, state: Mapping[str, Any]) -> None:
        """All at once, because only buffers that are made together can share their slabs."""
        spares, seen, missing = Counter({form: len(spare) for form, spare in self._spare.items()}), set(), []

        def note(tensor: torch.Tensor, path: str) -> None:
            if tensor.is_cpu or not _is_large(values := local(tensor)) or memory_of(tensor) in seen:
                return
            seen.add(memory_of(tensor))
            if not self._has_buffer(values, path):
                spares[_form_of(values)] -= 1
                if spares[_form_of(values)] < 0:
                    missing.append(values)

        map_tensors(state, note, "checkpoint")
        self._add_spares(missing)

    def _has_buffer(self, tensor: torch.Tensor, path: str) -> bool:
        buffer = self._buffers.get(path)
        return buffer is not None and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype)

    def take(self, state: Mapping[str, Any]) -> Any:
        """With this rank's rows in the place of a sharded tensor. The result is valid until the next call."""
        copies: dict[tuple[Any, ...], torch.Tensor] = {}
        key_of: dict[tuple[Any, ...], str] = {}
        self.shards, self.keys = {}, {}
        if self._preparing is not None:
            self._preparing.join()
        if accelerator() is not None:
            self._pin_what_is_missing(state)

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
        if not self._has_buffer(tensor, path):
            spare = self._spare.get(_form_of(tensor))
            self._buffers[path] = spare.pop() if spare else _buffer_for(tensor)
        return self._buffers[path].copy_(tensor, non_blocking=True)

    def _add_shard(self, path: str, tensor: torch.Tensor, values: torch.Tensor) -> str:
        key = ".".join(re.findall(r"\['?(.*?)'?\]", path))
        while key in self.shards:
            key += "'"
        self.shards[key] = Rows(values, Sharding.of(tensor).rows(len(tensor)).start, tensor.shape)
        return key


def _is_large(tensor: torch.Tensor) -> bool:
    return is_plain_tensor(tensor) and tensor.nbytes >= _WORTH_PREPARING


def _form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)


def _touch(buffers: list[torch.Tensor]) -> None:
    for buffer in buffers:
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)  # `zero_` would start a second team of torch's threads
