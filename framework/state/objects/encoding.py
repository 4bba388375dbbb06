"""From the user's objects to what `torch.load(weights_only=True)` opens. `decoding.py` is the way back.

None, booleans, numbers and texts stand for themselves. Anything else becomes a dict with a "kind".
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.config.secrets import SecretTexts
from framework.seeding import OwnGenerators, get_state
from framework.state.objects.definitions import find_definition, find_method, may_take_arguments, name_of
from framework.state.objects.kinds import CONTAINERS, PLAIN, Kind, kind_of
from framework.state.objects.tables import is_table_class, parts_of
from framework.state.objects.walker import ABSENT, attributes_of, items_of
from framework.torch_compat import FORWARD_HOOKS, MODULE_WIRING, WRAPPER_NAMES

KEEP = {"kind": "keep"}  # stands for whatever the new launch has in that place
LEFT_OUT = {"kind": "left_out"}  # the same, or None if it has nothing there
LOCKS = {"Lock": type(threading.Lock()), "RLock": type(threading.RLock())}
_AS_TEXT = (complex, fractions.Fraction, decimal.Decimal, PurePath, torch.dtype, np.dtype)


class CannotSave(Exception):
    """Something has changed that a new process could not build again."""

    def __init__(self, path: str, what: str) -> None:
        super().__init__(f"{path} ({what})")
        self.path = path


@dataclasses.dataclass
class Encoder:
    """Encodes the values of one save. What it has met before becomes a reference, so shared objects stay shared."""

    built: Mapping[int, str]  # the paths of the objects that a new process has too, by their identity
    templates: Callable[[nn.Module], str | None]  # the path of a built module of which this one could be a copy
    is_left_out: Callable[[Any, str, Any], bool]  # for an owner, the name of an attribute and its value
    is_remade: Callable[[Any], bool]  # whether each launch makes this object for itself
    generators: OwnGenerators
    secrets: SecretTexts = dataclasses.field(default_factory=SecretTexts)
    met: dict[int, tuple[str, Any]] = dataclasses.field(default_factory=dict)

    def encode(self, value: Any, path: str, in_copy: bool = False) -> Any:
        """`in_copy` says that the new process will have a copy of a built module around it."""
        if type(value) in PLAIN:
            return value
        if value is ABSENT:
            return {"kind": "absent"}
        if (kind := kind_of(value)) is Kind.VALUE:
            return _encode_value(value, path)
        if known := self.built.get(id(value)) or self.met.get(id(value), [None])[0]:
            return {"kind": "same", "as": known}
        if kind is Kind.TOOL:
            return _encode_tool(value)
        self.met[id(value)] = path, value
        try:
            return self._encode_new(value, kind, path, in_copy)
        except CannotSave as error:
            del self.met[id(value)]
            if error.path == path and (in_copy or self.is_remade(value)):
                return KEEP
            raise

    def content(self, value: Any, path: str) -> Any:
        """Of an array, a container or an object with a `state_dict`, even if it is a built one."""
        return self._encode_new(value, kind_of(value), path, in_copy=False)

    def _encode_new(self, value: Any, kind: Kind, path: str, in_copy: bool) -> Any:
        if kind is Kind.ARRAY:
            return self._array(value, path)
        if kind is Kind.GENERATOR:
            return self._generator(value, path)
        if kind is Kind.CONTAINER:
            return self._container(value, path, in_copy)
        if kind is Kind.FUNCTION:
            return self._function(value, path)
        if kind is Kind.STATEFUL and (id(value) in self.built or in_copy or self.is_remade(value)):
            return self._stateful(value, path)
        if isinstance(value, itertools.count):
            return {"kind": "count", "text": repr(value)}
        return self._object(value, path, in_copy)

    def _stateful(self, value: Any, path: str) -> Any:
        """One of the user's own, or a scheduler, also gets what builds it, for a launch that does not make it."""
        alone = dataclasses.replace(self, is_remade=lambda _: False, met=dict(self.met))
        encoded = {"kind": "stateful", "state": self.encode(value.state_dict(), f"{path}.state_dict()")}
        if id(value) not in self.built:
            with suppress(CannotSave):
                encoded["otherwise"] = alone._object(value, path, in_copy=False)
        return encoded

    def _array(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return {
                "kind": "parameter" if isinstance(value, nn.Parameter) else "tensor",
                "value": value.detach(),
                "requires_grad": value.requires_grad and value.is_leaf,
                "on_device": not value.is_cpu,
            }
        if is_table_class(type(value)):
            return {"kind": "table", "parts": self.encode(parts_of(value), f"{path}.parts")}
        if value.dtype.hasobject:
            return {"kind": "objects", "shape": value.shape, "items": self._items(value.ravel().tolist(), path, False)}
        return _encode_array(value)

    def _generator(self, value: Any, path: str) -> Any:
        source = type(value.bit_generator) if isinstance(value, np.random.Generator) else type(value)
        name, _ = self.generators.named.get(id(value), (None, None))
        return {
            "kind": "generator",
            "class": source.__name__,
            "on_device": isinstance(value, torch.Generator) and value.device.type != "cpu",
            "seeded_as": name,
            "state": None if name else self.encode(get_state(value), f"{path}.state"),
        }

    def _container(self, value: Any, path: str, in_copy: bool) -> Any:
        base = next(base for base in CONTAINERS if isinstance(value, base))
        items = items_of(value)
        if isinstance(value, dict):
            keys = self._items(items[: len(value)], f"{path}.keys()", in_copy)
            items = keys + [self.member(item, f"{path}[{key!r}]", key, in_copy) for key, item in value.items()]
        else:
            items = self._items(sorted(items, key=repr) if isinstance(value, set | frozenset) else items, path, in_copy)
        encoded: dict[str, Any] = {"kind": base.__name__, "items": items}
        if isinstance(value, deque):
            encoded["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            try:
                encoded["factory"] = self.encode(value.default_factory, f"{path}.default_factory")
            except CannotSave:
                if id(value) not in self.built and not self.is_remade(value):
                    raise
        if type(value) is not base and id(value) not in self.built:
            encoded |= {"class": _definition(type(value), path), "attributes": self._attributes(value, path, in_copy)}
        return encoded

    def _items(self, items: list[Any], path: str, in_copy: bool) -> list[Any]:
        encoded = [
            item if type(item) in PLAIN else self.encode(item, f"{path}[{place}]", in_copy)
            for place, item in enumerate(items)
        ]
        return [LEFT_OUT if type(item) is str and self.secrets.holds(item) else item for item in encoded]

    def member(self, value: Any, path: str, name: Any, in_copy: bool = False) -> Any:
        """A checkpoint gets passed around, so it holds no password."""
        is_secret = isinstance(value, str) and self.secrets.holds(value, str(name))
        return KEEP if is_secret else self.encode(value, path, in_copy)

    def _function(self, value: Any, path: str) -> Any:
        if isinstance(value, functools.partial):
            if not may_take_arguments(value.func):
                raise CannotSave(path, "a partial of a library's function")
            return {"kind": "partial", "parts": self.encode([value.func, value.args, value.keywords], path)}
        if isinstance(value, MethodType):
            if find_method(value.__self__, value.__name__) is None:
                raise CannotSave(path, f"the method {value.__name__} of a library")
            return {"kind": "method", "of": self.encode(value.__self__, f"{path}.__self__"), "name": value.__name__}
        return {"kind": "definition", "name": _definition(value, path)}

    def _object(self, value: Any, path: str, in_copy: bool) -> Any:
        encoded: dict[str, Any] = {"kind": "object"}
        if isinstance(value, nn.Module) and not in_copy and (template := self.templates(value)):
            encoded["copy_of"], in_copy = template, True
        has_hooks = isinstance(value, nn.Module) and any(vars(value)[table] for table in FORWARD_HOOKS)
        if has_hooks and not (in_copy or self.is_remade(value)):
            raise CannotSave(path, "a new module with hooks")
        if kind_of(value) is Kind.FOREIGN:
            raise CannotSave(path, f"a {type(value).__name__}")
        encoded["class"] = name_of(type(value)) if in_copy or self.is_remade(value) else _definition(type(value), path)
        return encoded | {"attributes": self._attributes(value, path, in_copy)}

    def _attributes(self, value: Any, path: str, in_copy: bool) -> dict[str, Any]:
        wiring = {*MODULE_WIRING, *WRAPPER_NAMES} if isinstance(value, nn.Module) else ()
        return {
            name: LEFT_OUT
            if self.is_left_out(value, name, member)
            else self.member(member, f"{path}.{name}", name, in_copy)
            for name, member in attributes_of(value).items()
            if name not in wiring
        }


def _definition(definition: Any, path: str) -> str:
    if find_definition(name := name_of(definition), like=definition) is not definition:
        what = "a lambda or an inner function" if "<" in name and not isinstance(definition, type) else None
        raise CannotSave(path, what or f"a {getattr(definition, '__name__', name)}")
    return name


def _encode_value(value: Any, path: str) -> Any:
    if isinstance(value, enum.Enum):
        return {"kind": "enum", "class": _definition(type(value), path), "name": value.name}
    if isinstance(value, np.generic | bytes):
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
        return _encode_array(array) | {"kind": "bytes" if isinstance(value, bytes) else "scalar"}
    if isinstance(value, range | slice):
        return {"kind": type(value).__name__, "arguments": [value.start, value.stop, value.step]}
    if isinstance(value, torch.Size):
        return {"kind": "Size", "arguments": [list(value)]}
    if isinstance(value, _AS_TEXT):
        return {"kind": next(kind.__name__ for kind in _AS_TEXT if isinstance(value, kind)), "arguments": [str(value)]}
    if isinstance(value, type):
        return {"kind": "definition", "name": _definition(value, path)}
    if isinstance(value, datetime.date | datetime.timedelta | torch.device):
        return KEEP
    return next(plain(value) for plain in (int, float, str) if isinstance(value, plain))


def _encode_array(array: Any) -> dict[str, Any]:
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    dtype = np.lib.format.dtype_to_descr(array.dtype)
    return {"kind": "array", "dtype": dtype, "shape": array.shape, "data": torch.from_numpy(data)}


def _encode_tool(value: Any) -> Any:
    for name, kind in LOCKS.items():
        if type(value) is kind:
            return {"kind": "lock", "class": name}
    return KEEP
