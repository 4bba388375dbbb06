"""The plain attributes of some objects, with what is in the containers, arrays and generators among them."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from framework.engine.resume_check.attributes import CONTAINERS, NOT_STATE
from framework.engine.undo.tensor_snapshot import MOST_BYTES, TensorSnapshot

_DEEPEST, _MOST_MEMBERS = 3, 1000  # a longer container is data, and is not looked into
_HOOKS = {name for name in NOT_STATE if "hooks" in name}


class AttributeSnapshot:
    def __init__(self, owners: Iterable[Any]) -> None:
        attributes = [vars(owner) for owner in owners]
        held = [value for own in attributes for name, value in own.items() if name not in NOT_STATE]
        values = list({id(value): value for value in _with_members(held, _DEEPEST)}.values())
        # A hook goes with the attribute that says that it has been registered.
        hooks = [value for own in attributes for name, value in own.items() if name in _HOOKS]
        containers = [*attributes, *hooks, *(value for value in values if isinstance(value, CONTAINERS))]
        self._containers = [(container, _content(container)) for container in containers]
        self._tensors = TensorSnapshot(value for value in values if isinstance(value, torch.Tensor))
        self._arrays = [(value, value.copy()) for value in values if _is_small_array(value)]
        self._generators = [(value, value.get_state()) for value in values if isinstance(value, torch.Generator)]

    def restore(self) -> None:
        """Only containers that have changed are written to, because some cannot be."""
        for container, content in self._containers:
            now = _content(container)
            if len(now) != len(content) or not all(map(operator.is_, now, content)):
                _refill(container, content)
        self._tensors.restore()
        for array, value in self._arrays:
            array[...] = value
        for generator, state in self._generators:
            generator.set_state(state)


def _with_members(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if depth and isinstance(value, dict | list | tuple | deque) and len(value) <= _MOST_MEMBERS:
            yield from _with_members(value.values() if isinstance(value, dict) else value, depth - 1)


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable and value.nbytes <= MOST_BYTES // 16


def _content(container: Any) -> list[Any]:
    """Of a dict, the keys and then the values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(content, content[len(content) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
