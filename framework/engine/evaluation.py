"""Evaluating the present weights on every split."""

import functools
import itertools
import signal
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from framework.data.evaluation import evaluation_batches
from framework.data.loading import Batch, check_dataset
from framework.data.transfer import to_device
from framework.distributed.collectives import largest
from framework.distributed.context import world
from framework.engine import evaluators
from framework.engine.acceleration import uncompiled
from framework.engine.buffers import Buffers, BufferSnapshot
from framework.engine.numerics import forward_pass
from framework.engine.state import RunState
from framework.engine.tally import Tally, averages_of_notes
from framework.engine.train_flags import in_eval_mode
from framework.errors import UsageError, out_of_memory_advice

# Called with the split's name before each batch. Returns the signal that this rank has had, if any.
Pulse = Callable[[str], signal.Signals | None]


class EvaluationCutShort(Exception):
    """Raised on all ranks together."""

    def __init__(self, number: signal.Signals) -> None:
        self.signal = number


def check_splits(splits: object) -> None:
    if not isinstance(splits, Mapping):
        raise UsageError(f'build_eval_data gave a {type(splits).__name__}. Return a dict, like {{"val": dataset}}.')
    for split, dataset in splits.items():
        if not isinstance(split, str) or split in ("", ".", "..", "train", "time", "best") or "/" in split:
            raise UsageError(
                f'An evaluation split cannot be named {split!r}: "train", "time" and "best" start other names, and '
                'the name is a folder\'s too. Choose another, such as "train_eval".'
            )
        check_dataset(dataset, f"The evaluation set {split!r}")


def evaluate_splits(
    state: RunState, files: Callable[[], Path], pulse: Pulse, rehearsal: bool = False
) -> dict[str, float]:
    """The metrics by "split/name", on every rank. A rehearsal evaluates one batch of each split on each rank.

    `files` is asked whenever the trainer wants the folder, because the run's own may be renamed meanwhile.
    """
    metrics, model, notes = dict[str, float](), state.task.model, state.notes
    try:
        with (
            out_of_memory_advice(f"in an evaluation. Lower eval.batch_size from {state.settings.eval_batch_size}."),
            torch.no_grad(),
            uncompiled(model),
            in_eval_mode(model),
            Buffers(state.weights.trained, with_caches=True).unchanged() as buffers,
            state.weights.for_evaluation(),
        ):
            for split in state.task.eval_data:
                state.eval_dir = functools.partial(_folder_of, split, files)
                averages = _evaluate_split(state, split, pulse, rehearsal, buffers)
                metrics |= {f"{split}/{name}": value for name, value in averages.items()}
    finally:
        state.eval_dir, state.batch, state.notes, state.evaluators = None, None, notes, {}
    return metrics


def _folder_of(split: str, files: Callable[[], Path]) -> Path:
    return files() / split


def _evaluate_split(
    state: RunState, split: str, pulse: Pulse, rehearsal: bool, buffers: BufferSnapshot
) -> dict[str, float]:
    task, tally, seen_any, had_batch = state.task, Tally(), False, False
    state.seed_for("evaluate", split)
    state.notes = notes = dict[str, Any]()
    state.evaluators = task.build_evaluators(split)
    evaluators.reset(state.evaluators)
    workers = 0 if rehearsal else state.settings.data.num_workers
    with closing(evaluation_batches(split, task.eval_data[split], state.settings, task.collate, workers)) as batches:
        for _ in range(1) if rehearsal else itertools.count():
            batch = next(batches, None)
            # Waits for the other ranks' previous batch, so that all can leave at the same one after a signal.
            more, stop = largest(int(batch is not None), pulse(split) or 0)
            if stop:
                raise EvaluationCutShort(signal.Signals(stop))
            if not more:
                break
            seen_any = True
            if batch is not None:
                had_batch = True
                _evaluate_batch(state, split, batch, tally)
                buffers.restore()  # some move in eval mode too, and a batch would then depend on those of its rank
    if not seen_any:
        raise UsageError(f"The evaluation set {split!r} is empty: it gave no samples. Check its path and filters.")
    state.seed_for("evaluate", split, "results")
    state.notes = notes
    metrics = tally.averages() | evaluators.results(state.evaluators, had_batch)
    derived = {name: float(value) for name, value in task.derive_metrics(dict(metrics)).items()}
    return averages_of_notes(notes) | metrics | derived


def _evaluate_batch(state: RunState, split: str, batch: Batch, tally: Tally) -> None:
    state.seed_for("evaluate", split, "forward", batch.number)
    state.batch, state.notes = batch, {}
    data = batch.data if world().device.type == "cpu" else to_device(batch.data, world().device)
    with forward_pass(state.settings.train):
        values = state.task.eval_step(data)
    if not isinstance(values, Mapping | None):
        raise UsageError(f'eval_step gave a {type(values).__name__}. Return a dict, like {{"accuracy": correct}}.')
    for name, value in {**state.notes, **(values or {})}.items():
        tally.add(name, value, batch.size)
