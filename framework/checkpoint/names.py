"""Keeping the names of wrappers, such as torch.compile's, out of a state dict's keys."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from framework.nested import plain_name

_OF_DDP = re.compile(r"^(module\.)+")


def with_plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    plain = _renamed(weights, plain_name)
    if versions := getattr(weights, "_metadata", None):  # of a wrapper and its module, the module comes last and stays
        vars(plain)["_metadata"] = _renamed(versions, plain_name)
    return plain


def under_every_name(values: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """`values` are for some of the model's parameters and buffers. One that is tied gets each of its names."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    tensors = {plain_name(name): tensor for name, tensor in named}
    by_tensor = {tensors.get(plain_name(name)): value for name, value in values.items()}
    return {name: by_tensor[tensor] for name, tensor in tensors.items() if tensor in by_tensor}


def named_like(weights: Mapping[str, Any], expected: Mapping[str, Any]) -> Mapping[str, Any]:
    """`weights` under the keys of `expected`, whichever of the two was wrapped. Other keys lose DDP's prefix."""
    if weights.keys() == expected.keys():
        return weights
    weights, keys = with_plain_names(weights), {plain_name(key): key for key in expected}

    def rename(key: str) -> str:
        key = key if key in keys else _OF_DDP.sub("", key)
        return keys.get(key, key)

    renamed, versions = _renamed(weights, rename), getattr(weights, "_metadata", {})
    paths = [path for path in getattr(expected, "_metadata", ()) if plain_name(path) in versions]
    vars(renamed)["_metadata"] = {path: versions[plain_name(path)] for path in paths}
    return renamed


def _renamed(values: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return OrderedDict((rename(key), value) for key, value in values.items())
