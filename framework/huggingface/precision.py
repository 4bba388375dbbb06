"""Layers that keep their weights in float32 and compute in half precision, where autocast does not arrange that.

They get hooks and no new `forward`, because transformers replaces that whenever it chooses kernels.
"""

from typing import Any

import torch
from torch import nn

_COMPUTES_IN = "_samerun_computes_in"  # an attribute of the layer


def train_in_float32(network: nn.Module) -> None:
    """Small updates round to nothing in half precision. The layer still computes as its frozen neighbours do."""
    for module in network.modules():
        own = module.parameters(recurse=False)
        if half := [p for p in own if p.requires_grad and p.dtype in (torch.float16, torch.bfloat16)]:
            setattr(module, _COMPUTES_IN, half[0].dtype)
            module.register_forward_pre_hook(_cast_to_half)
            module.register_forward_hook(_uncover_weights, always_call=True)
    for parameter in network.parameters():  # only now, because two layers may share one
        if parameter.requires_grad and parameter.element_size() < 4:
            parameter.data = parameter.data.float()


def to_float32(network: nn.Module) -> None:
    """All weights, and all computation."""
    for module in network.modules():
        if hasattr(module, _COMPUTES_IN):
            setattr(module, _COMPUTES_IN, torch.float32)
    network.float()


def autocast_experts(network: nn.Module) -> None:
    """transformers runs the experts of a mixture through `grouped_mm`, which autocast leaves in float32."""
    for module in network.modules():
        if hasattr(type(module), "_apply_gate"):  # it gives this method to each class that it runs so
            module.register_forward_pre_hook(_cast_as_autocast)
            module.register_forward_hook(_uncover_weights, always_call=True)


def _cast_to_half(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs too, because some callers cast them to the type of the layer's weight."""
    _cover_weights(module, dtype := getattr(module, _COMPUTES_IN))
    return tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def _cast_as_autocast(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    device = next(module.parameters()).device.type
    if torch.is_autocast_enabled(device):
        _cover_weights(module, torch.get_autocast_dtype(device))


def _cover_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """An ordinary attribute hides the parameter of its name, and gradients flow back through the cast."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.dtype == torch.float32:
            vars(module)[name] = parameter.to(dtype)


def _uncover_weights(module: nn.Module, inputs: Any, output: Any) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
