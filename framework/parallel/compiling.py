"""`train.compile`."""

import json
import logging
from collections.abc import Collection

import torch
from torch import nn

from framework.config.settings import TrainSettings
from framework.errors import UsageError
from framework.parallel.blocks import choose_blocks
from framework.torch_compat import CompiledForward, compile_in_place, compiled_parts, inductor_uses_cuda_graphs

logger = logging.getLogger(__name__)

_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def compile_model(model: nn.Module, units: Collection[nn.Module], settings: TrainSettings) -> None:
    """The modules that the config names, or each of a sharded model's units, or else the whole model."""
    if settings.compile is None:
        return
    arguments = dict(settings.compile)
    patterns = arguments.pop("modules", ())
    if patterns and units:
        raise UsageError("A model that is sharded is compiled unit by unit. Take train.compile.modules out.")
    named = {module: p for p in patterns for module in choose_blocks(model, [p], "train.compile.modules")}
    try:
        for module, name in (named or dict.fromkeys(units)).items():
            module.forward = CompiledForward(module.forward, arguments, name)
        if not (named or units):
            compile_in_place(model, arguments)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"train.compile: torch refuses this: {error}. Correct it, or turn it off.") from None


def warn_if_nothing_ran_compiled(model: nn.Module) -> None:
    """After a step."""
    if (parts := compiled_parts(model)) and not any(part.was_called for part in parts):
        children = [name for name, _ in model.named_children()][:2]
        logger.warning(
            "train.compile has had no effect on the first step, which called nothing that is compiled. If the trainer "
            "calls parts of the model, name those, like: --set 'train.compile=%s'",
            json.dumps({"modules": children}),
        )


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
