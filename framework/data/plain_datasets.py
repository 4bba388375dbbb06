"""Datasets that only look their samples up in tensors or arrays, and so need no seed for each sample.

Seeding three generators takes several times as long as indexing a tensor. Watching for a draw and then fetching again
is not exact: a dataset may cache its first result, or put a generator back as it found it. So this reads the code of
`__getitem__`, and accepts it only if all that it can reach is known to be harmless. In doubt, the samples are seeded.
"""

import builtins
import dis
import functools
import re
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

_HARMLESS_GLOBALS = (torch, np, int, float, bool, len, min, max, divmod, tuple, dict)
_HARMLESS_ATTRIBUTES = {  # of those modules, of tensors and of arrays
    *("tensor", "as_tensor", "from_numpy", "array", "asarray", "Tensor", "FloatTensor", "LongTensor"),
    *("to", "astype", "float", "double", "long", "int", "bool", "float32", "float64", "int32", "int64", "uint8"),
    *("clone", "copy", "item", "shape", "size", "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "T"),
}
_INEXACT = re.compile(r"POWER|MATRIX_MULTIPLY|^BINARY_OP (\*\*|@)")  # as various Pythons spell ** and @
_INDEX_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)


class _Reach(NamedTuple):
    attributes: frozenset[str]  # of self
    globals: frozenset[str]


def only_looks_up(dataset: Any) -> bool:
    """Whether `dataset[index]`, as it stands now, draws nothing and gives the same bits on any number of threads."""
    kind: Any = type(dataset)
    if kind is Subset:
        return type(dataset.indices) in _INDEX_LISTS and only_looks_up(dataset.dataset)
    method = getattr(kind, "__getitem__", None)
    if type(method) is not FunctionType or kind.__getattribute__ is not object.__getattribute__:
        return False
    if (reach := _reach_of(method.__code__)) is None:
        return False
    own = getattr(dataset, "__dict__", {})
    if not all(name in own and not hasattr(kind, name) and _is_plain(own[name]) for name in reach.attributes):
        return False
    found = (method.__globals__.get(name, getattr(builtins, name, None)) for name in reach.globals)
    return all(_is_plain(value) or any(value is known for known in _HARMLESS_GLOBALS) for value in found)


def _is_plain(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return not value.is_complex()  # whose products round by how they are vectorised
    if type(value) in (np.ndarray, np.memmap):
        return bool(value.dtype.kind in "biufSU")
    return type(value) in (int, float, bool, str, type(None))  # no subclass and no container, which could do anything


@functools.cache
def _reach_of(code: CodeType) -> _Reach | None:
    """None if it does more than read: if it imports, assigns, has inner functions or passes `self` on."""
    is_simple = code.co_argcount == 2 and not (code.co_kwonlyargcount or code.co_freevars or code.co_cellvars)
    if not is_simple or any(isinstance(constant, CodeType) for constant in code.co_consts):
        return None
    own_name, follows_self = code.co_varnames[0], False
    attributes, names = set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        reads_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        if _INEXACT.search(f"{operation} {instruction.argrepr}"):
            return None
        if follows_self:
            if not reads_attribute or instruction.is_jump_target:
                return None
            attributes.add(argument)
        elif operation == "LOAD_GLOBAL":
            names.add(argument)
        elif instruction.opcode in dis.hasname and not (reads_attribute and argument in _HARMLESS_ATTRIBUTES):
            return None
        # Newer Pythons load two variables in one instruction.
        *earlier, last = (argument if isinstance(argument, tuple) else [argument]) if "_FAST" in operation else [None]
        follows_self = last == own_name
        if own_name in earlier or (follows_self and "LOAD_FAST" not in operation):
            return None
    return _Reach(frozenset(attributes), frozenset(names))
