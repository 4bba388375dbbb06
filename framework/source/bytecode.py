"""What one function does to attributes, read from its bytecode, which is there even where the source is not."""

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal, NamedTuple

_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "__setitem__"),
    *("pop", "popleft", "popitem", "remove", "discard", "sort", "reverse", "fill"),
}
_INDEXERS = ("loc", "iloc", "at", "iat")  # of pandas
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_INDEX_DEPTHS = {"STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "DUP_TOP_TWO": 1, "STORE_SLICE": 2}
_ENDS = ("RETURN_VALUE", "RETURN_CONST")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}  # of Python 3.10
_CLOCK_MODULES = ("time", "datetime", "timeit")
_CLOCK_FUNCTIONS = ("perf_counter", "monotonic", "process_time", "default_timer")


class Access(NamedTuple):
    """One use of an attribute. "assign_item" is `x.name[key] = value`, and "mutate" is like `x.name.append(value)`."""

    name: str
    action: Literal["read", "assign", "assign_item", "mutate"]
    through: tuple[str, ...] | None  # the attributes that lead from `self` to its owner. None if it is not from self.


class Operation(NamedTuple):
    """One instruction, as far as attributes and the flow of control go."""

    access: Access | None
    successors: tuple[int, ...]  # by their places in the function
    returns: bool


def accesses(code: CodeType) -> Iterator[Access]:
    """Those of its inner functions and comprehensions too."""
    for part in with_inner(code):
        yield from (operation.access for operation in operations(part) if operation.access)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


@functools.cache
def operations(code: CodeType) -> list[Operation]:
    instructions = list(dis.get_instructions(code))
    places = {instruction.offset: place for place, instruction in enumerate(instructions)}
    found = []
    for place, (instruction, access) in enumerate(zip(instructions, _accesses_in_order(instructions), strict=True)):
        name = instruction.opname
        goes_on = name not in (*_ENDS, "RAISE_VARARGS", "RERAISE") and (not name.startswith("JUMP") or "IF" in name)
        successors = [place + 1] if goes_on and place + 1 < len(instructions) else []
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            successors.append(places[instruction.argval])
        found.append(Operation(access, tuple(successors), name in _ENDS))
    return found


def _accesses_in_order(instructions: Sequence[dis.Instruction]) -> Iterator[Access | None]:
    chain: tuple[str, ...] | None = None  # what is on top of the stack, as a path from self
    latest: dict[str, tuple[str, ...] | None] = {}  # for `self.count += 1`, which loads its owner only once
    for place, instruction in enumerate(instructions):
        operation, argument = instruction.opname, instruction.argval
        if operation in _ATTRIBUTE_LOADS:
            yield Access(argument, _use_of_loaded(instructions[place + 1 : place + 40]), chain)
            latest[argument], chain = chain, None if chain is None else (*chain, argument)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            is_augmented = instructions[place - 1].opname in ("SWAP", "ROT_TWO")
            yield Access(argument, "assign", latest.get(argument) if is_augmented else chain)
            chain = None
        else:
            yield None
            if "LOAD_FAST" in operation or operation == "LOAD_DEREF":  # newer Pythons load two variables at once
                chain = () if (argument[-1] if isinstance(argument, tuple) else argument) == "self" else None
            elif operation not in ("COPY", "DUP_TOP", "EXTENDED_ARG"):
                chain = None


def _use_of_loaded(following: Sequence[dis.Instruction]) -> Literal["read", "assign", "assign_item", "mutate"]:
    """Follows the stack until the value that has just been loaded is used up."""
    depth = 0  # values on top of it
    for instruction in following:
        operation, argument = instruction.opname, instruction.argval
        if depth == 0 and operation in _ATTRIBUTE_LOADS and argument in _INDEXERS:
            continue
        if depth == 0 and operation in _ATTRIBUTE_LOADS:
            if argument == "clear":
                return "assign"
            is_in_place = argument.endswith("_") and not argument.endswith("__")  # as torch names them
            return "mutate" if argument in _MUTATORS or is_in_place else "read"
        if depth == _INDEX_DEPTHS.get(operation):
            return "mutate" if operation == "DUP_TOP_TWO" else "assign_item"
        if depth == 1 and operation == "COPY" and argument == 2:  # x.name[key] += value
            return "mutate"
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        takes_item = operation == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if depth < 0 or (depth == 0 and not takes_item and operation != "EXTENDED_ARG"):
            break
    return "read"


@functools.cache
def returns_a_value(code: CodeType) -> bool:
    """Whether any way through it could end with something other than None."""
    if code.co_name == "<lambda>" and not _MUTATORS.isdisjoint(code.co_names):  # like `lambda x: kept.append(x)`
        return False
    for before, last in itertools.pairwise(dis.get_instructions(code)):
        constant = last if last.opname == "RETURN_CONST" else before
        if last.opname in _ENDS and not (constant.opname.endswith("_CONST") and constant.argval is None):
            return True
    return False


@functools.cache
def assigned_from_clock(code: CodeType) -> frozenset[str]:
    """The attributes that get a time or a duration, as in `self.start = time.time()`, also by way of variables."""
    attributes, variables, stack = set[str](), set[str](), [False] * code.co_stacksize  # whether each is from a clock
    after_jumps: dict[int, list[bool]] = {}  # by the target's offset
    for instruction in dis.get_instructions(code):
        operation, argument, stack = instruction.opname, instruction.argval, after_jumps.get(instruction.offset, stack)
        names = argument if isinstance(argument, tuple) and "FAST" in operation else [argument]
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        stack[:0] = [False] * max(0, 4 - effect - len(stack))  # the depth is not exact after a loop or an exception
        if operation == "STORE_ATTR" and stack[-2]:
            attributes.add(argument)
        elif operation.startswith("STORE_FAST") and stack[-1]:
            variables.add(names[0])
        if operation == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif depth := _ROTATIONS.get(operation):
            stack[-depth:] = [stack[-1], *stack[-depth:-1]]
        elif effect < 0:
            gives_result = not operation.startswith(("STORE", "POP", "RETURN"))
            is_imported = operation == "IMPORT_NAME" and argument in _CLOCK_MODULES
            stack[effect - 1 :] = [is_imported or any(stack[effect - 1 :]) if gives_result else stack[effect - 1]]
        elif operation == "LOAD_GLOBAL":
            stack += [argument in _CLOCK_MODULES or argument.startswith(_CLOCK_FUNCTIONS)] * effect
        else:
            stack += [operation.startswith("LOAD_FAST") and not variables.isdisjoint(names)] * effect
        if "JUMP" in operation:
            after_jumps[argument] = list(stack)
    return frozenset(attributes)
