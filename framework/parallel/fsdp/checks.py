"""What works on a whole model and would go wrong on a sharded one, refused as early as it can be seen."""

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn, optim

from framework.errors import UsageError
from framework.nested import plain_name
from framework.optim.muon import Muon
from framework.parallel.fsdp.units import Unit
from framework.parallel.reducer import with_inputs
from framework.shards import Sharding, is_sharded, local
from framework.source.usage import usage_of
from framework.torch_compat import BACKWARD_HOOKS, has_gradient_hooks, hooks_of, map_nested_tensors, version_of

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
SAME_ON_SHARDS = (*ELEMENTWISE, Muon)
NOT_FUSED_ON_SHARDS = (optim.SGD, optim.Adagrad)  # torch can run only Adam's and AdamW's fused kernels on shards
# torch's optimizers that cannot step sharded weights, each with the reason. A subclass may have mended that.
_NEED_WHOLE_WEIGHTS = {
    optim.Adafactor: "averages over a weight's rows in a way that torch cannot do when they are on several processes",
    optim.Rprop: "assigns through a mask, which torch cannot do with a sharded tensor",
}
_OUTSIDE_ITS_UNIT = (
    "A unit of the sharded model has its weights only while the unit itself is called, and this code uses them at "
    "another time, as by calling a part of it. Name smaller modules in distributed.shard.modules, or leave that one "
    "out. For a penalty on all weights, use the optimizer's weight_decay."
)


def check_model(model: nn.Module, trainer_attributes: Mapping[str, Any]) -> None:
    """Before it is sharded."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
            raise UsageError(
                f"{path or 'The model'} has sparse or max_norm, so it cannot be sharded. Drop that option, or "
                "distributed.shard."
            )
    parameters = set(model.parameters())
    for name, value in trainer_attributes.items():
        if any(isinstance(member, nn.Parameter) and member in parameters for member in _members(value)):
            raise UsageError(
                f"build_model has put a parameter of the model into self.{name}, and sharding replaces every "
                "parameter. Keep its module there instead."
            )
    _refuse_hooks(model, are_ours=False)


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else [value]


def check_training(model: nn.Module, optimizers: Iterable[optim.Optimizer], bitwise: bool) -> None:
    _refuse_hooks(model, are_ours=True)
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, optim.LBFGS):
            raise UsageError(
                "LBFGS needs all weights as one vector. Choose another optimizer, or drop distributed.shard."
            )
        if cause := _NEED_WHOLE_WEIGHTS.get(type(optimizer)):
            raise UsageError(f"{name} {cause}. Choose another optimizer, such as AdamW, or drop distributed.shard.")
        has_complex = any(p.is_complex() and is_sharded(p) for group in optimizer.param_groups for p in group["params"])
        if has_complex and type(optimizer) is not optim.SGD:
            raise UsageError(
                f"{name} would update only a copy of a complex weight that is sharded. Keep the weight as real numbers "
                "and call torch.view_as_complex on it in forward, or drop distributed.shard."
            )
        if bitwise and type(optimizer) not in SAME_ON_SHARDS:
            raise UsageError(
                f"With train.bitwise and distributed.shard, an optimizer must update each element by itself, and "
                f"Samerun does not know that of {name}. Turn one of them off, or choose Muon or one of torch's "
                f"{', '.join(kind.__name__ for kind in ELEMENTWISE)}."
            )
        is_fused = any(group.get("fused") for group in optimizer.param_groups)
        if is_fused and isinstance(optimizer, NOT_FUSED_ON_SHARDS):
            raise UsageError(f"torch cannot run a fused {name} on a sharded model. Take fused out.")
        if bitwise and is_fused:
            raise UsageError(
                f"A fused {name} rounds differently on shards, which train.bitwise forbids. Take fused out."
            )


def _refuse_hooks(model: nn.Module, are_ours: bool) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim and has_gradient_hooks(parameter, beside=_refuse_gradient if are_ours else None):
            raise UsageError(
                f"{plain_name(name)} has a gradient hook, which a sharded model would never call. Change the gradient "
                "in before_update instead."
            )
    for path, module in model.named_modules():
        usage = usage_of(hook for _, hook in hooks_of(module, BACKWARD_HOOKS))
        writes = "grad" in usage.attributes and usage.written & {"grad", "data"}
        if writes or usage.global_names & {"clip_grad_norm_", "clip_grad_value_"}:
            raise UsageError(
                f"A backward hook of {plain_name(path) or 'the model'} changes a .grad, and a sharded model has its "
                "gradients only after the backward pass. Change them in before_update instead."
            )


def refuse_gradients_on_shards(unit: Unit) -> None:
    """Such a gradient would be of one rank's micro-batch alone."""
    for parameter in unit.parameters:
        if parameter.is_floating_point():
            parameter.requires_grad_(True).register_hook(_refuse_gradient)
            parameter.requires_grad_(False)


