"""Logits that are not computed until something needs them all.

The model runs its own code. Its head's product gives a tensor with no memory, which writes down what is done to it, so
long as that treats each token of the vocabulary on its own: scaling, soft-capping, adding LoRA's part. Anything else
gets the real logits. So nothing is assumed about the model, and each call proves anew that chunks give its own loss.

Code that only reads the real logits leaves the loss in chunks, so that watching them changes no bit.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.errors import UsageError
from framework.tasks.chunked_softmax import Formula, Operand, chunked_softmax, operand_gradients
from framework.torch_compat import (
    has_gradient_hooks,
    is_fsdp_hook,
    map_nested_tensors,
    never_compiled,
    tensor_without_memory,
    version_of,
)

# torch's functions and the methods of a tensor, by name.
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "neg")
_POINTWISE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")),
    *("tanh", "sigmoid", "clamp", "float", "to", "type", "type_as", "contiguous", "clone"),
}
_RESHAPES = {"view", "reshape", "flatten"}
_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda", "is_floating_point", "requires_grad"),
    *("__len__", "__hash__", "_base", "_is_view"),
}
# With these, logits or their gradient can be changed unseen.
_ESCAPES = {"data", "__set__", "grad_fn", "data_ptr", "detach_"}
_DEFAULTS_OF_CROSS_ENTROPY = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


class LazyProducts(TorchFunctionMode):
    """For one call of a model. In here, a product with a matrix that has a row for each token gives `LazyLogits`."""

    def __init__(self, vocabulary: int, chunk_size: int, copies_weights: bool) -> None:
        """`copies_weights` is for a head whose weights are freed as soon as it returns."""
        super().__init__()
        self.vocabulary, self.chunk_size, self._copies_weights = vocabulary, chunk_size, copies_weights
        self.has_gradients = torch.is_grad_enabled()
        self.needed_by: str | None = None  # the last function that needed all logits
        self._versions = weakref.WeakKeyDictionary[Formula, tuple[Tensor, int | None]]()  # of the real logits
        self.may_be_written = False  # in a way that no version counts
        self._made: list[weakref.ref[LazyLogits]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        lazy = None
        if not (torch.compiler.is_compiling() or kwargs):
            if func is nn.functional.linear:
                lazy = self._linear(*args)
            elif _name(func) in ("matmul", "__matmul__") and args[1].ndim == 2:
                lazy = self._linear(args[0], args[1].T)
        return func(*args, **kwargs or {}) if lazy is None else lazy

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> "LazyLogits | None":
        weights = [weight] if bias is None else [weight, bias]
        if not all(type(tensor) in (Tensor, nn.Parameter) for tensor in (hidden, *weights)):  # such as quantized ones
            return None
        is_head = weight.ndim == 2 and all(tensor.shape[:1] == (self.vocabulary,) for tensor in weights)
        if not (is_head and hidden.numel()) or torch.is_grad_enabled() != self.has_gradients:
            return None
        with torch.no_grad():
            column = nn.functional.linear(hidden, *(tensor[:1] for tensor in weights))  # in the type of autocast
        operands = [Operand(tensor.to(column.dtype, copy=self._copies_weights), 0) for tensor in weights]
        return self.new(Formula(nn.functional.linear, [Operand(hidden.to(column.dtype), None), *operands]), column)

    def new(self, formula: Formula, column: Tensor) -> "LazyLogits":
        shape = (*column.shape[:-1], self.vocabulary)
        tensors = (operand.tensor for operand in formula.operands())
        lazy: LazyLogits = _AsWhole.apply(formula, shape, column, *tensors)  # type: ignore[no-untyped-call]
        lazy.products, lazy.formula, lazy.column = self, formula, column
        self._made.append(weakref.ref(lazy))
        return lazy

    def _still_lazy(self) -> list["LazyLogits"]:
        return [lazy for made in self._made if (lazy := made()) is not None and lazy.whole is None]

    def compute_all(self, needed_by: str) -> None:
        """All together, because one may be a view of another, which is about to be written to."""
        self.needed_by, lazies = needed_by, self._still_lazy()
        values: dict[Any, Tensor] = {o: o.tensor for lazy in lazies for o in lazy.formula.operands()}
        for lazy in lazies:
            with torch.set_grad_enabled(self.has_gradients), torch.autocast(lazy.column.device.type, enabled=False):
                lazy.whole = lazy.formula.compute(values)
        for formula, whole in values.items():
            if isinstance(formula, Formula) and formula not in self._versions:
                self.watch(formula, whole)

    def watch(self, formula: Formula, whole: Tensor) -> None:
        self._versions[formula] = whole, None if whole.is_inference() else version_of(whole)

    def still_holds(self, formula: Formula) -> bool:
        """Whether no real logits on its way have been written to, or wait for their gradient."""
        watched = [self._versions[part] for part in formula.formulas() if part in self._versions]
        return not self.may_be_written and all(
            version is not None
            and version_of(whole) == version
            and not (whole.retains_grad or has_gradient_hooks(whole, beside=None))
            for whole, version in watched
        )

    def end(self) -> None:
        """A hook may have kept the logits, to read them after the weights have changed."""
        for operand in {operand for lazy in self._still_lazy() for operand in lazy.formula.operands()}:
            operand.tensor = operand.tensor.clone()
        for formula, (whole, version) in self._versions.items():
            formula.was_overwritten = version is not None and version_of(whole) != version
        self._versions.clear()
        self.may_be_written = True


class LazyLogits(Tensor):
    """Stands for logits, with the vocabulary as their last dimension."""

    products: LazyProducts
    formula: Formula
    column: Tensor  # the first of them, which shows the shape and the type that a function gives
    whole: Tensor | None = None  # once something has needed it

    def has_chunks(self) -> bool:
        """Whether its formula is still true."""
        return self.products.still_holds(self.formula)

    def computed(self) -> Tensor:
        """All of them, as a plain tensor."""
        return _with_whole(lambda whole: whole, [self], {})  # type: ignore[no-any-return]

    def softmax_at(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' logits, and the logsumexp at each place."""
        return chunked_softmax(self.formula, targets, self.products.vocabulary, self.products.chunk_size)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = _name(func), kwargs or {}
        lazies = [argument for argument in args if isinstance(argument, LazyLogits)]
        if not lazies:
            return _with_whole(func, args, kwargs)
        products = lazies[0].products
        # FSDP's hook would gather the head's weights for the backward pass, which has copies of them.
        if (name in _METADATA and lazies[0].whole is None) or (name == "register_hook" and is_fsdp_hook(args[1])):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        products.may_be_written |= name in _ESCAPES
        can_wait = torch.is_grad_enabled() == products.has_gradients and all(lazy.has_chunks() for lazy in lazies)
        if not can_wait or (result := _without_whole(lazies[0], func, args, kwargs)) is None:
            return _with_whole(func, args, kwargs)
        if isinstance(result, LazyLogits) and any(lazy.whole is not None for lazy in lazies):
            result.whole = whole = _with_whole(func, args, kwargs)  # now, because those may be written to unseen
            products.watch(result.formula, whole)
        return result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _with_whole(func, args, kwargs or {})


