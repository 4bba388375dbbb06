"""Reading the tensors of a file that also holds Python objects, like the hyperparameters in a Lightning checkpoint.

Nothing that the file names is imported or called. Apart from torch's recipes for a plain tensor, each class and
function is replaced by a placeholder that does nothing.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_TENSOR_RECIPES = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class Placeholder:
    """Accepts whatever a pickle can do to an object, and keeps none of it."""

    stands_for = "object"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        return self

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    """Rebuilds tensors, and puts a placeholder where the pickle names any other class or function."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_RECIPES:
            recipe = getattr(torch._utils, name)
            return lambda *args: recipe(*args)  # a pickle can set attributes of what it gets, so not torch's own
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        return type("Placeholder", (Placeholder,), {"stands_for": f"{module}.{name}"})


def read_with_placeholders(path: Path) -> Any:
    """Only for a file that torch's `weights_only` unpickler has refused. torch would run a TorchScript archive."""
    restricted = ModuleType("restricted_pickle")
    # Without a `load`, torch cannot open the format from before torch 1.6, whose reader does more than to unpickle.
    vars(restricted).update(Unpickler=_Unpickler)
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)


def placeholders_in(value: Any) -> Iterator[str]:
    """The names of the classes and functions that are missing from this part of the file."""
    if isinstance(value, Placeholder) or (isinstance(value, type) and issubclass(value, Placeholder)):
        yield value.stands_for
    elif isinstance(value, Mapping):
        yield from placeholders_in([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from placeholders_in(item)
