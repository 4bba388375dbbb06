"""`train.compile`."""

import json
import logging
from collections.abc import Collection

from torch import nn

from framework.config.settings import TrainSettings
from framework.errors import UsageError
from framework.parallel.blocks import choose_blocks
from framework.torch_compat import CompiledForward, compile_in_place, compiled_parts, inductor_uses_cuda_graphs

logger = logging.getLogger(__name__)

_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def compile_model(
    model: nn.Module, name: str, units: Collection[nn.Module], settings: TrainSettings, must_match: bool
) -> None:
    """The modules that the config names, or each of a sharded model's units, or else the whole model."""
    if settings.compile is None:
        return
    arguments = dict(settings.compile)
    patterns = arguments.pop("modules", ())
    if patterns and units:
        raise UsageError("A model that is sharded is compiled unit by unit. Take train.compile.modules out.")
    named = {
        module: f"{pattern} of {name}"
        for pattern in patterns
        for module in choose_blocks(model, [pattern], "train.compile.modules", must_match)
    }
    try:
        for module, label in (named or dict.fromkeys(units)).items():
            module.forward = CompiledForward(module.forward, arguments, label)
        if not (named or units):
            compile_in_place(model, arguments, f"the {name}")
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
