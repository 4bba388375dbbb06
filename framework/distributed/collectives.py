"""Collectives that also work with no process group. Every rank must make the same calls in the same order."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.distributed.context import world

T = TypeVar("T")


def barrier() -> None:
    if world().size > 1:
        dist.barrier(world().host_group)


def gather_objects(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world().size == 1:
        return [value]
    values: list[Any] = [None] * world().size
    dist.all_gather_object(values, value, world().host_group)
    return values


def on_rank_zero(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone. The others wait for it, and all get its result."""
    box: list[Any] = [action() if world().rank == 0 else None]
    if world().size > 1:
        dist.broadcast_object_list(box, 0, world().host_group)
    return box[0]  # type: ignore[no-any-return]


def largest(*numbers: int) -> list[int]:
    """The maximum of each number over the ranks. Waits for them, but not for a GPU."""
    if world().size == 1:
        return list(numbers)
    values = torch.tensor(numbers)
    dist.all_reduce(values, dist.ReduceOp.MAX, world().host_group)
    return values.tolist()


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """In place. On a GPU it is queued, and the host goes on."""
    if world().size > 1:
        dist.all_reduce(tensor)
    return tensor


@torch.no_grad()
def copy_from_rank_zero(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite the tensors with rank 0's, in one message per dtype."""
    if world().size == 1:
        return
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for group in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        dist.broadcast(flat.view(torch.uint8), 0)  # as bytes, because back ends differ in the dtypes that they know
        if world().rank != 0:
            for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))


def gather_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank's equally shaped tensor, joined along the first axis. Gradients flow back to where each came from."""
    return tensor if world().size == 1 else _GatherRows.apply(tensor)  # type: ignore[no-untyped-call]


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        parts = tensor.new_empty((world().size, *tensor.shape))
        dist.all_gather(list(parts), tensor.contiguous())  # waits for every rank's forward
        return torch.cat(list(parts))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        total = sum_over_ranks(gradient.clone(memory_format=torch.contiguous_format))  # waits for every rank's backward
        return total.chunk(world().size)[world().rank]
