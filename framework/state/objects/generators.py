"""Finding the random generators that the user's objects and modules hold, to seed them by position."""

from collections.abc import Container, Iterable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from framework.nested import leaves
from framework.seeding import OwnGenerators
from framework.source.imported import is_users
from framework.source.usage import Usage
from framework.state.objects.holders import Holders, is_restored_by_hand
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.state.objects.walker import Node, attributes_of, items_of
from framework.transient import is_transient

_MAKERS = {"default_rng", "RandomState", "Random", "Generator"}
_MAY_HOLD_ONE = (Kind.GENERATOR, Kind.OBJECT, Kind.FOREIGN, Kind.FUNCTION)
_MOST_PARTS = 32  # of a list of transforms


def find_generators(holders: Holders, found: OwnGenerators, ignored: Container[int] = ()) -> None:
    """Adds those that are new. A generator's name decides its draws, so it must be the same in every launch."""
    nodes = list(holders.to_seed())
    _add(holders.within(_globals(holders, nodes)), found, ignored)
    _add(nodes, found, ignored)
    add_of_datasets(holders, [dataset.value for dataset in holders.datasets], found)
    if _makes_generators(holders.reading):
        found.look_again = lambda: _look_again(holders, [], found)


def _makes_generators(usage: Usage) -> bool:
    """Whether that code could make one and keep it. Only then is it worth looking again after it has run."""
    return bool(usage.written and usage.global_names & _MAKERS)


class GeneratorWatch:
    """Finds those that come with a step: made by the user's code, or inside a new object such as a transform."""

    def __init__(self, holders: Holders, found: OwnGenerators) -> None:
        self._holders, self._found = holders, found
        self._always_looks = _makes_generators(holders.steering)
        self._note_slots()

    def _note_slots(self) -> None:
        holders, written = self._holders, self._holders.steering.written
        nodes = [*holders.to_seed(), *holders.within(holders.datasets)] if written else []
        owners = {id(node.value): node.value for node in nodes if kind_of(node.value) is Kind.OBJECT}.values()
        self._slots = [
            (owner, name)
            for owner in owners
            for name in written
            if name in attributes_of(owner) or isinstance(owner, Dataset) or owner is holders.trainer
        ]
        self._held = self._objects()

    def _objects(self) -> dict[int, Any]:
        values = [attributes_of(owner).get(name) for owner, name in self._slots]
        short = (value for value in values if isinstance(value, CONTAINERS) and len(value) <= _MOST_PARTS)
        values += [item for container in short for item in items_of(container)]
        return {id(value): value for value in values if kind_of(value) in _MAY_HOLD_ONE}

    def look(self) -> None:
        if not (self._slots or self._always_looks):
            return
        before, self._held = self._held, self._objects()
        new = self._holders.within(Node("", value) for key, value in self._held.items() if key not in before)
        has_new = any(kind_of(n.value) is Kind.GENERATOR and id(n.value) not in self._found.named for n in new)
        if (has_new or self._always_looks) and _look_again(self._holders, self._holders.of_user, self._found):
            self._note_slots()


def _look_again(holders: Holders, roots: list[Node], found: OwnGenerators) -> bool:
    """Returns whether there are new ones. Those that they have replaced are forgotten."""
    before = dict(found.named)
    add_of_datasets(holders, [dataset.value for dataset in holders.datasets], found)
    _add(holders.within(roots), found, ())
    if not (names := {name for key, (name, _) in found.named.items() if key not in before}):
        return False
    held = {id(node.value) for node in holders.within([*holders.datasets, *roots])}
    found.named = {key: pair for key, pair in found.named.items() if key in held or pair[0] not in names}
    return True


def add_of_datasets(holders: Holders, datasets: Iterable[Any], found: OwnGenerators) -> None:
    """By their paths within the dataset. Two splits may share one, and a launch may have only one of them."""
    for dataset in datasets:
        _add(holders.within([Node("dataset", dataset)]), found, ())


def _globals(holders: Holders, nodes: list[Node]) -> list[Node]:
    """Those that the run's code names, and the attributes of the user's classes."""
    values = dict(holders.all_own_code.globals)
    kinds = {type(node.value) for node in (*nodes, *holders.within(holders.datasets))}
    kinds |= {value for value in values.values() if isinstance(value, type)}
    for base in filter(is_users, {base for kind in kinds for base in kind.__mro__}):
        shared = {
            name: value for name, value in vars(base).items() if not (name[:2] == "__" or is_transient(base, name))
        }
        values |= {f"{base.__qualname__}.{name}": value for name, value in shared.items()}
    holding = (Kind.GENERATOR, Kind.CONTAINER, Kind.OBJECT, Kind.STATEFUL, Kind.FOREIGN, Kind.FUNCTION)
    return [Node(name, values[name]) for name in sorted(values) if kind_of(values[name]) in holding]


def _add(nodes: Iterable[Node], found: OwnGenerators, ignored: Container[int]) -> None:
    """Those that begin in the same state were meant to draw alike, as for an image and its mask. They share a name."""
    names: dict[str, str] = {}
    for node in nodes:
        is_new = id(node.value) not in found.named and id(node.value) not in ignored
        if kind_of(node.value) is Kind.GENERATOR and is_new and not _is_saved_by_hand(node):
            found.add(names.setdefault(next(leaves(node.value)), node.path), node.value)


def _is_saved_by_hand(node: Node) -> bool:
    """That is no help to a dataset with random access, of which each loader worker has a copy."""
    is_indexed = isinstance(node.owner, Dataset) and not isinstance(node.owner, IterableDataset)
    return node.owner is not None and not is_indexed and is_restored_by_hand(node.owner, node.name, node.value)
