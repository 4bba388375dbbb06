"""Measuring BatchNorm's statistics again, for weights that were never trained with, such as an average."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial

import torch
from torch import nn
from torch.utils.data import IterableDataset

from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.distributed.watchdog import note_background_progress
from framework.engine.run import Run
from framework.errors import UsageError
from framework.nested import plain_name
from framework.parallel.buffers import Buffers
from framework.state.rollback import no_side_effects
from framework.torch_compat import BatchNormModule, uncompiled

Statistics = dict[str, torch.Tensor]  # by the buffers' names


def measure_batch_norm(run: Run, weights: Mapping[str, torch.Tensor], steps: int) -> Statistics:
    """The mean over the micro-batches of the run's first steps, added in their order. A collective."""
    layers = {
        path: module
        for path, module in run.trainer.model.named_modules()
        if isinstance(module, BatchNormModule) and module.track_running_stats and module.training
    }
    if not layers or not steps:
        return {}
    if isinstance(run.trainer.train_data, IterableDataset):
        raise UsageError(
            "BatchNorm cannot be measured again on an IterableDataset, which cannot be read twice at once. Give the "
            "dataset random access, or keep the model's own statistics with batch_norm_steps=0."
        )
    mine = {}
    with (
        no_side_effects(run),
        uncompiled(run.trainer.model),
        run.weights.replaced(weights),
        Buffers(run.weights.trained, with_caches=True).unchanged() as buffers,
        closing(run.data.loader.steps(range(steps), 0)) as batches_by_step,
    ):
        for step, batches in enumerate(batches_by_step):
            with run.parallelism.uneven_calls():
                for batch in batches:
                    run.seeder.seed_for("batch_norm", step, batch.number)
                    mine[step, batch.number] = (
                        batch.size,
                        run.parallelism.call(partial(_measure_one, run, layers, batch)),
                    )
                    buffers.restore()
            note_background_progress()
    by_rank = run.context.all_gather_object(mine)  # waits for every rank's micro-batches
    measured = {place: result for theirs in by_rank for place, result in theirs.items()}
    return _weighted_means([measured[place] for place in sorted(measured)])


def _measure_one(run: Run, layers: Mapping[str, BatchNormModule], batch: Batch) -> Statistics:
    for layer in layers.values():
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean, if it is called more than once
    batch = batch._replace(data=to_device(batch.data, run.context.device))
    for name in run.optimizers.by_name:
        # With gradients, which a loss may need for a penalty. There is no backward pass.
        with run.current.in_phase(name or None), run.numerics.forward_pass():
            run.trainer.loss_count(batch.data)  # a step calls it first, and it may prepare the batch
            run.current.call_with(batch, run.trainer.compute_loss)
    return {name: value for path, layer in layers.items() for name, value in _statistics_of(path, layer).items()}


def _statistics_of(path: str, layer: nn.Module) -> Statistics:
    if not layer.num_batches_tracked:  # this micro-batch has not used it
        return {}
    return {
        plain_name(f"{path}.{name}".lstrip(".")): layer.get_buffer(name).to("cpu", torch.float64, copy=True)
        for name in ("running_mean", "running_var")
    }


def _weighted_means(measured: list[tuple[int, Statistics]]) -> Statistics:
    sums, counts = Statistics(), dict[str, int]()
    for size, statistics in measured:
        for name, value in statistics.items():
            sums[name], counts[name] = sums.get(name, 0) + size * value, counts.get(name, 0) + size
    return {name: (total / counts[name]).float() for name, total in sums.items()}
