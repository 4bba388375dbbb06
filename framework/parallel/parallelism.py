"""How the models are spread over the processes. Nothing outside this package knows."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.settings import Settings
from framework.parallel.activation_checkpointing import checkpoint_activations
from framework.parallel.blocks import Blocks, choose_blocks
from framework.parallel.compiling import compile_model
from framework.parallel.ddp import DDPReducer
from framework.parallel.fixed_order import FixedOrderReducer
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.memory_layout import keep_freed_memory, to_channels_last
from framework.parallel.mesh import Mesh
from framework.parallel.reducer import GradientReducer
from framework.parallel.tree_exchange import TreeExchange
from framework.parallel.used_parameters import UsedParameters
from framework.shards import Sharding, is_sharded

T = TypeVar("T")

_BUCKET_MB = 25  # as in DDP
MODEL = "model"
NamedModels = Mapping[str, nn.Module]  # MODEL first, and then the auxiliary ones


def as_one_module(models: NamedModels) -> nn.Module:
    return nn.ModuleDict(dict(models)) if len(models) > 1 else models[MODEL]


class Parallelism:
    """Every rank has the whole of each model, and takes its share of the micro-batches. Sharding overrides that."""

    sharding: Sharding | None = None
    loads_pretrained = True  # whether this rank's first weights count

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings, self._mesh, self.context = settings, mesh, mesh.data_parallel_context()
        self.used = UsedParameters(self.context)

    @property
    def micro_batches_in_a_row(self) -> int | None:
        """How many a rank takes in each wave. The fixed order can add up two in the memory of one."""
        return 2 if self._settings.train.bitwise else None

    # Setting up, in this order.

    def building(self, is_built_in: bool) -> AbstractContextManager[None]:
        """Around the code that builds a model. `is_built_in` says that the user has overridden none of it."""
        return nullcontext()

    def place(self, models: NamedModels, trainer_attributes: Mapping[str, Any]) -> None:
        """Newly built models, with their first weights. In place: they stay the user's modules."""
        if not self.context.on_accelerator:
            keep_freed_memory()
        for name, model in models.items():
            model.to(self.context.device)
            if self._settings.train.channels_last:
                to_channels_last(model)
            self._checkpoint_activations(name, model)

    def _checkpoint_activations(self, name: str, model: nn.Module) -> None:
        if (patterns := self._settings.train.activation_checkpointing) is not None:
            checkpoint_activations(model, patterns, self.context.device, must_match=name == MODEL)

    def compile(self, models: NamedModels) -> None:
        """A config that shards is compiled unit by unit even on one process, so that it has the same kernels on any."""
        for name, model in models.items():
            compile_model(model, name, self._units(name, model), self._settings.train, must_match=name == MODEL)

    def _units(self, name: str, model: nn.Module) -> Blocks:
        if (shard := self._settings.distributed.shard) is None:
            return {}
        return choose_blocks(model, shard.modules, "distributed.shard.modules", must_match=name == MODEL)

    def begin_training(self, model: nn.Module, optimizers: Iterable[Optimizer], loss_spans_batch: bool) -> None:
        """Gives every rank the same weights."""
        self.context.broadcast(p for p in model.parameters() if not is_sharded(p))  # waits for rank 0's

    def announce(self) -> None:
        """Once the log is there."""

    def gradient_reducer(self, model: nn.Module, reports: LaggedAllReduce[Any]) -> GradientReducer:
        """For one optimizer's backward passes. It may send `reports` along with the gradients."""
        if self._settings.train.bitwise:
            megabytes = self._settings.distributed.ddp.get("bucket_cap_mb") or _BUCKET_MB
            return FixedOrderReducer(model, self.context, self.used, TreeExchange(self._mesh), int(megabytes * 2**20))
        if self.context.dp_size == 1:
            return GradientReducer()
        return DDPReducer(model, self.context, reports, self.used, self._settings.distributed.ddp)

    # Around the user's code and the optimizer. Only a sharded model needs anything here.

    def call(self, compute: Callable[[], T]) -> T:
        """For a method of the trainer that calls the models, with no backward pass to follow. Within `uneven_calls`."""
        return compute()

    def uneven_calls(self) -> AbstractContextManager[None]:
        """In here, each rank may call the models as often as it likes. It ends with `wait_for_calls`."""
        return nullcontext()

    def wait_for_calls(self) -> None:
        """Until no rank needs this one's shards for a call any more. A collective, if the models are sharded."""

    def to_keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """A value of the user's, to be read later."""
        return tensor.detach()

    def updating(self) -> AbstractContextManager[None]:
        """Around the work of the optimizer and the loss scaler."""
        return nullcontext()
