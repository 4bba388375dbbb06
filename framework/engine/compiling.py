"""`train.compile`."""

from collections.abc import Collection

import torch
from torch import nn

from framework.config.settings import TrainSettings
from framework.errors import UsageError
from framework.torch_compat import CompiledForward, compile_in_place, inductor_uses_cuda_graphs

_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def compile_model(model: nn.Module, blocks: Collection[nn.Module], settings: TrainSettings) -> None:
    """Each of the blocks by itself, or with none the whole model."""
    if settings.compile is not None:
        try:
            for block in blocks:
                block.forward = CompiledForward(block.forward, settings.compile)
            if not blocks:
                compile_in_place(model, settings.compile)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"train.compile: torch refuses this: {error}. Correct it, or turn it off.") from None


def check_accumulation(settings: TrainSettings, device: torch.device) -> None:
    """For a rank with several micro-batches. A CUDA graph writes each one's gradient over that of the one before."""
    if device.type == "cuda" and (cause := cuda_graphs_asked_by(settings)):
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
    return "Inductor's setting triton.cudagraphs (TORCHINDUCTOR_CUDAGRAPHS)" if inductor_uses_cuda_graphs() else None
