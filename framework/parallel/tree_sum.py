"""`train.bitwise`'s order of additions: one fixed binary tree, whose leaves are the micro-batches by number."""

from collections.abc import Sequence

import torch

from framework.errors import UsageError

Subtree = tuple[range, torch.Tensor]  # its leaves, and their sum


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
        self.pending: list[Subtree] = []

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


def add_up(subtrees: Sequence[range], rows: torch.Tensor) -> list[Subtree]:
    """As far as they are siblings. There is a row for each subtree, and any padding after. The sums are views."""
    tree = TreeSum()
    for leaves, row in zip(subtrees, rows, strict=False):
        tree.push(leaves, row)
    return tree.pending
