"""`load_state_dict` in linear time. torch's looks through all of a module's keys for each of its children."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from framework.torch_compat import after_loading, load_own_state, own_children

_WIDE = 100  # children


def load_state_dict(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Strictly, with every hook that torch would call. Raises RuntimeError as it does."""
    is_torchs = getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict
    if not is_torchs or all(len(own_children(module)) < _WIDE for module in model.modules()):
        model.load_state_dict(weights)
        return
    versions = getattr(weights, "_metadata", None) or {}
    missing, unexpected, errors = list[str](), list[str](), list[str]()

    def load(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        load_own_state(module, state, prefix, versions.get(prefix[:-1], {}), missing, unexpected, errors)
        by_child = defaultdict[str, dict[str, Any]](dict)
        for key, value in state.items():  # only now, because the module's hooks may have renamed some
            child, dot, _ = key.removeprefix(prefix).partition(".")
            if dot and key.startswith(prefix):
                by_child[child][key] = value
        for name, member in own_children(module).items():
            if member is not None:
                load(member, by_child[name], f"{prefix}{name}.")
        after_loading(module, missing, unexpected)

    load(model, dict(weights), "")
    if problems := [*errors, *(f"no {key}" for key in missing), *(f"an unexpected {key}" for key in unexpected)]:
        raise RuntimeError(problems[0])
