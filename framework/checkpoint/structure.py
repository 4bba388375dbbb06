"""How a model's tensors have changed in kind since it was built. A resume starts from a newly built model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from framework.nested import plain_name
from framework.shards import is_sharded
from framework.torch_compat import non_persistent_names, own_buffers, own_parameters


class BuiltStructure:
    """The parameters and buffers that a model had when it was built, to tell which of them training has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters, self._buffers = model, _parameter_shapes(model), _buffer_kinds(model)

    def changed_parameters(self) -> list[str]:
        """Those added, removed or resized, as by pruning. No checkpoint can bring that back."""
        return sorted({name for name, _ in _parameter_shapes(self._model).items() ^ self._parameters.items()})

    def changed_buffers(self) -> list[str]:
        """Those made, filled, resized or dropped, for `reshape_buffers`."""
        return sorted({name for name, _ in _buffer_kinds(self._model).items() ^ self._buffers.items()})


def reshape_buffers(model: nn.Module, weights: Mapping[str, Any], changed: Iterable[str]) -> None:
    """Make room for `weights` in the buffers that the run had `changed`, and in any that the model has left empty.

    Any other buffer of another shape means another model, and is left for loading to refuse.
    """
    modules = {plain_name(path): module for path, module in model.named_modules(remove_duplicate=False)}
    first = next(model.parameters(), None)  # whose shards may be offloaded
    device = None if first is None else first.device_mesh.device_type if is_sharded(first) else first.device  # type: ignore[attr-defined]
    empty = [name for name, buffer in _persistent(model) if name in weights and (buffer is None or not buffer.numel())]
    for name in (*changed, *empty):
        path, _, leaf = name.rpartition(".")
        if (module := modules.get(path)) is not None and leaf not in own_parameters(module):
            vars(module).pop(leaf, None)
            own_buffers(module)[leaf] = torch.empty_like(weights[name], device=device) if name in weights else None


def _parameter_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {plain_name(name): parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}


def _buffer_kinds(model: nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (buffer.shape, buffer.dtype) for name, buffer in _persistent(model) if buffer is not None}


def _persistent(model: nn.Module) -> Iterator[tuple[str, torch.Tensor | None]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in own_buffers(module).items():
            if name not in non_persistent_names(module):
                yield plain_name(f"{path}.{name}".lstrip(".")), buffer
