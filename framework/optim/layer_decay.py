"""`optim.layer_decay`: each layer's learning rate is a fixed share of the full one.

The groups that a run would have without the key keep their numbers, and the parameters that get the full rate. Each
lower layer has a group that follows one of those. So the shares hold under any scheduler, even one that sets the rates.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.errors import UsageError, abridge
from framework.nested import plain_name
from framework.optim.groups import rate_in
from framework.optim.layers import layer_depths

logger = logging.getLogger(__name__)

Scales = Mapping[nn.Parameter, tuple[int, float]]  # the depth of each, and its share of the rate


def layer_scales(model: nn.Module, decay: float, key: str) -> Scales:
    depths = layer_depths(model)
    if len(set(depths.values())) < 2:
        raise UsageError(
            f"{key} finds only one layer in the model. Take the key out, or give the rates by name with optim.groups, "
            'like [{"match": "backbone", "lr_scale": 0.1}].'
        )
    return {parameter: (depth, decay**depth) for parameter, depth in depths.items()}


def split_by_layer(groups: list[dict[str, Any]], scales: Scales, unsplit: Optimizer) -> list[dict[str, Any]]:
    """`unsplit` was built from such groups, and knows the rate of one that names none."""
    full, lower = [], []
    for number, group in enumerate(groups):
        by_scale = defaultdict(list)
        for parameter in group["params"]:
            by_scale[scales[parameter]].append(parameter)
        rate = group.get("lr", rate_in(unsplit, group["params"][0]))
        full.append(group | {"params": by_scale.pop((0, 1.0), [])})  # even if empty, because it has the full rate
        for (_, scale), parameters in sorted(by_scale.items()):
            lower.append(group | {"params": parameters, "lr": rate * scale, "follows": number, "layer_scale": scale})
    return full + lower


def is_lower_layer(group: Mapping[str, Any]) -> bool:
    return "follows" in group and "layer_scale" in group


def has_layer_decay(optimizer: Optimizer) -> bool:
    return any(map(is_lower_layer, optimizer.param_groups))


def set_rates_of_layers(optimizer: Optimizer) -> None:
    """After the full rates have changed."""
    groups = optimizer.param_groups
    for group in filter(is_lower_layer, groups):
        group["lr"] = groups[group["follows"]]["lr"] * group["layer_scale"]


def scales_in(optimizers: Iterable[Optimizer]) -> dict[nn.Parameter, float]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {p: group["layer_scale"] if is_lower_layer(group) else 1 for group in groups for p in group["params"]}


def log_layers(optimizers: Iterable[Optimizer], names: Mapping[Any, str]) -> None:
    optimizers = list(optimizers)
    if not any(map(has_layer_decay, optimizers)):
        return
    of_parameter = scales_in(optimizers)
    scales = {plain_name(name): of_parameter[p] for p, name in names.items() if p in of_parameter}
    within, parts = defaultdict(set), defaultdict(list)
    for name, scale in scales.items():
        for path in _paths_to(name):
            within[path].add(scale)
    for name, scale in scales.items():  # each by the largest part that has one scale
        parts[scale].append(next(path for path in _paths_to(name) if len(within[path]) == 1))
    lines = [f"\n  {scale:<9.3g} {abridge(dict.fromkeys(parts[scale]), 6)}" for scale in sorted(parts)]
    logger.info("optim.layer_decay multiplies the learning rate by:%s", "".join(lines))


def _paths_to(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)
