"""Several optimizers as one, each for some of the parameter groups."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.errors import abridge

MEMBER = "optimizer"  # the key under which a group names its own


class Combined(Optimizer):
    """The groups and the state are this one's, in torch's own form.

    So there is one backward pass, one clipping and one schedule, and a checkpoint needs to know nothing of the members.
    """

    def __init__(
        self, groups: Iterable[dict[str, Any]], builders: Mapping[str, Callable[[list[Any]], Optimizer]]
    ) -> None:
        """`builders` make each member from its groups, which it fills in with its defaults."""
        groups = list(groups)
        names = dict.fromkeys(group[MEMBER] for group in groups)
        self._members = {name: builders[name]([g for g in groups if g[MEMBER] == name]) for name in names}
        filled = {name: iter(member.param_groups) for name, member in self._members.items()}
        super().__init__([next(filled[group[MEMBER]]) | {MEMBER: group[MEMBER]} for group in groups], {})
        for member in self._members.values():
            self.state.update(member.state)

    @property
    def members(self) -> dict[str, Optimizer]:
        """With the present groups and state, which loading replaces."""
        for name, member in self._members.items():
            member.param_groups = [group for group in self.param_groups if group[MEMBER] == name]
            member.state = self.state
        return self._members

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members.values():
            member.step()


def members_of(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """The optimizers that do the work."""
    return [m for one in optimizers for m in (one.members.values() if isinstance(one, Combined) else [one])]


def kinds_of_groups(optimizer: Optimizer) -> list[type]:
    if isinstance(optimizer, Combined):
        return [type(optimizer.members[group[MEMBER]]) for group in optimizer.param_groups]
    return [type(optimizer)] * len(optimizer.param_groups)


def describe_members(optimizer: Combined, model: nn.Module) -> Iterator[str]:
    """Who has which parameters. Those of numbered blocks are named once."""
    names = {parameter: re.sub(r"\b\d+\b", "*", name) for name, parameter in model.named_parameters()}
    for name, member in optimizer.members.items():
        own = [parameter for group in member.param_groups for parameter in group["params"] if parameter.requires_grad]
        listed = abridge(dict.fromkeys(names.get(parameter, "the criterion's") for parameter in own), 12)
        yield f"{name} trains {sum(parameter.numel() for parameter in own):,} parameters: {listed}"


def name_of_kind(optimizer: Optimizer) -> str:
    if isinstance(optimizer, Combined):
        return f"Combined({', '.join(kind.__name__ for kind in kinds_of_groups(optimizer))})"
    return type(optimizer).__name__
