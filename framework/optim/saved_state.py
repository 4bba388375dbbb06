"""What torch's `Optimizer.load_state_dict` alters, and what an optimizer's `state_dict` leaves out."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from framework.nested import map_tensors
from framework.optim.deques import deques_as_dicts, with_deques
from framework.optim.fusing import match_layouts
from framework.shards import Sharding, is_sharded, whole


def saved_groups_of(optimizer: Optimizer, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An optimizer that saves none has them as it was built."""
    part = in_torchs_form(saved)
    return list(part["param_groups"]) if part else [dict(group) for group in optimizer.param_groups]


def load_with_groups(
    optimizer: Optimizer, saved: dict[str, Any], groups: list[dict[str, Any]], retyped: Collection[torch.Tensor]
) -> None:
    """Load `saved` exactly, after putting these parameter groups into it."""
    if (part := in_torchs_form(saved)) is None:
        optimizer.load_state_dict(with_deques(saved))
        for group, wanted in zip(optimizer.param_groups, with_deques(groups), strict=True):
            group.update(wanted)
        return
    part["param_groups"] = groups
    for group, saved_group in zip(optimizer.param_groups, groups, strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            if is_sharded(parameter) and number in part["state"]:
                part["state"][number] = _sharded_like(parameter, part["state"][number])
    is_torchs = part is saved and type(optimizer).load_state_dict is Optimizer.load_state_dict
    to_load = with_deques(saved)
    if is_torchs:
        to_load["param_groups"] = list(map(_quick_to_search, to_load["param_groups"]))
    optimizer.load_state_dict(to_load)
    owner = optimizer if part is saved else next(iter(inner_optimizers(optimizer).values()), optimizer)
    _undo_casts(owner, with_deques(part), retyped)
    match_layouts(owner)


def _quick_to_search(group: dict[str, Any]) -> dict[str, Any]:
    """torch looks for each parameter's number among those of its group, and then keeps its own list."""
    numbers = group["params"]
    span = range(numbers[0], numbers[-1] + 1) if numbers and type(numbers[0]) is type(numbers[-1]) is int else ()
    return group | {"params": span} if len(span) == len(numbers) and list(span) == numbers else group


def _sharded_like(parameter: torch.Tensor, state: Any) -> Any:
    """What has a value for each of the parameter's rows is split with them."""
    sharding = Sharding.of(parameter)

    def convert(tensor: torch.Tensor, _: str) -> torch.Tensor:
        if is_sharded(tensor):
            return tensor
        if not tensor.ndim:
            return tensor.clone()
        return sharding.shard(tensor) if len(tensor) == len(parameter) else sharding.replicate(tensor)

    return map_tensors(state, convert)


def lay_out_as_if_loaded(optimizer: Optimizer) -> None:
    """A sum over a sharded weight's rows stays in parts, one on each rank, and a checkpoint has the total.

    Later sums would then round differently after a resume. A collective.
    """
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if is_sharded(parameter) else ():
            if is_sharded(value) and not (value.shape == parameter.shape and Sharding.of(value).splits_rows_of(value)):
                state[name] = _sharded_like(parameter, whole(value))


def in_torchs_form(saved: Any) -> dict[str, Any] | None:
    """The dict that has "param_groups". A wrapper may keep that under a key, beside a state of its own."""
    if not isinstance(saved, dict):
        return None
    return saved if "param_groups" in saved else next(filter(None, map(in_torchs_form, saved.values())), None)


def _undo_casts(optimizer: Optimizer, saved: Mapping[str, Any], retyped: Collection[torch.Tensor]) -> None:
    """After loading. torch casts all state to its parameter's dtype, which ruins fp32 master weights and counters.

    That is right only for the parameters in `retyped`, whose own dtype has changed since the checkpoint.
    """
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            if parameter in optimizer.state and number in saved["state"]:
                state, cast_to = optimizer.state[parameter], None if parameter in retyped else parameter.dtype
                state.update(_uncast(state, saved["state"][number], cast_to))


def _uncast(loaded: Any, saved: Any, cast_to: torch.dtype | None) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        was_cast = loaded.dtype == cast_to != saved.dtype and loaded.shape == saved.shape
        return saved.to(loaded.device) if was_cast else loaded
    if isinstance(loaded, dict) and isinstance(saved, Mapping):
        # torch has a rule of its own for "step", which a fused kernel relies on.
        return {key: item if key == "step" else _uncast(item, saved.get(key), cast_to) for key, item in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(_uncast(*pair, cast_to) for pair in zip(loaded, saved, strict=True))
    if isinstance(loaded, deque) and isinstance(saved, deque):  # torch builds it again without its maxlen
        return deque(_uncast(list(loaded), list(saved), cast_to), saved.maxlen)
    return saved if isinstance(saved, str) else loaded  # torch takes a string for a list, and garbles it


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that a wrapper, such as Lookahead or SAM, holds, by attribute."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}


def unsaved_inner_optimizers(optimizer: Optimizer) -> list[str]:
    """The attributes that hold an optimizer with state which this one's `state_dict` leaves out."""
    inner = inner_optimizers(optimizer)
    saved = _tensor_kinds(optimizer.state_dict()) if inner else set()
    return [name for name, each in inner.items() if not _tensor_kinds(each.state_dict()["state"]) <= saved]


def load_inner_optimizer(inner: Optimizer, saved: dict[str, Any]) -> None:
    """Its state alone. It keeps its very groups, which it often shares with the wrapper."""
    groups, saved = inner.param_groups, with_deques(saved)
    inner.load_state_dict(saved)
    _undo_casts(inner, saved, ())
    inner.param_groups = groups


def _tensor_kinds(state: Any) -> set[tuple[str, torch.Size]]:
    """By key and shape, and not by identity, because a `state_dict` may copy."""
    found = set()
    map_tensors(deques_as_dicts(state), lambda tensor, path: found.add((path.rpartition("[")[2], tensor.shape)))
    return found
