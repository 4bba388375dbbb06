"""Handing a model to FSDP, unit by unit."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from framework.config.settings import ShardSettings
from framework.distributed.context import ProcessContext
from framework.huggingface.deferred import values_of, with_values
from framework.parallel.blocks import Blocks
from framework.parallel.numerics import HALF_DTYPES
from framework.shards import Sharding
from framework.torch_compat import own_parameters

Slot = tuple[nn.Module, str]  # a parameter's module, and its name there


class Root(nn.Module):
    """FSDP wraps the trainer's method and not the model, so that the method may call any submodule, or `generate`.

    This unit has every weight that is in no other, or is tied between two. They stay gathered for the whole call.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


@dataclass(eq=False)
class Unit:
    """A module whose weights are gathered and freed together."""

    name: str
    module: Any  # an FSDPModule, once it is sharded
    slots: list[list[Slot]] = field(default_factory=list)  # for each parameter. A tied one has several.
    parameters: list[nn.Parameter] = field(default_factory=list)  # the shards, which the optimizer has
    gathered: list[nn.Parameter] = field(default_factory=list)  # what stands in for each in forward and backward

    def in_place_now(self) -> list[nn.Parameter]:
        return [getattr(*slots[0]) for slots in self.slots]


def find_units(model: nn.Module, blocks: Blocks) -> tuple[list[Unit], list[list[Slot]]]:
    """The units, each after those inside it and the root last, and the parameters that have no rows to split."""
    root = Root(model)
    units = {module: Unit(path, module) for module, path in blocks.items()}
    units[root] = Unit("the weights outside the units", root)
    slots, owners = defaultdict[nn.Parameter, list[Slot]](list), defaultdict[nn.Parameter, set[Unit]](set)
    in_order: dict[Unit, None] = {}

    def visit(module: nn.Module, unit: Unit) -> None:
        unit = units.get(module, unit)
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                slots[parameter].append((module, name))
                owners[parameter].add(unit)
        for child in module.children():
            visit(child, unit)
        if unit.module is module:
            in_order[unit] = None

    visit(root, units[root])
    replicated = []
    for parameter, places in slots.items():
        if parameter.ndim == 0 or parameter.numel() == 0:
            replicated.append(places)
        elif len(owners[parameter]) == 1:
            owners[parameter].pop().slots.append(places)
        else:
            root.register_parameter(name := f"tied_{len(own_parameters(root))}", parameter)  # or FSDP may not find it
            units[root].slots.append([*places, (root, name)])
    return [unit for unit in in_order if unit.slots or unit.module is root], replicated


def take_from_rank_zero(parameters: Sequence[list[Slot]], context: ProcessContext) -> None:
    """Put rank 0's values of these parameters on every rank's device. A collective."""
    for slots in parameters:
        old = getattr(*slots[0])
        values = torch.empty(old.shape, dtype=old.dtype, device=context.device)
        if context.is_main:
            values.copy_(values_of(old))  # a deferred weight is read or drawn only now
        dist.broadcast(values.view(-1).view(torch.uint8), 0)  # waits for rank 0's weights
        new = with_values(old, values)
        for module, name in slots:
            setattr(module, name, new)


def shard(unit: Unit, sharding: Sharding, settings: ShardSettings, context: ProcessContext) -> None:
    """A collective. No device has more than this unit's weights whole."""
    take_from_rank_zero(unit.slots, context)
    originals = unit.in_place_now()
    attributes = [dict(vars(parameter)) for parameter in originals]
    offloads = settings.cpu_offload and context.on_accelerator
    fully_shard(
        unit.module,
        mesh=sharding.mesh,
        reshard_after_forward=settings.reshard_after_forward and not isinstance(unit.module, Root),
        mp_policy=MixedPrecisionPolicy(HALF_DTYPES.get(settings.param_dtype or ""), cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy() if offloads else OffloadPolicy(),
        ignored_params=set(unit.module.parameters()) - set(originals),
    )
    unit.parameters = unit.in_place_now()
    for parameter, of_original in zip(unit.parameters, attributes, strict=True):
        vars(parameter).update(of_original)
