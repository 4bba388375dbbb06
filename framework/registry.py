"""Names for tasks and components, and building an object from `{"name": ..., other keys}`."""

import functools
import importlib
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

from framework.errors import UsageError, suggest
from framework.source.registration import Registration

logger = logging.getLogger(__name__)

Named = TypeVar("Named", bound=Callable[..., Any])
Factories = Mapping[str, Callable[..., Any]]

task_to_trainer: dict[str, type] = {}
_components: dict[str, Callable[..., Any]] = {}
_registrations: dict[tuple[str, str], Registration] = {}  # by decorator and name
_config_depth = ContextVar[int | None]("config_depth", default=None)


def register_task(name: str, *, replace: bool = False) -> Callable[[Named], Named]:
    """Class decorator: run the configs under `output/<name>/` with this trainer.

    Giving one name to two of your trainers is an error, unless a config does so or you pass `replace=True`.
    """
    return _registrar(task_to_trainer, name, "register_task", replace)


def register(name: str, *, replace: bool = False) -> Callable[[Named], Named]:
    """Decorator: let configs refer to this class or function as `{"name": name}`.

    Giving one name to two of your classes or functions is an error, unless a config does so or you pass `replace=True`.
    """
    return _registrar(_components, name, "register", replace)


def registered() -> dict[str, Callable[..., Any]]:
    return dict(_components)


@contextmanager
def running_config(depth: int) -> Iterator[None]:
    """`depth` is 0 for the config that was asked for, 1 for the one that it extends, and so on."""
    if depth == 0:  # what an earlier config registered has no claim against this one
        for key in [key for key, earlier in _registrations.items() if earlier.is_by_config]:
            del _registrations[key]
    token = _config_depth.set(depth)
    try:
        yield
    finally:
        _config_depth.reset(token)


def _registrar(table: dict[str, Any], name: str, decorator: str, replace: bool) -> Callable[[Named], Named]:
    if not isinstance(name, str):
        raise UsageError(f'@{decorator} needs a name. Write @{decorator}("my_name").')

    def add(target: Named) -> Named:
        new, old = Registration.of(target, sys._getframe(1), _config_depth.get()), _registrations.get((decorator, name))
        is_taken = old is not None and table.get(name) is old.target  # `task_to_trainer` may have been edited by hand
        if replace or old is None or not is_taken or new.takes_name_from(old, name, decorator):
            table[name], _registrations[decorator, name] = target, new
        return target

    return add


def subclasses_in(module: ModuleType, *bases: type) -> dict[str, type]:
    """A module's public classes of some kind, by name."""
    return {
        name: member
        for name, member in vars(module).items()
        if isinstance(member, type) and issubclass(member, bases) and not name.startswith("_")
    }


def build_entry(spec: Any, where: str, *args: Any, known: Factories, offered: Mapping[str, Any] | None = None) -> Any:
    """Build the config entry at the key path `where`.

    `known` holds the built-in names for this kind of entry. Of `offered`, the factory gets the arguments that its
    signature names and the entry leaves out.
    """
    factory, options = parse_entry(spec, where, known)
    name = spec["name"] if isinstance(spec, Mapping) else spec
    if isinstance(name, str) and name in known and name in _components:
        factory = _registered_or_built_in(name, where, known, len(args), {*options, *(offered or ())})
    parameters = _parameters(factory)
    options = {name: value for name, value in (offered or {}).items() if name in parameters} | options
    _check_arguments(factory, where, len(args), options)
    with blamed_on(where):
        return factory(*args, **options)


def build_function(spec: Any, where: str, arity: int, known: Factories) -> Callable[..., Any]:
    """Build something to call with `arity` arguments: an instance of a class, or a function with its options bound."""
    if callable(spec) and not isinstance(spec, type):
        return spec  # type: ignore[no-any-return]
    factory, options = parse_entry(spec, where, known)
    if isinstance(factory, type):
        return build_entry({"name": factory, **options}, where, known={})  # type: ignore[no-any-return]
    _check_arguments(factory, where, arity, options)
    return functools.partial(factory, **options)


