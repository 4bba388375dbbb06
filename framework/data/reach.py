"""Which of the global generators a dataset's `__getitem__` can reach. The others need no seed for each sample.

Seeding all three takes several times as long as indexing a tensor. Watching for a draw and then fetching again is not
exact: a dataset may cache what it drew unseeded, or put a generator back as it found it. So this follows the code, down
every branch, to all the values that it can get hold of. If one of them is not understood, everything is seeded.
"""

import builtins
import functools
import itertools
import math
import random
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Generic

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from framework.seeding import GlobalGenerator
from framework.source.chains import chains_of

_MOST_VALUES = 128  # which also bounds the depth of the recursion
_SCALARS = {int, float, bool, complex, str, bytes, range, type(None), torch.dtype, torch.device}
_SCALARS |= {*np.sctypeDict.values()} - {np.object_, np.void}
_INDEX_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_BUILTINS = (
    *(int, float, bool, str, tuple, list, dict, set, range, slice, len, min, max, sum, abs, round, pow, divmod),
    *(all, any, enumerate, zip, map, sorted, reversed, isinstance, IndexError, KeyError, ValueError),
)
_DRAW_NOTHING = {  # any other function of torch's, and any other method of a value that may be a tensor, might
    *("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor", "LongTensor", "is_tensor", "numpy", "tolist"),
    *("to", "astype", "float", "double", "long", "int", "bool", "dtype", "clone", "copy", "item", "shape", "size"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "T", "contiguous", "cat", "stack"),
    *("flip", "roll", "clamp", "clip", "abs", "add", "sub", "mul", "div", "zeros", "ones", "append", "__getitem__"),
}
_LEAD_ANYWHERE = ("_", "gi_", "cr_", "ag_", "ctypes", "base", "backward", "grad")  # how such attributes begin
_NOT_FOR_READING = {  # of a class
    *("__init__", "__dict__", "__weakref__", "__module__", "__doc__", "__annotations__"),
    *("__orig_bases__", "__parameters__", "__static_attributes__", "__firstlineno__"),
}
_MISSING = object()


class _InDoubt(Exception):
    pass


def generators_in_reach(dataset: Any, num_samples: int) -> set[GlobalGenerator] | None:
    """Those that `dataset[index]`, as it stands now, could touch.

    None in doubt, if it could touch one of another kind, or if finding out takes longer than seeding so many samples.
    """
    walk = _Walk(min(16 + 2 * num_samples, _MOST_VALUES))
    try:
        walk.index(dataset)
    except _InDoubt:
        return None
    return walk.generators


