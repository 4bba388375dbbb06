"""Optimizers and schedulers by name."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from framework.config.settings import OptimSettings
from framework.errors import UsageError, suggest
from framework.optim.by_group import MUON, assign_optimizers, check_members, has_several
from framework.optim.combined import Combined
from framework.optim.decays import cosine, linear, wsd
from framework.optim.fusing import can_fuse, fused_by_us
from framework.optim.groups import parameter_groups, refuse_unknown_options
from framework.optim.layer_decay import Scales, layer_scales, split_by_layer
from framework.optim.muon import Muon
from framework.registry import argument_names, blamed_on, build_entry, parse_entry, subclasses_in

OPTIMIZERS: dict[str, Callable[..., Any]] = {**subclasses_in(torch.optim, Optimizer), MUON: Muon}
SCHEDULERS: dict[str, Callable[..., Any]] = {
    **subclasses_in(lr_scheduler, lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau),
    "cosine": cosine,
    "linear": linear,
    "wsd": wsd,
}
_OF_FIVE_STEPS = (lr_scheduler.LinearLR, lr_scheduler.PolynomialLR, lr_scheduler.ConstantLR)


def build_optimizers(settings: OptimSettings, model: nn.Module) -> Optimizer | dict[str, Optimizer]:
    """One for the whole model, or one for each submodule that `optim.parts` names."""
    if not settings.parts:
        return _build_optimizer(settings, "optim", model, model, _layer_scales(settings, "optim", model))
    modules = dict(model.named_modules())
    for name in settings.parts:
        if not name or name not in modules:
            raise UsageError(f"optim.parts: the model has no {name!r}. {suggest(name, filter(None, modules))}")
    optimizers, common = {}, _layer_scales(settings, "optim", model)
    for name, own in settings.parts.items():
        merged, where, part = settings.part(name), f"optim.parts.{name}", modules[name]
        scales = _layer_scales(merged, where, part) if "layer_decay" in own.model_fields_set else common
        optimizers[name] = _build_optimizer(merged, where, model, part, scales)
    return optimizers


def _layer_scales(settings: OptimSettings, where: str, model: nn.Module) -> Scales:
    if settings.layer_decay is None or _takes_layer_decay(settings, where):
        return {}
    return layer_scales(model, settings.layer_decay, f"{where}.layer_decay")


def _takes_layer_decay(settings: OptimSettings, where: str) -> bool:
    """An optimizer of the user's that has an argument of this name gets the value, and sees to the decay itself."""
    factory, _ = parse_entry(settings.optimizer, where, OPTIMIZERS)
    return "layer_decay" in (argument_names(factory) or ())


def _build_optimizer(
    settings: OptimSettings, where: str, model: nn.Module, part: nn.Module, scales: Scales
) -> Optimizer:
    entry, parameters = settings.optimizer, list[Any](part.parameters())
    if settings.layer_decay is not None and _takes_layer_decay(settings, where):
        entry["layer_decay"] = settings.layer_decay
    if not (settings.groups or scales or has_several(settings)):
        return _build_from(entry, where, part, parameters)
    groups = parameter_groups(model, part, settings.groups)
    build: Callable[[list[Any]], Optimizer] = partial(_build_from, entry, where, part)
    if has_several(settings):
        groups, entries = assign_optimizers(groups, settings, part, OPTIMIZERS)
        builders = {name: partial(_build_member, own, where, part) for name, own in entries.items()}
        build = partial(Combined, builders=builders)
    # A first optimizer shows which options there are, and which rate each group has before it is scaled.
    first = build([group.unscaled() for group in groups])
    if isinstance(first, Combined):
        check_members(first, groups, settings)
    else:
        refuse_unknown_options(groups, settings.groups, first)
    parameters = [group.scaled(first) for group in groups]
    return build(split_by_layer(parameters, scales, first) if scales else parameters)


