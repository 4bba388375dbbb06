"""Summing sparse gradients over the ranks. NCCL has no collective for them, so they travel as indices and values."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from framework.distributed.context import ProcessContext


def sparse_weights(model: nn.Module) -> set[torch.Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def average_sparse_gradient(parameter: nn.Parameter, context: ProcessContext) -> None:
    """A collective. It takes the mean, as DDP does. If no rank has a gradient, none gets one."""
    # Not in place, because a sparse gradient's values may share their memory with another gradient.
    gradient = None if parameter.grad is None else parameter.grad / context.dp_size
    is_dense, count = gradient is not None and not gradient.is_sparse, 0
    if gradient is not None and gradient.is_sparse:
        gradient = gradient.coalesce()
        count = len(gradient.values())
    # Waits for every rank's backward pass.
    have_gradients, are_dense, counts = zip(
        *context.all_gather_object((gradient is not None, is_dense, count)), strict=True
    )
    if not any(have_gradients):
        return
    if any(are_dense):  # another layer uses the same weight, as a tied head does
        parameter.grad = context.all_reduce_sum(
            torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        )
        return
    # An all-gather needs the same length on every rank, and at least one element.
    indices = parameter.new_zeros(max(*counts, 1), dtype=torch.long)
    values = parameter.new_zeros(len(indices), *parameter.shape[1:])
    if gradient is not None:
        indices[:count], values[:count] = gradient.indices()[0], gradient.values()
    parts = [
        torch.sparse_coo_tensor(
            rows[None, :length], theirs[:length], parameter.shape, check_invariants=False
        ).coalesce()
        for rows, theirs, length in zip(
            _all_gather(indices, context), _all_gather(values, context), counts, strict=True
        )
    ]
    parameter.grad = functools.reduce(torch.add, parts).coalesce()  # in the order of the ranks, so that all round alike


def _all_gather(mine: torch.Tensor, context: ProcessContext) -> list[torch.Tensor]:
    parts = list(mine.new_empty(context.dp_size, *mine.shape))
    dist.all_gather(parts, mine, context.dp_group)  # waits for every rank's rows
    return parts
