"""The one walk over users' objects. Saving, restoring, undoing and seeding all see what it finds."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from torch import nn

from framework.source.imported import is_users
from framework.source.usage import closure_of
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.torch_compat import BUFFERS, CHILDREN, PARAMETERS

ABSENT: Any = type("Absent", (), {})()
_DEEPEST_IN_LIBRARY = 3


class Node(NamedTuple):
    """An object that the walk has reached, by the shortest way."""

    path: str  # as Python would spell it, like "self.bank.keys[0]"
    value: Any
    owner: Any = None  # the nearest object above it that has attributes
    name: str = ""  # the attribute of that object which leads here
    library_depth: int = 0  # how many foreign objects lie on the way


# Whether to go from a node into one of its members.
Follows = Callable[[Node, Node], bool]


def walk(roots: Iterable[Node], follows: Follows) -> Iterator[Node]:
    """Each object that can change, once. A root keeps its path, also where another root leads to it."""
    queue, seen = deque[Node](), set[int]()

    def add(node: Node) -> None:
        if id(node.value) not in seen:
            seen.add(id(node.value))
            queue.append(node)

    for root in roots:
        add(root)
    while queue:
        yield (node := queue.popleft())
        for member in members_of(node):
            if id(member.value) not in seen and follows(node, member):
                add(member)


def members_of(node: Node) -> Iterator[Node]:
    """Its attributes and its items, but for those that are plain values."""
    value, kind = node.value, kind_of(node.value)
    depth = node.library_depth + (kind is Kind.FOREIGN)
    if depth > _DEEPEST_IN_LIBRARY:
        return
    for name, member in attributes_of(value).items():
        if kind_of(member) is not Kind.VALUE:
            yield Node(f"{node.path}.{name}", member, value, name, depth)
    if isinstance(value, CONTAINERS):
        keys = dict.keys(value) if isinstance(value, dict) else range(len(value))
        for place, (key, member) in enumerate(zip(keys, _values_of(value), strict=True)):
            if kind_of(member) is not Kind.VALUE:
                name = str(key) if is_table_of_module(node) else node.name
                yield Node(
                    item_path(node, key if isinstance(key, str | int) else place), member, node.owner, name, depth
                )


def _values_of(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else items_of(container)


def is_table_of_module(node: Node) -> bool:
    """Whether it is the dict of a module's parameters, buffers or children, whose items read as attributes."""
    return node.name in (PARAMETERS, BUFFERS, CHILDREN) and isinstance(node.owner, nn.Module)


def item_path(node: Node, key: Any) -> str:
    return f"{node.path.removesuffix('.' + node.name)}.{key}" if is_table_of_module(node) else f"{node.path}[{key!r}]"


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Where it can be, this is the object's live `__dict__`. A function's attributes are what it closes over."""
    kind = kind_of(value)
    if kind is Kind.FUNCTION:
        return _held_by_function(value)
    if kind in (Kind.VALUE, Kind.ARRAY, Kind.GENERATOR, Kind.TOOL) or type(value) in CONTAINERS:
        return {}
    own = getattr(value, "__dict__", {})
    if own is value or not isinstance(own, dict):  # a dict whose items are its attributes
        return {}
    if slots := _slots_of(type(value)):  # type: ignore[arg-type]
        own = own | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {name: member for name, member in own.items() if name[:1] != "_"} if kind is Kind.FOREIGN else own


def _held_by_function(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return {"func": function.func, "args": function.args, "keywords": function.keywords}
    if not isinstance(function, FunctionType):
        return {"__self__": function.__self__}
    if not (is_users(function) or function.__module__.startswith("framework.data")):
        return {}
    return closure_of(function) | ({"__defaults__": function.__defaults__} if function.__defaults__ else {})


@functools.lru_cache(maxsize=4096)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any `__setattr__`, as unpickling does. `ABSENT` deletes it."""
    if isinstance(owner, FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        if name in cells and value is not ABSENT:
            cells[name].cell_contents = value
    elif name in _slots_of(type(owner)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)
    elif value is ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def items_of(container: Any) -> list[Any]:
    """Of a dict, the keys and then the values. Past any `__iter__` of a subclass of list, which may be a dataset's."""
    if isinstance(container, dict):
        keys = list(container)
        return [*keys, *(dict.__getitem__(container, key) for key in keys)]
    return list.copy(container) if isinstance(container, list) else list(container)


def set_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
