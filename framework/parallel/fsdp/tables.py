"""Gradients side by side in one tensor, laid out so that one collective gives each rank its part of each."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from framework.shards import local

Gradients = Sequence[torch.Tensor | None]


def tables(
    parameters: Sequence[nn.Parameter], gradients: Gradients, shards: int, parts: int, device: torch.device
) -> Iterator[tuple[list[nn.Parameter], torch.Tensor]]:
    """For each dtype: its parameters, and their gradients as (shard, part of that shard, element). None is zeros."""
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike, columns = [], []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.dtype == dtype:
                flat = torch.zeros(0, dtype=dtype, device=device) if gradient is None else gradient.reshape(-1)
                by_shard = _cut(flat.to(dtype), shards, _width(parameter, shards, 1))
                alike.append(parameter)
                columns.append(_cut(by_shard, parts, _width(parameter, shards, parts)))
        yield alike, torch.cat(columns, dim=2)


def columns(
    table: torch.Tensor, parameters: Sequence[nn.Parameter], shards: int, parts: int = 1
) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Each parameter's elements in some rows of a table, as views."""
    widths = [_width(parameter, shards, parts) for parameter in parameters]
    return zip(parameters, table.split(widths, dim=-1), strict=True)


def as_shard(parameter: nn.Parameter, padded: torch.Tensor) -> torch.Tensor:
    """From all parts of this rank's shard."""
    shard = local(parameter)
    return padded.reshape(-1)[: shard.numel()].view(shard.shape).to(shard.device)


def _width(parameter: nn.Parameter, shards: int, parts: int) -> int:
    """The elements in one part of one shard, with its padding."""
    size = parameter.numel() if shards == 1 else -(-len(parameter) // shards) * math.prod(parameter.shape[1:])
    return -(-size // parts)


def _cut(values: torch.Tensor, count: int, width: int) -> torch.Tensor:
    missing = count * width - values.shape[-1]
    padded = nn.functional.pad(values, (0, missing)) if missing else values
    return padded.view(*values.shape[:-1], count, width)
