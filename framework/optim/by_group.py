"""Which optimizer each parameter group gets, by `optim.groups[].optimizer` and for `optim.name: "Muon"`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.config.settings import OptimSettings
from framework.errors import UsageError
from framework.optim.combined import MEMBER, Combined
from framework.optim.groups import Group, refuse_options_of_rule
from framework.optim.muon import hidden_matrices
from framework.optim.saved_state import inner_optimizers
from framework.registry import Factories, argument_names, parse_entry

MUON, BESIDE_MUON = "Muon", "AdamW"
_INHERITED = ("lr", "weight_decay")
Entry = dict[str, Any]


def has_several(settings: OptimSettings) -> bool:
    return settings.name == MUON or any(rule.optimizer is not None for rule in settings.groups)


def assign_optimizers(
    groups: Sequence[Group], settings: OptimSettings, part: nn.Module, known: Factories
) -> tuple[list[Group], dict[str, Entry]]:
    """The groups, each with the name of its optimizer, and the entries of those. Under Muon a group may become two."""
    entries, assigned = dict[str, Entry](), list[Group]()
    hidden = hidden_matrices(part) if settings.name == MUON else set()
    for group in groups:
        for parameters, entry in _shares(group, settings, hidden, known):
            if parameters:
                options = group.options | {MEMBER: _name_for(entry, entries)}
                assigned.append(replace(group, parameters=parameters, options=options))
    if settings.name == MUON and not any(entry["name"] == MUON for entry in entries.values()):
        raise UsageError(
            'optim.name is "Muon", which is for the matrices between the embeddings and the head, and it would get '
            'none here. Choose AdamW, or name its weights: "groups": [{"match": "*.weight", "optimizer": "Muon"}].'
        )
    return assigned, entries


def _shares(
    group: Group, settings: OptimSettings, hidden: set[nn.Parameter], known: Factories
) -> Iterator[tuple[list[nn.Parameter], Entry]]:
    common = settings.optimizer
    of_config = _split_for_muon(common, known) if settings.name == MUON else (common,)
    if chosen := [number for number in group.rules if settings.groups[number].optimizer is not None]:
        own = settings.groups[chosen[-1]].optimizer
        own = dict(own) if isinstance(own, Mapping) else {"name": own}
        takes = _arguments(own, f"optim.groups.{chosen[-1]}.optimizer", known)
        same_kind = (entry for entry in of_config if entry["name"] == own["name"])
        inherited = next(same_kind, {key: common[key] for key in _INHERITED if key in common and key in takes})
        yield group.parameters, inherited | own
    elif settings.name == MUON:
        of_muon, of_rest = of_config
        yield [parameter for parameter in group.parameters if parameter in hidden], of_muon
        yield [parameter for parameter in group.parameters if parameter not in hidden], of_rest
    else:
        yield group.parameters, common


def _split_for_muon(common: Entry, known: Factories) -> tuple[Entry, ...]:
    """Each key goes to the one that takes it. A misspelt one goes to Muon, which refuses it."""
    muons, adams = (_arguments({"name": name}, "optim", known) for name in (MUON, BESIDE_MUON))
    only_adams = adams - muons | {"eps"}  # which people mean when they give it
    rest = {key: value for key, value in common.items() if key in only_adams or key in _INHERITED}
    return {key: value for key, value in common.items() if key not in only_adams}, {"name": BESIDE_MUON, **rest}


def _arguments(entry: Entry, where: str, known: Factories) -> set[str]:
    names = argument_names(parse_entry(entry, where, known)[0])
    return set(_INHERITED if names is None else names)


def _name_for(entry: Entry, entries: dict[str, Entry]) -> str:
    """Adds it, if it is new."""
    name = str(getattr(entry["name"], "__name__", entry["name"])).rpartition(".")[2]
    while entries.setdefault(name, entry) != entry:
        name += "'"
    return name


def check_members(combined: Combined, groups: Sequence[Group], settings: OptimSettings) -> None:
    for member in combined.members.values():
        has_modes = callable(getattr(member, "train", None)) and callable(getattr(member, "eval", None))
        if has_modes or inner_optimizers(member) or type(member).state_dict is not Optimizer.state_dict:
            raise UsageError(
                f"{type(member).__name__} keeps more than a state for each parameter, so it cannot be one of several "
                "in optim.groups. Give it all the parameters, or a submodule through optim.parts."
            )
    for number, rule in enumerate(settings.groups):
        if names := {group.options[MEMBER] for group in groups if number in group.rules}:
            refuse_options_of_rule(number, rule, [combined.members[name] for name in names])
