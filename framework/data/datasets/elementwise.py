"""Targets in the shape of the outputs, for losses and metrics that compare the two value by value.

torch broadcasts (N,) against (N, 1) to (N, N), so that every output is pulled towards every target.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from framework.data.datasets.class_numbers import kind_of
from framework.errors import UsageError

_REGRESSION = {
    nn.HuberLoss: functional.huber_loss,
    nn.L1Loss: functional.l1_loss,
    nn.MSELoss: functional.mse_loss,
    nn.PoissonNLLLoss: functional.poisson_nll_loss,
    nn.SmoothL1Loss: functional.smooth_l1_loss,
}
_LOSSES = _REGRESSION | {
    nn.BCELoss: functional.binary_cross_entropy,
    nn.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
    nn.HingeEmbeddingLoss: functional.hinge_embedding_loss,
    nn.KLDivLoss: functional.kl_div,
    nn.SoftMarginLoss: functional.soft_margin_loss,
}
_KINDS = (*_LOSSES, *_LOSSES.values())
# torch's functions and operators that broadcast, without their underscores.
_OPERATIONS = {
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide", "pow"),
    *("radd", "rsub", "rmul", "rdiv", "rtruediv", "rpow", "iadd", "isub", "imul", "idiv", "itruediv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isclose", "and", "or", "xor", "logical_and", "logical_or", "logical_xor"),
    *("max", "min", "maximum", "minimum", "where", "xlogy", "dist", "broadcast_tensors"),
    "gaussian_nll_loss",
}


def is_elementwise(criterion: Any) -> bool:
    return kind_of(criterion) in _KINDS


def is_regression(criterion: Any) -> bool:
    return isinstance(criterion, tuple(_REGRESSION)) or kind_of(criterion) in _REGRESSION.values()


def differ_by_ones(targets: Tensor, outputs: Tensor) -> bool:
    """Whether they have the same values a sample, and one has axes of length 1 that the other lacks."""
    if targets.shape == outputs.shape or (targets.shape[:1] != outputs.shape[:1] and targets.numel() > 1):
        return False
    return [side for side in targets.shape if side != 1] == [side for side in outputs.shape if side != 1]


def shaped_like(targets: Tensor, outputs: Tensor) -> Tensor:
    if differ_by_ones(targets, outputs):
        return targets.reshape(outputs.shape)
    if targets.shape != outputs.shape:
        raise UsageError(
            f"The model's outputs have shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, but the "
            "loss compares them value by value. Give the model one output for each value of a target. For class "
            'numbers, set criterion to "CrossEntropyLoss".'
        )
    return targets


def call_matched(function: Callable[[Tensor, Tensor], Any], outputs: Tensor, targets: Any) -> Any:
    """For a function of the user's own. It may squeeze the outputs itself, so its targets cannot be reshaped ahead."""
    if not isinstance(targets, Tensor) or (is_elementwise(function) and targets.shape == outputs.shape):
        return function(outputs, targets)
    has_axis_of_one = 1 in (*outputs.shape[1:], *targets.shape[1:])
    if not has_axis_of_one and (targets.ndim != outputs.ndim or targets.shape == outputs.shape):
        return function(outputs, targets)  # as with class numbers, which need not pay for being watched
    with _Matching(outputs, targets):
        return function(outputs, targets)


class _Matching(TorchFunctionMode):
    """Reshapes what was made from the targets alone, at the operation where it meets what was made from the outputs."""

    def __init__(self, outputs: Tensor, targets: Tensor) -> None:
        super().__init__()
        # By id. They hold their tensors, or an id could pass to another.
        self._of_outputs, self._of_targets = {id(outputs): outputs}, {id(targets): targets}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [item for value in (*args, *kwargs.values()) for item in _as_list(value)]
        outputs = [value for value in given if id(value) in self._of_outputs]
        has_targets = any(id(value) in self._of_targets for value in given)
        if outputs and has_targets:
            args = [self._matched(value, outputs[0], func) for value in args]
            kwargs = {name: self._matched(value, outputs[0], func) for name, value in kwargs.items()}
            if func in _KINDS and len(args) > 1 and id(args[1]) in self._of_targets and args[1].ndim:
                shaped_like(args[1], args[0])  # which refuses what is still of another shape
        result = func(*args, **kwargs)
        # With these, the second tensor only lends its dtype or shape.
        if getattr(func, "__name__", "") in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
            outputs, has_targets = [args[0]] if id(args[0]) in self._of_outputs else [], id(args[0]) in self._of_targets
        if outputs or has_targets:
            made = {id(value): value for value in _as_list(result) if isinstance(value, Tensor)}
            (self._of_outputs if outputs else self._of_targets).update(made)
        return result

    def _matched(self, value: Any, outputs: Tensor, func: Any) -> Any:
        if id(value) not in self._of_targets:
            return value
        broadcasts = func in _KINDS or getattr(func, "__name__", "").strip("_") in _OPERATIONS
        if broadcasts and differ_by_ones(value, outputs):
            return value.reshape(outputs.shape)
        return value


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
