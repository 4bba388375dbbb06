"""Choosing parameters by name pattern: groups with options of their own, and frozen parts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from framework.config.settings import GroupSettings
from framework.errors import UsageError, suggest
from framework.nested import plain_name
from framework.torch_compat import class_name


def select(model: nn.Module, patterns: Sequence[str], where: str) -> set[nn.Parameter]:
    """The parameters that any pattern matches: by their path, that of a module above them, or "Class.name"."""
    by_name = defaultdict(set)
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, parameter in module.named_parameters(recurse=False):
            parts = [*path.split("."), leaf] if path else [leaf]
            paths = [".".join(parts[: n + 1]) for n in range(len(parts))]
            for name in (*paths, *filter(None, map(plain_name, paths)), f"{class_name(module)}.{leaf}"):
                by_name[name].add(parameter)
    chosen: set[nn.Parameter] = set()
    for pattern in patterns:
        matches = [parameters for name, parameters in by_name.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise UsageError(f"{where}: no parameter matches {pattern!r}. {suggest(pattern, by_name)}")
        chosen.update(*matches)
    return chosen


def frozen_by(model: nn.Module, patterns: Sequence[str], where: str = "optim.freeze") -> set[nn.Parameter | nn.Module]:
    """The parameters that the patterns name, and the layers whose running statistics then stand still too."""
    if not patterns:
        return set()
    frozen = select(model, patterns, where)
    tracking = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return {*frozen, *(module for module in tracking if set() < set(module.parameters(recurse=False)) <= frozen)}


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for part in frozen_by(model, patterns):
        if isinstance(part, nn.Module):
            part.eval()
        else:
            part.requires_grad_(False)


def parameter_groups(
    model: nn.Module, part: nn.Module, rules: Sequence[GroupSettings], defaults: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The parameters of `part`, grouped by which rules match them. Of several rules that set one option, the last wins.

    Frozen parameters are included, so that they can thaw without changing the optimizer's shape.
    """
    matched = [select(model, rule.match, f"optim.groups.{number}") for number, rule in enumerate(rules)]
    by_rules = defaultdict(list)
    for parameter in part.parameters():
        by_rules[tuple(number for number, chosen in enumerate(matched) if parameter in chosen)].append(parameter)
    groups = []
    for numbers, parameters in sorted(
        by_rules.items(), key=lambda group: bool(group[0])
    ):  # otherwise in the model's order
        options, scale = dict[str, Any](), 1.0
        for number in numbers:
            for option in rules[number].model_extra or {}:
                if option not in defaults:
                    raise UsageError(f"Unknown option optim.groups.{number}.{option}. {suggest(option, defaults)}")
            options |= rules[number].model_extra or {}
            scale *= rules[number].lr_scale
        if scale != 1:
            options["lr"] = scale * options.get("lr", defaults["lr"])
        groups.append({"params": parameters, **options})
    return groups
