"""The words by which compiled code may read a config's key.

Watching the dict would miss a read that comes late, or from a copy. Compiled code is there in a notebook too, where
source files are not. In any doubt a word counts, because a false alarm stops a sound run.
"""

import dis
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

_GETTERS = ("get", "pop", "setdefault")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_CONSTANT = ("LOAD_CONST", "RETURN_CONST")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_PASSES_KEYWORDS = ("CALL_FUNCTION_KW", "CALL_KW")
_NOISE = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")
_SETS_ATTRIBUTES = {"setattr", "vars", "__dict__"}
_OF_AN_OPTIMIZER = ("param_groups", "state", "state_dict", "load_state_dict", "step", "zero_grad", "defaults")
_OF_A_TRAINER = ("optimizer", "scheduler", "device")

Instructions = list[dis.Instruction]


@dataclass
class Mentions:
    _words: set[str] = field(default_factory=set)
    _parameters: set[str] = field(default_factory=set)  # which read a key only if a dict is spread over them
    _of_self: set[str] = field(default_factory=set)  # which do only if attributes are set from a dict
    _spreads: bool = False
    _sets_attributes: bool = False
    _looked_into: set[str] = field(default_factory=set)
    _taken_whole: set[str] = field(default_factory=set)

    def names(self, key: str) -> bool:
        if key in self._words or (self._spreads and key in self._parameters):
            return True
        if self._sets_attributes and key in self._of_self:
            return True
        # As in f"{term}_weight", f"weight_{term}" and f"width{number}".
        cuts = [match.start() for match in re.finditer("_", key)]
        pieces = [key.rstrip("0123456789"), *(key[cut:] for cut in cuts), *(key[: cut + 1] for cut in cuts)]
        return any(piece in self._words for piece in pieces if piece)

    def takes_whole(self, section: str) -> bool:
        """Whether the section is passed on, spread or looped over, so that any of its keys may be read."""
        return section in self._taken_whole

    def looks_into(self, section: str) -> bool:
        """Whether a key is looked up in it by name, as in `configs[section]["width"]`."""
        return section in self._looked_into

    def add_text(self, value: Any) -> None:
        """A string, or those in a collection."""
        if type(value) is str:
            self._words.update(value.split("."), re.findall(r"\{(\w+)", value))
        elif type(value) in (tuple, list, set, frozenset, dict):
            self._words.update(item for item in value if isinstance(item, str))

    def add_code(self, code: CodeType, namespace: Mapping[str, Any], every_string: bool) -> None:
        """Without `every_string`, only lookups count: code that writes a config has all its keys as strings."""
        steps = [step for step in dis.get_instructions(code) if step.opname not in _NOISE]
        count = code.co_argcount + code.co_kwonlyargcount
        if code.co_name != "build_scheduler":
            self._parameters.update(code.co_varnames[:count])
        self._sets_attributes |= not _SETS_ATTRIBUTES.isdisjoint(code.co_names)
        has_kwargs = code.co_flags & inspect.CO_VARKEYWORDS
        kwargs = code.co_varnames[count + bool(code.co_flags & inspect.CO_VARARGS)] if has_kwargs else None
        for at, step in enumerate(steps):
            if step.opname in _LOADS_ATTRIBUTE:
                self._add_attribute(steps, at, namespace)
            elif step.opname == "DICT_MERGE":
                is_forwarded = kwargs is not None and steps[at - 1].argval == kwargs
                is_literal = steps[at - 1].opname in ("BUILD_MAP", "BUILD_CONST_KEY_MAP")
                self._spreads |= not (is_forwarded or is_literal or _end_of_lookup(steps, at - 2) == at)
            elif (end := _end_of_lookup(steps, at)) is not None:
                self.add_text(step.argval)
                (self._looked_into if _only_looks_into(steps, end) else self._taken_whole).add(step.argval)
            elif every_string and step.opname in _LOADS_CONSTANT and not _is_a_label(steps, at):
                self.add_text(step.argval)

    def _add_attribute(self, steps: Instructions, at: int, namespace: Mapping[str, Any]) -> None:
        name, start = steps[at].argval, at - 1
        while steps[start].opname in _LOADS_ATTRIBUTE:
            start -= 1
        if steps[start].opname in _LOADS_GLOBAL and _is_library(namespace.get(steps[start].argval)):
            return  # torch.optim.lr_scheduler
        owner, following = _last_variable(steps[at - 1]), steps[at + 1]
        if name in _OF_A_TRAINER and (owner in ("self", "trainer") or following.argval in _OF_AN_OPTIMIZER):
            return
        (self._of_self if owner == "self" else self._words).add(name)
        if following.opname in ("DICT_MERGE", "GET_ITER") or following.argval in ("items", "values"):
            self._taken_whole.add(name)


def _is_library(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("torch", "numpy")


def _last_variable(step: dis.Instruction) -> Any:
    """Python 3.13 loads two variables in one instruction."""
    return step.argval[-1] if "FAST" in step.opname and isinstance(step.argval, tuple) else step.argval


def _is_a_label(steps: Instructions, at: int) -> bool:
    """The names of a call's keywords, or that of a logged value."""
    before, are_keywords = steps[at - 1], at + 1 < len(steps) and steps[at + 1].opname in _PASSES_KEYWORDS
    return are_keywords or (before.opname in _LOADS_ATTRIBUTE and before.argval == "log")


def _end_of_lookup(steps: Instructions, at: int) -> int | None:
    """Where the code goes on, if it has the key of `x["key"]` or `x.get("key")` here."""
    if at >= len(steps) or steps[at].opname != "LOAD_CONST" or not isinstance(steps[at].argval, str):
        return None
    if steps[at + 1].opname == "BINARY_SUBSCR" or steps[at + 1].argrepr == "[]":
        return at + 2
    if steps[at - 1].opname in _LOADS_ATTRIBUTE and steps[at - 1].argval in _GETTERS:
        return next((n + 1 for n in range(at, len(steps)) if steps[n].opname.startswith("CALL")), None)
    return None


def _only_looks_into(steps: Instructions, at: int) -> bool:
    """Whether the value that has just been loaded is used for nothing but lookups by name."""

    def looks_up(at: int) -> bool:
        return _end_of_lookup(steps, at + (steps[at].opname in _LOADS_ATTRIBUTE)) is not None

    if steps[at].opname != "STORE_FAST":
        return looks_up(at)
    variable = steps[at].argval
    uses = [
        n
        for n, step in enumerate(steps)
        if "LOAD_FAST" in step.opname and variable in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    ]
    return all(_last_variable(steps[n]) == variable and looks_up(n + 1) for n in uses)
