"""`micro_batch_size: "auto"`: finding by trial how many samples fit in memory."""

import gc
import logging
import math
from bisect import bisect_left

import torch

from framework import device as devices
from framework.data.transfer import to_device
from framework.distributed.collectives import largest
from framework.distributed.context import world
from framework.engine.acceleration import uncompiled
from framework.engine.buffers import Buffers
from framework.engine.gradients import backward
from framework.engine.losses import named_terms
from framework.engine.numerics import forward_pass
from framework.engine.state import RunState
from framework.errors import RunFailure, is_out_of_memory
from framework.optim.schedules import by_name

logger = logging.getLogger(__name__)

_HEADROOM = 0.05  # of a GPU's memory, for fragmentation and NCCL's buffers


def fit_micro_batch(state: RunState) -> None:
    """Take the largest size that cuts a rank's share evenly and fits on every rank. A resumed run keeps its size."""
    train, recorded = state.settings.train, state.found_micro_batch_size
    share = min(recorded or math.ceil(max(train.batch_size.sizes) / world().size), max(train.batch_size.sizes))
    sizes = sorted({math.ceil(share / parts) for parts in range(1, share + 1)}, reverse=True)
    with state.own_state_kept():  # the first on its own, because it mostly fits
        mine = 0 if _fits(state, share) else bisect_left(sizes, True, lo=1, key=lambda size: _fits(state, size))
    [place] = largest(mine)  # waits for every rank's search
    if place == len(sizes):
        raise RunFailure(
            'train.micro_batch_size is "auto", but not even one sample fits in memory. Use a smaller model or '
            "smaller samples, train.precision bf16, or a device with more free memory. With a micro-batch size of 1 "
            "you get torch's own message, which may name another cause."
        )
    if recorded and place:
        change = f"The run's micro-batch size of {recorded} does not fit in this device's memory"
        if train.bitwise:
            raise RunFailure(f"{change}, and train.bitwise needs it. Move the run, or set train.micro_batch_size.")
        state.deviate(
            "micro_batch_size", f"{change}. With {sizes[place]}, dropout masks and BatchNorm's batches change."
        )
    logger.info("Micro-batch size: %d, %s.", sizes[place], "as before" if recorded and not place else "found by trial")
    state.take_micro_batch_size(sizes[place])


def memory_advice(state: RunState) -> str:
    size = len(state.feed.layouts[max(state.feed.layouts)].micro_batches[0])
    fix = "Set train.micro_batch_size lower" + ("" if state.fits_micro_batch else ', or to "auto"')
    return f"in training, with {size} samples in one pass. {fix}: the global batch stays the same."


def _fits(state: RunState, size: int) -> bool:
    try:
        with Buffers(state.weights.trained, with_caches=True).unchanged(), uncompiled(state.task.model):
            _try_out(state, size)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.debug("A micro-batch of %d does not fit: %s", size, error)
        return False
    else:
        return True
    finally:
        state.batch, state.phase = None, None
        state.weights.trained.zero_grad()
        gc.collect()
        devices.empty_cache(world().device)


def _try_out(state: RunState, size: int) -> None:
    """Forward and backward twice, because a later micro-batch runs beside the first one's gradients."""
    reserved = torch.empty(_yet_to_come(state), dtype=torch.uint8, device=world().device)
    batch = state.feed.trial_batch(size)
    count = math.ceil(max(state.settings.train.batch_size.sizes) / world().size / size)
    state.batch, data = batch, [to_device(batch.data, world().device) for _ in range(count)]  # a step uploads them all
    for name in [*by_name(state.task.optimizer)] * 2:
        state.phase = name or None
        with forward_pass(state.settings.train):
            terms = named_terms(state.task.compute_loss(data[0]))
        backward(torch.stack(list(terms.values())).sum())
    del reserved


def _yet_to_come(state: RunState) -> int:
    """The bytes that training will need beside these passes, counted in copies of the weights."""
    is_fresh, device = state.num_iterations == 0, world().device
    copies = 1  # DDP's buckets, or the optimizer's intermediate values
    copies += 2 * is_fresh  # the optimizer's moments
    copies += (1 + is_fresh) * bool(state.settings.ema)  # the average, and the weights that it stands in for
    copies += 4 * state.settings.train.bitwise  # the tree's partial sums
    weights = sum(parameter.nbytes for parameter in state.task.model.parameters() if parameter.requires_grad)
    total = 0 if device.type == "cpu" else devices.total_memory(device)
    return copies * weights + int(_HEADROOM * total)
