"""Every use of torch's private parts, and of those that differ between its versions.

tests/test_torch_compat.py has a test for each, which fails when torch changes it.
"""

import copy
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker

F = TypeVar("F", bound=Callable[..., Any])

HAS_ACCELERATOR_API = hasattr(torch, "accelerator")
HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")  # the new way to ask for TF32
CAN_ALLOW_NUMPY = torch.__version__ >= "2.6"  # in a load with weights_only. TorchVersion compares as a version.
TORCH_FOR_SHARDING = "2.10"
CAN_SHARD = torch.__version__ >= TORCH_FOR_SHARDING
# On torch 2.3, importing torch._dynamo then counts the GPUs for good.
CACHES_DEVICE_COUNT = hasattr(torch.cuda.device_count, "cache_clear")

ITEM = torch.ops.aten._local_scalar_dense.default  # what `item`, `float` and `bool` of a tensor come down to
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default  # of a GradScaler
LossModule = nn.modules.loss._Loss
NormModule = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm
BatchNormModule = nn.modules.batchnorm._BatchNorm

# A module's own live tables. Unlike `named_buffers`, they include what is registered as None.
own_buffers: Callable[[nn.Module], dict[str, torch.Tensor | None]] = operator.attrgetter("_buffers")
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = operator.attrgetter("_parameters")
non_persistent_names: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
local_tensor: Callable[[torch.Tensor], torch.Tensor] = operator.attrgetter("_local_tensor")  # of a DTensor
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # counts the writes to a tensor
# Where a module keeps what is not in its plain attributes, and the rest that every module has.
PARAMETERS, BUFFERS, CHILDREN, CACHE_NAMES = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
MODULE_WIRING = frozenset({*vars(nn.Module()), "_compiled_call_impl"}) - {"training"}
MODULE_WIRING -= {PARAMETERS, BUFFERS, CHILDREN, CACHE_NAMES}

# What torch.compile's wrapper and that of activation checkpointing add to the paths of their modules.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def hooks_of(
    owner: nn.Module | torch.Tensor, tables: Sequence[str] = (*FORWARD_HOOKS, *BACKWARD_HOOKS)
) -> list[tuple[int, Any]]:
    """Each with a number that no other hook has."""
    return [item for table in tables for item in (getattr(owner, table, None) or {}).items()]


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def foreach_norm(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(list(tensors)))


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """All their elements in one vector, with no call from Python for each."""
    with _views_untracked():  # autograd's record of a view of each would be half of the work
        return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


_views_untracked = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)  # torch 2.3 has none


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """Copies nothing until one of the two is written to, if torch has allocated the memory."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # it is NumPy's, for example
        return tensor.clone()


def is_unwritten(tensor: torch.Tensor, clone: torch.Tensor) -> bool:
    """Whether it still shares its memory with this lazy clone. Asking for `data_ptr` would count as a write."""
    return bool(torch._C._data_address(tensor) == torch._C._data_address(clone))  # type: ignore[attr-defined]


def first_in_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Of the nodes that are ready, autograd runs the newest. From now on it takes this tensor's for that."""
    if tensor.grad_fn is not None:
        tensor.grad_fn._set_sequence_nr(2**62)  # type: ignore[attr-defined]
    return tensor


def has_own_loading(module: nn.Module) -> bool:
    """Whether loading a state dict into it runs any code but torch's, which only copies."""
    methods = (module.load_state_dict, module._load_from_state_dict, module.set_extra_state)
    is_torchs = all(getattr(method, "__module__", "").startswith("torch.nn.") for method in methods)
    return bool(module._load_state_dict_pre_hooks) or not is_torchs


