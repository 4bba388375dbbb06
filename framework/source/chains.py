"""All that one function can get hold of, other than through its arguments, read from its bytecode."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

from framework.source.bytecode import with_inner

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Chain(NamedTuple):
    """Like `np.random.rand` or `self.transform`."""

    root: str
    is_global: bool  # or else the method's `self`, or a variable of an enclosing function
    attributes: tuple[str, ...]


class Chains(NamedTuple):
    rooted: tuple[Chain, ...]
    loose: frozenset[str]  # the attributes that it takes of anything else: of arguments, items and results


@functools.cache
def chains_of(code: CodeType, is_method: bool) -> Chains | None:
    """With those of its inner functions. None if it imports, or assigns to an attribute or to the root of a chain."""
    roots = {*code.co_freevars, *code.co_varnames[: min(is_method, code.co_argcount)]}
    rooted, loose = list[Chain](), set[str]()
    for part in with_inner(code):
        if part is not code and not roots.isdisjoint((*part.co_varnames, *part.co_cellvars)):
            return None
        is_open = False  # whether the latest chain is on top of the stack, however this place was reached
        for instruction in dis.get_instructions(part):
            operation, argument = instruction.opname, instruction.argval
            was_open, is_open = is_open and not instruction.is_jump_target, False
            if operation in _ATTRIBUTE_LOADS and was_open and operation != "LOAD_SUPER_ATTR":
                rooted[-1], is_open = rooted[-1]._replace(attributes=(*rooted[-1].attributes, argument)), True
            elif operation in _ATTRIBUTE_LOADS:
                loose.add(argument)
            elif operation == "LOAD_GLOBAL":
                rooted.append(Chain(argument, True, ()))
                is_open = True
            elif instruction.opcode in dis.hasname:
                return None
            elif "_FAST" in operation or "DEREF" in operation:
                names = argument if isinstance(argument, tuple) else (argument,)  # newer Pythons take two at once
                if not operation.startswith("LOAD") and names[0] in roots:
                    return None
                if operation == "STORE_FAST_STORE_FAST" and names[1] in roots:
                    return None
                rooted += [Chain(name, False, ()) for name in names if name in roots]
                is_open = names[-1] in roots
    return Chains(tuple(dict.fromkeys(rooted)), frozenset(loose))