def _refuse_gradient(gradient: torch.Tensor) -> NoReturn:
    raise UsageError(_OUTSIDE_ITS_UNIT)


def refusing_backward(output: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """The output of a call that had no graph. A gradient of these inputs would silently lack the call's share."""

    def refuse(gradient: torch.Tensor) -> NoReturn:
        raise UsageError(
            "A gradient cannot pass through a sharded model that was called here. Call the model and take the gradient "
            "in compute_loss, in eval_step, or in a function that you give to step.map."
        )

    def tied_to_inputs(tensor: torch.Tensor) -> torch.Tensor:
        if (tied := with_inputs(tensor, inputs)).requires_grad:
            tied.register_hook(refuse)
        return tied

    return map_nested_tensors(tied_to_inputs, output)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "DTensor" not in str(error):
            raise
        raise UsageError(f"{_OUTSIDE_ITS_UNIT}\ntorch says: {error}") from error


@contextmanager
def optimizer_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        if isinstance(error, UsageError) or not any(name.startswith("torch.distributed.tensor") for name in modules):
            raise
        raise UsageError(
            "The optimizer does something that torch cannot do with sharded tensors. Choose another, such as AdamW, "
            f"or drop distributed.shard.\ntorch says: {error!r}"
        ) from error


class WriteCheck:
    """A forward pass that writes to a weight writes to a gathered copy, which is then freed.

    A write through `.data` leaves no trace but the values. Comparing those waits for the device, so only a launch's
    first micro-batch does.
    """

    def __init__(self, model: nn.Module, sharding: Sharding) -> None:
        self._model, self._sharding = model, sharding
        self._versions: dict[Unit, list[int]] = {}
        self._compares_values = True

    def before(self, unit: Unit) -> None:
        self._versions[unit] = list(map(version_of, unit.gathered))

    def after(self, unit: Unit) -> None:
        for slots, shard, gathered, version in zip(
            unit.slots, unit.parameters, unit.gathered, self._versions[unit], strict=True
        ):
            if version_of(gathered) != version or (self._compares_values and self._differ(shard, gathered)):
                module, name = slots[0]
                path = next(path for path, other in self._model.named_modules() if other is module)
                fix = "Make it a buffer, or change it in after_step."
                if path.endswith(".base_layer"):  # as peft does for the experts and the router of a mixture
                    fix = 'Name only linear layers in the "target_modules" of LoRA, like ["q_proj", "v_proj"].'
                raise UsageError(
                    f"The forward pass writes to {plain_name(f'{path}.{name}').lstrip('.')}, and a sharded model would "
                    f"lose that. {fix}"
                )

    def end_pass(self) -> None:
        self._compares_values = False

    def _differ(self, shard: nn.Parameter, gathered: nn.Parameter) -> bool:
        assert is_sharded(shard)
        rows = gathered.detach()[self._sharding.rows(len(gathered))]
        return not torch.allclose(rows, local(shard).to(rows), rtol=0, atol=0, equal_nan=True)
