"""The order in which a module's `forward` uses its parts, read from the bytecode.

The optimizer is built before there is a batch to run the model on, and `__init__` may create the parts in any order.
Unlike the source, the bytecode is also there for a class from a notebook.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_INHERITED = "super()"  # stands for a call of the method that this one overrides
# With these, the code only asks about a part.
_QUESTIONS = ("len", "isinstance", "hasattr")
_PROPERTIES = ("device", "dtype", "shape", "size", "config", "training", "requires_grad", "parameters")
_TESTS = ("POP_JUMP", "IS_OP", "TO_BOOL")


def in_forward_order(module: nn.Module) -> dict[str, nn.Module | nn.Parameter]:
    """Its own parameters and its children. Those that `forward` does not name keep their places."""
    parts: dict[str, nn.Module | nn.Parameter] = dict(module.named_parameters(recurse=False))
    parts |= module.named_children()
    used = [name for name in dict.fromkeys(_used_by(type(module), "forward", set())) if name in parts]
    in_turn = iter(used)
    names = [next(in_turn) if name in used else name for name in parts]
    return {name: parts[name] for name in names}


def _used_by(kind: type, method: str, seen: set[str], skipped: int = 0) -> Iterator[str]:
    """The attributes that a method uses, with those of the methods that it calls. `skipped` counts its overrides."""
    seen.add(method)
    versions = [vars(base)[method] for base in kind.__mro__ if method in vars(base)][skipped:]
    if not (versions and inspect.isfunction(versions[0]) and inspect.isfunction(inspect.unwrap(versions[0]))):
        return
    for name in _attributes_of_self(inspect.unwrap(versions[0]).__code__):
        if name == _INHERITED:
            yield from _used_by(kind, method, seen, skipped + 1)
        elif name not in seen:
            yield name
            yield from _used_by(kind, name, seen)


@functools.cache
def _attributes_of_self(code: CodeType) -> list[str]:
    """In the order in which they leave the stack: `self.head(self.body(x))` loads the head first, and calls it last."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    used: list[str] = []
    on_stack: list[tuple[str, int]] = []  # with the depth at which each lies
    depth, depth_after_jump = 0, dict[int, int]()
    for at, step in enumerate(steps):
        depth = depth_after_jump.get(step.offset, depth)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            depth_after_jump[step.argval] = depth + dis.stack_effect(step.opcode, step.arg, jump=True)
        before, depth = depth, depth + dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname == "LOAD_SUPER_ATTR":  # of Python 3.12, which takes three values
            on_stack.append((_INHERITED if step.argval == code.co_name else step.argval, before - 2))
        elif step.opname not in _LOADS_ATTRIBUTE:
            taken = [entry for entry in on_stack if entry[1] >= depth]
            on_stack = [entry for entry in on_stack if entry[1] < depth]
            if step.opname.startswith("CALL") and taken and taken[0][1] == depth:  # what is called, after its arguments
                taken.append(taken.pop(0))
            if not step.opname.startswith(_TESTS):
                used += [name for name, _ in taken]
        elif _loads(steps[at - 1], code.co_varnames[:1]):
            if steps[at - 2].argval not in _QUESTIONS:
                on_stack.append((step.argval, before))
        elif step.argval == code.co_name:
            on_stack.append((_INHERITED, before))
        elif step.argval in _PROPERTIES and on_stack and on_stack[-1][1] == before:
            on_stack.pop()
    return used


def _loads(step: dis.Instruction, names: tuple[str, ...]) -> bool:
    """Python 3.13 loads two variables in one instruction."""
    variable = step.argval[-1] if isinstance(step.argval, tuple) and "FAST" in step.opname else step.argval
    return "LOAD" in step.opname and variable in (*names, "self")
