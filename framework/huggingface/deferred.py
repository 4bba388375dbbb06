"""Weights that take no memory until they are needed: a tensor that notes what is done to it, and does that later.

transformers and peft build a model from such tensors as from any others. So they rename, fuse, tie and initialise its
weights by their own rules, and afterwards each weight can be computed alone.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from framework.device import CPU
from framework.shards import memory_of
from framework.torch_compat import map_nested_tensors, own_buffers, own_parameters, truncated_normal_replaced

Compute = Callable[[], Tensor]  # each call gives a tensor of its own, which the caller may write to

_aten = torch.ops.aten
_OVERWRITES = (_aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_, _aten.copy_)
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_seeds = ContextVar[Iterator[int] | None]("seeds", default=None)
_is_wanted = ContextVar("is_wanted", default=False)


@contextmanager
def deferring() -> Iterator[None]:
    """In here, a `huggingface` entry may leave its weights deferred. The caller sees to their values."""
    token = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def is_deferring() -> bool:
    return _is_wanted.get()


@dataclass(eq=False)
class _Storage:
    """What a tensor shares with its views. A write replaces `compute` with a function that calls the former one."""

    compute: Compute
    numel: int


class Deferred(Tensor):
    """It passes for a tensor on the CPU. Whatever needs its values at once, such as `item`, computes them."""

    _on_meta: Tensor  # on the meta device
    _shared: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layout: Tensor, storage: _Storage) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=CPU
        )
        tensor._on_meta, tensor._shared = layout, storage
        return tensor

    @classmethod
    def like(cls, tensor: Tensor, compute: Compute) -> "Deferred":
        """`tensor` gives only the shape, the strides and the dtype."""
        layout = torch.empty_like(tensor, device="meta")

        def laid_out() -> Tensor:
            values = compute()
            return (
                values if values.stride() == layout.stride() else torch.empty_like(layout, device="cpu").copy_(values)
            )

        return cls(layout, _Storage(laid_out, layout.numel()))

    def as_of_now(self) -> Compute:
        """Later writes do not change what this gives."""
        compute, layout = self._shared.compute, self._on_meta
        return lambda: _view(compute(), layout)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        deferred = other if isinstance(other, Deferred) else Deferred.like(other, other.detach().clone)
        Tensor.data.__set__(self, deferred)  # type: ignore[attr-defined]
        self._on_meta, self._shared = deferred._on_meta, deferred._shared

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied = self.detach().clone()
        return nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return values_of(self).numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, is_random = kwargs or {}, torch.Tag.nondeterministic_seeded in func.tags
        if func.is_view:
            views = func(args[0]._on_meta, *args[1:], **kwargs)
            return map_nested_tensors(lambda layout: Deferred(layout, args[0]._shared), views)
        if isinstance(target := kwargs.get("out"), Deferred):
            return target.copy_(func(*_computed(args), **_computed(kwargs)))
        if func._schema.is_mutable and isinstance(args[0], Deferred):
            return _write(func, args[0], args[1:], kwargs, is_random, func.overloadpacket in _OVERWRITES)
        device = torch.device(kwargs.get("device") or "cpu")
        if device.type == "meta":
            return _result_on_meta(func, args, kwargs)
        can_wait = device.type == "cpu" and not (is_random or func._schema.is_mutable or _needs_values(func))
        can_wait &= func.overloadpacket is not _aten.new_empty  # scratch space, which `orthogonal_` reshapes in place
        if can_wait and torch.is_tensor(layout := _result_on_meta(func, args, kwargs)):
            later = _later((args, kwargs))
            return Deferred.like(layout, lambda: _call(func, *later()))
        return func(*_computed(args), **_computed(kwargs))


def _call(func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    return func(*args, **kwargs)


def _next_seed() -> int | None:
    seeds = _seeds.get()
    return None if seeds is None else next(seeds)


def _seeded(seed: int | None, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    state = torch.get_rng_state()
    try:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return func(*args, **kwargs)
    finally:
        if seed is not None:
            torch.set_rng_state(state)


def _needs_values(func: Any) -> bool:
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _view(whole: Tensor, layout: Tensor) -> Tensor:
    flat = whole.as_strided((whole.numel(),), (1,)).view(layout.dtype)
    return flat.as_strided(layout.shape, layout.stride(), flat.storage_offset() + layout.storage_offset())


def _result_on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_nested_tensors(lambda t: t._on_meta if isinstance(t, Deferred) else t.to("meta"), (args, kwargs))
    return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _computed(nested: Any) -> Any:
    return map_nested_tensors(values_of, nested)


def _later(arguments: Any) -> Callable[[], Any]:
    """Gives these arguments with the values that their tensors have now."""
    kept = map_nested_tensors(lambda t: _snapshot(t) if isinstance(t, Deferred) else t.detach().clone(), arguments)
    return lambda: _computed(kept)


def _snapshot(tensor: Deferred) -> Deferred:
    return Deferred(tensor._on_meta, _Storage(tensor._shared.compute, tensor._shared.numel))


def _write(func: Any, target: Deferred, args: Any, kwargs: Any, is_random: bool, overwrites: bool) -> Deferred:
    if torch.Tag.inplace_view in getattr(func, "tags", ()):
        raise NotImplementedError(f"{func} would change the shape of a weight that has no values yet.")
    storage, layout, later = target._shared, target._on_meta, _later((args, kwargs))
    before, seed = storage.compute, _next_seed() if is_random else None
    if overwrites and layout.numel() == storage.numel:  # so a layer's own first draw is never made
        before = functools.partial(torch.empty, layout.numel(), dtype=layout.dtype, device="cpu")

    def compute() -> Tensor:
        whole, (args, kwargs) = before(), later()
        _seeded(seed, func, _view(whole, layout), *args, **kwargs)
        return whole

    # A draw that has no seed of its own must take its turn at the global generator, as it would on any tensor.
    storage.compute = compute().clone if is_random and seed is None else compute
    return target


def has_deferred(model: nn.Module) -> bool:
    return any(isinstance(parameter, Deferred) for parameter in model.parameters())


def memory_of_weight(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tied weights, whether or not they are deferred."""
    if isinstance(tensor, Deferred):
        return tensor._shared, tensor.storage_offset(), tensor.stride(), tensor.dtype, tensor.shape
    return memory_of(tensor)


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor, without gradients."""
    with torch.no_grad():
        return tensor.as_of_now()() if isinstance(tensor, Deferred) else tensor.detach()


class _DeferredFactories(TorchFunctionMode):
    """A constructor's `torch.zeros` would fill the memory, long before the model initialises that weight."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and kwargs.get("device") is None and kwargs.keys() <= {"device", "dtype"}:
            layout = func(*args, **kwargs | {"device": "meta"})
            if layout.ndim >= 2 and layout.is_floating_point():
                seed = _next_seed() if func in (torch.rand, torch.randn) else None
                return Deferred.like(layout, lambda: _seeded(seed, func, *args, dtype=layout.dtype, device="cpu"))
        return func(*args, **kwargs)


