"""Deques in the state of an optimizer or a scheduler, which `torch.load(weights_only=True)` would not open.

A checkpoint holds each as a dict, in the same form as a deque among the trainer's attributes.
"""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

_KEYS = {"kind", "items", "maxlen"}


def deques_as_dicts(state: Any) -> Any:
    if isinstance(state, deque):
        return {"kind": "deque", "items": deques_as_dicts(list(state)), "maxlen": state.maxlen}
    return _map_members(deques_as_dicts, state)


def with_deques(saved: Any) -> Any:
    """The way back."""
    if isinstance(saved, dict) and saved.keys() == _KEYS and saved["kind"] == "deque":
        return deque(with_deques(saved["items"]), saved["maxlen"])
    return _map_members(with_deques, saved)


def _map_members(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        mapped = copy.copy(value)  # which keeps the class, such as a Counter of milestones
        for key, member in value.items():
            mapped[key] = convert(member)
        return mapped
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
