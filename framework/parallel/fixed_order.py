"""`train.bitwise`: gradients added up one fixed binary tree, so that the sum has the same bits on any number of ranks.

The leaves are the micro-batches, by number. A rank adds up each whole subtree that it holds and sends those sums
separately. One sum a rank would not do: on three ranks, a rank's micro-batches need not form a subtree.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import nn

from framework.data.batch_plan import StepLayout
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.reducer import ComputeLoss, GradientReducer, backward
from framework.parallel.used_parameters import UsedParameters


def subtrees(leaves: range) -> list[range]:
    """The largest whole subtrees that make up a run of leaves. Each has a power of two, and starts at a multiple."""
    found, start = [], leaves.start
    while start < leaves.stop:
        size = 1
        while start % (2 * size) == 0 and start + 2 * size <= leaves.stop:
            size *= 2
        found.append(range(start, start + size))
        start += size
    return found


class TreeSum:
    """Takes the sums of subtrees from left to right, and adds two as soon as they are siblings."""

    def __init__(self) -> None:
        self.pending: list[tuple[range, torch.Tensor]] = []

    def push(self, leaves: range, value: torch.Tensor) -> None:
        """Takes `value` over, and may write to it."""
        while self.pending and len(self.pending[-1][0]) == len(leaves) and leaves.start // len(leaves) % 2:
            left, partial = self.pending.pop()
            leaves, value = range(left.start, leaves.stop), partial.add_(value)
        self.pending.append((leaves, value))

    def total(self) -> torch.Tensor:
        """The root, once every leaf is in."""
        _, value = self.pending.pop()
        while self.pending:
            value = self.pending.pop()[1].add_(value)
        return value


def add_up(subtrees: Sequence[range], rows: torch.Tensor) -> TreeSum:
    """What the ranks have sent to the one that owns these elements: a row for each subtree, and any padding after."""
    tree = TreeSum()
    for leaves, row in zip(subtrees, rows, strict=False):
        tree.push(leaves, row)
    return tree


class TreeWithGaps(TreeSum):
    """For one parameter, which not every micro-batch gives a gradient. Those that are left out count as zeros."""

    def push(self, leaves: range, value: torch.Tensor) -> None:
        if self.pending and leaves.start < self.pending[-1][0].stop:
            raise UsageError(
                "A weight of the sharded model gets its gradient in several parts, which train.bitwise cannot add in "
                "order. If the model checkpoints its activations, give it use_reentrant=False."
            )
        self._fill_up_to(leaves.start, value)
        super().push(leaves, value)

    def total_of(self, count: int) -> torch.Tensor:
        self._fill_up_to(count, self.pending[0][1])
        return self.total()

    def _fill_up_to(self, stop: int, like: torch.Tensor) -> None:
        for gap in subtrees(range(self.pending[-1][0].stop if self.pending else 0, stop)):
            super().push(gap, torch.zeros_like(like))


class FixedOrderReducer(GradientReducer):
    """For a model that every rank has whole."""

    def __init__(self, model: nn.Module, context: ProcessContext, used: UsedParameters) -> None:
        self._context, self._used = context, used
        for name, module in model.named_modules():
            _refuse_if_inexact(name or "the model", module)
        self._parameters = list(model.parameters())
        self._kinds: list[tuple[bool, torch.dtype, torch.Size]] = []
        self._groups: list[_FlatGroup] = []

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        if (kinds := [(p.requires_grad, p.dtype, p.shape) for p in self._parameters]) != self._kinds:
            self._kinds, self._groups = kinds, self._group_by_dtype()
        for group in self._groups:
            group.begin_step()
        for number, forward in zip(layout.shares[self._context.dp_rank], forwards, strict=True):
            backward(forward())
            for group in self._groups:
                group.take_gradients(number)
        for group in self._groups:
            total = group.tree.total() if self._context.dp_size == 1 else self._exchange(group, layout)
            group.set_gradients(total, self._used.anywhere(group.used_here, group.used_map_in(total), layout))

    def _group_by_dtype(self) -> list["_FlatGroup"]:
        by_dtype = defaultdict(list)
        for parameter in self._parameters:
            if parameter.requires_grad:
                by_dtype[parameter.dtype].append(parameter)
        return [_FlatGroup(parameters, self._context.dp_size) for parameters in by_dtype.values()]

    def _exchange(self, group: "_FlatGroup", layout: StepLayout) -> torch.Tensor:
        """Each rank finishes the tree for one slice of the vector, and then the slices are put together."""
        subtrees_by_rank = [subtrees(share) for share in layout.shares]
        ranks, counts = self._context.dp_size, [len(held) for held in subtrees_by_rank]
        width = group.length // ranks
        mine = [value.view(ranks, width) for _, value in group.tree.pending]
        group.tree.pending.clear()
        if len(mine) == 1:  # the usual case, which needs no copy
            outgoing = mine[0]
        else:
            outgoing = torch.stack(mine, dim=1).flatten(0, 1) if mine else group.empty(0, width)
        incoming = group.empty(sum(counts), width)
        # Waits for every rank's subtrees.
        dist.all_to_all_single(incoming, outgoing, counts, [len(mine)] * ranks, self._context.dp_group)
        tree = add_up(list(chain.from_iterable(subtrees_by_rank)), incoming)
        total = group.empty(ranks, width)
        dist.all_gather(list(total), tree.total(), self._context.dp_group)  # waits for every rank's slice
        return total.flatten()


class _FlatGroup:
    """Parameters of one dtype as one vector: their gradients, a flag for each that has one, and padding."""

    def __init__(self, parameters: list[nn.Parameter], ranks: int) -> None:
        self._parameters = parameters
        used = sum(parameter.numel() for parameter in parameters) + len(parameters)
        self.length = used + -used % ranks
        self._sizes = [*(parameter.numel() for parameter in parameters), len(parameters), self.length - used]

    def begin_step(self) -> None:
        self.tree, self.used_here = TreeSum(), [False] * len(self._parameters)

    def empty(self, *shape: int) -> torch.Tensor:
        return self._parameters[0].new_empty(shape)

    def take_gradients(self, number: int) -> None:
        flat = self.empty(self.length)
        *slots, used_map, padding = flat.split(self._sizes)
        used_map.fill_(1)
        padding.zero_()
        for index, (parameter, slot) in enumerate(zip(self._parameters, slots, strict=True)):
            if parameter.grad is None:
                slot.zero_()
                used_map[index].zero_()
            else:
                slot.view(parameter.shape).copy_(parameter.grad)
                parameter.grad, self.used_here[index] = None, True
        self.tree.push(range(number, number + 1), flat)

    def used_map_in(self, flat: torch.Tensor) -> torch.Tensor:
        return flat[: self.length - self._sizes[-1]][-len(self._parameters) :]

    def set_gradients(self, flat: torch.Tensor, used: list[bool]) -> None:
        """A parameter that no rank used keeps None, so that the optimizer passes over it as in a plain loop."""
        *slots, _, _ = flat.split(self._sizes)
        for parameter, slot, is_used in zip(self._parameters, slots, used, strict=True):
            if is_used:
                gradient = slot.view(parameter.shape)
                # Not by is_contiguous(), which a 1x1 convolution's weight is in either layout.
                alike = gradient.stride() == parameter.stride()
                parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)


def _refuse_if_inexact(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
        cause = "sparse gradients have no fixed order" if module.sparse else "max_norm edits the rows that a rank reads"
        raise UsageError(f"train.bitwise cannot keep {name} exact: {cause}. Drop that option, or train.bitwise.")
