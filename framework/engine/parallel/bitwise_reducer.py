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
from framework.engine.parallel.reducer_protocol import Forward, backward
from framework.errors import UsageError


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


class BitwiseReducer:
    def __init__(self, model: nn.Module, context: ProcessContext) -> None:
        self._context = context
        for name, module in model.named_modules():
            _refuse_if_inexact(name or "the model", module)
        self._parameters = list(model.parameters())

    def accumulate(self, forwards: Sequence[Forward], layout: StepLayout) -> None:
        by_dtype = defaultdict(list)
        for parameter in self._parameters:
            if parameter.requires_grad:
                by_dtype[parameter.dtype].append(parameter)
        groups = [_FlatGroup(parameters, self._context.dp_size) for parameters in by_dtype.values()]
        for number, forward in zip(layout.shares[self._context.dp_rank], forwards, strict=True):
            backward(forward())
            for group in groups:
                group.take_gradients(number)
        for group in groups:
            group.set_gradients(group.tree.total() if self._context.dp_size == 1 else self._exchange(group, layout))

    def _exchange(self, group: "_FlatGroup", layout: StepLayout) -> torch.Tensor:
        """Each rank finishes the tree for one slice of the vector, and then the slices are put together."""
        subtrees_by_rank = [subtrees(share) for share in layout.shares]
        ranks, counts = self._context.dp_size, [len(held) for held in subtrees_by_rank]
        width = group.length // ranks
        mine = [value.view(ranks, width) for _, value in group.tree.pending]
        outgoing = torch.stack(mine, dim=1).flatten(0, 1) if mine else group.empty(0, width)
        incoming = group.empty(sum(counts), width)
        dist.all_to_all_single(incoming, outgoing, counts, [len(mine)] * ranks)  # waits for every rank's subtrees
        tree = TreeSum()
        for leaves, value in zip(chain.from_iterable(subtrees_by_rank), incoming, strict=True):
            tree.push(leaves, value)
        total = group.empty(ranks, width)
        dist.all_gather(list(total), tree.total())  # waits for every rank's slice
        return total.flatten()


class _FlatGroup:
    """Parameters of one dtype as one vector: their gradients, a mark for each that has one, and padding."""

    def __init__(self, parameters: list[nn.Parameter], ranks: int) -> None:
        self._parameters, self.tree = parameters, TreeSum()
        used = sum(parameter.numel() for parameter in parameters) + len(parameters)
        self.length = used + -used % ranks
        self._sizes = [*(parameter.numel() for parameter in parameters), len(parameters), self.length - used]
        self._all_used = False

    def empty(self, *shape: int) -> torch.Tensor:
        return self._parameters[0].new_empty(shape)

    def take_gradients(self, number: int) -> None:
        flat = self.empty(self.length)
        *slots, marks, padding = flat.split(self._sizes)
        marks.fill_(1)
        padding.zero_()
        self._all_used |= all(parameter.grad is not None for parameter in self._parameters)
        for index, (parameter, slot) in enumerate(zip(self._parameters, slots, strict=True)):
            if parameter.grad is None:
                slot.zero_()
                marks[index] = 0
            else:
                slot.view(parameter.shape).copy_(parameter.grad)
                parameter.grad = None
        self.tree.push(range(number, number + 1), flat)

    def set_gradients(self, flat: torch.Tensor) -> None:
        """A parameter that no rank used keeps None, so that the optimizer passes over it as in a plain loop."""
        *slots, marks, _ = flat.split(self._sizes)
        used = [True] * len(slots) if self._all_used else marks.bool().tolist()  # reading them waits for a GPU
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