class _Walk:
    """Anything may be done to a value that is taken. Arguments and results come from those, and need no following."""

    def __init__(self, most_values: int) -> None:
        self.generators: set[GlobalGenerator] = set()
        self._seen: dict[Any, Any] = {}
        self._values_left = most_values

    def index(self, dataset: Any) -> None:
        self._count_value()
        kind = type(dataset)
        if kind is Subset and type(dataset.indices) in _INDEX_LISTS:
            self.index(dataset.dataset)
        elif kind is ConcatDataset:
            for part in dataset.datasets:
                self.index(part)
        elif type(method := _of_class(kind, "__getitem__")) is FunctionType:
            self.follow(method, dataset)
        else:
            self.take(dataset)

    def take(self, value: Any) -> None:
        self._count_value()
        kind: Any = type(value)
        if kind in _SCALARS or (kind is torch.Tensor and not vars(value)):
            return
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return
        if known := _library().get(id(value)):
            self.generators.update(known[1])
        elif not self._is_new(id(value), value):
            return
        elif kind in (tuple, list, dict):
            self._take_all(itertools.chain(value, value.values()) if kind is dict else value)
        elif kind is FunctionType:
            self.follow(value)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self.follow(value.__func__, value.__self__)
        elif kind is functools.partial:
            self._take_all((value.func, value.args, value.keywords, vars(value)))
        elif kind is Subset and type(value.indices) in _INDEX_LISTS:
            self._take_all(part for name, part in vars(value).items() if name != "indices")
        elif kind is ConcatDataset:
            self.take(vars(value))
        elif not _is_ordinary(kind):
            raise _InDoubt
        else:
            self._take_all(vars(value).values())
            for base in kind.__mro__:
                if base not in (object, Generic, Dataset):
                    for name in vars(base).keys() - _NOT_FOR_READING:
                        self._take_member(vars(base)[name], value)

    def _take_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.take(value)

    def _take_member(self, member: Any, owner: Any) -> None:
        """Something that is defined in its class."""
        kind = type(member)
        if kind is FunctionType:
            self.follow(member, owner)
        elif kind is property and type(member.fget) is FunctionType:
            self.follow(member.fget, owner)
        elif kind is staticmethod:
            self.take(member.__func__)
        elif hasattr(kind, "__get__"):
            raise _InDoubt
        else:
            self.take(member)

    def follow(self, function: FunctionType, owner: Any = _MISSING) -> None:
        """With an `owner`, as its method."""
        if not self._is_new((function, id(owner)), owner):
            return
        self._count_value()
        code = function.__code__
        if (chains := chains_of(code, owner is not _MISSING)) is None:
            raise _InDoubt
        if function.__defaults__ or function.__kwdefaults__ or vars(function):
            self._take_all((function.__defaults__, function.__kwdefaults__, vars(function)))
        if not code.co_argcount and owner is not _MISSING:  # it arrives in *args
            self.take(owner)
        self._take_loose(chains.loose)
        for root, is_global, attributes in chains.rooted:
            if is_global:
                value = function.__globals__.get(root, vars(builtins).get(root, _MISSING))
            else:
                value = _in_closure(function, root) if root in code.co_freevars else owner
            is_super = value is super or (root == "__class__" and "super" in code.co_names)  # newer Pythons pass it
            self._take_chain(owner if is_super and not attributes else value, attributes)

    def _take_chain(self, value: Any, attributes: tuple[str, ...]) -> None:
        for place, name in enumerate(attributes):
            kind: Any = type(value)
            if kind is ModuleType:
                value = vars(value).get(name, _MISSING)
            elif kind in (torch.Tensor, np.memmap) or not _is_ordinary(kind):
                self.take(value)
                return self._take_loose(attributes[place:])
            elif (member := _of_class(kind, name)) is _MISSING:
                value = vars(value).get(name, _MISSING)
            else:
                self._take_member(member, value)
                self.take(vars(value).get(name))
                return self._take_loose(attributes[place + 1 :])
        return self.take(value)

    def _take_loose(self, attributes: Iterable[str]) -> None:
        for name in attributes:
            if name not in _DRAW_NOTHING:
                if name.startswith(_LEAD_ANYWHERE):
                    raise _InDoubt
                self.generators.add("torch")

    def _count_value(self) -> None:
        self._values_left -= 1
        if self._values_left < 0:
            raise _InDoubt

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = value  # held, so that no other value gets its id
        return True


def _of_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _MISSING


@functools.lru_cache(maxsize=1024)
def _is_ordinary(kind: Any) -> bool:
    """Whether its objects keep their attributes in a dict, and find them in the usual way."""
    is_usual = kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, "__getattr__")
    return is_usual and bool(kind.__dictoffset__)


def _in_closure(function: FunctionType, name: str) -> Any:
    try:
        return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:  # it has no value yet
        return _MISSING


@functools.cache
def _library() -> dict[int, tuple[Any, tuple[GlobalGenerator, ...]]]:
    """The functions and classes that are known, by identity, each with the generator that it may touch."""
    known: list[tuple[Any, tuple[GlobalGenerator, ...]]] = [(value, ()) for value in _BUILTINS]
    for module in (math, np, np.linalg, np.fft):
        known += [(value, ()) for value in _offered(module).values() if value is not np.load]  # which may unpickle
    known += [(value, ("python",)) for value in _offered(random).values()]
    known += [(value, ("numpy",)) for value in _offered(np.random).values()]
    of_torch = [item for item in _offered(torch).items() if type(item[1]) is BuiltinFunctionType]
    of_torch += [(kind.__name__, kind) for kind in (torch.Tensor, torch.FloatTensor, torch.LongTensor)]
    of_torch += [(one.__name__, one) for one in (torch.is_tensor, torch.manual_seed, torch.initial_seed)]
    of_torch += [item for item in _offered(torch.nn.functional).items() if not isinstance(item[1], type)]
    known += [(value, () if name in _DRAW_NOTHING else ("torch",)) for name, value in of_torch]
    return {id(entry[0]): entry for entry in known}


def _offered(module: ModuleType) -> dict[str, Any]:
    """Its public functions and classes, less any that other code has put in their place."""
    found, package = {}, module.__name__.partition(".")[0]
    for name, value in vars(module).items():
        if callable(value) and not name.startswith("_"):
            code = getattr(value, "__func__", value)
            home = code.__globals__.get("__name__") if type(code) is FunctionType else getattr(code, "__module__", None)
            if (home or package).partition(".")[0] == package:
                found[name] = value
    return found
