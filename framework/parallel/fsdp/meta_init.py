"""Only rank 0 builds the model with its weights. The other ranks build it with empty parameters, on the meta device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary, WeakTensorKeyDictionary

from framework.distributed.context import ProcessContext
from framework.distributed.launchers import placement
from framework.errors import UsageError, abridge
from framework.huggingface.deferred import Deferred, is_deferring, with_values
from framework.seeding import generator_states, set_generator_states
from framework.torch_compat import map_nested_tensors, own_buffers, own_parameters

_FIX = "If every process has the memory to build the whole model, set distributed.shard.meta_init to false."
_MOVES = (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu)
# An empty parameter names the device that it has on rank 0, by which transformers chooses its kernels. So does a copy.
_former_devices = WeakIdKeyDictionary()  # by storage


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers and other tensors their values, which constructors read."""
    emptied = WeakTensorKeyDictionary()  # so that tied weights stay tied

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        would_be_computed = isinstance(parameter, Deferred) and not is_deferring()
        if not (type(parameter) is nn.Parameter or would_be_computed) or parameter.is_meta:
            return parameter
        if parameter not in emptied:
            emptied[parameter] = with_values(parameter, parameter.detach().to("meta"))
            _former_devices[emptied[parameter].untyped_storage()] = parameter.device
        return emptied[parameter]  # type: ignore[no-any-return]

    try:
        with (
            nn.modules.module.register_module_parameter_registration_hook(empty),  # type: ignore[arg-type]
            _StayOnMeta(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            yield
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
        raise UsageError(
            f"Building the model needs the values of its weights, which under sharding only rank 0 has ({error}). "
            f"{_FIX}"
        ) from error


class _StayOnMeta(TorchFunctionMode):
    """Lets `build_model` move the model to a device, load weights into it, and call it on a sample."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks_device = getattr(func, "__self__", None) is torch.Tensor.device
        if (asks_device or func is torch.Tensor.clone) and (device := _former_device(args[0])):
            if asks_device:
                return device
            _former_devices[(copied := func(*args, **kwargs or {})).untyped_storage()] = device
            return copied
        tensors: list[torch.Tensor] = []
        map_nested_tensors(tensors.append, (args, kwargs))
        if func in _MOVES and args[0].is_meta:
            return args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs or {}).dtype)
        if func not in _MOVES and len({tensor.is_meta for tensor in tensors}) == 2:
            args, kwargs = map_nested_tensors(lambda t: t if nn.parameter.is_lazy(t) else t.to("meta"), (args, kwargs))
        return func(*args, **kwargs or {})


def _former_device(tensor: torch.Tensor) -> torch.device | None:
    is_empty = not nn.parameter.is_lazy(tensor) and tensor.is_meta and tensor.layout == torch.strided
    return _former_devices.get(tensor.untyped_storage()) if is_empty else None


def take_rest_from_rank_zero(
    model: nn.Module, others: Mapping[str, nn.Module], context: ProcessContext, is_checked: bool
) -> None:
    """All that may follow from the weights, or from the random draws that made them. A collective.

    `others` are modules that the trainer keeps beside the model. They are not sharded, so they get their weights too.
    A plain number may rightly differ by rank, so with `is_checked` those are compared, and never copied.
    """
    roots, sharded = nn.ModuleDict({"model": model, **others}), set(model.parameters())
    modules = dict(roots.named_modules())
    tensors = {(path, *slot): t for path, module in modules.items() for slot, t in _tensors(module) if t not in sharded}
    facts = {name: (p.shape, p.dtype) for name, p in model.named_parameters("model")}
    facts |= _numbers(modules) if is_checked else ()
    on_host, their_facts, generators = context.on_main(  # waits for rank 0 to build the model
        lambda: (
            {slot: (t.detach().cpu(), t.is_cpu) for slot, t in tensors.items()},
            facts,
            generator_states(context.device),
        )
    )
    mine = [name for name in facts | their_facts if not _agree(facts.get(name), their_facts.get(name))]
    for rank, differing in enumerate(context.all_gather_object(mine)):  # so that all ranks end together
        if differing:
            raise UsageError(
                f"Rank {rank} has built another model than rank 0, which alone draws the weights of a sharded one: "
                f"{abridge(differing, 4)} differs. If that is drawn at random, make it a tensor. {_FIX}"
            )
    set_generator_states(generators, context.device)
    for (path, kind, name), (value, is_cpu) in on_host.items() if not context.is_main else ():
        own, value = tensors.get((path, kind, name)), value if is_cpu else value.to(context.device)
        if own is not None and (own.device, own.shape, own.dtype) == (value.device, value.shape, value.dtype):
            if not torch.equal(own, value):  # not every tensor can be written to
                own.detach().copy_(value)
        elif isinstance(own, nn.Parameter):
            setattr(modules[path], name, with_values(own, value))
        else:
            (own_buffers if kind == "buffer" else vars)(modules[path])[name] = value


def _tensors(module: nn.Module) -> Iterable[tuple[tuple[str, str], torch.Tensor]]:
    tables: dict[str, Any] = {
        "parameter": own_parameters(module),
        "buffer": own_buffers(module),
        "attribute": vars(module),
    }
    return (((kind, name), v) for kind, table in tables.items() for name, v in table.items() if torch.is_tensor(v))


def _numbers(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    for path, module in modules.items():
        for name, value in vars(module).items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            members = value if isinstance(value, list | tuple) and value else [value]
            if all(type(member) in (int, float) and member == member for member in members):
                yield f"{path}.{name}", value


def _agree(mine: Any, of_rank_zero: Any) -> bool:
    return bool(mine == of_rank_zero or (of_rank_zero == 0 and mine in (placement().rank, placement().local_rank)))
