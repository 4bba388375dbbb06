"""Adding up the gradients of a step's micro-batches, over this rank and the others, on torch's DDP."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from framework.data.batch_plan import StepLayout
from framework.distributed.context import ProcessContext
from framework.distributed.lagged_all_reduce import LaggedAllReduce
from framework.engine.parallel.reducer_protocol import Forward, with_inputs
from framework.torch_compat import ddp_without_buffer_sync


class DDPReducer:
    def __init__(
        self, model: nn.Module, context: ProcessContext, reports: LaggedAllReduce[Any], ddp_arguments: Mapping[str, Any]
    ) -> None:
        self._loss, self._reports, self._ddp_arguments = _Loss(model, context, reports.size), reports, ddp_arguments
        self._parameters = list(model.parameters())
        self._trainable: list[bool] = []
        _spend_unused_parameters_warning(context)

    def accumulate(self, forwards: Sequence[Forward], layout: StepLayout) -> None:
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:  # DDP would never sync a parameter that thaws after it was built
            self._trainable, self._ddp = trainable, None  # the old one's hooks must go first
            self._ddp = _wrap(self._loss, **self._ddp_arguments)
        assert self._ddp is not None
        *earlier, last = forwards or [self._loss.zero]
        with self._reports.sent_as_gradient_of(self._loss.anchor):
            with self._ddp.no_sync():
                for forward in earlier:
                    self._ddp(forward).backward()
            # The DDP of torch 2.3 forgets a use under `no_sync`, and then leaves the other ranks without that gradient.
            used = [parameter for parameter in self._parameters if parameter.grad is not None] if earlier else []
            # Waits for every rank's gradients, bucket by bucket as they become ready.
            self._ddp(lambda: with_inputs(last(), used)).backward()


class _Loss(nn.Module):
    """DDP wraps the loss and not the model, so that a trainer that calls a submodule cannot skip the sync."""

    def __init__(self, model: nn.Module, context: ProcessContext, anchor_size: int) -> None:
        super().__init__()
        self.model, self._ranks = model, context.dp_size
        # DDP starts to reduce when a gradient arrives. This gets zeros even on a rank whose loss uses no weight.
        # Its gradient also carries the last step's reports, which saves them an all-reduce of their own.
        self.anchor = nn.Parameter(torch.zeros(anchor_size, dtype=torch.float32, device=context.device))

    def zero(self) -> torch.Tensor:
        """The loss of a rank that has no micro-batch."""
        return torch.zeros((), device=self.anchor.device)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """None. DDP's constructor would overwrite each rank's caches with rank 0's, whatever their sizes."""
        return iter(())

    def forward(self, compute: Forward) -> torch.Tensor:
        # DDP averages over the ranks, and we want the sum.
        return torch.add(self.anchor.dot(self.anchor.detach()), compute(), alpha=self._ranks)


def _wrap(module: nn.Module, gradient_as_bucket_view: bool = True, **arguments: Any) -> DistributedDataParallel:
    return DistributedDataParallel(
        module,
        # Also stops DDP from laying its buckets out anew after one step, after which a restarted job would add in
        # another order than the unbroken one.
        find_unused_parameters=True,
        gradient_as_bucket_view=gradient_as_bucket_view,
        **arguments,
        **ddp_without_buffer_sync(),
    )


@functools.cache
def _spend_unused_parameters_warning(context: ProcessContext) -> None:
    """DDP advises, once and from C++ past any filter, to turn off a flag that we need and the user never set."""
    loss = _Loss(nn.Identity(), context, anchor_size=1)
    ddp, stderr, sink = _wrap(loss), os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(sink, 2)
        output = ddp(loss.zero)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(sink)
    output.backward()
