"""A config as plain data, to write down, compare and identify."""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import yaml

from framework.config.secrets import MASK, could_have_been, masked, note_secrets
from framework.errors import UsageError

LAUNCH_KEYS = ("out_dir", "trainer_mode", "eval_ckpts", "pause_at", "accept_deviation")
MOST_LEVELS = 100
MISSING = object()


def check_depth(configs: Mapping[str, Any]) -> None:
    level: list[tuple[str, Any]] = [(str(key), value) for key, value in configs.items()]
    for _ in range(MOST_LEVELS):
        branches = {id(value): (key, value) for key, value in level if isinstance(value, Mapping | list | tuple)}
        level = [(key, item) for key, branch in branches.values() for item in _items(branch)]
    if level:
        raise UsageError(
            f"The config's {level[0][0]} is nested more than {MOST_LEVELS} deep, or holds itself. Flatten it."
        )


def _items(branch: Any) -> Any:
    return branch.values() if isinstance(branch, Mapping) else branch


def to_plain(value: Any) -> Any:
    """Dicts, lists, strings and numbers only. Code and other objects become text that is the same in every process."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key if type(key) in (str, int) else str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_plain, value), key=repr)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, functools.partial):
        return to_plain({"name": value.func, **({"args": value.args} if value.args else {}), **value.keywords})
    if isinstance(value, type) or inspect.isroutine(value):
        name = _lambda_source(value) or f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        return name + _particulars(_closure(value))
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    text = repr(value)
    attributes = getattr(value, "__dict__", {}) if text == object.__repr__(value) else {}
    return re.sub(r" at 0x[0-9a-f]+", "", text) + _particulars(attributes)


def _closure(function: Any) -> dict[str, Any]:
    variables = {}
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                variables[name] = cell.cell_contents
    return variables


def _particulars(variables: Mapping[str, Any]) -> str:
    """What tells it from another of its name. Only numbers: the rest may be a secret, or a whole data set."""
    numbers = {name: value for name, value in variables.items() if type(value) in (bool, int, float)}
    shown = [f"{name}={numbers[name]}" for name in sorted(numbers) if not name.startswith("_")]
    return f" with {', '.join(shown)}" if shown else ""


def for_the_record(configs: Mapping[str, Any]) -> dict[str, Any]:
    """The config as logs, checkpoints and trackers get it."""
    plain = to_plain(configs)
    unmask = value_at(("params_hash", "unmask"), plain)
    paths = [str(key).split(".") for key in (unmask if isinstance(unmask, list) else [unmask]) if key is not MISSING]
    shown = [(path, value) for path in paths if (value := value_at(path, plain)) is not MISSING]
    for path, _ in shown:  # or its value would be taken for a secret elsewhere too
        _put(plain, path, None)
    note_secrets(plain)
    record: dict[str, Any] = masked(plain)
    for path, value in shown:
        _put(record, path, value)
    return record


def _put(plain: dict[str, Any], path: list[str], value: Any) -> None:
    if isinstance(parent := value_at(path[:-1], plain), dict):
        parent[path[-1]] = value


def masked_alike(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, fit to compare with the record `now`, although another release or machine masked other values.

    What was stored as a mask cannot be known, so it is taken to have been as it is now.
    """
    return _filled_in(for_the_record(stored), now)  # type: ignore[no-any-return]


def _filled_in(stored: Any, now: Any) -> Any:
    if isinstance(stored, Mapping) and isinstance(now, Mapping):
        return {key: _filled_in(item, now[key]) if key in now else item for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return list(map(_filled_in, stored, now))
    is_masked_text = isinstance(stored, str) and MASK in stored and isinstance(now, str)
    if (stored == MASK and now is not None) or (is_masked_text and could_have_been(stored, now)):
        return now
    return stored


def _lambda_source(function: Callable[..., Any]) -> str | None:
    """A lambda has no name, so it is known by its text: that of every lambda that starts on its line."""
    if function.__name__ != "<lambda>":
        return None
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:  # a notebook cell with magics, or a file that is being edited
        return None
    return "; ".join(ast.unparse(n) for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno)


def to_yaml(plain: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(plain), sort_keys=False, allow_unicode=True, width=120)


def value_at(path: Iterable[str], configs: Mapping[str, Any]) -> Any:
    """`MISSING` if there is none."""
    value: Any = configs
    for step in path:
        value = value.get(step, MISSING) if isinstance(value, Mapping) else MISSING
    return value


def flatten(plain: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The values by their dotted keys. An empty dict is one: "ema": {} turns the average on."""
    flat: dict[str, Any] = {}
    for key, value in plain.items():
        if f"{prefix}{key}" == "train.stages" and isinstance(value, list):  # each key is one that --set can give
            value = dict(enumerate(value))
        is_branch = isinstance(value, Mapping) and len(value) > 0
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def without_stage(key: str) -> str:
    """What a dotted key sets. For train.stages.1.optim.lr, that is optim.lr."""
    return re.sub(r"^train\.stages\.\d+\.", "", key)


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A line such as "optim.lr: 0.1 -> 0.01" for each key that differs."""
    old, new = ({key: repr(value) for key, value in flatten(plain).items()} for plain in (before, after))
    return [
        f"{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in old | new
        if key not in LAUNCH_KEYS and old.get(key) != new.get(key)
    ]
