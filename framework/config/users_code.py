"""Finding the code of the user's that a run can reach, without running or importing any of it."""

import dis
import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from framework.config.files import MODULE_NAME
from framework.config.mentions import Mentions
from framework.source.bytecode import with_inner
from framework.source.imported import is_installed
from framework.source.snapshot import read_source

_OURS = ("framework", "samerun")
_READ_NO_CONFIG = {*_OURS, "torch", "numpy", "pydantic", *sys.stdlib_module_names}
_FINDS_MEMBERS = {"getattr", "vars", "__dict__"}
_FINDS_MODULES = {"import_module", "__import__", "globals"}
_MOST_ITEMS = 1000  # of one container: enough for a registry, and not a whole dataset
_MOST_LEVELS = 3  # of containers in containers
_WRAPPED = ("__func__", "__wrapped__", "func", "fget")


def mentions_in_reach(owners: Iterable[Any], values: Iterable[Any]) -> Mentions:
    """`owners` are the trainer and its callbacks, whose packages are the user's even if they are installed.

    `values` are the config's own. The script and the config files count too, as far as they look keys up.
    """
    owners = list(owners)
    packages = {_package(kind.__module__) for owner in owners for kind in type(owner).__mro__} - _READ_NO_CONFIG
    mentions = Mentions()
    _Search(mentions, packages, every_string=True).through([*owners, *values])
    around = _Search(mentions, packages, every_string=False)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if around.is_users(frame.f_globals.get("__name__")):
            around.through(around.named_by(frame.f_code, frame.f_globals))
    if around.is_users("__main__"):  # a notebook's earlier cells
        around.through(_members(sys.modules.get("__main__")).values())
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_NAME):
            around.through(around.named_in_file(Path(str(module.__file__)), vars(module)))
    return mentions


def _package(module: str) -> str:
    return module.partition(".")[0]


def _members(value: Any) -> dict[str, Any]:
    """Not by getattr, which would run the user's code, or make a lazy module load."""
    with suppress(AttributeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


class _Search:
    """Goes from objects to their classes, from those to their functions, and on to whatever these name."""

    def __init__(self, mentions: Mentions, packages: set[str], every_string: bool) -> None:
        self._mentions, self._packages, self._every_string = mentions, packages, every_string
        self._seen: dict[int, Any] = {}  # which keeps each object, so that no other gets its id
        self._files: set[Path] = set()

    def is_users(self, module: Any) -> bool:
        if not isinstance(module, str) or module not in sys.modules or _package(module) in self._packages:
            return True
        members = _members(sys.modules[module])
        place = members.get("__file__") or next(iter(members.get("__path__", ())), None)
        return _package(module) not in _OURS and (not is_installed(place) if place else module == "__main__")

    def through(self, values: Iterable[Any]) -> None:
        waiting = list(values)
        while waiting:
            if id(value := waiting.pop()) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._behind(value)

    def _behind(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is FunctionType:
            yield from self._behind_function(value)
        elif issubclass(kind, type):
            yield from self._behind_class(value)
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod, property, functools.cached_property, functools.partial):
            yield from (getattr(value, name, None) for name in _WRAPPED)
        elif issubclass(kind, dict | list | tuple):
            yield from [kind] if self.is_users(kind.__module__) else []
            yield from _contents(value, _MOST_LEVELS)
        elif issubclass(kind, ModuleType):
            return  # its members are taken by the names in the code that refers to it
        elif self.is_users(kind.__module__):
            yield from (kind, *_members(value).values())
        else:  # a container of torch's, or a decorator's wrapper
            yield from (_members(value).get(name) for name in ("_modules", "__wrapped__"))

    def _behind_function(self, function: FunctionType) -> Iterator[Any]:
        module = function.__globals__.get("__name__")
        yield vars(function).get("__wrapped__")
        if self.is_users(module):
            yield from self.named_by(function.__code__, function.__globals__)
            yield from self._noted([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it has no value yet
                    yield from self._noted([cell.cell_contents])
        elif _package(str(module)) not in _READ_NO_CONFIG:  # a library that may be handed the config
            for code in with_inner(function.__code__):
                self._mentions.add_code(code, function.__globals__, every_string=False)

    def _behind_class(self, kind: type) -> Iterator[Any]:
        if self.is_users(kind.__module__):
            members = vars(kind)
            self._noted([inspect.get_annotations(kind)])  # the fields of a dataclass, or of a model of pydantic's
            yield from self._noted([value for name, value in members.items() if not name.startswith("__")])
            yield from (*members.values(), *kind.__bases__)
        elif _package(kind.__module__) not in _READ_NO_CONFIG:
            yield vars(kind).get("__init__")

    def _noted(self, values: list[Any]) -> list[Any]:
        """They may be lists of keys to read. A config itself does not read the keys that it has."""
        for value in values if self._every_string else ():
            if not (type(value) is dict and isinstance(value.get("train"), dict)):
                self._mentions.add_text(value)
        return values

    def named_by(self, outer: CodeType, namespace: Mapping[str, Any]) -> list[Any]:
        """Notes what the code mentions, and returns the objects that it refers to."""
        names, found = set[str](), list[Any]()
        for code in with_inner(outer):
            self._mentions.add_code(code, namespace, self._every_string)
            names.update(code.co_names)
            for module in _imports(code, namespace.get("__package__")):
                found += [sys.modules[module]] if module in sys.modules else self._named_in_unimported(module)
        found += [namespace[name] for name in names if name in namespace]
        if names & _FINDS_MODULES:
            found += [module for name, module in list(sys.modules.items()) if self.is_users(name)]
        modules = set()
        for value in found:  # which grows, for a module may hold others
            if issubclass(type(value), ModuleType) and id(value) not in modules:
                modules.add(id(value))
                members = _members(value)
                takes_any = names & (_FINDS_MEMBERS | _FINDS_MODULES) and self.is_users(members.get("__name__"))
                found += [members[n] for n in members if (takes_any or n in names) and not n.startswith("__")]
        return self._noted(found)

    def _named_in_unimported(self, module: str) -> list[Any]:
        """A function imports it once it is called."""
        package, *parts = module.split(".")
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
            for place in (spec.submodule_search_locations or [str(spec.origin)]) if spec else ():
                path = Path(place, *parts)
                for file, parent in (
                    (path / "__init__.py", module),
                    (path.with_suffix(".py"), module.rpartition(".")[0]),
                ):
                    if file.is_file() and package not in _OURS and not is_installed(str(file)):
                        return self.named_in_file(file, {"__package__": parent})
        return []

    def named_in_file(self, file: Path, namespace: Mapping[str, Any]) -> list[Any]:
        if file not in self._files:
            self._files.add(file)
            with suppress(OSError, SyntaxError):
                return self.named_by(compile(read_source(file), file, "exec"), namespace)
        return []


def _contents(container: Any, levels: int) -> Iterator[Any]:
    base = next(kind for kind in (dict, list, tuple) if isinstance(container, kind))
    items = dict.values(container) if base is dict else base.__iter__(container)
    for item in itertools.islice(items, _MOST_ITEMS if levels == _MOST_LEVELS else 30):
        if not issubclass(type(item), dict | list | tuple):
            yield item
        elif levels > 1:
            yield from _contents(item, levels - 1)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that it imports, and those that its `from ... import` may."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * steps[at - 2].argval + step.argval, package)
                yield from (module, *(f"{module}.{name}" for name in steps[at - 1].argval or ()))
