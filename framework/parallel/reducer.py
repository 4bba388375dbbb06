"""Adding up the gradients of a step's micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework.data.batch_plan import StepLayout

# Runs one micro-batch forward, and returns its part of the step's loss.
ComputeLoss = Callable[[], torch.Tensor]


class GradientReducer:
    """The way of one process. DDP, FSDP and the fixed order each have a subclass."""

    reuses_memory = False  # whether the next call may overwrite the tensors that this one leaves in `.grad`

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        """Leave in each `.grad`, which starts as None, the gradient of the sum of all ranks' losses."""
        for forward in forwards:
            backward(forward())


def backward(loss: torch.Tensor) -> None:
    if loss.requires_grad:  # a micro-batch with nothing to learn from may give a constant
        loss.backward()


def with_inputs(loss: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The same loss, with these tensors in its graph. Nothing is added to their gradients."""
    return _WithInputs.apply(loss, *tensors) if tensors else loss  # type: ignore[no-untyped-call]


class _WithInputs(torch.autograd.Function):
    """Passes the loss and its gradient through."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.count = len(tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.count
