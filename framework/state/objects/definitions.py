"""Classes and functions by their names in a checkpoint.

A checkpoint must not be able to run code. So it imports nothing, and can name only the user's own definitions and a few
harmless kinds from libraries.
"""

import collections
import enum
import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import SWALR

from framework.source.imported import is_users
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of, kind_of_class

_HARMLESS = (int, float, bool, str, *CONTAINERS, collections.Counter, collections.OrderedDict, collections.defaultdict)
_OF_TORCH = ("relu", "tanh", "sigmoid", "softmax", "abs", "square", "exp", "log", "mean", "sum")
_COMPUTING = ("torch.nn.", "torch.optim.", "torch.distributions.")


def name_of(definition: Any) -> str:
    return f"{getattr(definition, '__module__', None)}:{getattr(definition, '__qualname__', type(definition).__name__)}"


def find_definition(name: str, like: Any = None) -> Any:
    """None if there is none that is allowed. A class inside a function may exist several times, so `like` wins."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    found = found.__func__ if isinstance(found, staticmethod) else found
    if found is None and "<locals>" in path:
        same = [kind for kind in _subclasses(object, set()) if name_of(kind) == name]
        found = like if like in same else next(reversed(same), None)
    if isinstance(found, type):
        return found if _may_be_built(found) else None
    if isinstance(found, FunctionType) and is_users(found):
        return found
    of_torch = [*vars(torch.nn.functional).values(), *(getattr(torch, name) for name in _OF_TORCH)]
    of_torch += [member.__func__ for member in vars(SWALR).values() if isinstance(member, staticmethod)]
    return next((function for function in of_torch if callable(function) and name_of(function) == name), None)


def find_method(owner: Any, name: str) -> Any:
    """None if it is not allowed. A path can write files through its methods, and a library's class can load models."""
    method = getattr(owner, name, None)
    if not isinstance(method, MethodType) or method.__self__ is not owner:
        return None
    is_of_library_object = kind_of(owner) is not Kind.VALUE and (name == "__call__" or not name.startswith("__"))
    return method if is_of_library_object or is_users(method.__func__) else None


def may_take_arguments(function: Any) -> bool:
    """Whether a checkpoint may choose its arguments. Elsewhere, one could be a file to write or a model to download."""
    function = function.__func__ if isinstance(function, MethodType) else function
    if not isinstance(function, type | FunctionType):  # a built-in that `find_definition` gave, or a callable object
        return not isinstance(function, functools.partial) or may_take_arguments(function.func)
    is_harmless = function in _HARMLESS or function.__name__ == "forward" or name_of(function).startswith(_COMPUTING)
    return is_harmless or is_users(function)


def _may_be_built(kind: Any) -> bool:
    if kind in _HARMLESS or issubclass(kind, enum.Enum | LRScheduler):
        return True
    is_plain = kind_of_class(kind) is Kind.OBJECT or (is_users(kind) and kind_of_class(kind) is not Kind.TOOL)
    return is_plain and not hasattr(kind, "__del__") and not issubclass(kind, torch.optim.Optimizer)


def _subclasses(kind: type, seen: set[int]) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        if id(subclass) not in seen:
            seen.add(id(subclass))
            yield subclass
            yield from _subclasses(subclass, seen)