def _build_member(entry: dict[str, Any], where: str, part: nn.Module, groups: list[Any]) -> Optimizer:
    member = _build_from(entry, where, part, groups)
    if needs_closure(member):
        raise UsageError(
            f"{type(member).__name__} computes the loss again within a step, so it must have all parameters."
        )
    return member


def _build_from(entry: dict[str, Any], where: str, part: nn.Module, parameters: list[Any]) -> Optimizer:
    """Fused, where it can be. `parameters` may be groups."""
    fresh = [dict(item) if isinstance(item, dict) else item for item in parameters]  # an optimizer fills its groups in
    optimizer: Optimizer = build_entry(entry, where, fresh, known=OPTIMIZERS)
    takes = argument_names(parse_entry(entry, where, OPTIMIZERS)[0])  # it may be a function that returns one
    if (takes is None or "fused" in takes) and can_fuse(optimizer, entry, part):
        optimizer = build_entry(entry | {"fused": True}, where, parameters, known=OPTIMIZERS)
        fused_by_us.add(optimizer)
    return optimizer


def build_scheduler(spec: Any, optimizer: Optimizer, steps: int, mode: Callable[[], str]) -> Any:
    """`steps` is how often it will be stepped, and `mode()` tells which way the monitored metric improves."""
    if spec is None:
        return None
    _try_out(spec, optimizer, steps, mode)
    return _build(spec, "optim.scheduler", optimizer, steps, mode)


def _build(spec: Any, where: str, optimizer: Optimizer, steps: int, mode: Callable[[], str]) -> Any:
    def parts(specs: list[Any], lengths: list[int]) -> list[Any]:
        return [_build(part, f"{where}.schedulers.{n}", optimizer, lengths[n], mode) for n, part in enumerate(specs)]

    def sequential(optimizer: Optimizer, schedulers: list[Any], milestones: list[int]) -> Any:
        edges = [0, *milestones] + [steps] * len(schedulers)
        lengths = [max(edges[n + 1] - edges[n], 1) for n in range(len(schedulers))]
        return lr_scheduler.SequentialLR(optimizer, parts(schedulers, lengths), milestones)

    def chained(optimizer: Optimizer, schedulers: list[Any]) -> Any:
        return lr_scheduler.ChainedScheduler(parts(schedulers, [steps] * len(schedulers)))

    def plateau(optimizer: Optimizer, **options: Any) -> Any:
        entry = {"name": lr_scheduler.ReduceLROnPlateau, **options}
        entry = entry if "mode" in entry else entry | {"mode": mode()}
        return build_entry(entry, where, optimizer, known={})

    special = {"SequentialLR": sequential, "ChainedScheduler": chained, "ReduceLROnPlateau": plateau}
    offered = {"T_max": steps}
    if not (isinstance(spec, Mapping) and "steps_per_epoch" in spec):  # OneCycleLR's other way to give its length
        offered["total_steps"] = steps
    known: Any = {**SCHEDULERS, **special}
    if parse_entry(spec, where, known)[0] in _OF_FIVE_STEPS:  # the default of anyone else's total_iters stands
        offered["total_iters"] = steps
    return build_entry(spec, where, optimizer, known=known, offered=offered)


def _try_out(spec: Any, optimizer: Optimizer, steps: int, mode: Callable[[], str]) -> None:
    """Most schedulers check nothing until they step, and by then an earlier run's files would have been moved."""
    groups = [dict(group) for group in optimizer.param_groups]
    if "param_groups" in vars(optimizer):
        stand_in = copy.copy(optimizer)
        stand_in.param_groups = groups
    else:  # a wrapper, whose copy would share the groups of the optimizer inside it
        stand_in = Optimizer(groups, dict(getattr(optimizer, "defaults", {})))
    scheduler = _build(spec, "optim.scheduler", stand_in, steps, mode)
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        with blamed_on("optim.scheduler"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scheduler.step()


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
