"""Adding up a step's gradients into shards. The ranks take the micro-batches in waves, one each at a time.

With replicas, a shard group is usually a node, and the links between nodes are the slow ones. So each group adds up its
own gradients first.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from framework.data.batch_plan import StepLayout
from framework.parallel.background import Wait
from framework.parallel.collectives import gather_shards, start_reduce_scatter
from framework.parallel.fsdp.model import ShardedModel
from framework.parallel.fsdp.routine import Routine
from framework.parallel.fsdp.tables import Gradients, as_shard, columns, tables
from framework.parallel.mesh import Mesh
from framework.parallel.reducer import ComputeLoss, GradientReducer
from framework.parallel.tree_exchange import TreeExchange
from framework.parallel.tree_sum import Subtree, TreeWithGaps, add_up
from framework.shards import Sharding, is_sharded, local
from framework.torch_compat import all_gather_into, sharded_like

_MESSAGE_BYTES = 2**25  # of the shards that travel between the replicas together


class ShardedReducer(GradientReducer):
    """Sums each unit's gradients during the backward pass, and keeps this rank's rows. A subclass says how."""

    def __init__(
        self, sharded: ShardedModel, routine: Routine, model: nn.Module, sharding: Sharding, mesh: Mesh
    ) -> None:
        self._sharded, self._routine, self._sharding = sharded, routine, sharding
        self._context = mesh.data_parallel_context()
        self._replicated = [parameter for parameter in model.parameters() if not is_sharded(parameter)]

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        self._count, remaining = len(layout.micro_batches), iter(forwards)
        of_replicated = defaultdict[nn.Parameter, TreeWithGaps](TreeWithGaps)
        self._begin()
        for self._wave in layout.waves:
            self._sharded.forward_and_backward(next(remaining, None), self._reduce, self._routine)
            self._reduce_replicated(of_replicated)
        self._end()
        for parameter, tree in of_replicated.items():
            parameter.grad = as_shard(parameter, tree.total_of(self._count))

    def _begin(self) -> None:
        raise NotImplementedError

    def _reduce(self, parameters: Sequence[nn.Parameter], gradients: Gradients) -> None:
        """Takes this rank's whole gradients in the present wave. A collective."""
        raise NotImplementedError

    def _end(self) -> None:
        """Leaves the sums in `.grad`. A collective."""
        raise NotImplementedError

    def _reduce_replicated(self, trees: dict[nn.Parameter, TreeWithGaps]) -> None:
        """Scalars, and the parameters of a task's criterion. They are few, so every rank adds up all of them."""
        if not self._replicated:
            return
        flags = self._context.all_reduce_max(*(int(parameter.grad is not None) for parameter in self._replicated))
        used = [parameter for parameter, flag in zip(self._replicated, flags, strict=True) if flag]
        for alike, table in tables(used, [parameter.grad for parameter in used], 1, 1, self._context.device):
            by_rank = table.new_empty(self._context.dp_size, table.numel())
            all_gather_into(by_rank.view(-1), table.view(-1), self._context.dp_group)  # waits for every rank's
            _push(add_up([run for run in self._wave if run], by_rank), trees, alike, 1, 1)
        for parameter in used:
            parameter.grad = None


class ReduceScatterReducer(ShardedReducer):
    """As FSDP does it: a reduce-scatter in each wave, and between replicas one all-reduce in the last.

    One of each is under way at a time, beside the backward pass. On an accelerator, only its stream waits for them.
    """

    def _begin(self) -> None:
        self._unshared: dict[nn.Parameter, torch.Tensor] = {}  # sums that the other replicas have not had
        self._scattering: tuple[Sequence[nn.Parameter], Callable[[], torch.Tensor], bool] | None = None
        self._sharing: tuple[Sequence[nn.Parameter], torch.Tensor, Any] | None = None

    def _reduce(self, parameters: Sequence[nn.Parameter], gradients: Gradients) -> None:
        for alike, table in tables(parameters, gradients, self._sharding.count, 1, self._context.device):
            self._end_scatter()
            result = start_reduce_scatter(table[:, 0], self._sharding.group)
            self._scattering = alike, result, self._wave[-1].stop == self._count

    def _end(self) -> None:
        self._end_scatter()
        for alike in _in_messages(list(self._unshared), self._sharding.count):
            self._share(alike)
        self._end_sharing()

    def _end_scatter(self) -> None:
        if self._scattering is None:
            return
        (parameters, result, is_last_wave), self._scattering = self._scattering, None
        sums = result().to(self._sharding.device)  # waits for every rank's gradients
        for parameter, piece in columns(sums, parameters, self._sharding.count):
            if self._sharding.replica_group is None:
                _add_to_gradient(parameter, piece)
            elif self._unshared.setdefault(parameter, piece) is not piece:
                self._unshared[parameter].add_(piece)
        if self._unshared and is_last_wave:
            self._share(parameters)

    def _share(self, parameters: Sequence[nn.Parameter]) -> None:
        self._end_sharing()
        sums = torch.cat([self._unshared.pop(parameter) for parameter in parameters]).to(self._context.device)
        self._sharing = parameters, sums, dist.all_reduce(sums, group=self._sharding.replica_group, async_op=True)

    def _end_sharing(self) -> None:
        if self._sharing is not None:
            (parameters, sums, work), self._sharing = self._sharing, None
            work.wait()  # for every replica's sums
            for parameter, piece in columns(sums.to(self._sharding.device), parameters, self._sharding.count):
                _add_to_gradient(parameter, piece)


