"""Choosing parameters by name pattern: groups with options of their own, and frozen parts."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.config.settings import GroupSettings
from framework.errors import UsageError, nearest, suggest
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


@dataclass
class Group:
    """Parameters that the same rules of `optim.groups` match."""

    parameters: list[nn.Parameter]
    rules: tuple[int, ...]  # their numbers
    options: dict[str, Any] = field(default_factory=dict)
    lr_scale: float = 1.0

    def unscaled(self) -> dict[str, Any]:
        return self.options | {"params": list(self.parameters)}

    def scaled(self, optimizer: Optimizer) -> dict[str, Any]:
        """`optimizer` was built from the unscaled groups. If it has no default rate, it has given each group one."""
        if self.lr_scale == 1:
            return self.unscaled()
        rate = (optimizer.defaults | self.options).get("lr")
        return self.unscaled() | {
            "lr": self.lr_scale * (rate_in(optimizer, self.parameters[0]) if rate is None else rate)
        }


def rate_in(optimizer: Optimizer, parameter: nn.Parameter) -> Any:
    return next(group["lr"] for group in optimizer.param_groups if parameter in set(group["params"]))


def parameter_groups(model: nn.Module, part: nn.Module, rules: Sequence[GroupSettings]) -> list[Group]:
    """The parameters of `part`, grouped by which rules match them. Of several rules that set one option, the last wins.

    Frozen parameters are included, so that they can thaw without changing the optimizer's shape.
    """
    matched = [select(model, rule.match, f"optim.groups.{number}") for number, rule in enumerate(rules)]
    by_rules = defaultdict(list)
    for parameter in part.parameters():
        by_rules[tuple(number for number, chosen in enumerate(matched) if parameter in chosen)].append(parameter)
    groups = []
    for numbers in sorted(by_rules, key=bool):  # those that no rule matches come first, then the model's order
        group = Group(by_rules[numbers], numbers)
        for number in numbers:
            group.options |= rules[number].model_extra or {}
            group.lr_scale *= rules[number].lr_scale
        groups.append(group)
    return groups


def refuse_unknown_options(groups: Sequence[Group], rules: Sequence[GroupSettings], optimizer: Optimizer) -> None:
    """An optimizer keeps any key that a group has, so a misspelt option would have no effect and give no error."""
    for number in sorted({number for group in groups for number in group.rules}):
        refuse_options_of_rule(number, rules[number], [optimizer])


def refuse_options_of_rule(number: int, rule: GroupSettings, optimizers: Sequence[Optimizer]) -> None:
    """Those that none of the optimizers of its parameters knows."""
    defaults = {option for optimizer in optimizers for option in optimizer.defaults}
    known = defaults.union(*map(_words_in_code_of, optimizers)) - {"params"}
    for option in rule.model_extra or {}:
        if option not in known:
            choices = known if nearest(option, known) else sorted(defaults)
            raise UsageError(f"Unknown option optim.groups.{number}.{option}. {suggest(option, choices)}")


def _words_in_code_of(optimizer: Optimizer) -> set[str]:
    """An optimizer from outside torch may read keys that have no default, such as `group["use_muon"]`."""
    classes = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("torch.")]
    methods = [inspect.unwrap(member) for kind in classes for member in vars(kind).values()]
    return {word for method in methods if inspect.isfunction(method) for word in _words_in(method.__code__)}


def _words_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for inner in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _words_in(inner)
