"""Attributes that change and still are no state, told by what their class's code does with them."""

import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any, Literal

from torch import nn

from framework.source.bytecode import accesses, assigned_from_clock, operations, with_inner
from framework.source.usage import methods_of, own_methods, usage_of
from framework.state.objects.kinds import Kind, kind_of
from framework.state.objects.walker import attributes_of
from framework.torch_compat import FORWARD_HOOKS, own_parameters

FirstUse = Literal["read", "assign", "none"]

# The methods that run for each batch. What they assign before they read it carries nothing from one batch to the next.
_OF_EACH_BATCH = ("forward", "loss_count", "compute_loss", "eval_step", "predict_step")
_BEFORE_THE_BATCHES = ("phases", "collate")


def is_overwritten_by_each_batch(owner: Any, name: str) -> bool:
    """As a layer's copy of its last activations is. A running mean is not, because it is read first."""
    if isinstance(owner, nn.Module) and {f"{name}_orig", f"{name}_g"} & own_parameters(owner).keys():
        return True  # pruning and the older weight norms compute it in a hook
    return _is_overwritten(type(owner), name)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _is_overwritten(kind: type, name: str) -> bool:
    entries = list(methods_of(kind, _OF_EACH_BATCH))
    by_entry = [_first_uses(entry, kind, name, ()) for entry in (*entries, *methods_of(kind, _BEFORE_THE_BATCHES))]
    if any("read" in uses for uses in by_entry) or not any("assign" in uses for uses in by_entry):
        return False
    if not any(uses == {"assign", "none"} for uses in by_entry):
        return True
    # What only some batches assign, such as the first, may be kept for another method.
    called = usage_of(entries, [kind]).attributes | {*_OF_EACH_BATCH, "__init__"}
    others = (method for method in methods_of(kind) if method.__name__ not in called)
    return not any(use.name == name and use.action != "assign" for m in others for use in accesses(m.__code__))


def _first_uses(function: FunctionType, kind: type, name: str, callers: tuple[FunctionType, ...]) -> set[FirstUse]:
    """What can be the first thing that a call does with `self.<name>`, over all ways through it."""
    code, found = function.__code__, set[FirstUse]()
    _, *inner = with_inner(code)
    if name in code.co_consts or any(name in part.co_names for part in inner):  # by getattr, or at an unknown time
        return {"read"}
    steps, pending, seen = operations(code), [0], {0}
    while pending:
        access, successors, returns = steps[pending.pop()]
        uses: set[FirstUse] = {"none"}
        if access is not None and access.through == () and access.name == name:
            uses = {"assign" if access.action == "assign" else "read"}
        elif access is not None and access.through == ():
            called = [method for method in methods_of(kind, [access.name]) if method not in (*callers, function)]
            uses = {use for method in called for use in _first_uses(method, kind, name, (*callers, function))} or uses
        found |= uses if returns else uses - {"none"}
        if "none" in uses:
            pending += [place for place in successors if place not in seen]
            seen.update(successors)
    return found


def filled_by_hooks(modules: Iterable[nn.Module]) -> set[str]:
    """The attributes, of any object, that forward hooks only ever write to, as in `self.features[name] = output`."""
    hooks = [hook for module in modules for table in FORWARD_HOOKS for hook in vars(module)[table].values()]
    functions = {getattr(hook, "__func__", getattr(hook, "func", hook)) for hook in hooks if callable(hook)}
    found = [use for function in functions if hasattr(function, "__code__") for use in accesses(function.__code__)]
    return {use.name for use in found} - {use.name for use in found if use.action in ("read", "mutate")}


def is_a_time(owner: Any, name: str) -> bool:
    """Whether it comes from a clock, whose readings mean nothing to another launch."""
    return any(name in assigned_from_clock(method.__code__) for method in own_methods(type(owner)))


def says_a_tool_is_ready(owner: Any, name: str) -> bool:
    """For a flag like `self.is_open`. A new launch has neither the file nor the hook that was set up with it."""
    held = attributes_of(owner)
    for method in own_methods(type(owner)):
        uses = list(accesses(method.__code__))
        assigned = {use.name for use in uses if use.action == "assign" and use.through == ()}
        if name in assigned and method.__name__ != "__init__":
            registers = any(use.name.startswith("register_") and use.name.endswith("hook") for use in uses)
            if registers or any(kind_of(held.get(other)) is Kind.TOOL for other in assigned):
                return True
    return False
