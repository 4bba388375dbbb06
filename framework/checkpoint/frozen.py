"""Leaving frozen weights out of checkpoints, with a fingerprint to know them again by."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.checkpoint.mapped import return_freed_memory
from framework.checkpoint.names import with_plain_names
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.nested import fingerprint, plain_name
from framework.seeding import position_keys
from framework.shards import is_sharded, local, whole

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHUNK = 2**20


class FrozenWeights:
    """The parameters that are frozen once the model is built, which building it again brings back."""

    def __init__(self, model: nn.Module, context: ProcessContext, with_buffers: bool = False) -> None:
        """Sharded ones are gathered, one at a time, so all ranks must make the same calls."""
        state, named = model.state_dict(), model.named_parameters(remove_duplicate=False)
        frozen: dict[str, Any] = {name: parameter for name, parameter in named if not parameter.requires_grad}
        frozen |= quantization_state(model, state)
        if with_buffers:
            frozen |= {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in state}
        self._as_built = {plain_name(name): (_fingerprint_of_whole(t), checksum(t)) for name, t in frozen.items()}
        self._context = context

    def split(self, weights: dict[str, Any]) -> dict[str, str]:
        """Take out of `weights` those that are still as built, and return their fingerprints. A collective.

        A frozen weight can change all the same: it may thaw, or follow a student as a teacher does.
        """
        here = [name not in weights or checksum(weights[name]) != then for name, (_, then) in self._as_built.items()]
        changed = self._context.all_reduce_max(*map(int, here)) if here else []  # waits for every rank's look
        left_out = {}
        for (name, (digest, _)), has_changed in zip(self._as_built.items(), changed, strict=True):
            if not has_changed:
                left_out[name] = digest
                del weights[name]
        return left_out


def _fingerprint_of_whole(tensor: torch.Tensor) -> str:
    digest = fingerprint(whole(tensor))
    if is_sharded(tensor):  # or the gathered weights would add up to the whole model
        return_freed_memory()
    return digest


def quantization_state(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of its state dict that belong to a parameter, like bitsandbytes' `weight.absmax`.

    A layer writes these and cannot load them. They are made when the weight is quantized.
    """
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {
        key: value
        for key, value in state.items()
        if key not in parameters and any(key.rsplit(".", depth)[0] in parameters for depth in (1, 2))
    }


def checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Of this rank's rows, with no copy off the device. Weighted, or small changes could cancel."""
    bits = local(tensor).detach().to_dense().flatten().view(_INTEGERS.get(tensor.element_size(), torch.int32))
    sums = torch.stack([(part * _weights(bits.device)[: len(part)]).sum() for part in bits.split(_CHUNK)])
    return tuple(tensor.shape), *sums.tolist()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(position_keys(0, 0, _CHUNK).view("int64") | 1).to(device)


def recover_frozen(model: nn.Module, fingerprints: Mapping[str, str], path: Path) -> dict[str, Any]:
    """The weights that a checkpoint left out, from the model, provided that they are the very same."""
    if wrong := differing_from(model, fingerprints):
        raise UsageError(
            f"{path} was saved without its frozen weights, and this model's differ from them: {abridge(wrong, 4)}. "
            "Build the model from the same pretrained weights and seed as the run that saved it."
        )
    present = with_plain_names(model.state_dict())
    return {name: present[name] for name in fingerprints}


def differing_from(model: nn.Module, fingerprints: Mapping[str, str]) -> list[str]:
    present = with_plain_names(model.state_dict())
    return [
        name
        for name in fingerprints
        if name not in present or _fingerprint_of_whole(present[name]) != fingerprints[name]
    ]
