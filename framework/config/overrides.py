"""`--set key.path=value`."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

from framework.config.plain import MOST_LEVELS, value_at
from framework.config.secrets import MASK, masked
from framework.errors import UsageError

_WORDS = {"true": True, "false": False, "null": None}
_SWITCHES = ("distributed.shard.", "checkpoint.")  # true or false, or a dict
_IN_STAGE = re.compile(r"train\.stages\.(\d{1,9})(?:\.(.+))?")
# A run has one length, and sizes or budgets. So setting one of these keys of `train` drops its rivals.
RIVALS = {
    "iters": ("epochs", "tokens"),
    "epochs": ("iters", "tokens"),
    "tokens": ("iters", "epochs"),
    "stages": ("iters", "epochs", "tokens"),
    "batch_size": ("batch_tokens", "micro_batch_tokens"),
    "batch_tokens": ("batch_size", "micro_batch_size"),
}


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")):
        raise UsageError(f"--set {text!r} is not of the form key.path=value. For example: --set optim.lr=3e-4")
    _check_depth(key)
    if value in _WORDS:
        return key, _WORDS[value]
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two are the parser's limits
        return key, value


def _check_depth(key: str) -> None:
    if key.count(".") >= MOST_LEVELS:
        raise UsageError(f"The key {key[:40]}... is nested more than {MOST_LEVELS} deep. Give a shorter one.")


def show_override(text: str) -> str:
    """Fit for a log."""
    key, value = parse_override(text)
    shown = masked(value, key)
    return text if shown == value or MASK not in str(shown) else f"{key}={shown}"


def merge_overrides(earlier: Iterable[str], later: Iterable[str]) -> list[str]:
    """Both lists in order, less the entries that a later one for the same key replaces."""
    by_key: dict[str, str] = {}
    for text in (*earlier, *later):
        key, _ = parse_override(text)
        by_key.pop(key, None)
        by_key[key] = text
    return list(by_key.values())


def apply_overrides(configs: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    return with_values(configs, map(parse_override, overrides))


def added_keys(configs: Mapping[str, Any], overrides: Iterable[str]) -> list[tuple[str, ...]]:
    """The paths of the keys that these bring into the config: `a.b=1` brings both `a` and `a.b`, if it has no `a`."""
    added = []
    for key, _ in map(parse_override, overrides):
        node: Any = configs
        steps = key.split(".")
        for depth, step in enumerate(steps, start=1):
            if isinstance(node, list | tuple):
                break
            if not (isinstance(node, Mapping) and step in node):
                added.append(tuple(steps[:depth]))
            node = node.get(step) if isinstance(node, Mapping) else None
    return added


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in values.items()]


def with_values(configs: Mapping[str, Any], values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A config with these values at dotted keys. What they touch is copied: one dict may be used in two places."""
    result = dict(configs)
    for key, value in values:
        _check_depth(key)
        if place := stage_in_key(key):
            result = _with_stage_ready(result, place[0], None if value is None and place[1] in RIVALS else place[1])
        result = _with_value(result, key.split("."), value, key)
        for rival in (
            RIVALS.get(key.removeprefix("train."), ()) if key.startswith("train.") and value is not None else ()
        ):
            result["train"].pop(rival, None)
    return result


def stage_in_key(key: str) -> tuple[int, str | None] | None:
    """Of "train.stages.1.optim.lr", 1 and "optim.lr"."""
    match = _IN_STAGE.fullmatch(key)
    return (int(match[1]), match[2]) if match else None


def _with_stage_ready(configs: dict[str, Any], number: int, key: str | None) -> dict[str, Any]:
    """For a value at this key of a stage: one more stage may be added, and no other spelling of the key stays."""
    stages = value_at(("train", "stages"), configs)
    if not isinstance(stages, list | tuple):
        return configs
    stages = [*stages, {}] if number == len(stages) else list(stages)
    if key is not None and number < len(stages) and isinstance(stage := stages[number], Mapping):
        replaced = [
            name
            for name in stage
            if name in RIVALS.get(key, ()) or ("." in str(name) and f"{name}.".startswith(f"{key}."))
        ]
        stages[number] = {name: value for name, value in stage.items() if name not in replaced}
    return {**configs, "train": {**configs["train"], "stages": stages}}


def _with_value(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    step, *rest = path
    is_switch = isinstance(node, bool) and _IN_STAGE.sub(r"\2", key).startswith(_SWITCHES)
    if node is None or isinstance(node, Mapping) or is_switch:
        node = node if isinstance(node, Mapping) else {}
        return {**node, step: _with_value(node.get(step), rest, value, key)}
    if isinstance(node, list | tuple) and step.isdecimal() and int(step) < len(node):
        items = list(node)
        items[int(step)] = _with_value(items[int(step)], rest, value, key)
        return tuple(items) if isinstance(node, tuple) else items
    parent = ".".join(key.split(".")[: -len(path)])
    raise UsageError(f"--set {key}: {parent} is {node!r}, which has no {step!r}. Set {parent} as a whole.")
