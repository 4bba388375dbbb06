"""From the config to the kind of parallelism."""

import torch

from framework.config.settings import Settings
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.mesh import Mesh
from framework.parallel.parallelism import Parallelism
from framework.torch_compat import CAN_SHARD, TORCH_FOR_SHARDING


def choose_parallelism(settings: Settings, context: ProcessContext) -> Parallelism:
    """A collective. One process has nothing to shard, unless FSDP is to offload or to cast the weights."""
    shard = settings.distributed.shard
    if shard is None or not (
        context.world_size > 1 or shard.param_dtype or (shard.cpu_offload and context.on_accelerator)
    ):
        return Parallelism(settings, Mesh.of_nodes(context) if settings.train.bitwise else Mesh.of(context, 1))
    if not CAN_SHARD:
        raise UsageError(
            f"distributed.shard needs torch {TORCH_FOR_SHARDING} or newer, and this is {torch.__version__}. Upgrade "
            "torch, or train unsharded with --set distributed.shard=false."
        )
    from framework.parallel.fsdp.parallelism import FullySharded

    return FullySharded(settings, shard, Mesh.of(context, shard.within))
