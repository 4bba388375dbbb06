"""`micro_batch_size: "auto"`: finding by trial how many samples fit in memory."""

import gc
import logging
import math
from bisect import bisect_left

import torch

from framework import device as devices
from framework.data.transfer import to_device
from framework.engine.losses import named_terms
from framework.engine.run import Run
from framework.errors import RunFailure, is_out_of_memory
from framework.parallel.buffers import Buffers
from framework.parallel.reducer import backward
from framework.state.rollback import no_side_effects
from framework.torch_compat import uncompiled

logger = logging.getLogger(__name__)

_HEADROOM = 0.05  # of a GPU's memory, for fragmentation and NCCL's buffers


def fit_micro_batch(run: Run) -> None:
    """Take the largest size that cuts a rank's share evenly and fits on every rank. A resumed run keeps its size."""
    train, recorded = run.settings.train, run.plan.micro_batch_size
    largest = run.plan.largest_layout.batch_size
    share = min(recorded or math.ceil(largest / run.context.dp_size), largest)
    sizes = sorted({math.ceil(share / parts) for parts in range(1, share + 1)}, reverse=True)
    with no_side_effects(run):  # the first on its own, because it mostly fits
        mine = 0 if _fits(run, share) else bisect_left(sizes, True, lo=1, key=lambda size: _fits(run, size))
    [place] = run.context.all_reduce_max(mine)  # waits for every rank's search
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
        run.note_unavoidable(
            "micro_batch_size", f"{change}. With {sizes[place]}, dropout masks and BatchNorm's batches change."
        )
    logger.info("Micro-batch size: %d, %s.", sizes[place], "as before" if recorded and not place else "found by trial")
    run.plan.set_micro_batch_size(sizes[place])


def memory_advice(run: Run) -> str:
    if tokens := run.settings.train.tokens_in_one_pass:
        return f"in training, with up to {tokens} tokens in one pass. Set train.micro_batch_tokens lower."
    size = len(run.plan.largest_layout.micro_batches[0])
    fix = "Set train.micro_batch_size lower" + ("" if run.plan.is_auto else ', or to "auto"')
    return f"in training, with {size} samples in one pass. {fix}: the global batch stays the same."


def _fits(run: Run, size: int) -> bool:
    try:
        with Buffers(run.weights.trained, with_caches=True).unchanged(), uncompiled(run.trainer.model):
            _try_out(run, size)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.debug("A micro-batch of %d does not fit: %s", size, error)
        return False
    else:
        return True
    finally:
        run.weights.trained.zero_grad()
        gc.collect()
        devices.empty_cache(run.context.device)


def _try_out(run: Run, size: int) -> None:
    """Forward and backward twice, because a later micro-batch runs beside the first one's gradients."""
    reserved = torch.empty(_yet_to_come(run), dtype=torch.uint8, device=run.context.device)
    batch = run.data.loader.trial_batch(size)
    count = math.ceil(run.plan.largest_layout.batch_size / run.context.dp_size / size)
    uploaded = [to_device(batch.data, run.context.device) for _ in range(count)]  # a step uploads them all
    run.trainer.loss_count(uploaded[0])  # a step calls it first, and it may prepare the batch
    for _pass in range(2):
        for name in run.optimizers.by_name:
            with run.current.in_phase(name or None), run.numerics.forward_pass():
                loss, _ = run.current.call_with(batch._replace(data=uploaded[0]), run.trainer.compute_loss)
                terms = named_terms(loss, run.context.device)
            backward(torch.stack(list(terms.values())).sum())
    del reserved


def _yet_to_come(run: Run) -> int:
    """The bytes that training will need beside these passes, counted in copies of the weights."""
    is_fresh, device = run.progress.iteration == 0, run.context.device
    copies = 1  # DDP's buckets, or the optimizer's intermediate values
    if is_fresh:
        copies += 2  # the optimizer's moments
    if run.settings.ema:
        copies += 2 if is_fresh else 1  # the average, and the weights that it stands in for
    if run.settings.train.bitwise:
        copies += 4  # the tree's partial sums
    weights = sum(parameter.nbytes for parameter in run.trainer.model.parameters() if parameter.requires_grad)
    total = 0 if device.type == "cpu" else devices.total_memory(device)
    return copies * weights + int(_HEADROOM * total)
