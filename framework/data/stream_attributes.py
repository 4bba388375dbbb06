"""What reading changes in a stream that has no `state_dict`: a count of its passes, say."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

_DEPTH, _MOST_MEMBERS = 4, 64


@contextmanager
def left_as_found(dataset: Any) -> Iterator[None]:
    """A stream that keeps its position, or counts its passes, would otherwise be moved on by a read that is no step."""
    is_stream = isinstance(dataset, IterableDataset)
    stateful = is_stream and hasattr(dataset, "state_dict")
    state = copy.deepcopy(dataset.state_dict()) if stateful else None
    owners = [owner for _, owner in _owners(dataset)] if is_stream and not stateful else []
    attributes, values = [dict(vars(owner)) for owner in owners], counters(dataset) if owners else {}
    try:
        yield
    finally:
        if stateful:
            dataset.load_state_dict(state)
        for owner, before in zip(owners, attributes, strict=True):
            vars(owner).clear()
            vars(owner).update(before)
        set_counters(dataset, values)


def counters(dataset: Any) -> dict[str, Any]:
    """Its integers, by path."""
    return {
        f"{path}.{name}": value
        for path, owner in _owners(dataset)
        for name, value in vars(owner).items()
        if type(value) is int
    }


def set_counters(dataset: Any, values: Mapping[str, Any]) -> None:
    for path, owner in _owners(dataset) if values else ():
        for name, value in vars(owner).items():
            if type(value) is int:
                vars(owner)[name] = values.get(f"{path}.{name}", value)


def _owners(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The stream, and the streams inside it."""
    if isinstance(value, list | tuple) and len(value) <= _MOST_MEMBERS and depth:
        for place, member in enumerate(value):
            yield from _owners(member, f"{path}.{place}", depth - 1)
    elif isinstance(value, IterableDataset) and depth:
        yield path, value
        for name, member in list(vars(value).items()):
            yield from _owners(member, f"{path}.{name}", depth - 1)
