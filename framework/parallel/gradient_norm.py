"""The norm of a gradient, whole or sharded, and clipping by it."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from framework.config.settings import OptimSettings
from framework.shards import Sharding, is_sharded, local
from framework.torch_compat import flatten, foreach_clamp_, foreach_mul_, foreach_norm

_BITS = 62  # of an int64, with one to spare
_MOST_JOINED = 2**16  # elements
_MOST_AT_ONCE = 2**22  # elements, which each take 12 bytes meanwhile


def gradient_norm(gradients: Sequence[torch.Tensor], device: torch.device, exact: bool) -> torch.Tensor:
    """With `exact`, it has the same bits however the rows are split. A collective, if any gradient is sharded."""
    sharding = next((Sharding.of(gradient) for gradient in gradients if is_sharded(gradient)), None)
    if exact:
        return _norm_in_integers(gradients, sharding, device)
    if sharding is None:
        return _norm(gradients)
    square = torch.zeros((), device=device)
    sharded, copied = [local(g) for g in gradients if is_sharded(g)], [g for g in gradients if not is_sharded(g)]
    for part in (sharded, copied if sharding.index == 0 else []):  # offloaded shards are on another device
        if part := [values for values in part if values.numel()]:
            square += _norm(part).to(device, torch.float32).square()
    dist.all_reduce(square, group=sharding.group)  # waits for every shard's gradients
    return square.sqrt()


def clip_gradients(
    gradients: Sequence[torch.Tensor], settings: OptimSettings, device: torch.device, exact: bool
) -> torch.Tensor:
    """Returns the norm before clipping, which also tells whether the gradient is finite."""
    is_only_logged = not (settings.clip_grad_norm or exact)
    if is_only_logged and _are_few(gradients):  # on the CPU, a norm costs microseconds however small its tensor
        norm: torch.Tensor = torch.linalg.vector_norm(flatten(gradients))
    else:
        norm = gradient_norm(gradients, device, exact)
    if limit := settings.clip_grad_norm:
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for part in _by_device(gradients):
            foreach_mul_(part, factor.to(part[0].device))
    if limit := settings.clip_grad_value:
        for part in _by_device(gradients):
            foreach_clamp_(part, limit)
    return norm


def _norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """Rounded as in torch's own clipping."""
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(foreach_norm(dense)))  # type: ignore[no-any-return]


def _are_few(gradients: Sequence[torch.Tensor]) -> bool:
    first = gradients[0]
    if not first.is_cpu or sum(map(torch.Tensor.numel, gradients)) > _MOST_JOINED:
        return False
    return {(type(g), g.dtype, g.is_sparse) for g in gradients} == {(torch.Tensor, first.dtype, False)}


def _by_device(gradients: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Offloaded shards are on the CPU, and a scalar parameter is not."""
    if not any(map(is_sharded, gradients)):
        return [list(gradients)]
    return [[local(g) for g in gradients if g.device == device] for device in {g.device for g in gradients}]


def _norm_in_integers(
    gradients: Sequence[torch.Tensor], sharding: Sharding | None, device: torch.device
) -> torch.Tensor:
    """Each square is counted in fractions of its tensor's largest, as fine as the sum leaves room for."""
    mine = [_rows_counted_here(gradient, sharding) for gradient in gradients]
    largest = _stacked([rows.abs().amax() if rows.numel() else rows.new_zeros(()) for rows in mine], device).double()
    largest = largest.nan_to_num(math.inf, math.inf).clamp(min=2.0**-120)  # a maximum over ranks may drop a NaN
    if sharding is not None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, sharding.group)  # waits for every shard's gradients
    sizes = [
        ((len(gradient) if gradient.ndim else 1).bit_length(), rows.shape[1].bit_length())
        for gradient, rows in zip(gradients, mine, strict=True)
    ]
    tops = largest.to(local(gradients[0]).device)
    counts = _stacked([_count(rows, top, *size) for rows, top, size in zip(mine, tops, sizes, strict=True)], device)
    if sharding is not None:
        dist.all_reduce(counts, group=sharding.group)  # waits for every shard's count
    squares = [count * 2.0 ** (sum(size) - _BITS) for count, size in zip(counts.double(), sizes, strict=True)]
    return (torch.stack(squares) * largest.square()).sum().sqrt().float()


def _rows_counted_here(gradient: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
    values = local(gradient)
    values = torch.atleast_1d(values)
    values = torch.view_as_real(values) if values.is_complex() else values
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    return rows[:0] if sharding is not None and sharding.index and not is_sharded(gradient) else rows


def _count(rows: torch.Tensor, top: torch.Tensor, length_bits: int, width_bits: int) -> torch.Tensor:
    """No row is ever split, so a row's sum may be rounded to make room for the sum of all rows."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    top = top.to(rows.device, dtype)
    sums = [
        (part.to(dtype) / top).square_().mul_(2.0 ** (_BITS - width_bits)).long().sum(1)
        for part in rows.split(max(_MOST_AT_ONCE >> width_bits, 1))
    ]
    return (torch.cat(sums) >> length_bits).sum()


def _stacked(numbers: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack([number.to(numbers[0].device) for number in numbers]).to(device)
