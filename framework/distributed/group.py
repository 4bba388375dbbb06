"""Taking this process's device, and making and ending its process group."""

import atexit
import importlib.util
import logging
import os
import sys
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from framework import device as devices
from framework.distributed.context import ProcessContext
from framework.distributed.launchers import current_launcher, placement
from framework.distributed.rendezvous import check_host_names, count_local_ranks, shared_store
from framework.distributed.signals import die_with_parent
from framework.errors import UsageError
from framework.torch_compat import extend_timeout

logger = logging.getLogger(__name__)


_joined: ProcessContext | None = None
_retired: list[Any] = []


def join_if_launched(
    timeout: float, backend: str | None, repeatable: bool, needs_group: bool = False
) -> ProcessContext:
    """The context for a new trainer. In a script under torchrun or srun, the first one's config makes the group."""
    global _joined
    if _joined is None and placement().size == 1 and not (dist.is_initialized() or needs_group):
        return ProcessContext(devices.current())
    context = _joined = _waiting_at_least(_patience(timeout), _joined or join(None, timeout, backend, repeatable))
    may_use_nvls = context.world_size > 2 and dist.get_backend() == "nccl" and not _nvls_is_decided()
    if repeatable and may_use_nvls and context.is_main:
        logger.warning(
            "The process group was made before this trainer asked for repeatable results, so NCCL may use its NVLS "
            "all-reduce, which is not repeatable. Set NCCL_NVLS_ENABLE=0 before the script starts."
        )
    return context


def _patience(timeout: float) -> timedelta:
    """For a collective. It lies beyond the watchdog's limit, because the watchdog's report says far more."""
    return timedelta(seconds=max(timeout + 60, 1800))


def _waiting_at_least(patience: timedelta, context: ProcessContext) -> ProcessContext:
    """The groups may be older than the config, as under `samerun.launch`, or in a script with several trainers."""
    if context.timeout is None or context.timeout >= patience:
        return context
    shared_store().set_timeout(patience)
    for group in context.groups:
        extend_timeout(group, patience)
    return replace(context, timeout=patience)


def _nvls_is_decided() -> bool:
    return bool({"NCCL_ALGO", "NCCL_NVLS_ENABLE"} & os.environ.keys())


def join(
    device_type: str | None = None, timeout: float = 0, backend: str | None = None, repeatable: bool = False
) -> ProcessContext:
    """Take this rank's device and make the process group, even one of a single rank: user code may count on it."""
    global _joined
    launcher, patience, store = current_launcher(), _patience(timeout), shared_store()
    if dist.is_initialized():  # a script has made the group, under whichever launcher
        device = devices.current()
        device = device if device.type != "cpu" and devices.backend(device) in dist.get_backend() else devices.CPU
    else:
        if (agent := launcher.agent()) is not None:
            die_with_parent(agent)
        store.set_timeout(patience)  # torch does that only for a store of its own making, and NCCL waits on it
        check_host_names(store)
        if not launcher.tells_local_rank:
            count_local_ranks(store)
        place, device = launcher.place, _take_device(device_type)
        backend = "gloo" if device.type == "cpu" else backend or devices.backend(device)
        if repeatable and device.type != "cpu" and not _nvls_is_decided():
            # NVLink's switches add in no fixed order. torch turns them off only if it is already in deterministic mode.
            os.environ.update(NCCL_ALGO="^NVLS", NCCL_NVLS_ENABLE="0")
        # Without its device, a barrier guesses the card from the global rank.
        bound = device if backend != "gloo" and place.size > 1 else None
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.size, timeout=patience, device_id=bound
        )
        atexit.register(_destroy_group)
    rank, size = dist.get_rank(), dist.get_world_size()
    _joined = ProcessContext(device, rank, size, dp_rank=rank, dp_size=size, timeout=patience)
    _joined.adopt(dist.group.WORLD)  # which a script may have made, with torch's default of ten minutes for NCCL
    if device.type != "cpu" and size > 1:
        _joined = replace(_joined, host_group=_joined.new_host_group())
    launcher.export_placement()
    _prepare_detectron2(_joined)
    return _joined


def leave() -> None:
    """End the group after a run that went well on this rank."""
    if _joined is not None:
        _joined.barrier()  # waits for the last collective on every rank; gloo can abort without it
    _destroy_group()


def _destroy_group() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # after an uncaught exception, NCCL's could hang
        # gloo's threads need the GIL to free their last tensors, and the group's destructor holds it while it waits
        # for them (seen on torch 2.3). So let them have it first, and leave the destructor to the interpreter's exit.
        _retired.append(dist.group.WORLD)
        time.sleep(0.02)
        dist.destroy_process_group()


def _take_device(device_type: str | None) -> torch.device:
    place, usable = placement(), 0 if device_type == "cpu" else devices.count()
    if device_type == "cpu" or (device_type is None and not usable):
        return devices.CPU
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_own_gpu = usable == 1 and current_launcher().may_isolate_gpus
    if usable < place.local_size and not has_own_gpu:
        cause = f"torch can use {usable}" if devices.toolkit() else f"torch {torch.__version__} is built without CUDA"
        raise UsageError(
            f"This machine's processes need {place.local_size} GPU(s)"
            f"{f' (CUDA_VISIBLE_DEVICES={visible})' if visible else ''}, but {cause}. "
            "Name GPUs that torch can use, start fewer processes, or pass --device cpu."
        )
    return devices.choose(0 if has_own_gpu else place.local_rank)


def _prepare_detectron2(context: ProcessContext) -> None:
    """Give detectron2's `comm` the group of this machine's ranks, which its own launcher would have made."""
    if importlib.util.find_spec("detectron2") is None:
        return
    machines = context.all_gather_object(context.rank - placement().local_rank)  # each one's first rank
    groups = {m: context.new_group([r for r, on in enumerate(machines) if on == m]) for m in sorted(set(machines))}
    try:
        from detectron2.utils import comm
    except Exception as error:  # a build for another torch must not stop the runs that don't use it
        logger.warning("detectron2 is installed, but does not import: %r", error)
    else:
        # Set directly: only some releases have create_local_process_group, and it assumes equal machines.
        comm._LOCAL_PROCESS_GROUP = groups[machines[context.rank]]
