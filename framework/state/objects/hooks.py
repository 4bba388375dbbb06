"""Hooks that the steps have registered. A resume builds the model anew, without them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from framework.source.bytecode import returns_a_value
from framework.source.imported import is_users
from framework.source.usage import functions_in, own_methods
from framework.torch_compat import hooks_of


def steering_hooks(modules: Mapping[str, nn.Module]) -> dict[Any, str]:
    """The paths of the user's own that replace an input, an output or a gradient, by torch's number for each."""
    return {number: path for path, owner in _owners(modules) for number, hook in hooks_of(owner) if _steers(hook)}


def _owners(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    for path, module in modules.items():
        yield path, module
        yield from module.named_parameters(path, recurse=False)


def _steers(hook: Any) -> bool:
    """One that returns nothing only looks, as for a plot."""
    functions = [*filter(is_users, functions_in(hook)), *own_methods(type(hook), "__call__")]
    return any(returns_a_value(function.__code__) for function in functions)
