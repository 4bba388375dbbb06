"""Tensors of which each rank holds some rows: the DTensors of a sharded model, its gradients and its optimizer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from framework.torch_compat import local_tensor


class Rows(NamedTuple):
    """One rank's part of a tensor."""

    values: torch.Tensor
    start: int
    shape: torch.Size  # of the whole


def is_sharded(value: Any) -> bool:
    """Without importing DTensor, which is slow, and lies elsewhere in the oldest torch that we support."""
    return type(value).__name__ == "DTensor"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's rows, sharing their memory. All of an ordinary tensor."""
    return local_tensor(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """A collective, if it is sharded."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied weights, on every rank. An address would not do: it is 0 for a DTensor, and for an empty shard."""
    values = local(tensor)
    return values.untyped_storage(), values.storage_offset(), values.stride(), tensor.dtype, tensor.shape


def laid_out_like(parameter: Any, value: Any) -> Any:
    """A value of the parameter's shape, sharded if the parameter is. Any other value stays as it is."""
    fits = is_sharded(parameter) and isinstance(value, torch.Tensor) and value.shape == parameter.shape
    return Sharding.of(parameter).shard(value) if fits else value


@dataclass(frozen=True)
class Sharding:
    """Rows are split along the mesh's last dimension. Along a first one, the ranks hold copies."""

    mesh: Any
    device: torch.device  # of the shards, which is the CPU if they are offloaded

    @classmethod
    def of(cls, tensor: Any) -> "Sharding":
        return cls(tensor.device_mesh, local(tensor).device)

    @property
    def count(self) -> int:
        return int(self.mesh.shape[-1])

    @property
    def index(self) -> int:
        return int(self.mesh.get_coordinate()[-1])

    @property
    def group(self) -> Any:
        """The ranks that have the other shards of this copy."""
        return self.mesh.get_group(self.mesh.ndim - 1)

    @property
    def replica_group(self) -> Any:
        """The ranks that have this shard too, or None."""
        return self.mesh.get_group(0) if self.mesh.ndim > 1 else None

    def rows(self, length: int) -> slice:
        """This rank's, as FSDP cuts them. The last ranks may have fewer, or none."""
        size = -(-length // self.count)
        return slice(min(self.index * size, length), min((self.index + 1) * size, length))

    def splits_rows_of(self, tensor: Any) -> bool:
        """A reduction over a DTensor's rows gives one that is laid out otherwise."""
        return list(tensor.placements) == self._placements(split=True)

    def shard(self, value: torch.Tensor) -> torch.Tensor:
        """With a copy of this rank's rows. The others are not read, so they may stay in a mapped file."""
        if is_sharded(value):
            return value
        rows = value.detach()[self.rows(len(value))]
        return self.from_rows(rows.clone(memory_format=torch.contiguous_format), value.shape)

    def from_rows(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return self._distributed(rows, shape, split=True)

    def replicate(self, value: torch.Tensor) -> torch.Tensor:
        return self._distributed(value.clone(memory_format=torch.contiguous_format), value.shape, split=False)

    def _distributed(self, values: torch.Tensor, shape: torch.Size, split: bool) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(shape, device="meta").stride()
        tensor = DTensor.from_local(values, self.mesh, self._placements(split), shape=shape, stride=stride)
        return tensor.to(self.device)

    def _placements(self, split: bool) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [*[Replicate()] * (self.mesh.ndim - 1), Shard(0) if split else Replicate()]
