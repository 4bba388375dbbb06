"""What some objects held at one moment: to tell later what has changed, or to put it all back."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from framework.seeding import get_state, set_state
from framework.state.objects import tensor_snapshot
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.state.objects.walker import ABSENT, Node, attributes_of, items_of, set_attribute, set_items


class Record(NamedTuple):
    """One object's attributes and items, themselves not copied."""

    node: Node
    attributes: dict[str, Any]
    items: list[Any] | None

    @classmethod
    def of(cls, node: Node) -> "Record":
        has_items = isinstance(node.value, CONTAINERS) and not isinstance(node.value, tuple | frozenset)
        return cls(node, dict(attributes_of(node.value)), items_of(node.value) if has_items else None)

    def changed_attributes(self) -> list[str]:
        return changed_keys(self.attributes, attributes_of(self.node.value))

    def items_have_changed(self) -> bool:
        if self.items is None:
            return False
        now = items_of(self.node.value)
        return len(now) != len(self.items) or not all(map(is_same, now, self.items))


def changed_keys(then: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    if len(now) == len(then) and all(map(operator.is_, now.values(), then.values())) and list(now) == list(then):
        return []
    return [key for key in {**then, **now} if not is_same(then.get(key, ABSENT), now.get(key, ABSENT))]


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and kind_of(one) is Kind.VALUE and bool(one == other))


class Undo:
    """Puts the objects of a walk back as they were, each in its place, so that aliases and views stay what they are."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._records = list(map(Record.of, nodes))
        self._tensors = tensor_snapshot.TensorSnapshot(self._values(torch.Tensor))
        most = tensor_snapshot.MOST_BYTES // 16
        arrays = [array for array in self._values(np.ndarray) if array.flags.writeable]
        self._arrays = [(array, array.copy()) for array in arrays if array.nbytes <= most]
        self.is_whole = len(self._arrays) == len(arrays) and not self._tensors.left_out
        self._generators = [(g, get_state(g)) for g in self._values(object) if kind_of(g) is Kind.GENERATOR]

    def _values(self, kind: type) -> Iterator[Any]:
        return (record.node.value for record in self._records if isinstance(record.node.value, kind))

    def restore(self) -> None:
        """Only what has changed is written to, because some things cannot be."""
        for record in self._records:
            for name in record.changed_attributes():
                set_attribute(record.node.value, name, record.attributes.get(name, ABSENT))
            if record.items is not None and record.items_have_changed():
                set_items(record.node.value, record.items)
        self._tensors.restore()
        for array, value in self._arrays:
            array[...] = value
        for generator, state in self._generators:
            set_state(generator, state)
