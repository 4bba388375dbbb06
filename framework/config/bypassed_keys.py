"""Keys that have no effect if a subclass replaces the method that reads them."""

import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from framework.config.plain import MISSING, value_at
from framework.source.bytecode import with_inner

_MIXING = (("classification", "mixup"), ("classification", "cutmix"))


def bypassed_keys(trainer_class: type, configs: Mapping[str, Any]) -> dict[tuple[str, ...], str]:
    """Those that the config turns on, each with the fix."""
    found: dict[tuple[str, ...], str] = {}
    if _replaces(trainer_class, "build_optimizer"):
        parts = value_at(("optim", "parts"), configs)
        sections = [("optim",), *(("optim", "parts", name) for name in (parts if isinstance(parts, Mapping) else ()))]
        advice = "Your build_optimizer replaces the one that reads it. Return super().build_optimizer() from it."
        found |= {(*section, "layer_decay"): advice for section in sections}
    if not any(kind.__module__ == "framework.tasks.classification" for kind in trainer_class.__mro__):
        found |= dict.fromkeys(_MIXING, "Only the task classification reads it. Mix the samples in your compute_loss.")
    elif _replaces(trainer_class, "compute_loss"):
        advice = (
            "Your compute_loss replaces the one that mixes. Call super().compute_loss, or make your loss the criterion."
        )
        found |= dict.fromkeys(_MIXING, advice)
    elif _steps_with_own_loss(trainer_class):
        found |= dict.fromkeys(_MIXING, "Your take_step has a loss of its own. Let that call self.compute_loss.")
    return {
        path: advice for path, advice in found.items() if (value := value_at(path, configs)) is not MISSING and value
    }


def _replaces(trainer_class: type, method: str) -> bool:
    """Whether an override never calls the method that it overrides, by itself or through another of its class."""
    for kind in _users_classes(trainer_class):
        if method in vars(kind):
            helpers = [_names(member) for member in vars(kind).values() if "super" in _names(member)]
            if not any(method in names for names in (_names(vars(kind)[method]), *helpers)):
                return True
    return False


def _steps_with_own_loss(trainer_class: type) -> bool:
    """As in `step.update(loss=...)`. The names of a call's keywords are a tuple among the constants."""
    members = [(name, member) for kind in _users_classes(trainer_class) for name, member in vars(kind).items()]
    constants = [c for name, member in members if name == "take_step" for code in _code(member) for c in code.co_consts]
    passes_loss = any(isinstance(constant, tuple) and "loss" in constant for constant in constants)
    return passes_loss and not any("compute_loss" in _names(member) for _, member in members)


def _users_classes(trainer_class: type) -> Iterator[type]:
    """Those whose methods come before ours."""
    for kind in trainer_class.__mro__:
        if kind.__module__.startswith("framework."):
            return
        yield kind


def _names(member: Any) -> set[str]:
    return {name for code in _code(member) for name in code.co_names}


def _code(member: Any) -> Iterator[CodeType]:
    if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
        yield from with_inner(function.__code__)
