"""Adding up the gradients of a step's micro-batches, over this rank and the others, on torch's DDP.

DDP can find unused parameters by itself, but that costs a walk through the graph, a second all-reduce and a wait for
the device. So every parameter is tied into every loss, and which of them got a gradient travels with the gradients.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from framework.data.batch_plan import StepLayout
from framework.device import numbers_on_device
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.reducer import ComputeLoss, GradientReducer, with_inputs
from framework.parallel.sparse_gradients import average_sparse_gradient, sparse_weights
from framework.parallel.used_parameters import UsedParameters
from framework.torch_compat import ddp_without_buffer_sync, first_in_backward, spare_hooks_absent_gradients


class DDPReducer(GradientReducer):
    """Sends the gradients in buckets, while the last micro-batch's backward pass goes on."""

    reuses_memory = True  # the gradients are views of the buckets

    def __init__(
        self,
        model: nn.Module,
        context: ProcessContext,
        reports: LaggedAllReduce[Any],
        used: UsedParameters,
        ddp_arguments: Mapping[str, Any],
    ) -> None:
        self._model, self._context, self._reports, self._used = model, context, reports, used
        self._ddp_arguments = {"gradient_as_bucket_view": True, **ddp_arguments, **ddp_without_buffer_sync()}
        self._ddp_arguments["process_group"] = context.dp_group
        self._parameters = list(model.parameters())
        # The strides of a dimension of one element mean nothing, and a second derivative gives it others.
        warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[(1, \d+|\d+, 1)\]")
        self._requires_grad: list[bool] | None = None
        # DDP averages over the ranks, and we want the sum.
        self._ranks = torch.full((), context.dp_size, dtype=torch.float32, device=context.device)

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        requires_grad = [parameter.requires_grad for parameter in self._parameters]
        if requires_grad != self._requires_grad:  # DDP would never sync a parameter that thaws after it was built
            self._requires_grad = requires_grad
            self._build()
        *earlier, last = forwards or [self._zero]
        for forward in earlier:
            with self._ddp.no_sync():
                self._backward(self._ddp(forward))
        loss = self._ddp(last)
        spare_hooks_absent_gradients(self._dense)
        # Sends the gradients, bucket by bucket as they become ready. The last bucket waits for the extras.
        self._backward(loss + self._tie)
        used_here = [parameter.grad is not None for parameter in self._trainable]
        used_map = self._send_extras(used_here)
        for parameter in self._sparse:
            average_sparse_gradient(parameter, self._context)
        used = self._used.anywhere(used_here, used_map, layout)
        for parameter, is_used in () if all(used) else zip(self._trainable, used, strict=True):
            if not is_used:  # so that the optimizer passes over it, as in a plain loop
                parameter.grad = None

    def _send_extras(self, used: list[bool]) -> torch.Tensor:
        """Waits for every rank's gradients. Returns a map that is positive for the parameters that any rank used."""
        reports = self._reports.unsent()
        used_map = self._all_used if all(used) else numbers_on_device(used, self._context.device)
        self._extras.grad = None
        self._extras.backward(torch.cat([self._no_reports if reports is None else reports * self._ranks, used_map]))
        assert self._extras.grad is not None
        self._reports.note_sent(self._extras.grad[: self._reports.size])
        return self._extras.grad[self._reports.size :]

    def _build(self) -> None:
        vars(self).pop("_ddp", None)  # the old one's hooks must go first
        self._trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        sparse = sparse_weights(self._model)
        self._sparse = [parameter for parameter in self._trainable if parameter in sparse]
        self._dense = [parameter for parameter in self._trainable if parameter not in sparse]
        device = self._context.device
        self._no_reports = torch.zeros(self._reports.size, dtype=torch.float32, device=device)
        self._all_used = torch.ones(len(self._trainable), dtype=torch.float32, device=device)
        # No weight. Its "gradient" is the last step's reports and this step's used map, which so need no message.
        self._extras = nn.Parameter(torch.cat([self._no_reports, self._all_used]))
        for parameter in self._sparse:  # DDP passes over what is frozen when it is built
            parameter.requires_grad_(False)
        try:
            self._ddp = DistributedDataParallel(_Loss(self._model, self._extras), **self._ddp_arguments)
            self._lay_out_buckets()
        finally:
            for parameter in self._sparse:
                parameter.requires_grad_(True)
        # A zero with every parameter in its graph. No gradient is ready before its node has run, so that goes first.
        self._tie = first_in_backward(with_inputs(self._zero(), self._dense))

    def _lay_out_buckets(self) -> None:
        """DDP fills its buckets in the order in which the gradients of its first step arrive.

        That would depend on the step at which a launch begins, and so would the order of the sums. So its first step is
        an empty one, from the model's last parameter to its first, with which the extras share a bucket.
        """
        self._ddp(self._zero)
        for parameter in [*reversed(self._trainable[1:]), self._extras, *self._trainable[:1]]:
            if parameter.requires_grad:
                spare_hooks_absent_gradients([parameter])
                self._backward(with_inputs(self._zero(), [parameter]))
        for parameter in self._trainable:
            parameter.grad = None

    def _backward(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:
            try:
                loss.backward(self._ranks)
            except RuntimeError as error:
                if "mark a variable ready only once" not in str(error):
                    raise
                raise UsageError(
                    "A parameter got its gradient from a second backward pass, which cannot be added up over several "
                    "processes. If the model calls torch.utils.checkpoint, pass it use_reentrant=False. If "
                    "compute_loss calls backward(), use torch.autograd.grad there instead."
                ) from error

    def _zero(self) -> torch.Tensor:
        """The loss of a rank that has no micro-batch."""
        return torch.zeros((), device=self._context.device)


class _Loss(nn.Module):
    """DDP wraps the loss and not the model, so that a trainer that calls a submodule cannot skip the sync."""

    def __init__(self, model: nn.Module, extras: nn.Parameter) -> None:
        super().__init__()
        self.model, self.extras = model, extras

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """None. DDP's constructor would overwrite each rank's caches with rank 0's, whatever their sizes."""
        return iter(())

    def forward(self, compute: ComputeLoss) -> torch.Tensor:
        return compute()
