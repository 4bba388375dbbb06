"""What the optimizers of a new stage take over from those of the stage before."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from framework.config.plain import to_plain
from framework.errors import UsageError
from framework.nested import plain_name
from framework.optim.combined import MEMBER, kinds_of_groups
from framework.optim.saved_state import in_torchs_form, load_with_groups
from framework.optim.schedule import SCHEDULED, Schedule, hyperparameters, without_implementation

# The state that torch makes only at a parameter's first step, and only if this option is on.
_STATE_OF_OPTION = {
    torch.optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class Outline(NamedTuple):
    """An optimizer, without its state."""

    kinds: list[type]  # the optimizer that steps each group
    members: list[list[str]]  # the names of each group's parameters
    options: list[dict[str, Any]]  # each group's, as it was built
    is_by_parameter: bool  # whether all its state is in torch's own form, and so can be taken apart

    @property
    def stepped(self) -> set[tuple[type, str]]:
        return {(kind, name) for kind, names in zip(self.kinds, self.members, strict=True) for name in names}

    @classmethod
    def of(cls, schedule: Schedule, names: Mapping[Any, str]) -> "Outline":
        optimizer = schedule.optimizer
        members = [[plain_name(names.get(p, "")) for p in group["params"]] for group in optimizer.param_groups]
        is_plain = optimizer.state_dict().keys() == {"state", "param_groups"} and "param_groups" in vars(optimizer)
        return cls(
            kinds_of_groups(optimizer),
            members,
            schedule.pristine,
            is_plain and type(optimizer) is not torch.optim.LBFGS,
        )


def check_can_carry(before: Mapping[str, Outline], after: Mapping[str, Outline]) -> None:
    for new in after.values():
        for old in _sources(before, new).values():
            if old.members != new.members and not (old.is_by_parameter and new.is_by_parameter):
                raise UsageError(
                    f"{new.kinds[0].__name__} does not keep its state by parameter, so that cannot follow them "
                    "into other groups. Give every stage the same optim.groups patterns, and change only their options."
                )


def _sources(before: Mapping[str, Outline], new: Outline) -> dict[str, Outline]:
    """The earlier optimizers that have stepped any of its parameters with the same kind."""
    return {name: old for name, old in before.items() if not old.stepped.isdisjoint(new.stepped)}


def carry_state(
    optimizer: Optimizer, outline: Outline, before: Mapping[str, Outline], saved: Mapping[str, Any], retyped: Any
) -> str | None:
    """Load into a new optimizer what those of its kind had for its parameters. `saved` are their state dicts.

    Returns the name of the earlier one, if that was taken over whole.
    """
    check_can_carry(before, {"": outline})
    sources, groups = _sources(before, outline), hyperparameters(optimizer)
    whole = next((name for name, old in sources.items() if old.members == outline.members), None)
    found: dict[Any, Any] = {}  # by kind and parameter: its state, its group, and that group as it was built
    for name, old in sources.items():
        part = in_torchs_form(saved[name]) or {"state": {}, "param_groups": []}
        for kind, members, group, built in zip(old.kinds, old.members, part["param_groups"], old.options, strict=False):
            numbers = zip(members, group["params"], strict=True)
            found |= {(kind, member): (part["state"].get(number), group, built) for member, number in numbers}
    if not sources:
        return None
    state, count = dict[int, Any](), 0
    for kind, members, group, built in zip(outline.kinds, outline.members, groups, outline.options, strict=True):
        group["params"], count = list(range(count, count + len(members))), count + len(members)
        known = {
            number: found[kind, m] for number, m in zip(group["params"], members, strict=True) if (kind, m) in found
        }
        for _, old_group, old_built in list(known.values())[:1]:
            group.update(_kept_in_group(old_group, old_built, built))
        state |= {n: _completed(old, kind, group) for n, (old, _, _) in known.items() if old}
    if whole is not None and not outline.is_by_parameter:
        load_with_groups(optimizer, saved[whole], groups, retyped)
    else:
        load_with_groups(optimizer, {"state": state, "param_groups": groups}, groups, retyped)
    return whole


def _kept_in_group(saved: Mapping[str, Any], then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """What the optimizer itself keeps there, such as a step count. An option that the stage changes is the stage's."""
    own = {key: value for key, value in without_implementation(saved).items() if key not in (*SCHEDULED, "params")}
    of_schedulers = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "param_names", MEMBER)
    return {
        key: copy.deepcopy(value)
        for key, value in own.items()
        if key not in of_schedulers and then.get(key) == to_plain(now.get(key))
    }


def _completed(state: Any, kind: Any, group: Mapping[str, Any]) -> Any:
    """With zeros for what an option that the stage turns on needs."""
    if kind not in _STATE_OF_OPTION:
        return state
    like = state["exp_avg_sq" if "exp_avg_sq" in state else "square_avg"]
    needed = (key for option, key in _STATE_OF_OPTION[kind].items() if group[option] and key not in state)
    return state | {key: torch.zeros_like(like) for key in needed}
