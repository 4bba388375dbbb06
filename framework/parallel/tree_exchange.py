"""Spreading `train.bitwise`'s tree over the ranks, so that each adds up one slice of all gradients."""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist

from framework.parallel.background import Background
from framework.parallel.collectives import gather_shards
from framework.parallel.mesh import Mesh
from framework.parallel.tree_sum import Subtree, add_up, subtrees


class TreeExchange:
    """A vector has a shard for each rank of a shard group, and each shard has a slice for each replica.

    A shard group is usually a node. It adds up its own gradients first, and only those sums cross the network.
    The methods are collectives. They are for jobs of `background`.
    """

    def __init__(self, mesh: Mesh) -> None:
        """A collective."""
        self.shards, self.replicas, self._rank = mesh.shard, mesh.replicate, mesh.data_parallel_context().dp_rank
        self.background = Background(mesh.context.device)
        self._within = mesh.background_group("shard")
        self._between = mesh.background_group("replicate") if self.replicas > 1 else None

    def reduce_scatter(self, vector: torch.Tensor, wave: Sequence[range]) -> list[Subtree]:
        """This rank's slice of the wave's sums. `vector` is the sum of this rank's leaves, if it has any."""
        by_replica = [wave[first : first + self.shards] for first in range(0, len(wave), self.shards)]
        mine = vector.view(self.shards, 1, -1)[:, : len(subtrees(wave[self._rank]))]
        sums = _reduce_scatter(mine, by_replica[self._rank // self.shards], self._within)
        if self._between is None:
            return sums
        slices = [value.view(self.replicas, 1, -1) for _, value in sums]
        mine = torch.cat(slices or [vector.new_empty(self.replicas, 0, vector.numel() // len(wave))], dim=1)
        return _reduce_scatter(mine, [range(runs[0].start, runs[-1].stop) for runs in by_replica], self._between)

    def gather(self, vector: torch.Tensor, mine: torch.Tensor) -> None:
        """Fills the whole vector, from each rank's slice."""
        if self._between is not None:
            gather_shards(shard := mine.new_empty(self.replicas * len(mine)), mine, self._between)
            mine = shard
        gather_shards(vector, mine, self._within)


def _reduce_scatter(mine: torch.Tensor, runs: Sequence[range], group: dist.ProcessGroup) -> list[Subtree]:
    """`runs` has each rank's leaves. `mine` is laid out as (rank of the group, subtree of this rank's run, element)."""
    by_rank = [subtrees(run) for run in runs]
    ranks, held, width = mine.shape
    incoming = mine.new_empty(sum(map(len, by_rank)), width)
    # Waits for every rank's subtrees.
    dist.all_to_all_single(incoming, mine.flatten(0, 1), list(map(len, by_rank)), [held] * ranks, group)
    return add_up(list(chain.from_iterable(by_rank)), incoming)
