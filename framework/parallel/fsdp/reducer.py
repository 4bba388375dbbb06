"""Adding up a step's gradients into shards. The ranks take the micro-batches in rounds, one each at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from framework.data.batch_plan import StepLayout
from framework.distributed.context import ProcessContext
from framework.parallel.fixed_order import TreeWithGaps, add_up
from framework.parallel.fsdp.collectives import start_reduce_scatter
from framework.parallel.fsdp.model import ShardedModel
from framework.parallel.reducer import ComputeLoss, GradientReducer
from framework.shards import Sharding, is_sharded, local
from framework.torch_compat import all_gather_into, sharded_like

Gradients = Sequence[torch.Tensor | None]


class ShardedReducer(GradientReducer):
    """Sums each unit's gradients as soon as its backward pass is over, and keeps this rank's rows."""

    def __init__(
        self, sharded: ShardedModel, model: nn.Module, sharding: Sharding, context: ProcessContext, bitwise: bool
    ) -> None:
        self._sharded, self._sharding, self._context = sharded, sharding, context
        self._reduce = self._reduce_in_order if bitwise else self._reduce_scatter
        self._replicated = [parameter for parameter in model.parameters() if not is_sharded(parameter)]

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        count, ranks = len(layout.micro_batches), self._context.dp_size
        self._trees = defaultdict[nn.Parameter, TreeWithGaps](TreeWithGaps)
        self._arriving: Callable[[], None] = lambda: None
        for round_, first in enumerate(range(0, count, ranks)):
            self._leaves = range(first, min(first + ranks, count))
            self._sharded.forward_and_backward(forwards[round_] if round_ < len(forwards) else None, self._reduce)
            self._reduce_replicated()
        self._arriving()
        self._arriving = lambda: None
        while self._trees:
            parameter, tree = self._trees.popitem()
            _add_to_gradient(parameter, tree.total_of(count))

    def _reduce_scatter(self, parameters: Sequence[nn.Parameter], gradients: Gradients) -> None:
        """One is under way at a time, beside the backward pass of the next unit."""
        for alike, table in _tables(parameters, gradients, self._sharding.count, self._context.device):
            self._arriving()
            self._start_reduce_scatter(alike, table)

    def _start_reduce_scatter(self, parameters: Sequence[nn.Parameter], table: torch.Tensor) -> None:
        sharding = self._sharding
        result = start_reduce_scatter(table, sharding.group)

        def receive() -> None:
            sums = result()  # waits for every rank's gradients. On an accelerator, only its stream waits.
            if sharding.replica_group is not None:
                dist.all_reduce(sums, group=sharding.replica_group)
            for parameter, piece in _pieces(sums.to(sharding.device), parameters, sharding.count):
                _add_to_gradient(parameter, piece)

        self._arriving = receive

    def _reduce_in_order(self, parameters: Sequence[nn.Parameter], gradients: Gradients) -> None:
        """Each rank gets its own rows of every micro-batch's gradient, and adds them up `train.bitwise`'s tree."""
        sharding = self._sharding
        for alike, table in _tables(parameters, gradients, sharding.count, self._context.device):
            by_rank = torch.empty_like(table)
            dist.all_to_all_single(by_rank, table, group=sharding.group)  # waits for every rank's gradients
            if sharding.replica_group is not None:
                by_rank = self._from_every_rank(by_rank, sharding.replica_group)
            self._add_to_trees(alike, by_rank, sharding.count)

    def _reduce_replicated(self) -> None:
        """Scalars, and the parameters of a task's criterion."""
        if not self._replicated:
            return
        flags = self._context.all_reduce_max(*(int(parameter.grad is not None) for parameter in self._replicated))
        used = [parameter for parameter, flag in zip(self._replicated, flags, strict=True) if flag]
        for alike, table in _tables(used, [parameter.grad for parameter in used], 1, self._context.device):
            self._add_to_trees(alike, self._from_every_rank(table, self._context.dp_group), 1)
        for parameter in used:
            parameter.grad = None

    def _from_every_rank(self, rows: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        by_rank = rows.new_empty(self._context.dp_size, rows.shape[1])
        all_gather_into(by_rank.view(-1), rows.view(-1), group)  # waits for every rank's gradients
        return by_rank

    def _add_to_trees(self, parameters: Sequence[nn.Parameter], by_rank: torch.Tensor, shards: int) -> None:
        for leaves, sums in add_up([range(leaf, leaf + 1) for leaf in self._leaves], by_rank).pending:
            sums = sums.to(local(parameters[0]).device, copy=True)  # or it would keep all of `by_rank`
            for parameter, piece in _pieces(sums, parameters, shards):
                self._trees[parameter].push(leaves, piece)


def _width(parameter: nn.Parameter, shards: int) -> int:
    """The elements in one shard, with its padding."""
    return parameter.numel() if shards == 1 else -(-len(parameter) // shards) * math.prod(parameter.shape[1:])


def _tables(
    parameters: Sequence[nn.Parameter], gradients: Gradients, shards: int, device: torch.device
) -> Iterator[tuple[list[nn.Parameter], torch.Tensor]]:
    """For each dtype: its parameters, and their gradients side by side, with one row for each shard."""
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike, columns = [], []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.dtype == dtype:
                size = shards * _width(parameter, shards)
                flat = torch.zeros(size, dtype=dtype, device=device) if gradient is None else gradient.reshape(-1)
                flat = flat if len(flat) == size else nn.functional.pad(flat, (0, size - len(flat)))
                alike.append(parameter)
                columns.append(flat.to(dtype).view(shards, size // shards))
        yield alike, torch.cat(columns, dim=1)


def _pieces(
    row: torch.Tensor, parameters: Sequence[nn.Parameter], shards: int
) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    for parameter, padded in zip(parameters, row.split([_width(p, shards) for p in parameters]), strict=True):
        yield parameter, padded[: local(parameter).numel()].view(local(parameter).shape)


def _add_to_gradient(parameter: nn.Parameter, piece: torch.Tensor) -> None:
    if parameter.grad is not None:
        local(parameter.grad).add_(piece)
    else:
        parameter.grad = sharded_like(parameter, piece) if is_sharded(parameter) else piece