class _AsWhole(torch.autograd.Function):
    """Puts lazy logits into the graph, for the one use that they cannot see: as the input of a user's `Function`."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, shape: Sequence[int], column: Tensor, *tensors: Tensor) -> Tensor:
        ctx.formula, ctx.tensors = formula, tensors  # not saved: activation checkpointing would count them
        return tensor_without_memory(LazyLogits, shape, column.dtype, column.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.formula.was_overwritten:
            raise UsageError(
                "The model writes to its logits in place, and gives them to an autograd Function or a backward hook. "
                "The chunked loss cannot follow that. Set language_model.chunked_loss to False."
            )
        return None, None, None, *operand_gradients(ctx.formula, ctx.tensors, lambda _: gradient)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name  # a property


def _with_whole(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def whole(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, LazyLogits):
            return tensor
        if tensor.whole is None:
            tensor.products.compute_all(_name(func))
        return tensor.whole

    args, kwargs = map_nested_tensors(whole, (args, kwargs))
    return func(*args, **kwargs)


def _without_whole(lazy: LazyLogits, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """None if the function needs all the logits, as far as is known."""
    name = _name(func)
    if any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    if name in _POINTWISE:
        return _pointwise(lazy, functools.partial(func, **kwargs), args)
    if args[0] is not lazy:
        return None
    if name in _RESHAPES or (name == "__getitem__" and _only_slices(args[1])):
        result = func(torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"), *args[1:], **kwargs)
        if result.shape[-1] != lazy.shape[-1] or result.dtype != lazy.dtype or not result.numel():
            return None
        index, shape = args[1:], (*result.shape[:-1], -1)
        return _pointwise(lazy, lambda part: part.reshape(shape) if name in _RESHAPES else func(part, *index), [lazy])
    if name == "logsumexp" and [*args[1:], *kwargs.values()] == [-1]:
        no_targets = torch.zeros_like(lazy.column[..., 0], dtype=torch.int64)
        dtype: torch.dtype = func(lazy.column, -1).dtype
        return lazy.softmax_at(no_targets)[1].to(dtype)  # type: ignore[no-any-return]
    if func is nn.functional.cross_entropy:
        return _cross_entropy(lazy, args[1], kwargs)
    return None


def _only_slices(index: Any) -> bool:
    return all(part is ... or isinstance(part, slice) for part in (index if isinstance(index, tuple) else [index]))


def _pointwise(lazy: LazyLogits, function: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
    arguments, columns = [], []
    for argument in args:
        recorded = column = argument
        if isinstance(argument, LazyLogits):
            recorded, column = argument.formula, argument.column
        elif isinstance(argument, Tensor):
            is_bias = argument.numel() == lazy.shape[-1] and argument.shape[-1] == lazy.shape[-1]
            if not (is_bias or argument.numel() == 1):
                return None
            # A copy, because a chunk is computed later, when the tensor may have been changed or freed.
            recorded = Operand(argument.clone(), -1 if is_bias else None)
            column = recorded.part_of(argument, range(1))
        arguments.append(recorded)
        columns.append(column)
    with torch.no_grad():
        first = function(*columns)
    if not (isinstance(first, Tensor) and first.is_floating_point() and first.device == lazy.device):
        return None
    return lazy.products.new(Formula(function, arguments), first)


def _cross_entropy(lazy: LazyLogits, targets: Tensor, options: Mapping[str, Any]) -> Tensor | None:
    """For a model that computes its own loss, and adds to it."""
    is_plain = all(options[key] == default for key, default in _DEFAULTS_OF_CROSS_ENTROPY.items())
    if not (is_plain and lazy.ndim == 2 and lazy.dtype == torch.float32 and targets.shape == lazy.shape[:1]):
        return None
    (chosen, normalizers), is_target = lazy.softmax_at(targets), targets != options["ignore_index"]
    losses: Tensor = (normalizers - chosen).where(is_target, 0)
    if options["reduction"] == "none":
        return losses
    return losses.sum() if options["reduction"] == "sum" else losses.sum().div(is_target.sum())
