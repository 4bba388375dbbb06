"""The kind of `Parallelism` that `distributed.shard` chooses."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from framework.config.settings import Settings, ShardSettings
from framework.errors import UsageError
from framework.huggingface.deferred import deferring
from framework.optim.combined import members_of
from framework.optim.fusing import unfuse
from framework.optim.saved_state import lay_out_as_if_loaded
from framework.parallel.blocks import Blocks
from framework.parallel.fsdp.checks import (
    NOT_FUSED_ON_SHARDS,
    SAME_ON_SHARDS,
    check_model,
    check_training,
    optimizer_explained,
)
from framework.parallel.fsdp.meta_init import empty_parameters, take_rest_from_rank_zero
from framework.parallel.fsdp.model import ShardedModel
from framework.parallel.fsdp.reducer import FixedOrderShardedReducer, ReduceScatterReducer
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.mesh import Mesh
from framework.parallel.parallelism import MODEL, NamedModels, Parallelism, as_one_module
from framework.parallel.reducer import GradientReducer
from framework.shards import Sharding

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FullySharded(Parallelism):
    """Each rank has some rows of every weight, and the ranks gather one unit at a time to compute."""

    sharding: Sharding
    micro_batches_in_a_row = 1  # no rank has room for a whole gradient

    def __init__(self, settings: Settings, shard: ShardSettings, mesh: Mesh) -> None:
        super().__init__(settings, mesh)
        if shard.cpu_offload and self.context.on_accelerator and settings.train.precision == "fp16":
            raise UsageError("fp16's loss scale does not work with distributed.shard.cpu_offload. Use bf16.")
        self._shard, self._copies, self.loads_pretrained = shard, mesh.replicate, self.context.is_main
        self.sharding = Sharding(mesh.device_mesh, torch.device("cpu") if shard.cpu_offload else self.context.device)

    @contextmanager
    def building(self, is_built_in: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._shard.meta_init and is_built_in:  # the user's own code may need a weight's memory
                stack.enter_context(deferring())
            if self._shard.meta_init and not self.context.is_main:
                stack.enter_context(empty_parameters())
            yield

    def place(self, models: NamedModels, trainer_attributes: Mapping[str, Any]) -> None:
        """All models are sharded as one, so that a backward pass may run through several."""
        together, blocks = as_one_module(models), Blocks()
        check_model(together, trainer_attributes)
        others = {
            name: value
            for name, value in trainer_attributes.items()
            if isinstance(value, nn.Module) and value not in models.values()
        }
        take_rest_from_rank_zero(together, others, self.context, is_checked=self._shard.meta_init)
        for name, model in models.items():
            prefix = "" if name == MODEL else f"{name}."
            blocks |= {module: prefix + path for module, path in self._units(name, model).items()}
            self._checkpoint_activations(name, model)
        timeout = self._settings.distributed.timeout
        self._sharded = ShardedModel(together, blocks, self.sharding, self._shard, self.context, timeout)

    def begin_training(self, model: nn.Module, optimizers: Iterable[Optimizer], loss_spans_batch: bool) -> None:
        self._loss_spans_batch, optimizers = loss_spans_batch, members_of(optimizers)
        for optimizer in optimizers:
            if isinstance(optimizer, NOT_FUSED_ON_SHARDS):
                unfuse(optimizer)
        check_training(model, optimizers, self._settings.train.bitwise)
        for optimizer in optimizers:
            if type(optimizer) not in SAME_ON_SHARDS:
                optimizer.register_step_post_hook(lambda stepped, *_: lay_out_as_if_loaded(stepped))
        super().begin_training(model, optimizers, loss_spans_batch)

    def announce(self) -> None:
        *units, root = self._sharded.units
        logger.info(
            "Sharded over %d process(es)%s, in %d unit(s)%s. %s parameters lie outside them.",
            *(self.sharding.count, f", with {self._copies} copies" if self._copies > 1 else "", len(units)),
            f" from {units[0].name} to {units[-1].name}" if len(units) > 1 else "",
            f"{sum(parameter.numel() for parameter in root.parameters):,}",
        )
        if not units and self.context.is_main:
            logger.warning(
                "The model has no repeated blocks, so every forward pass gathers all of it. To save that memory too, "
                "name its large parts in distributed.shard.modules."
            )

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        kind = FixedOrderShardedReducer if self._settings.train.bitwise else ReduceScatterReducer
        # A rank that leaves a routine still joins its gathers, and would pass over the loss's own collectives.
        routine = self._sharded.new_routine(is_allowed=not self._loss_spans_batch)
        return kind(self._sharded, routine, model, self.sharding, self._mesh)

    def call(self, compute: Callable[[], T]) -> T:
        return self._sharded.call(compute)

    @contextmanager
    def uneven_calls(self) -> Iterator[None]:
        yield
        self.wait_for_calls()

    def wait_for_calls(self) -> None:
        self._sharded.finish()

    def to_keep(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._sharded.whole(tensor).detach().clone()  # a weight's memory is freed once its unit is done

    @contextmanager
    def updating(self) -> Iterator[None]:
        # Scalar parameters are ordinary tensors, in the same lists as the shards.
        with implicit_replication(), optimizer_explained():
            yield
