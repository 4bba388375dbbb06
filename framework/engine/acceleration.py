"""The options that change how fast the model runs: its memory layout, the allocator, and torch.compile."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.config.settings import TrainSettings
from framework.distributed.context import world
from framework.errors import UsageError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def accelerate(model: nn.Module, settings: TrainSettings) -> None:
    """In place, so the model stays the user's own module."""
    if world().device.type == "cpu":
        keep_freed_memory()
    for parameter in model.parameters() if settings.channels_last else ():
        if parameter.ndim in _CHANNELS_LAST:  # a convolution's output follows its weight
            parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[parameter.ndim])
    if settings.compile is not None:
        try:
            # Through a function of ours: `model.compile()` starts in torch's own code, and passes over a Sequential.
            model._compiled_call_impl = torch.compile(lambda *a, **k: model._call_impl(*a, **k), **settings.compile)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"train.compile: torch refuses this: {error}. Correct it, or turn it off.") from None


def check_accumulation(settings: TrainSettings) -> None:
    """For a rank with several micro-batches. A CUDA graph writes each one's gradient over that of the one before."""
    if world().device.type == "cuda" and (cause := cuda_graphs_asked_by(settings)):
        raise UsageError(
            f"{cause} uses CUDA graphs, which cannot add up several micro-batches on one GPU. Compile without them, "
            "as the modes default and max-autotune-no-cudagraphs do, or raise train.micro_batch_size."
        )


def cuda_graphs_asked_by(settings: TrainSettings) -> str | None:
    if (arguments := settings.compile) is None:
        return None
    if arguments.get("mode") in _WITH_CUDA_GRAPHS:
        return f"train.compile's mode {arguments['mode']}"
    if (backend := arguments.get("backend", "inductor")) != "inductor":
        return "train.compile's backend cudagraphs" if backend == "cudagraphs" else None
    if (option := (arguments.get("options") or {}).get("triton.cudagraphs")) is not None:
        return "train.compile's option triton.cudagraphs" if option else None
    from torch._inductor import config

    return "Inductor's setting triton.cudagraphs (TORCHINDUCTOR_CUDAGRAPHS)" if config.triton.cudagraphs else None


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then faults on each of their pages."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """For evaluation. torch picks its kernels by the shapes it has seen, so compiled evaluations would change those
    of training, and make them slower."""
    compiled, model._compiled_call_impl = model._compiled_call_impl, None
    try:
        yield
    finally:
        model._compiled_call_impl = compiled
