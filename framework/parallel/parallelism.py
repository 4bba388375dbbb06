"""How the model is spread over the processes. The rest of the engine does not know."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.settings import OptimSettings, Settings
from framework.distributed.context import ProcessContext
from framework.engine.channels_last import to_channels_last
from framework.engine.state.arithmetic import Arithmetic
from framework.errors import UsageError
from framework.parallel.activation_checkpointing import checkpoint_activations
from framework.parallel.blocks import choose_blocks
from framework.parallel.buffers import StepBuffers
from framework.parallel.compiling import compile_model
from framework.parallel.ddp import DDPReducer
from framework.parallel.fixed_order import BitwiseReducer
from framework.parallel.gradient_norm import exact_norm, norm_to_report, quick_norm
from framework.parallel.host_allocator import keep_freed_memory
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.reducer import GradientReducer, LocalReducer
from framework.parallel.used_parameters import UsedParameters
from framework.shards import Sharding, is_sharded, local
from framework.torch_compat import CAN_SHARD, TORCH_FOR_SHARDING, foreach_clamp_, foreach_mul_

T = TypeVar("T")


def choose_parallelism(settings: Settings, context: ProcessContext, arithmetic: Arithmetic) -> "Parallelism":
    shard = settings.distributed.shard
    if shard is None or (
        context.dp_size == 1 and not shard.param_dtype and not (shard.cpu_offload and context.on_accelerator)
    ):
        return (DataParallel if context.dp_size > 1 else Parallelism)(settings, context, arithmetic)
    if not CAN_SHARD:
        raise UsageError(
            f"distributed.shard needs torch {TORCH_FOR_SHARDING} or newer, and this is {torch.__version__}. Upgrade "
            "torch, or train unsharded with --set distributed.shard=false."
        )
    from framework.parallel.fsdp.parallelism import FullySharded

    return FullySharded(settings, shard, context, arithmetic)


def refuse_if_sharded_by_hand(model: nn.Module) -> None:
    is_wrapped = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if is_wrapped or any(map(is_sharded, model.parameters())):
        raise UsageError(
            "The trainer has sharded the model by itself, and Samerun can then neither sum its gradients nor save it. "
            'Take out fully_shard, and add "distributed": {"shard": {"modules": [...]}} to the config, with the names '
            'or classes of the same modules, or just "shard": True.'
        )


class Parallelism:
    """One process, with the whole model. The other kinds override what differs."""

    sharding: Sharding | None = None
    has_first_weights = True  # whether this rank's count, so that it must load the pretrained ones

    def __init__(self, settings: Settings, context: ProcessContext, arithmetic: Arithmetic) -> None:
        self._settings, self._context, self._arithmetic = settings, context, arithmetic
        self.used = UsedParameters(context)

    def building(self) -> AbstractContextManager[None]:
        """Around `build_model`."""
        return nullcontext()

    def place(self, model: nn.Module, trainer_attributes: Mapping[str, Any]) -> None:
        """A newly built model, with its first weights. In place: it stays the user's module."""
        model.to(self._context.device)

    def prepare(self, model: nn.Module) -> None:
        """Last before the optimizer is built."""
        if not self._context.on_accelerator:
            keep_freed_memory()
        if self._settings.train.channels_last:
            to_channels_last(model)
        self._checkpoint_activations(model)
        self._compile(model)

    def _checkpoint_activations(self, model: nn.Module) -> None:
        if (patterns := self._settings.train.activation_checkpointing) is not None:
            checkpoint_activations(model, patterns, self._context.device)

    def _compile(self, model: nn.Module) -> None:
        """A config that shards is compiled unit by unit even on one process, so that it has the same kernels on any."""
        shard = self._settings.distributed.shard
        blocks = choose_blocks(model, shard.modules, "distributed.shard.modules") if shard else {}
        compile_model(model, blocks, self._settings.train)

    def begin_training(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> StepBuffers:
        """Gives every rank the same weights and buffers, and returns what keeps the buffers so."""
        return StepBuffers(model, self._context)

    def announce(self) -> None:
        """Once the log is there."""

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        """For one optimizer's turns. It may send `reports` along with the gradients."""
        return BitwiseReducer(model, self._context, self.used) if self._settings.train.bitwise else LocalReducer()

    def call(self, compute: Callable[[], T]) -> T:
        """For a method of the trainer that calls the model, with no backward pass to follow. Within `uneven_calls`."""
        return compute()

    def uneven_calls(self) -> AbstractContextManager[None]:
        """In here, each rank may call the model as often as it likes. A collective, if the model is sharded."""
        return nullcontext()

    def to_keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """A value of the user's, to be read later."""
        return tensor.detach()

    def updating(self) -> AbstractContextManager[None]:
        """Around the work of the optimizer and the loss scaler."""
        return nullcontext()

    def clip_gradients(self, parameters: Sequence[nn.Parameter], settings: OptimSettings) -> torch.Tensor:
        """Returns the norm before clipping, which also tells whether the gradient is finite."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        only_reported = not (settings.clip_grad_norm or self._settings.train.bitwise or self.sharding)
        norm = norm_to_report(gradients) if only_reported else self.norm(gradients)
        if limit := settings.clip_grad_norm:
            factor = (limit / (norm + 1e-6)).clamp(max=1)
            for device, on_it in self._by_device(gradients).items():
                foreach_mul_(on_it, factor.to(device))
        if limit := settings.clip_grad_value:
            for on_it in self._by_device(gradients).values():
                foreach_clamp_(on_it, limit)
        return norm

    def _by_device(self, gradients: list[torch.Tensor]) -> dict[torch.device, list[torch.Tensor]]:
        if self.sharding is None:
            return {self._context.device: gradients}
        return {device: [local(g) for g in gradients if g.device == device] for device in {g.device for g in gradients}}

    def norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        if self._arithmetic.is_shard_invariant:
            return exact_norm(gradients, self.sharding, self._context.device)
        return quick_norm(gradients)


class DataParallel(Parallelism):
    """Every rank has the whole model, and takes its share of each step's micro-batches."""

    def begin_training(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> StepBuffers:
        self._context.broadcast(model.parameters())  # waits for rank 0's weights
        return super().begin_training(model, optimizers)

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        if self._settings.train.bitwise:
            return super().gradient_reducer(model, reports)
        return DDPReducer(model, self._context, reports, self.used, self._settings.distributed.ddp)
