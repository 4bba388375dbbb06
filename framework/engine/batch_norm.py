"""Measuring BatchNorm's statistics again, for weights that were never trained with, such as an average."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import nn
from torch.utils.data import IterableDataset

from framework.distributed.watchdog import note_background_progress
from framework.engine.forward import Forward, Objective
from framework.engine.stepper import Stepper
from framework.errors import UsageError
from framework.nested import plain_name
from framework.parallel.buffers import Buffers
from framework.state.rollback import Rollback
from framework.state.run_state import RunState
from framework.torch_compat import BatchNormModule, uncompiled

Statistics = dict[str, torch.Tensor]  # by the buffers' names


def measure_batch_norm(
    weights: Mapping[str, torch.Tensor],
    steps: int,
    state: RunState,
    stepper: Stepper,
    forward: Forward,
    rollback: Rollback,
) -> Statistics:
    """The mean over the micro-batches of the stage's first steps, added in their order. A collective."""
    layers = {
        path: module
        for path, module in state.weights.model.named_modules()
        if isinstance(module, BatchNormModule) and module.track_running_stats and module.training
    }
    if not layers or not steps:
        return {}
    if isinstance(state.data.loader.dataset, IterableDataset):
        raise UsageError(
            "BatchNorm cannot be measured again on an IterableDataset, which cannot be read twice at once. Give the "
            "dataset random access, or keep the model's own statistics with batch_norm_steps=0."
        )
    mine, models, parallelism = {}, state.weights.all_models, forward.parallelism
    with (
        rollback.no_side_effects(),
        uncompiled(models),
        state.weights.replaced(weights),
        Buffers(models, with_caches=True).unchanged() as buffers,
        closing(state.data.loader.steps(range(steps), state.plan.start)) as batches_by_step,
    ):
        for step, batches in enumerate(batches_by_step):
            objectives = stepper.objectives(batches)
            with parallelism.uneven_calls():
                for index, batch in enumerate(batches):
                    buffers.restore()
                    forward.seeder.seed_for("batch_norm", step, batch.number)
                    statistics = parallelism.call(partial(_measure_one, layers, objectives, index, forward))
                    mine[step, batch.number] = batch.size, statistics
            note_background_progress()
    by_rank = parallelism.context.gather_shares(mine)  # waits for every rank's micro-batches
    measured = {place: result for theirs in by_rank for place, result in theirs.items()}
    return _weighted_means([measured[place] for place in sorted(measured)])


def _measure_one(
    layers: Mapping[str, BatchNormModule], objectives: Sequence[Objective], index: int, forward: Forward
) -> Statistics:
    for layer in layers.values():
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean, if it is called more than once
    for losses, count, phase in objectives:
        with forward.in_phase(phase):  # with gradients, which a loss may need for a penalty. No backward pass follows.
            count(losses.inputs[index])  # a step calls it first, and it may prepare the batch
            forward.call(losses.function, losses.batches[index], losses.inputs[index])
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
