"""The plain attributes of a trainer and its modules: the place where state that no checkpoint holds is found."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.data.fingerprints import fingerprint_sample
from framework.engine.trainer_protocol import TrainerProtocol
from framework.nested import GENERATORS, fingerprint
from framework.torch_compat import own_buffers

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
NOT_STATE = _OF_EVERY_MODULE | {"configs", "train_data", "eval_data", "optimizer", "rank"}
CONTAINERS = (list, dict, set, deque)
_DIGEST = "#"


def _owners(trainer: TrainerProtocol) -> Iterator[tuple[str, Any]]:
    yield "self", trainer
    yield from ((f"self.{name}", value) for name, value in vars(trainer).items() if _is_other_module(value, trainer))
    yield from ((f"self.model.{name}".rstrip("."), module) for name, module in trainer.model.named_modules())


def _is_other_module(value: Any, trainer: TrainerProtocol) -> bool:
    return isinstance(value, nn.Module) and value is not trainer.model


def describe_attributes(trainer: TrainerProtocol, callbacks: Mapping[str, Any]) -> dict[str, str]:
    """A short text for each, by a name such as "self.model.head.calls". Waits for the device."""
    described = {}
    for prefix, owner in (*_owners(trainer), *callbacks.items()):
        own = vars(owner) | (dict(own_buffers(owner).items()) if _is_other_module(owner, trainer) else {})
        for name, value in own.items():
            if name in NOT_STATE:
                continue
            if isinstance(value, int | float | None):
                described[f"{prefix}.{name}"] = repr(value)
            elif isinstance(value, (torch.Tensor, np.ndarray, *CONTAINERS, *GENERATORS)):
                size = len(value) if isinstance(value, CONTAINERS) else 0
                described[f"{prefix}.{name}"] = _DIGEST + fingerprint([size, fingerprint_sample(value)])
            elif _is_other_module(value, trainer) and not isinstance(owner, nn.Module):
                described[f"{prefix}.{name}"] = _DIGEST + fingerprint(fingerprint_sample(list(value.parameters())))
    return described


def may_be_state(described: Mapping[str, str], at_launch: Mapping[str, str]) -> dict[str, str]:
    """Those that training has changed, and the tensors and modules that the trainer or a callback holds.

    The latter may have been made from the weights of that launch. A number that never changes is often a start time.
    """
    return {
        name: value
        for name, value in described.items()
        if at_launch.get(name) != value or (value.startswith(_DIGEST) and not name.startswith("self.model."))
    }


def has_iterators(trainer: TrainerProtocol) -> bool:
    """They are state that cannot be put back."""
    return any(isinstance(value, Iterator) for _, owner in _owners(trainer) for value in vars(owner).values())
