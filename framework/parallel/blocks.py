"""Choosing the modules to shard or to checkpoint: by pattern, or else the model's repeated blocks."""

from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from framework.errors import UsageError, suggest
from framework.nested import plain_name
from framework.torch_compat import class_name, unwrapped

Blocks = dict[nn.Module, str]  # with their paths, in the model's order
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def choose_blocks(model: nn.Module, patterns: Sequence[str], where: str, must_match: bool = True) -> Blocks:
    """A pattern matches a module's path or its class's name. `*` also matches dots, so it takes the outermost match.

    The patterns are written for the model that trains. An auxiliary model that none matches has its repeated blocks.
    """
    model = unwrapped(model)
    if not patterns:
        return _repeated_blocks(model)
    paths, chosen = {module: plain_name(path) for path, module in model.named_modules()}, Blocks()
    for pattern in patterns:
        matches = _outermost(model, _matcher(pattern, paths))
        if must_match and not matches:
            names = {*filter(None, paths.values()), *map(class_name, paths)}
            raise UsageError(f"{where}: no module inside the model matches {pattern!r}. {suggest(pattern, names)}")
        chosen |= matches
    return {module: path for module, path in paths.items() if module in chosen} or _repeated_blocks(model)


def _matcher(pattern: str, paths: Blocks) -> Callable[[nn.Module], bool]:
    """A list is never called, so a pattern that names one stands for its members."""
    named = [m for m, path in paths.items() if fnmatchcase(path, pattern) or fnmatchcase(class_name(m), pattern)]
    found = set(named)
    for module in named:  # which grows
        if not _has_forward(module):
            named += module.children()
            found.update(module.children())
    return found.__contains__


def _repeated_blocks(model: nn.Module) -> Blocks:
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    if blocks := _outermost(model, lambda module: class_name(module) in named):  # Hugging Face models name theirs
        return blocks
    members = {
        member
        for container in model.modules()
        if isinstance(container, _CONTAINERS)
        for member in container.children()
        if any(parameter.ndim > 1 for parameter in member.parameters())  # a normalisation layer is not worth it
    }
    counts = Counter(class_name(unwrapped(member)) for member in members)
    return _outermost(model, lambda module: module in members and counts[class_name(unwrapped(module))] > 1)


def _outermost(parent: nn.Module, is_wanted: Callable[[nn.Module], bool], prefix: str = "") -> Blocks:
    found = Blocks()
    for name, child in parent.named_children():
        if is_wanted(child) and _has_forward(child):
            found[child] = plain_name(prefix + name)
        else:
            found |= _outermost(child, is_wanted, f"{prefix}{name}.")
    return found


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
