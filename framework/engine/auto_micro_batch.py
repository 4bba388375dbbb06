"""`micro_batch_size: "auto"`: finding by trial how many samples fit in memory."""

import gc
import logging
import math
from bisect import bisect_left

import torch

from framework import device as devices
from framework.config.settings import Settings, TrainSettings
from framework.data.batch_plan import BatchPlan
from framework.engine.forward import Forward
from framework.engine.stepper import Stepper
from framework.errors import RunFailure, is_out_of_memory
from framework.parallel.buffers import Buffers
from framework.parallel.reducer import backward
from framework.state.rollback import Rollback
from framework.state.run_state import RunState
from framework.torch_compat import uncompiled

logger = logging.getLogger(__name__)

_HEADROOM = 0.05  # of a GPU's memory, for fragmentation and NCCL's buffers


def memory_advice(plan: BatchPlan, settings: TrainSettings) -> str:
    if tokens := settings.tokens_in_one_pass:
        return f"in training, with up to {tokens} tokens in one pass. Set train.micro_batch_tokens lower."
    size = len(plan.largest_layout.micro_batches[0])
    fix = "Set train.micro_batch_size lower" + ("" if plan.is_auto else ', or to "auto"')
    return f"in training, with {size} samples in one pass. {fix}: the global batch stays the same."


class MicroBatchFitter:
    """Each rank searches by itself, and all take the smallest size that was found."""

    def __init__(
        self, state: RunState, settings: Settings, stepper: Stepper, forward: Forward, rollback: Rollback
    ) -> None:
        self._plan, self._loader, self._weights = state.plan, state.data.loader, state.weights
        self._deviations, self._is_fresh = state.deviations, state.progress.iteration == 0
        self._settings, self._stepper, self._forward, self._rollback = settings, stepper, forward, rollback
        self._context = forward.parallelism.context

    def fit(self) -> None:
        """The largest size that cuts a rank's share evenly and fits on every rank. A resumed run keeps its size."""
        recorded, largest = self._plan.micro_batch_size, self._plan.largest_layout.batch_size
        share = min(recorded or math.ceil(largest / self._context.dp_size), largest)
        sizes = sorted({math.ceil(share / parts) for parts in range(1, share + 1)}, reverse=True)
        with self._rollback.no_side_effects():  # the first on its own, because it mostly fits
            mine = 0 if self._fits(share) else bisect_left(sizes, True, lo=1, key=self._fits)
        [place] = self._context.all_reduce_max(mine)  # waits for every rank's search
        if place == len(sizes):
            raise RunFailure(
                'train.micro_batch_size is "auto", but not even one sample fits in memory. Use a smaller model or '
                "smaller samples, train.precision bf16, or a device with more free memory. With a micro-batch size of "
                "1 you get torch's own message, which may name another cause."
            )
        if recorded and place:
            change = f"The run's micro-batch size of {recorded} does not fit in this device's memory"
            if self._settings.train.bitwise:
                raise RunFailure(f"{change}, and train.bitwise needs it. Move the run, or set train.micro_batch_size.")
            self._deviations.note(
                "micro_batch_size", f"{change}. With {sizes[place]}, dropout masks and BatchNorm's batches change."
            )
        how = "as before" if recorded and not place else "found by trial"
        logger.info("Micro-batch size: %d, %s.", sizes[place], how)
        self._plan.set_micro_batch_size(sizes[place])

    def _fits(self, size: int) -> bool:
        models = self._weights.all_models
        try:
            with Buffers(models, with_caches=True).unchanged(), uncompiled(models):
                self._try_out(size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            logger.debug("A micro-batch of %d does not fit: %s", size, error)
            return False
        else:
            return True
        finally:
            models.zero_grad()
            gc.collect()
            devices.empty_cache(self._context.device)

    def _try_out(self, size: int) -> None:
        """Forward and backward twice, because a later micro-batch runs beside the first one's gradients."""
        reserved = torch.empty(self._bytes_to_come(size), dtype=torch.uint8, device=self._context.device)
        batch = self._loader.trial_batch(size)
        count = math.ceil(self._plan.largest_layout.batch_size / self._context.dp_size / size)
        batches = [batch._replace(number=number) for number in range(count)]  # a step uploads them all
        for objective in self._stepper.objectives(batches, alone=True):
            with self._forward.in_phase(objective.phase):
                self._forward.counts(objective.only(slice(1)))
                for _pass in range(2):
                    backward(torch.stack(list(self._forward.loss(objective, 0)[0].values())).sum())
        del reserved

    def _bytes_to_come(self, size: int) -> int:
        """What training will need beside these passes, counted in copies of the weights."""
        copies = 1  # DDP's buckets, or the optimizer's intermediate values
        if self._is_fresh:
            copies += 2  # the optimizer's moments
        if self._settings.ema:
            copies += 2 if self._is_fresh else 1  # the average, and the weights that it stands in for
        if self._settings.train.bitwise:
            count = math.ceil(self._plan.largest_layout.batch_size / size)
            copies += math.ceil(count.bit_length() / self._context.dp_size)  # this rank's share of the pending sums
        weights = sum(parameter.nbytes for parameter in self._weights.model.parameters() if parameter.requires_grad)
        total = devices.total_memory(self._context.device) if self._context.on_accelerator else 0
        return copies * weights + int(_HEADROOM * total)