def foreach_mul_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_clamp_(tensors: list[torch.Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, it has a child that appears twice under both names."""
    return module._modules


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, versions: dict[str, Any], *problems: list[str]
) -> None:
    """Not its children's. It adds to the lists of missing keys, of unexpected keys and of errors."""
    module._load_from_state_dict(state, prefix, versions, True, *problems)


def after_loading(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))


def compile_in_place(model: nn.Module, arguments: Mapping[str, Any], name: str = "the model") -> None:
    """Through a function of ours: `model.compile()` starts in torch's own code, and passes over a Sequential."""
    model._compiled_call_impl = CompiledForward(lambda *a, **k: model._call_impl(*a, **k), arguments, name)


class CompiledForward:
    """To stand in for a module's `forward`, which leaves its hooks outside the graph."""

    def __init__(self, eager: Callable[..., Any], arguments: Mapping[str, Any], name: str | None = None) -> None:
        """torch keeps graphs by the function's code, and only a few for each. Those of a `name` are kept apart."""
        self.__wrapped__, self.was_called = eager, False
        self.is_full_graph = bool(arguments.get("fullgraph"))

        def forward(*args: Any, **kwargs: Any) -> Any:
            return eager(*args, **kwargs)

        if name is not None:
            forward.__code__ = _named_code(forward.__code__, name)
        self._compiled = torch.compile(forward, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self._compiled(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module runs uncompiled. The compiled function would use the original's weights."""
        return copy.deepcopy(self.__wrapped__, memo)


@functools.cache
def _named_code(code: CodeType, name: str) -> CodeType:
    return code.replace(co_name=re.sub(r"\W", "_", f"forward_of_{name}"))


def compiled_parts(model: nn.Module) -> list[CompiledForward]:
    found = [vars(model).get("_compiled_call_impl"), *(vars(module).get("forward") for module in model.modules())]
    return [part for part in found if isinstance(part, CompiledForward)]


def may_be_one_graph(model: nn.Module) -> bool:
    """Whether it is compiled as a whole with `fullgraph`, or by the user, whose arguments cannot be seen."""
    call = vars(model).get("_compiled_call_impl")
    return unwrapped(model) is not model or (call is not None and getattr(call, "is_full_graph", True))


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """torch picks its kernels by the shapes that it has seen, so other compiled calls would change training's."""
    # Taking the attribute away leaves the class's None.
    compiled = {
        m: vars(m).pop("_compiled_call_impl") for m in (model, *model.children()) if "_compiled_call_impl" in vars(m)
    }
    blocks = {m: forward for m in model.modules() if isinstance(forward := vars(m).get("forward"), CompiledForward)}
    for block, forward in blocks.items():
        block.forward = forward.__wrapped__
    try:
        yield
    finally:
        for block, forward in blocks.items():
            block.forward = forward
        for module, call in compiled.items():
            module._compiled_call_impl = call


def never_compiled(function: F) -> F:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def inductor_uses_cuda_graphs() -> bool:
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def ddp_splits_graphs() -> bool:
    """Whether torch.compile cuts a graph at each of DDP's buckets."""
    from torch._dynamo import config

    return config.optimize_ddp in (True, "ddp_optimizer")


def set_ddp_splits_graphs(splits: bool) -> None:
    from torch._dynamo import config

    config.optimize_ddp = splits


def ddp_without_buffer_sync() -> dict[str, Any]:
    """DDP's argument for that."""
    is_renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def extend_timeout(group: Any, timeout: timedelta) -> None:
    """Let the collectives of a group that exists wait at least this long. Of torch's back ends, gloo and NCCL can."""
    for backend in map(group._get_backend, group._device_types):
        if hasattr(backend, "_set_default_timeout") and backend.options._timeout < timeout:
            backend._set_default_timeout(timeout)


@contextmanager
def extended_timeout(group: Any, timeout: timedelta) -> Iterator[None]:
    """`extend_timeout` for a while."""
    backends = [b for b in map(group._get_backend, group._device_types) if hasattr(b, "_set_default_timeout")]
    earlier = [backend.options._timeout for backend in backends]
    extend_timeout(group, timeout)
    try:
        yield
    finally:
        for backend, its_own in zip(backends, earlier, strict=True):
            backend._set_default_timeout(its_own)


@contextmanager
def worker_info_hidden() -> Iterator[int]:
    """Makes `get_worker_info()` give None, and gives the worker's number."""
    info = get_worker_info()
    worker._worker_info = None
    try:
        yield info.id if info else 0
    finally:
        worker._worker_info = info


@contextmanager
def worker_info_of(number: int, dataset: Any) -> Iterator[None]:
    """In a loader worker, makes `get_worker_info()` tell of that worker and that dataset."""
    if (info := get_worker_info()) is not None:
        worker._worker_info = other = copy.copy(info)
        object.__setattr__(other, "id", number)
        object.__setattr__(other, "dataset", dataset)
    try:
        yield
    finally:
        worker._worker_info = info


def map_nested_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Through a call's arguments. Anything that is no tensor stays."""
    return _pytree.tree_map_only(torch.Tensor, convert, value)


def tensor_without_memory(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An instance of a subclass of Tensor, whose `__torch_dispatch__` must do every operation."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore[no-any-return]


def grad_fn_of(tensor: torch.Tensor) -> Any:
    """Without a subclass of Tensor hearing of it."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.grad_fn


def has_gradient_hooks(tensor: torch.Tensor, beside: Any) -> bool:
    hooks = [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]
    return any(hook is not beside for hook in hooks)


def spare_hooks_absent_gradients(tensors: Sequence[torch.Tensor]) -> None:
    """For a tensor that is in the graph and gets no gradient, torch calls its hooks with None, which few expect."""
    for hooks in filter(None, map(operator.attrgetter("_backward_hooks"), tensors)):
        hooks.update({key: _UnlessAbsent(hook) for key, hook in hooks.items() if not isinstance(hook, _UnlessAbsent)})
    for tensor in filter(operator.attrgetter("_post_accumulate_grad_hooks"), tensors):
        later: Any = tensor._post_accumulate_grad_hooks
        if new := {key: hook for key, hook in later.items() if not isinstance(hook, _AfterArrival)}:
            tensor.register_hook(witness := _UnlessAbsent(lambda gradient: None))
            later.update({key: _AfterArrival(hook, witness) for key, hook in new.items()})


class _UnlessAbsent:
    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook, self.has_arrived = hook, True

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        self.has_arrived = gradient is not None
        return None if gradient is None else self._hook(gradient)


class _AfterArrival:
    """A hook that runs after accumulation cannot see whether anything was added, so it asks one that runs before."""

    def __init__(self, hook: Callable[[torch.Tensor], None], witness: _UnlessAbsent) -> None:
        functools.update_wrapper(self, hook)
        self._hook, self._witness = hook, witness

    def __call__(self, tensor: torch.Tensor) -> None:
        if self._witness.has_arrived:
            self._hook(tensor)


def forget_fused(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer tells the loss scaler to leave the unscaling to it."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def all_gather_into(output: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, mine, group=group)


def reduce_scatter_into(output: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup) -> Any:
    """Returns the work to wait for."""
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(output, mine, group=group, async_op=True)


def class_name(module: nn.Module) -> str:
    """As the user wrote it. FSDP gives a unit a class of its own making."""
    kind = type(module)
    return (kind.__bases__[1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


def sharded_like(parameter: Any, rows: torch.Tensor) -> torch.Tensor:
    """A DTensor around `rows`. `from_local` would move offloaded ones to the device."""
    return type(parameter)(rows, parameter._spec, requires_grad=False)  # type: ignore[no-any-return]


def override_for_dtensors(
    handlers: Mapping[Any, Callable[[Any, Any, Any], Any]], applies: Callable[[Any], bool]
) -> None:
    """By operation. Each takes that, its arguments and its keyword arguments.

    A call whose first argument `applies` does not accept is left to torch.
    """
    from torch.distributed.tensor import DTensor

    table = DTensor._op_dispatcher._custom_op_handlers

    def dispatch(torchs: Any, operation: Any, args: Any, kwargs: Any) -> Any:
        if applies(args[0]):
            return handlers[operation](operation, args, kwargs)
        if torchs is not None:
            return torchs(operation, args, kwargs)
        ours = table.pop(operation)
        try:
            return operation(*args, **kwargs)
        finally:
            table[operation] = ours

    table.update({operation: functools.partial(dispatch, table.get(operation)) for operation in handlers})


def before_dtensor_data_is_set(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """`check` gets both sides of each `dtensor.data = value`, which leaves the DTensor's values as they were."""
    from torch.distributed.tensor import DTensor

    torchs: Any = DTensor.data

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        check(tensor, value)
        torchs.__set__(tensor, value)

    DTensor.data = property(torchs.__get__, assign)  # type: ignore[assignment]


def fsdp_all_gather_input(unit: Any) -> torch.Tensor:
    """The bytes that this rank gives to a unit's all-gather, whether or not it has the unit gathered itself."""
    group = unit._get_fsdp_state()._fsdp_param_group
    shards = [p._sharded_param_data.to(group.device, p.param_dtype, non_blocking=True) for p in group.fsdp_params]
    return torch.cat([shard.view(torch.uint8) for shard in shards])


def is_fsdp_hook(hook: Any) -> bool:
    """The one that FSDP registers on the outputs of a unit."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


def fsdp_disown(module: nn.Module) -> None:
    """Take FSDP's mark off a module, by which transformers chooses ways of its own to keep the ranks in step."""
    vars(module).pop("_is_fsdp_managed_module", None)


def fsdp_end_pass(root: Any) -> None:
    """What FSDP does after a backward pass. Without it, the order of a pass that had none steers later prefetches."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def is_normalisation(module: nn.Module) -> bool:
    """One that uses the batch's statistics in train mode."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


@contextmanager
def truncated_normal_replaced(replacement: Callable[..., torch.Tensor]) -> Iterator[None]:
    """`trunc_normal_` calls this, with torch's own function first. Unlike its siblings, it asks no tensor subclass."""
    own = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = lambda *args, **kwargs: replacement(own, *args, **kwargs)
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = own
