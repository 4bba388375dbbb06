"""How the processes are arranged: one `DeviceMesh` with named axes, from which each group for tensors comes."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from framework.distributed.context import ProcessContext
from framework.distributed.launchers import placement

logger = logging.getLogger(__name__)

DATA_AXES = ("replicate", "shard")  # ranks that differ along these get different samples


@dataclass(frozen=True)
class Mesh:
    """Along "replicate" the ranks have copies of the weights, and along "shard" they each have some rows.

    With whole weights, the ranks along "shard" still split the work of `train.bitwise`'s sums.
    """

    context: ProcessContext
    replicate: int
    shard: int

    @classmethod
    def of(cls, context: ProcessContext, within: int | Literal["job", "node"]) -> "Mesh":
        """A collective. A job that cannot be cut into equal groups is one, so that it can come back on any count."""
        ranks = context.world_size
        if within == "node":
            sizes = set(context.all_gather_object(placement().local_size))  # waits for every rank's
            within = sizes.pop() if len(sizes) == 1 else 0
        size = ranks if within == "job" else min(within, ranks)
        if not size or ranks % size:
            logger.info("The %d processes form no equal groups, so they count as one group.", ranks)
            size = ranks
        return cls(context, ranks // size, size)

    @classmethod
    def of_nodes(cls, context: ProcessContext) -> "Mesh":
        """A collective. For sums that begin within each node, which a node of one rank would only delay."""
        mesh = cls.of(context, "node")
        return mesh if mesh.shard > 1 else cls.of(context, "job")

    @property
    def device_mesh(self) -> Any:
        """A collective, the first time. Its groups are kept for later trainers of the same shape."""
        return _device_mesh(self)

    def group(self, *axes: str) -> Any:
        """The ranks that differ from this one along these axes alone."""
        if all(name in axes or size == 1 for name, size in self.sizes.items()):
            return dist.group.WORLD  # which spares a job that does not shard any further group
        return self.device_mesh[axes if len(axes) > 1 else axes[0]].get_group()

    def background_group(self, axis: str) -> Any:
        """The same ranks as `group`, for collectives beside a backward pass. A collective, the first time.

        On the CPU another thread makes those. In a shared group they could overtake the main thread's.
        """
        if self.context.world_size == 1 or self.context.on_accelerator:
            return self.group(axis)
        return _second_group(self, axis)

    @property
    def sizes(self) -> dict[str, int]:
        return {"replicate": self.replicate, "shard": self.shard}

    def data_parallel_context(self) -> ProcessContext:
        """The job's context, with the group over which samples are dealt out and gradients are summed."""
        if self.context.world_size == 1:
            return self.context
        group = self.group(*DATA_AXES)
        return replace(self.context, dp_group=group, dp_rank=dist.get_rank(group), dp_size=group.size())


@functools.cache
def _second_group(mesh: Mesh, axis: str) -> Any:
    mine = tuple(dist.get_process_group_ranks(mesh.group(axis)))
    all_groups = sorted(set(mesh.context.all_gather_object(mine)))  # every rank must make each
    return {ranks: mesh.context.new_group(ranks) for ranks in all_groups}[mine]


@functools.cache
def _device_mesh(mesh: Mesh) -> Any:
    sizes = {name: size for name, size in mesh.sizes.items() if size > 1 or name == "shard"}
    device_mesh = init_device_mesh(mesh.context.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for name in sizes:
        mesh.context.adopt(device_mesh.get_group(name))
    return device_mesh
