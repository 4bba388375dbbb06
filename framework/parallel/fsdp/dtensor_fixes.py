"""Where a DTensor silently gives another result than the whole tensor would, in code that callbacks often have."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from framework.errors import UsageError
from framework.shards import Sharding, is_sharded, local
from framework.torch_compat import ITEM, UNSCALE, before_dtensor_data_is_set, override_for_dtensors

_aten = torch.ops.aten
_DRAWS = (_aten.rand_like.default, _aten.randn_like.default, _aten.randint_like.default, _aten.randint_like.low_dtype)
_DRAWS_IN_PLACE = (_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float)
_DRAWS_FROM_VALUES = (_aten.bernoulli.default, _aten.native_dropout.default)


@functools.cache
def act_like_whole_tensors(mesh: Any, whole: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """`weight.norm().item()` would be one shard's norm, and `randn_like(weight)` the same noise in every shard.

    DTensors on any other mesh stay as torch has them.
    """

    def is_on_mesh(first: Any) -> bool:
        return any(is_sharded(t) and t.device_mesh == mesh for t in (first if isinstance(first, list) else [first]))

    def item(operation: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        is_known = all(placement.is_replicate() for placement in tensor.placements)
        return operation(local(tensor) if is_known else whole(tensor))

    def refuse_new_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
        """`weight.data -= change` assigns too, but only the memory that the weight has already."""
        if is_on_mesh(tensor) and local(value).data_ptr() != local(tensor).data_ptr():
            raise UsageError(
                "`x.data = value` has no effect on a sharded weight or gradient. Write `x.data.copy_(value)` instead."
            )

    def draw_from(operation: Any, args: Any, kwargs: Any) -> Any:
        drawn, like = operation(whole(args[0]), *args[1:], **kwargs), functools.partial(_laid_out_like, args[0])
        return tuple(map(like, drawn)) if isinstance(drawn, tuple) else like(drawn)

    before_dtensor_data_is_set(refuse_new_data)
    draws = dict.fromkeys((*_DRAWS, *_DRAWS_IN_PLACE), _draw) | dict.fromkeys(_DRAWS_FROM_VALUES, draw_from)
    override_for_dtensors(draws | {ITEM: item, UNSCALE: _unscale}, is_on_mesh)


def _unscale(operation: Any, args: Any, kwargs: Any) -> None:
    """torch's own fails on a list that begins with an ordinary tensor, such as a scalar parameter's gradient."""
    gradients, found_inf, scale = args
    operation(list(map(local, gradients)), found_inf, scale)
    dist.all_reduce(found_inf, dist.ReduceOp.MAX)


def _draw(operation: Any, args: Any, kwargs: Any) -> Any:
    """Every rank draws all rows, and keeps its own."""
    tensor, sharding = args[0], Sharding.of(args[0])
    room = torch.empty(tensor.shape, dtype=tensor.dtype, device=sharding.mesh.device_type)
    drawn = _laid_out_like(tensor, operation(room, *args[1:], **kwargs))
    return tensor.copy_(drawn) if operation in _DRAWS_IN_PLACE else drawn


def _laid_out_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    sharding = Sharding.of(tensor)
    return sharding.shard(values) if sharding.splits_rows_of(tensor) else sharding.replicate(values)
