"""Noticing that what makes the training batches has changed, of which loader workers have an older copy."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from framework.source.imported import is_users
from framework.source.usage import own_methods, usage_of
from framework.state.digests import digest
from framework.state.holders import LONGEST_SEARCHED, Holders
from framework.state.kinds import CONTAINERS, Kind, kind_of
from framework.state.snapshot import Record, changed_keys
from framework.state.walker import Node, is_transient

_SMALL, _MOST_COMPARED = 2**12, 2**25  # bytes


class DatasetWatch:
    """Of the training set and `collate` as they are now. Asked after every step, so it reads large data only if the
    user's code names it."""

    def __init__(self, holders: Holders, dataset: Any) -> None:
        trainer, steering = holders.trainer, holders.steering
        self._holders, self._trainer = holders, trainer
        of_collate = usage_of(own_methods(type(trainer), "collate"), [type(trainer)])
        names = {*of_collate.attributes}
        if any(value is trainer for node in holders.within([Node("", dataset)]) for value in _held(node)):
            names |= holders.reading.attributes
        # `self.num_iterations` is among them, if it is used.
        self._of_trainer = [name for name in sorted(names) if _is_data_attribute(trainer, name)]
        roots = [Node("", dataset), *(Node("", value, trainer, name) for name, value in self._trainers().items())]
        nodes = [node for node in holders.within(roots) if kind_of(node.value) is not Kind.TOOL]
        nodes = [node for node in nodes if not holders.is_cache(node.owner, node.name, node.value)]
        named = [node for node in nodes if _is_small(node.value) or steering.names(node.name)]
        if "train_data" in steering.written:
            named.append(nodes[0])
        self._records = [Record.of(node) for node in named if kind_of(node.value) is not Kind.ARRAY]
        arrays = (node.value for node in named if kind_of(node.value) is Kind.ARRAY and _can_change(node.value))
        self._arrays = [(array, _digest(array)) for array in arrays]
        # A class attribute or a global, as in `Pictures.size = 16`.
        classes = filter(is_users, {base for node in nodes for base in type(node.value).__mro__})
        functions = [method for kind in (*classes, type(trainer)) for method in own_methods(kind)]
        self._namespaces = [
            *(vars(base) for base in {base for node in nodes for base in type(node.value).__mro__} if is_users(base)),
            *{id(function.__globals__): function.__globals__ for function in functions}.values(),
        ]
        self._shared_names = sorted(holders.reading.global_names | of_collate.global_names)
        self._shared_names = [name for name in self._shared_names if name in steering.global_names]
        self._values = self._read_values()

    def has_changed(self) -> bool:
        return (
            bool(changed_keys(self._values, self._read_values()))
            or any(map(self._differs, self._records))
            or any(_digest(array) != before for array, before in self._arrays)
        )

    def _differs(self, record: Record) -> bool:
        owner = record.node.value
        names = (name for name in record.changed_attributes() if not is_transient(owner, name))
        return record.items_have_changed() or any(
            not self._holders.is_cache(owner, name, getattr(owner, name, None)) for name in names
        )

    def _trainers(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in self._of_trainer if hasattr(self._trainer, name)}

    def _read_values(self) -> dict[Any, Any]:
        pairs = itertools.product(enumerate(self._namespaces), self._shared_names)
        return self._trainers() | {(number, name): space[name] for (number, space), name in pairs if name in space}


def _held(node: Node) -> Iterator[Any]:
    yield from Record.of(node).attributes.values() if not isinstance(node.value, CONTAINERS) else ()


def _is_data_attribute(trainer: Any, name: str) -> bool:
    if name in ("model", "optimizer", "train_data", "eval_data") or (name[:1] == "_" and name not in vars(trainer)):
        return False
    member = getattr(type(trainer), name, None)
    return name in ("num_iterations", "num_samples") or not hasattr(member, "__get__")


def _is_small(value: Any) -> bool:
    if kind_of(value) is Kind.ARRAY:
        return _size(value) <= _SMALL and _can_change(value)
    return not isinstance(value, CONTAINERS) or len(value) <= LONGEST_SEARCHED


def _can_change(array: Any) -> bool:
    """A worker cannot read a tensor on a GPU, and comparing one would make every step wait."""
    return bool(array.flags.writeable if isinstance(array, np.ndarray) else array.is_cpu)


def _size(array: Any) -> int:
    return int(array.numel() * array.element_size() if isinstance(array, torch.Tensor) else array.nbytes)


def _digest(array: Any) -> Any:
    """Of a very large one, only rows at even distances."""
    stride = _size(array) // _MOST_COMPARED + 1
    return digest(array[::stride] if stride > 1 else array)
