"""Noticing that what makes the training batches has changed, of which loader workers have an older copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from framework.source.imported import is_users
from framework.source.usage import own_methods, usage_of
from framework.state.objects.digests import digest
from framework.state.objects.holders import LONGEST_SEARCHED, OF_SAMERUN, Holders
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.state.objects.snapshot import Record, changed_keys
from framework.state.objects.tables import is_table_class
from framework.state.objects.walker import Node, members_of
from framework.transient import is_transient

_SMALL, _MOST_COMPARED = 2**12, 2**25  # bytes
_CELL = 2**12  # the bytes of an array that take as long to compare as a cell of a table may
_OF_EVERY_STEP = {"num_iterations", "num_samples", "model"}


class DatasetWatch:
    """Of the training set and of what `collate` and `epoch_indices` read, as they are now.

    It is asked after every step, so it looks into large data only if the user's code names that.
    """

    def __init__(self, holders: Holders, dataset: Any) -> None:
        self._holders, trainer, steering = holders, holders.trainer, holders.steering
        of_collate = usage_of(own_methods(type(trainer), "collate", "epoch_indices"), [type(trainer)])
        parts = list(
            holders.within([Node("", dataset, trainer, "train_data" if "train_data" in steering.written else "")])
        )
        held = {id(member.value) for part in parts for member in members_of(part) if holders.reading.names(member.name)}
        names = of_collate.attributes | (holders.reading.attributes if id(trainer) in held else set())
        names |= set(filter(str.isidentifier, of_collate.strings)) - _OF_EVERY_STEP  # for getattr
        self._follows_every_step = bool(names & _OF_EVERY_STEP or held & set(map(id, holders.modules.values())))

        # The globals that both sides name, in any module that the reading passes through.
        modules = (holders.reading.namespaces | of_collate.namespaces).values()
        shared = (holders.reading.global_names | of_collate.global_names) & steering.global_names
        named = (holders.reading.globals | of_collate.globals).items()
        roots = [Node("", value, None, name) for path, value in named if (name := path.rpartition(".")[2]) in shared]
        roots += [Node("", value, trainer, name) for name, value in vars(trainer).items() if name in names]
        roots = [root for root in roots if root.name not in (*OF_SAMERUN, "_run")]
        nodes = list({id(node.value): node for node in (*holders.within(roots), *parts)}.values())
        nodes = [node for node in nodes if not holders.is_cache(node.owner, node.name, node.value)]
        nodes = [node for node in nodes if steering.names(node.name) or node.name in shared or _is_small(node)]
        self._records = [Record.of(node) for node in nodes if kind_of(node.value) is not Kind.ARRAY]
        arrays = (node.value for node in nodes if kind_of(node.value) is Kind.ARRAY and _can_change(node.value))
        self._arrays = [(array, _digest(array)) for array in arrays]

        # The trainer's attributes, and those of a class or a module, as in `Pictures.size = 16`.
        classes = [base for base in {base for node in nodes for base in type(node.value).__mro__} if is_users(base)]
        self._slots: list[tuple[Mapping[str, Any], str]] = [(vars(trainer), name) for name in names]
        self._slots += [(space, name) for space in (*map(vars, classes), *modules) for name in shared & space.keys()]
        self._values = self._read_slots()

    def has_changed(self) -> bool:
        return (
            self._follows_every_step
            or bool(changed_keys(self._values, self._read_slots()))
            or any(map(self._differs, self._records))
            or any(_digest(array) != before for array, before in self._arrays)
        )

    def _read_slots(self) -> dict[int, Any]:
        return {number: space[name] for number, (space, name) in enumerate(self._slots) if name in space}

    def _differs(self, record: Record) -> bool:
        owner = record.node.value
        names = (name for name in record.changed_attributes() if not is_transient(owner, name))
        is_state = (not self._holders.is_cache(owner, name, getattr(owner, name, None)) for name in names)
        return record.items_have_changed() or any(is_state)


def _is_small(node: Node) -> bool:
    """The samples of a dataset that is a list have no name. Each is small, but together they are not."""
    if kind_of(node.value) is Kind.ARRAY:
        return bool(node.name) and _size(node.value) <= _SMALL
    return not isinstance(node.value, CONTAINERS) or (bool(node.name) and len(node.value) <= LONGEST_SEARCHED)


def _can_change(array: Any) -> bool:
    """A worker cannot read a tensor on a GPU, and comparing one would make every step wait."""
    return bool(array.flags.writeable if isinstance(array, np.ndarray) else getattr(array, "is_cpu", True))


def _size(array: Any) -> int:
    if is_table_class(type(array)):
        return int(array.size) * _CELL
    return int(array.numel() * array.element_size() if isinstance(array, torch.Tensor) else array.nbytes)


def _digest(array: Any) -> Any:
    """Of a very large one, only rows at even distances."""
    stride = _size(array) // _MOST_COMPARED + 1
    return digest(array[::stride] if stride > 1 else array)
