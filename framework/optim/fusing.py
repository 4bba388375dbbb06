"""torch's fused optimizers, which make one pass over the weights and need no word from the host."""

import functools
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from framework.optim.combined import Combined
from framework.shards import is_sharded
from framework.torch_compat import forget_fused

# Options that say how an update is computed, and not what it is. They may differ from one launch to the next.
IMPLEMENTATION = ("fused", "foreach", "capturable")
fused_by_us = WeakSet[Optimizer]()


def can_fuse(optimizer: Optimizer, entry: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether to build this optimizer again with `fused=True`. Any choice of the user's stands."""
    kind, parameters = type(optimizer), [p for group in optimizer.param_groups for p in group["params"]]
    return (
        kind in (Adam, AdamW, SGD, Adagrad)
        and not entry.keys() & {*IMPLEMENTATION, "differentiable"}
        and not any(group.get("dampening") for group in optimizer.param_groups)  # see `prepare_fused`
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
        and all(
            is_sharded(p) or (type(p) is nn.Parameter and p.stride() == torch.empty_like(p).stride())
            for p in parameters
        )
        and all(_has_kernel(kind, device, dtype) for device, dtype in {(p.device, p.dtype) for p in parameters})
    )


@functools.cache
def _has_kernel(kind: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Tried out, because it changes with torch's version. Only in full precision, where all of its kernels agree."""
    if dtype not in (torch.float32, torch.float64):
        return False
    weight = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))
    weight.grad = torch.zeros_like(weight)
    try:
        kind([weight], lr=0.1, fused=True).step()
    except (TypeError, RuntimeError):
        return False
    return True


def unfuse(optimizer: Optimizer) -> None:
    """Undo our choice, where it turns out that the run cannot have it, or has not always had it.

    A fused kernel rounds the last few elements of a tensor differently, and a shard has other last elements.
    """
    if optimizer in fused_by_us:
        forget_fused(optimizer)
        for options in (optimizer.defaults, *optimizer.param_groups):
            options.update(fused=None, foreach=True)
        for state in (optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"]):
            if "step" in state:
                state["step"] = state["step"].cpu()


def prepare_fused(optimizer: Optimizer) -> None:
    """Before a step. Fused SGD fails on a parameter whose first gradient comes after the others'.

    Without dampening, a momentum that starts at zero gives the same update.
    """
    if isinstance(optimizer, Combined):
        for member in optimizer.members.values():
            prepare_fused(member)
    elif isinstance(optimizer, SGD):
        for group in optimizer.param_groups:
            for parameter in group["params"] if group.get("fused") and group["momentum"] else ():
                if parameter.grad is not None and not group["dampening"] and not optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def match_layouts(optimizer: Optimizer) -> None:
    """After loading. A fused kernel walks a weight and its moments as flat memory, so their strides must be equal."""
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items() if isinstance(parameter, torch.Tensor) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
            if alike and value.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
