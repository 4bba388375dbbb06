"""Every use of torch's private parts, and of those that differ between its versions.

tests/test_torch_compat.py has a test for each, which fails when torch changes it.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker

HAS_ACCELERATOR_API = hasattr(torch, "accelerator")
HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")  # the new way to ask for TF32
CAN_ALLOW_NUMPY = torch.__version__ >= "2.6"  # in a load with weights_only. TorchVersion compares as a version.
# On torch 2.3, importing torch._dynamo then counts the GPUs for good.
CACHES_DEVICE_COUNT = hasattr(torch.cuda.device_count, "cache_clear")

LossModule = nn.modules.loss._Loss
NormModule = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm
BatchNormModule = nn.modules.batchnorm._BatchNorm

# A module's own live tables. Unlike `named_buffers`, they include what is registered as None.
own_buffers: Callable[[nn.Module], dict[str, torch.Tensor | None]] = operator.attrgetter("_buffers")
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = operator.attrgetter("_parameters")
non_persistent_names: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")

# What torch.compile's wrapper and that of activation checkpointing add to the paths of their modules.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def foreach_norm(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(list(tensors)))


def foreach_mul_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def compile_in_place(model: nn.Module, arguments: Mapping[str, Any]) -> None:
    """Through a function of ours: `model.compile()` starts in torch's own code, and passes over a Sequential."""
    model._compiled_call_impl = torch.compile(lambda *args, **kwargs: model._call_impl(*args, **kwargs), **arguments)


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """torch picks its kernels by the shapes that it has seen, so other compiled calls would change training's."""
    compiled = vars(model).pop("_compiled_call_impl", None)  # which leaves the class's None
    try:
        yield
    finally:
        if compiled is not None:
            model._compiled_call_impl = compiled


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def inductor_uses_cuda_graphs() -> bool:
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def ddp_splits_graphs() -> bool:
    """Whether torch.compile cuts a graph at each of DDP's buckets."""
    from torch._dynamo import config

    return config.optimize_ddp in (True, "ddp_optimizer")


def set_ddp_splits_graphs(splits: bool) -> None:
    from torch._dynamo import config

    config.optimize_ddp = splits


def ddp_without_buffer_sync() -> dict[str, Any]:
    """DDP's argument for that."""
    is_renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


@contextmanager
def worker_info_hidden() -> Iterator[int]:
    """Makes `get_worker_info()` give None, and gives the worker's number."""
    info = get_worker_info()
    worker._worker_info = None
    try:
        yield info.id if info else 0
    finally:
        worker._worker_info = info
