"""What reading changes in a stream that has no `state_dict`: a count of its passes, or a generator of its own."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from framework.nested import GENERATORS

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
    """Its integers and the states of its generators, by path, as plain data."""
    return {
        f"{path}.{name}": value if type(value) is int else _state_of(value)
        for path, owner in _owners(dataset)
        for name, value in vars(owner).items()
        if _is_counter(value)
    }


def set_counters(dataset: Any, values: Mapping[str, Any]) -> None:
    for path, owner in _owners(dataset) if values else ():
        for name, value in vars(owner).items():
            if _is_counter(value) and (state := values.get(f"{path}.{name}")) is not None:
                if type(value) is int:
                    vars(owner)[name] = state
                else:
                    _set_state(value, state)


def _is_counter(value: Any) -> bool:
    return type(value) is int or (isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom))


def _owners(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The stream, and the streams inside it."""
    if isinstance(value, list | tuple) and len(value) <= _MOST_MEMBERS and depth:
        for place, member in enumerate(value):
            yield from _owners(member, f"{path}.{place}", depth - 1)
    elif isinstance(value, IterableDataset) and depth:
        yield path, value
        for name, member in list(vars(value).items()):
            yield from _owners(member, f"{path}.{name}", depth - 1)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    is_new = isinstance(generator, np.random.Generator)
    return _plain(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
