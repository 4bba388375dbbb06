"""From a checkpoint back to the user's objects. `encoding.py` has the format."""

import ast
import copy
import dataclasses
import decimal
import fractions
import functools
import itertools
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.seeding import OwnGenerators, set_state
from framework.shards import is_sharded, laid_out_like
from framework.state.objects.definitions import find_definition, find_method, may_take_arguments, name_of
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.state.objects.tables import table_from
from framework.state.objects.walker import ABSENT, attributes_of, items_of, set_attribute, set_items

_TORCH_DTYPES = {str(member): member for member in vars(torch).values() if type(member) is torch.dtype}
_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (range, slice, complex, torch.Size, fractions.Fraction, decimal.Decimal)},
    "PurePath": Path,
    "dtype": lambda name: _TORCH_DTYPES[name] if name.startswith("torch.") else np.dtype(name),
}
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in CONTAINERS}
_GENERATORS = {kind.__name__: kind for kind in (random.Random, np.random.RandomState)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class NotThere(Exception):
    """This process lacks something that the value needs: a class, say, or an object to load a `state_dict` into."""


class ToolNotThere(NotThere):
    """What it lacks is a file, a writer or the like. The user's code makes those anew, with what holds them."""


@dataclasses.dataclass
class Decoder:
    """Decodes the values of one checkpoint.

    Where the launch has made an object of the right kind already, as `before_training` may, that one is filled in.
    Whatever else refers to it then sees the restored state too, and it keeps its files and hooks.
    """

    built: Mapping[str, Any]  # by path
    device: torch.device
    generators: OwnGenerators

    def __post_init__(self) -> None:
        self._met: dict[str, Any] = {}
        self._taken = {id(value) for value in self.built.values()}  # which must not be filled with another's content

    def decode(self, encoded: Any, path: str, present: Any = ABSENT) -> Any:
        """`present` is what this process has in that place."""
        if not isinstance(encoded, dict):
            return encoded
        kind = encoded["kind"]
        if kind == "keep" and present is ABSENT:
            raise ToolNotThere(path)
        if kind in ("keep", "left_out"):
            return None if present is ABSENT else present
        if kind == "same":
            if (found := self._met.get(encoded["as"], self.built.get(encoded["as"], ABSENT))) is ABSENT:
                raise NotThere(f"{encoded['as']} is gone")
            return found
        value = self.content(encoded, path, ABSENT if id(present) in self._taken else present)
        self._note(value, path)
        return value

    def _note(self, value: Any, path: str) -> None:
        self._met[path] = value
        self._taken.add(id(value))

    def content(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        """Into `present` if it fits, even if that is a built object."""
        kind = encoded["kind"]
        if kind in ("tensor", "parameter"):
            return self._tensor(encoded, present)
        if kind in ("array", "objects"):
            return self._array(encoded, path, present)
        if kind == "table":
            return table_from(self.decode(encoded["parts"], f"{path}.parts"), present)
        if kind in _CONTAINERS:
            return self._container(encoded, path, present)
        if kind == "object":
            return self._object(encoded, path, present)
        if kind == "generator":
            return self._generator(encoded, path, present)
        if kind == "stateful":
            if kind_of(present) is not Kind.STATEFUL and "otherwise" in encoded:
                return self._object(encoded["otherwise"], path, ABSENT)
            if kind_of(present) is not Kind.STATEFUL:
                raise NotThere("nothing is there to load its state_dict into")
            present.load_state_dict(self.decode(encoded["state"], f"{path}.state_dict()"))
            return present
        return self._immutable(encoded, path, present)

    def _immutable(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        kind = encoded["kind"]
        if kind == "absent":
            return ABSENT
        if kind in ("scalar", "bytes"):
            return _as_array(encoded)[()] if kind == "scalar" else _as_array(encoded).tobytes()
        if kind == "enum":
            return _definition(encoded["class"])[encoded["name"]]
        if kind == "definition":
            return _definition(encoded["name"])
        if kind == "method":
            if (method := find_method(self.decode(encoded["of"], f"{path}.__self__"), encoded["name"])) is None:
                raise NotThere(f"the code has no method {encoded['name']} that a checkpoint may name")
            return method
        if kind == "partial":
            function, arguments, keywords = self.decode(encoded["parts"], path)
            if not may_take_arguments(function):
                raise NotThere(f"a checkpoint may not choose the arguments of {name_of(function).replace(':', '.')}")
            return functools.partial(function, *arguments, **keywords)
        if kind == "count":
            return itertools.count(*ast.literal_eval(f"[{encoded['text'].removeprefix('count(').removesuffix(')')}]"))
        if kind == "lock":
            new = threading.RLock() if encoded["class"] == "RLock" else threading.Lock()
            return present if type(present) is type(new) else new
        return _FROM_ARGUMENTS[kind](*encoded["arguments"])

    @torch.no_grad()
    def _tensor(self, encoded: Mapping[str, Any], present: Any) -> torch.Tensor:
        value, is_parameter = encoded["value"], encoded["kind"] == "parameter"
        fits = isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (value.shape, value.dtype)
        if fits and present.layout == torch.strided and 0 not in present.stride() and present.grad_fn is None:
            present.copy_(laid_out_like(present, value))
            return present.requires_grad_(encoded["requires_grad"])  # type: ignore[no-any-return]
        on_device = encoded["on_device"] and not is_sharded(value)
        value = value.to(self.device if on_device else value.device, copy=True)
        return (nn.Parameter(value, False) if is_parameter else value).requires_grad_(encoded["requires_grad"])

    def _array(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        if encoded["kind"] == "objects":
            items = [self.decode(item, f"{path}[{place}]") for place, item in enumerate(encoded["items"])]
            value = np.fromiter(items, object, len(items)).reshape(encoded["shape"])
        else:
            value = _as_array(encoded)
        fits = isinstance(present, np.ndarray) and (present.shape, present.dtype) == (value.shape, value.dtype)
        if not (fits and present.flags.writeable):
            return value
        present[...] = value
        return present

    def _generator(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        name = encoded["class"]
        new: Any
        if name in _BIT_GENERATORS:
            new = np.random.Generator(getattr(np.random, name)())
        else:
            new = _GENERATORS[name]() if name in _GENERATORS else torch.Generator()
        if encoded["on_device"]:
            new = torch.Generator(self.device)
        generator = present if type(present) is type(new) else new
        if encoded["seeded_as"]:
            self.generators.add(encoded["seeded_as"], generator)
        elif not (encoded["on_device"] and self.device.type == "cpu"):
            set_state(generator, self.decode(encoded["state"], f"{path}.state"))
        return generator

    def _container(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        base = _CONTAINERS[encoded["kind"]]
        fits = isinstance(present, base) and getattr(present, "maxlen", None) == encoded.get("maxlen")
        kind: Any = type(present) if fits else _definition(encoded["class"]) if "class" in encoded else base
        if base in (tuple, frozenset):
            return base.__new__(kind, self._items(encoded["items"], path, list(present) if fits else []))
        container: Any = present if fits else deque(maxlen=encoded["maxlen"]) if base is deque else kind.__new__(kind)
        self._note(container, path)  # first, because it may hold itself
        if base is dict:
            count = len(encoded["items"]) // 2
            keys = self._items(encoded["items"][:count], f"{path}.keys()", [])
            pairs = zip(keys, encoded["items"][count:], strict=True)
            items = keys + [self.decode(item, f"{path}[{k!r}]", dict.get(container, k, ABSENT)) for k, item in pairs]
        else:
            items = self._items(encoded["items"], path, [] if base is set else items_of(container))
        set_items(container, items)
        if isinstance(container, defaultdict) and not fits:
            container.default_factory = self.decode(encoded.get("factory", {"kind": "keep"}), f"{path}.default_factory")
        self._fill(container, encoded.get("attributes", {}), path)
        return container

    def _items(self, items: list[Any], path: str, present: list[Any]) -> list[Any]:
        return [
            self.decode(item, f"{path}[{place}]", present[place] if place < len(present) else ABSENT)
            if isinstance(item, dict)
            else item
            for place, item in enumerate(items)
        ]

    def _object(self, encoded: Mapping[str, Any], path: str, present: Any) -> Any:
        if name_of(type(present)) == encoded["class"]:
            value = present
        elif encoded.get("copy_of") in self.built:
            value = copy.deepcopy(self.built[encoded["copy_of"]])
        else:
            kind = _definition(encoded["class"])
            value = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            if isinstance(value, nn.Module):
                nn.Module.__init__(value)
        self._note(value, path)  # first, because its members may refer to it
        self._fill(value, encoded["attributes"], path)
        return value

    def _fill(self, owner: Any, attributes: Mapping[str, Any], path: str) -> None:
        for name, item in attributes.items():
            set_attribute(owner, name, self.decode(item, f"{path}.{name}", attributes_of(owner).get(name, ABSENT)))


def _definition(name: str) -> Any:
    if (found := find_definition(name)) is None:
        raise NotThere(f"the code no longer has {name.replace(':', '.')}")
    return found


def _as_array(encoded: Mapping[str, Any]) -> Any:
    dtype = np.lib.format.descr_to_dtype(encoded["dtype"])
    return np.frombuffer(encoded["data"].numpy().tobytes(), dtype).reshape(encoded["shape"]).copy()
