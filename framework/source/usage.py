"""The names that some functions use, with all that they can call.

A call is followed by its name alone, into every given class that has such a method. So this errs on the side of more.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from framework.source.bytecode import accesses, with_inner
from framework.source.imported import is_users

_LONGEST_TABLE = 200


@dataclass
class Usage:
    """The attributes, strings and globals that some code names."""

    attributes: set[str] = field(default_factory=set)  # of any object, whatever is done with them
    read: set[str] = field(default_factory=set)  # those whose value is used
    written: set[str] = field(default_factory=set)  # those that are assigned or changed in place
    written_on_self: set[str] = field(default_factory=set)  # those of them that `self` leads to, outside constructors
    strings: set[str] = field(default_factory=set)
    global_names: set[str] = field(default_factory=set)  # builtins too
    globals: dict[str, Any] = field(default_factory=dict)  # of the user's modules, like {"trainers.noise.rng": rng}
    namespaces: dict[int, dict[str, Any]] = field(default_factory=dict)  # of those modules, by identity

    def names(self, name: str) -> bool:
        """Also as a string, which may be for getattr."""
        return name in self.attributes or name in self.strings


def usage_of(functions: Iterable[Any], classes: Iterable[type] = ()) -> Usage:
    """Follows calls into the methods of `classes`, and into the user's own functions and classes that they name."""
    usage, known, seen = Usage(), set(classes), set[FunctionType]()
    pending = [found for function in functions for found in functions_in(function)]
    while pending:
        for function in set(pending) - seen:
            seen.add(function)
            _note(function, usage)
        known |= {value for value in usage.globals.values() if isinstance(value, type) and is_users(value)}
        named = [member for value in usage.globals.values() for member in _with_members(value)]
        usage.global_names.update(getattr(value, "__name__", "") for value in named if callable(value))
        called = [value for value in named if isinstance(value, FunctionType) and is_users(value)]
        called += [method for kind in known for method in methods_of(kind, usage.attributes)]
        called += [
            m for kind in usage.globals.values() if isinstance(kind, type) for m in own_methods(kind, "__init__")
        ]
        pending = [found for function in called for found in functions_in(function) if found not in seen]
    return usage


def _with_members(value: Any, depth: int = 2) -> Iterator[Any]:
    """A global may be a table of functions."""
    if type(value) not in (dict, list, tuple):
        yield from [value] if callable(value) and type(value).__name__.endswith(("function", "method", "type")) else []
    elif depth and len(value) <= _LONGEST_TABLE:
        for member in value.values() if isinstance(value, dict) else value:
            yield from _with_members(member, depth - 1)


def _note(function: FunctionType, usage: Usage) -> None:
    for access in accesses(function.__code__):
        usage.attributes.add(access.name)
        if access.action != "assign":
            usage.read.add(access.name)
        if access.action != "read":
            usage.written.add(access.name)
            if access.through is not None and function.__name__ != "__init__":
                usage.written_on_self.add(access.name)
    if "ctx_factory" in function.__code__.co_freevars:  # torch's wrapper for a decorator such as `no_grad`
        usage.global_names.add("no_grad")
    for code in with_inner(function.__code__):
        constants = [item for value in code.co_consts for item in (value if isinstance(value, tuple) else [value])]
        usage.strings.update(value for value in constants if isinstance(value, str))
        usage.global_names.update(code.co_names)
        if is_users(function):
            _note_globals(function.__globals__, code.co_names, usage)


def _note_globals(namespace: dict[str, Any], names: tuple[str, ...], usage: Usage, depth: int = 3) -> None:
    usage.namespaces[id(namespace)] = namespace
    for name in namespace.keys() & names:
        value = namespace[name]
        if not isinstance(value, ModuleType):
            usage.globals[f"{namespace.get('__name__')}.{name}"] = value
        elif depth and is_users(value):  # as in `noise.rng.normal()`
            _note_globals(vars(value), names, usage, depth - 1)


def methods_of(kind: type, names: Iterable[str] | None = None) -> Iterator[FunctionType]:
    """Its methods and properties of these names, or all of them, with those that they extend."""
    table = _method_table(kind)
    for name in table if names is None else table.keys() & names:
        yield from table[name]


def own_methods(kind: type, *names: str) -> list[FunctionType]:
    """Those that the user wrote."""
    return list(filter(is_users, methods_of(kind, names or None)))


@functools.lru_cache(maxsize=4096)
def _method_table(kind: type) -> dict[str, list[FunctionType]]:
    """Without the methods of torch's and Samerun's base classes, which name much and do nothing particular."""
    table: dict[str, list[FunctionType]] = {}
    hidden: set[str] = set()  # by an override that does not call what it overrides
    for base in kind.__mro__:
        if base.__module__ in ("builtins", "torch.nn.modules.module", "framework.trainer"):
            continue
        for name, member in vars(base).items():
            if name not in hidden and (functions := list(functions_in(member))):
                table.setdefault(name, []).extend(functions)
                hidden |= set() if any(_names(function, name) for function in functions) else {name}
    return table


def _names(function: FunctionType, name: str) -> bool:
    return any(name in code.co_names for code in with_inner(function.__code__))


def functions_in(member: Any, depth: int = 6) -> Iterator[FunctionType]:
    """Those inside a property, a bound method, a partial or a decorator too."""
    inner: list[Any] = []
    if isinstance(member, FunctionType):
        yield member
        inner = [value for value in closure_of(member).values() if isinstance(value, FunctionType)]
    elif isinstance(member, property):
        inner = [member.fget, member.fset]
    elif isinstance(member, functools.partial | functools.cached_property):
        inner = [member.func]
    elif isinstance(member, classmethod | staticmethod) or inspect.ismethod(member):
        inner = [member.__func__]
    elif hasattr(type(member), "cache_info"):
        inner = [member.__wrapped__]
    for function in inner if depth else []:
        yield from functions_in(function, depth - 1)


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables of the functions around it that it uses, and that have a value."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            continue
    return variables