class FixedOrderShardedReducer(ShardedReducer):
    """`train.bitwise`. Each rank keeps the tree for its own shard, or with replicas for one part of that.

    One unit's gradients are under way at a time, in the background.
    """

    def __init__(
        self, sharded: ShardedModel, routine: Routine, model: nn.Module, sharding: Sharding, mesh: Mesh
    ) -> None:
        super().__init__(sharded, routine, model, sharding, mesh)
        self._shards, self._replicas, nodes = mesh.shard, mesh.replicate, Mesh.of_nodes(mesh.context)
        self._exchange = TreeExchange(nodes if mesh.shard % nodes.shard == 0 else mesh)  # if a group has whole nodes

    def _begin(self) -> None:
        self._trees = defaultdict[nn.Parameter, TreeWithGaps](TreeWithGaps)
        self._sent: tuple[torch.Tensor, Wait] | None = None

    def _reduce(self, parameters: Sequence[nn.Parameter], gradients: Gradients) -> None:
        for alike, table in tables(parameters, gradients, self._shards, self._replicas, self._context.device):
            self._wait()
            job = functools.partial(self._add_to_trees, alike, table, self._wave)
            self._sent = table, self._exchange.background.start(job)

    def _add_to_trees(self, parameters: Sequence[nn.Parameter], table: torch.Tensor, wave: Sequence[range]) -> None:
        # The exchange cuts first by the rank within a node, and then by the node.
        by_node = table.unflatten(0, (-1, self._exchange.shards)).movedim(0, 2).contiguous()
        _push(self._exchange.reduce_scatter(by_node, wave), self._trees, parameters, self._shards, self._replicas)

    def _wait(self) -> None:
        if self._sent is not None:
            self._sent[1]()
            self._sent = None

    def _end(self) -> None:
        self._wait()
        for alike in _in_messages(list(self._trees), self._shards):
            totals = [self._trees.pop(parameter).total_of(self._count) for parameter in alike]
            if self._replicas > 1:
                mine = torch.cat(totals).to(self._context.device)
                parts = mine.new_empty(self._replicas, len(mine))
                gather_shards(parts.view(-1), mine, self._sharding.replica_group)  # waits for every replica's part
                totals = [total for _, total in columns(parts, alike, self._shards, self._replicas)]
            for parameter, total in zip(alike, totals, strict=True):
                _add_to_gradient(parameter, total)


def _push(
    sums: Sequence[Subtree],
    trees: dict[nn.Parameter, TreeWithGaps],
    parameters: Sequence[nn.Parameter],
    shards: int,
    parts: int,
) -> None:
    for leaves, row in sums:
        row = row.to(local(parameters[0]).device, copy=True)  # a view would keep all that came with it
        for parameter, piece in columns(row, parameters, shards, parts):
            trees[parameter].push(leaves, piece)


def _in_messages(parameters: Sequence[nn.Parameter], shards: int) -> Iterator[list[nn.Parameter]]:
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        message, size = list[nn.Parameter](), 0
        for parameter in (parameter for parameter in parameters if parameter.dtype == dtype):
            if size >= _MESSAGE_BYTES * shards:
                yield message
                message, size = [], 0
            message.append(parameter)
            size += parameter.numel() * dtype.itemsize
        yield message


def _add_to_gradient(parameter: nn.Parameter, padded: torch.Tensor) -> None:
    shard = as_shard(parameter, padded)
    if parameter.grad is None:
        parameter.grad = sharded_like(parameter, shard)
    else:
        local(parameter.grad).add_(shard)