@contextmanager
def deferred_draws() -> Iterator[None]:
    """In here, each new matrix is deferred, and each draw into one has its own seed. So their order does not matter."""
    replaced = WeakTensorKeyDictionary()  # so that tied weights stay tied

    def defer(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if type(parameter) is not nn.Parameter or parameter.ndim < 2 or parameter.is_meta:
            return parameter
        if parameter not in replaced:
            replaced[parameter] = with_values(parameter, Deferred.like(parameter, parameter.detach().clone))
        return replaced[parameter]  # type: ignore[no-any-return]

    def truncated_normal(draw: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """It looks at what it has drawn, so it is deferred as a whole."""
        if isinstance(tensor, Deferred):
            return _write(draw, tensor, args, kwargs, is_random=True, overwrites=True)
        return draw(tensor, *args, **kwargs)

    # The generator takes 32 bits of a seed. Counting on from a random one gives no two matrices the same.
    token = _seeds.set(itertools.count(int(torch.randint(2**32, (), device="cpu"))))
    try:
        with (
            nn.modules.module.register_module_parameter_registration_hook(defer),  # type: ignore[arg-type]
            truncated_normal_replaced(truncated_normal),
            _DeferredFactories(),
        ):
            yield
    finally:
        _seeds.reset(token)


def with_values(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    replacement = nn.Parameter(values, parameter.requires_grad)
    own = ("_on_meta", "_shared", "_is_param") if isinstance(parameter, Deferred) else ()
    # Attributes such as "no weight decay".
    vars(replacement).update({name: value for name, value in vars(parameter).items() if name not in own})
    return replacement


def compute_deferred(model: nn.Module, with_parameters: bool = True) -> None:
    """Give its buffers and other tensors their values, and perhaps its parameters."""
    computed: dict[Tensor, Tensor] = {}
    for module in model.modules():
        tables: list[Any] = [own_buffers(module), vars(module), own_parameters(module) if with_parameters else {}]
        for table in tables:
            for name, tensor in table.items():
                if isinstance(tensor, Deferred) and (with_parameters or not isinstance(tensor, nn.Parameter)):
                    if tensor not in computed:
                        values = values_of(tensor)
                        computed[tensor] = with_values(tensor, values) if isinstance(tensor, nn.Parameter) else values
                    table[name] = computed[tensor]