def parse_entry(spec: Any, where: str, known: Factories) -> tuple[Callable[..., Any], dict[str, Any]]:
    """An entry's factory and its options. A bare name or class stands for `{"name": it}`."""
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    if "name" not in options:
        raise UsageError(f'{where} has no "name". Give it a registered name, a dotted path or a class.')
    name = options.pop("name")
    factory = _look_up(name, where, {**known, **_components}) if isinstance(name, str) else name
    if not callable(factory):
        raise UsageError(f"{where}.name is {name!r}. Make it a registered name, or a class or function or its path.")
    return factory, options


def _registered_or_built_in(
    name: str, where: str, known: Factories, positional: int, given: set[str]
) -> Callable[..., Any]:
    """The registered one, unless it is plainly of another kind: all kinds share one table of names."""
    registered, built_in = _components[name], known[name]
    is_misplaced_module = _is_module(registered) and not any(map(_is_module, known.values()))
    begins_alike = list(_parameters(registered))[:1] == list(_parameters(built_in))[:1]
    lacks_arguments = any(p.default is p.empty and p.name not in given for p in _named(registered, positional))
    if is_misplaced_module or (lacks_arguments and not begins_alike):
        _say_built_in_is_used(name, where)
        return built_in
    return registered


@functools.cache
def _say_built_in_is_used(name: str, where: str) -> None:
    logger.info("%s uses the built-in %r, because what you registered under that name does not fit there.", where, name)


def _is_module(factory: Callable[..., Any]) -> bool:
    from torch import nn

    return isinstance(factory, type) and issubclass(factory, nn.Module)


def _look_up(name: str, where: str, factories: Factories) -> Any:
    if name in factories:
        return factories[name]
    first, *rest = parts = name.split(".")
    if not rest or not all(parts):
        raise UsageError(f"{where}: unknown name {name!r}. {suggest(name, factories)}")
    found: Any = _import_if_present(first)
    if found is None:
        raise UsageError(f"{where}: there is no module {first!r} for {name!r}. Install it, or put it beside output/.")
    for depth, part in enumerate(rest, start=1):
        parent, path = found, ".".join(parts[:depth])
        found = getattr(parent, part, None) or _import_if_present(f"{path}.{part}")
        if found is None:
            public = [member for member in dir(parent) if not member.startswith("_")]
            raise UsageError(f"{where}: {path} has no {part!r}. {suggest(part, public)}")
    return found


def _import_if_present(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise  # the module exists, and an import of its own failed: that traceback is the user's


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # written in C, so it may take anything
        return inspect.signature(lambda *args, **kwargs: None).parameters


def argument_names(factory: Callable[..., Any]) -> list[str] | None:
    """None if it takes any."""
    parameters = _parameters(factory).values()
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]


def _named(factory: Callable[..., Any], positional: int) -> list[inspect.Parameter]:
    """The parameters that an entry's keys can give."""
    parameters = list(_parameters(factory).values())[positional:]
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _check_arguments(factory: Callable[..., Any], where: str, positional: int, options: Mapping[str, Any]) -> None:
    named = _named(factory, positional)
    names, label = [p.name for p in named], getattr(factory, "__name__", repr(factory))
    if argument_names(factory) is not None:
        for option in options:
            if option not in names:
                raise UsageError(f"{where}.{option}: {label} takes no such argument. {suggest(option, names)}")
    for parameter in named:
        value = options.get(parameter.name)
        if type(parameter.default) is float and type(value) is tuple and len(value) == 1:
            raise UsageError(
                f"{where}.{parameter.name} should be a number, not the tuple {value}. Take away the comma after it."
            )
        if parameter.default is parameter.empty and parameter.name not in options:
            raise UsageError(f"{where}.{parameter.name} is missing, and {label} needs it. Add it to the config.")


@contextmanager
def blamed_on(where: str) -> Iterator[None]:
    """Report torch's complaints as a mistake in the config. Whatever passed through other code keeps its traceback."""
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, AssertionError) as error:
        packages = {
            frame.f_globals["__name__"].partition(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)
        }
        if "torch" in packages and packages <= {"torch", "framework", "contextlib"}:
            raise UsageError(f"{where}: torch refuses these values: {error}. Correct them in the config.") from error
        raise
