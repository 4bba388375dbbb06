"""The kind of `Parallelism` that `distributed.shard` chooses."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from framework.config.settings import Settings, ShardSettings
from framework.distributed.context import ProcessContext
from framework.engine.state.arithmetic import Arithmetic
from framework.errors import UsageError
from framework.optim.fusing import unfuse
from framework.optim.saved_state import lay_out_as_if_loaded
from framework.parallel.blocks import choose_blocks
from framework.parallel.buffers import StepBuffers
from framework.parallel.fsdp.checks import (
    ELEMENTWISE,
    NOT_FUSED_ON_SHARDS,
    check_model,
    check_training,
    optimizer_explained,
)
from framework.parallel.fsdp.meta_init import empty_parameters, take_rest_from_rank_zero
from framework.parallel.fsdp.model import ShardedModel
from framework.parallel.fsdp.reducers import ShardedReducer
from framework.parallel.fsdp.units import choose_sharding
from framework.parallel.gradient_norm import sharded_norm
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.parallelism import Parallelism
from framework.parallel.reducer import GradientReducer
from framework.shards import Sharding, is_sharded

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FullySharded(Parallelism):
    sharding: Sharding

    def __init__(
        self, settings: Settings, shard: ShardSettings, context: ProcessContext, arithmetic: Arithmetic
    ) -> None:
        super().__init__(settings, context, arithmetic)
        if shard.cpu_offload and context.on_accelerator and settings.train.precision == "fp16":
            raise UsageError("fp16's loss scale does not work with distributed.shard.cpu_offload. Use bf16.")
        self._shard, self.sharding = shard, choose_sharding(shard, context)
        self.has_first_weights = context.is_main

    def building(self) -> AbstractContextManager[None]:
        return nullcontext() if self._context.is_main or not self._shard.meta_init else empty_parameters()

    def place(self, model: nn.Module, trainer_attributes: Mapping[str, Any]) -> None:
        check_model(model, trainer_attributes)
        others = {name: v for name, v in trainer_attributes.items() if isinstance(v, nn.Module) and v is not model}
        take_rest_from_rank_zero(model, others, self._context, is_checked=self._shard.meta_init)
        blocks = choose_blocks(model, self._shard.modules, "distributed.shard.modules")
        self._checkpoint_activations(model)
        timeout = self._settings.distributed.timeout
        self._sharded = ShardedModel(model, blocks, self.sharding, self._shard, self._context, timeout)

    def prepare(self, model: nn.Module) -> None:
        self._compile(model)

    def begin_training(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> StepBuffers:
        for optimizer in optimizers:
            if isinstance(optimizer, NOT_FUSED_ON_SHARDS):
                unfuse(optimizer)
        check_training(model, optimizers, self._settings.train.bitwise)
        for optimizer in (optimizer for optimizer in optimizers if type(optimizer) not in ELEMENTWISE):
            optimizer.register_step_post_hook(lambda stepped, *_: lay_out_as_if_loaded(stepped))
        self._context.broadcast(p for p in model.parameters() if not is_sharded(p))  # waits for rank 0's
        return super().begin_training(model, optimizers)

    def announce(self) -> None:
        *units, root = self._sharded.units
        copies = self._context.world_size // self.sharding.count
        logger.info(
            "Sharded over %d process(es)%s, in %d unit(s)%s. %s parameters lie outside them.",
            *(self.sharding.count, f", with {copies} copies" if copies > 1 else "", len(units)),
            f" from {units[0].name} to {units[-1].name}" if len(units) > 1 else "",
            f"{sum(parameter.numel() for parameter in root.parameters):,}",
        )
        if not units and self._context.is_main:
            logger.warning(
                "The model has no repeated blocks, so every forward pass gathers all of it. To save that memory too, "
                "name its large parts in distributed.shard.modules."
            )

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        return ShardedReducer(self._sharded, model, self.sharding, self._context, self._settings.train.bitwise)

    def call(self, compute: Callable[[], T]) -> T:
        return self._sharded.call(compute)

    @contextmanager
    def uneven_calls(self) -> Iterator[None]:
        yield
        self._sharded.finish()

    def to_keep(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._sharded.whole(tensor).detach().clone()  # a weight's memory is freed once its unit is done

    @contextmanager
    def updating(self) -> Iterator[None]:
        # Scalar parameters are ordinary tensors, in the same lists as the shards.
        with implicit_replication(), optimizer_explained():
            yield

    def norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        if self._arithmetic.is_shard_invariant:
            return super().norm(gradients)
        return sharded_norm(gradients, self.sharding, self._context.device)
