"""How the model is spread over the processes. The rest of the engine does not know."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from framework.checkpoint.names import with_plain_names
from framework.config.settings import OptimSettings, Settings
from framework.distributed.context import ProcessContext
from framework.distributed.lagged_all_reduce import LaggedAllReduce
from framework.engine.channels_last import to_channels_last
from framework.engine.compiling import compile_model
from framework.engine.host_allocator import keep_freed_memory
from framework.engine.parallel.bitwise_reducer import BitwiseReducer
from framework.engine.parallel.buffers import StepBuffers
from framework.engine.parallel.ddp_reducer import DDPReducer
from framework.engine.parallel.reducer_protocol import GradientReducer, LocalReducer
from framework.torch_compat import foreach_mul_, foreach_norm


def choose_parallelism(settings: Settings, context: ProcessContext) -> "Parallelism":
    return (DataParallel if context.dp_size > 1 else Parallelism)(settings, context)


class Parallelism:
    """One process, with the whole model. The other kinds override what differs."""

    def __init__(self, settings: Settings, context: ProcessContext) -> None:
        self._settings, self._context = settings, context

    def place(self, model: nn.Module) -> None:
        """A newly built model."""
        model.to(self._context.device)

    def prepare(self, model: nn.Module) -> None:
        """Once it has its first weights, and before the optimizer is built. In place: it stays the user's module."""
        if not self._context.on_accelerator:
            keep_freed_memory()
        if self._settings.train.channels_last:
            to_channels_last(model)
        compile_model(model, self._settings.train)

    def begin_training(self, model: nn.Module) -> StepBuffers:
        """Gives every rank the same weights and buffers, and returns what keeps the buffers so."""
        return StepBuffers(model, self._context)

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        """For one optimizer's turns. It may send `reports` along with the gradients."""
        return BitwiseReducer(model, self._context) if self._settings.train.bitwise else LocalReducer()

    def clip_gradients(self, parameters: Sequence[nn.Parameter], settings: OptimSettings) -> torch.Tensor:
        """Returns the norm before clipping, which also tells whether the gradient is finite."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(foreach_norm(dense)))
        if limit := settings.clip_grad_norm:
            foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        if limit := settings.clip_grad_value:
            nn.utils.clip_grad_value_(parameters, limit)
        return norm

    def full_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """With whole tensors, and no wrapper's name in a key."""
        return with_plain_names(module.state_dict())


class DataParallel(Parallelism):
    """Every rank has the whole model, and takes its share of each step's micro-batches."""

    def begin_training(self, model: nn.Module) -> StepBuffers:
        self._context.broadcast(model.parameters())  # waits for rank 0's weights
        return super().begin_training(model)

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        if self._settings.train.bitwise:
            return BitwiseReducer(model, self._context)
        return DDPReducer(model, self._context, reports, self._settings.distributed.ddp)
