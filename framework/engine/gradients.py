"""Adding up the gradients of a step's micro-batches, over this rank and the others, on torch's DDP."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from framework.data.layout import StepLayout
from framework.distributed.ballot import SEATS, Ballot
from framework.distributed.context import world

# Runs one micro-batch forward, and returns its part of the step's loss.
Forward = Callable[[], torch.Tensor]


class Gradients(Protocol):
    def accumulate(self, forwards: Sequence[Forward], layout: StepLayout) -> None:
        """Leave in each `.grad`, which starts as None, the gradient of the sum of all ranks' losses."""


class LocalGradients:
    def accumulate(self, forwards: Sequence[Forward], layout: StepLayout) -> None:
        for forward in forwards:
            backward(forward())


def backward(loss: torch.Tensor) -> None:
    if loss.requires_grad:  # a micro-batch with nothing to learn from may give a constant
        loss.backward()


class DistributedGradients:
    def __init__(self, model: nn.Module, ballot: Ballot[Any], ddp_arguments: Mapping[str, Any]) -> None:
        self._loss, self._ballot, self._ddp_arguments = _Loss(model), ballot, ddp_arguments
        self._parameters = list(model.parameters())
        self._trainable: list[bool] = []
        _spend_unused_parameters_warning()

    def accumulate(self, forwards: Sequence[Forward], layout: StepLayout) -> None:
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:  # DDP would never sync a parameter that thaws after it was built
            self._trainable, self._ddp = trainable, None  # the old one's hooks must go first
            self._ddp = _wrap(self._loss, **self._ddp_arguments)
        assert self._ddp is not None
        *earlier, last = forwards or [_no_loss]
        with self._ballot.riding(self._loss.anchor):
            with self._ddp.no_sync():
                for forward in earlier:
                    self._ddp(forward).backward()
            used = [parameter for parameter in self._parameters if parameter.grad is not None] if earlier else []
            # Waits for every rank's gradients, bucket by bucket as they become ready.
            self._ddp(lambda: _Mention.apply(last(), *used) if used else last()).backward()  # type: ignore[no-untyped-call]


def _no_loss() -> torch.Tensor:
    return torch.zeros((), device=world().device)


class _Mention(torch.autograd.Function):
    """Puts parameters into a loss's graph, and adds nothing to their gradients.

    The DDP of torch 2.3 forgets a use under `no_sync`, and then leaves the other ranks without that gradient.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.count


class _Loss(nn.Module):
    """DDP wraps the loss and not the model, so that a trainer that calls a submodule cannot skip the sync."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP starts to reduce when a gradient arrives. This gets zeros even on a rank whose loss uses no weight.
        self.anchor = nn.Parameter(torch.zeros(SEATS, dtype=torch.float32, device=world().device))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """None. DDP's constructor would overwrite each rank's caches with rank 0's, whatever their sizes."""
        return iter(())

    def forward(self, compute: Forward) -> torch.Tensor:
        # DDP averages over the ranks, and we want the sum.
        return torch.add(self.anchor.dot(self.anchor.detach()), compute(), alpha=world().size)


def _wrap(module: nn.Module, gradient_as_bucket_view: bool = True, **arguments: Any) -> DistributedDataParallel:
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return DistributedDataParallel(
        module,
        # Also stops DDP from laying its buckets out anew after one step, after which a restarted job would add in
        # another order than the unbroken one.
        find_unused_parameters=True,
        gradient_as_bucket_view=gradient_as_bucket_view,
        **arguments,
        **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
    )


@functools.cache
def _spend_unused_parameters_warning() -> None:
    """DDP advises, once and from C++ past any filter, to turn off a flag that we need and the user never set."""
    ddp, stderr, sink = _wrap(_Loss(nn.Identity())), os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(sink, 2)
        output = ddp(_no_loss)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(sink)
    output.backward()
