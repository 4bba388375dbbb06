"""`train.activation_checkpointing`: a block keeps only its inputs, and runs again during the backward pass."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import device as devices
from framework.errors import UsageError
from framework.parallel.blocks import choose_blocks
from framework.seeding import own_generator_states, set_state
from framework.torch_compat import non_persistent_names, own_buffers

_KEY = "train.activation_checkpointing"


def checkpoint_activations(
    model: nn.Module, patterns: Sequence[str], device: torch.device | None = None, must_match: bool = True
) -> None:
    """In place, and with no wrapper module, so that every name in the model stays as it is.

    `device` is where the blocks compute. The default is this process's own.
    """
    device = device or devices.current()
    blocks = choose_blocks(model, patterns, _KEY, must_match)
    if must_match and not blocks:
        raise UsageError(f'{_KEY} found no repeated blocks in the model. Name the modules, like ["encoder", "Block"].')
    for block in blocks:
        # A partial, because a deep copy of the model then calls its own block.
        forward = functools.partial(_checkpointed, block, block.forward, device)
        block.forward = functools.update_wrapper(forward, type(block).forward.__get__(block))
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            # A Hugging Face model would add to its cache of keys and values twice. `generate` has its own setting.
            config.use_cache = False  # type: ignore[union-attr]


def without_checkpointing(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A module's `forward`, as it was before."""
    return forward.args[1] if isinstance(forward, functools.partial) and forward.func is _checkpointed else forward


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # torch gets every argument by position, because it would take keywords such as `debug` for itself.
    count, names, values = len(args), list(kwargs), (*args, *kwargs.values())

    def call(*given: Any) -> Any:
        return forward(*given[:count], **{name: given[count + place] for place, name in enumerate(names)})

    if torch.compiler.is_compiling():  # a compiled graph has no side effects to repeat
        return checkpoint(call, *values, use_reentrant=False)
    # torch restores the generator and the autocast only of a device on which it sees an argument. The block's tensors
    # may be inside an object, such as a graph, so an empty tensor at the end names the device.
    on_device = torch.empty(0, device=device)
    return checkpoint(call, *values, on_device, use_reentrant=False, context_fn=lambda: _contexts(block))


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[None], "_AsBefore"]:
    return nullcontext(), _AsBefore(block)


class _AsBefore:
    """Makes the second run start from the buffers and generators of the first, and leave no trace in them.

    torch sees to its own generators only. BatchNorm would count each batch twice, and a spectral norm would give the
    backward pass other weights than the forward pass had.
    """

    def __init__(self, block: nn.Module) -> None:
        self._generators = random.getstate(), np.random.get_state(), own_generator_states()
        self._buffers = [
            (own_buffers(module), name, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in non_persistent_names(module)
        ]

    def __enter__(self) -> None:  # more than once, if the loss has a gradient in it
        self._entered = self._rewound()
        self._entered.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        generators = random.getstate(), np.random.get_state(), own_generator_states()
        buffers = [(table, name, table[name]) for table, name, _ in self._buffers]
        _set(self._generators, [(table, name, value.clone()) for table, name, value in self._buffers])
        try:
            yield
        finally:
            _set(generators, buffers)


def _set(generators: tuple[Any, Any, Any], buffers: Sequence[tuple[dict[str, Any], str, Any]]) -> None:
    random.setstate(generators[0])
    np.random.set_state(generators[1])
    for generator, state in generators[2]:
        set_state(generator, state)
    for table, name, value in buffers:
        table[name] = value
