"""The class attribute `transient`, which names the attributes that are neither saved nor watched."""

import functools
from collections import deque
from typing import Any

_OF_LIBRARIES = (
    "_kernels_mode",  # transformers sets it in train() and eval(), as it swaps a model's kernels
    "prepare_inputs_for_generation",  # peft swaps this method at each call of generate
)


def is_transient(owner: Any, name: str) -> bool:
    """Whether its class, or any base of that, lists the name."""
    return name in _OF_LIBRARIES or name in _transient_names(type(owner))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _transient_names(kind: type) -> frozenset[str]:
    listed = (vars(base).get("transient") for base in kind.__mro__)
    groups = ([names] if isinstance(names, str) else names for names in listed)
    containers = (dict, list, tuple, set, frozenset, deque)
    return frozenset(name for names in groups if isinstance(names, containers) for name in names)
