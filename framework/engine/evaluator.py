"""The metrics of the present weights on every split."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from framework.data.loading import Batch, check_dataset
from framework.engine.current import Split
from framework.engine.inference import Poll, evaluation_batches, model_for_inference
from framework.engine.run import Run
from framework.errors import UsageError
from framework.metrics import evaluators as metric_objects
from framework.metrics.averages import MetricAverager, averages_of_logged
from framework.state.rollback import model_kept

OF_THE_MACHINE = re.compile(r"time|sec|_ms\b|duration|elapsed|latency|speed|throughput|fps|mem|rank", re.IGNORECASE)
_DIFFERS_BY_RANK = (
    "The ranks have different values of {}, and rank 0's counts, so it depends on the process count. A rank sees only "
    "its own batches: for a metric over the whole split, use build_evaluators."
)


def check_splits(splits: object, builder: str = "build_eval_data") -> None:
    if not isinstance(splits, Mapping):
        raise UsageError(f'{builder} gave a {type(splits).__name__}. Return a dict, like {{"val": dataset}}.')
    for split, dataset in splits.items():
        if not isinstance(split, str) or split in ("", ".", "..", "train", "time", "best") or "/" in split:
            raise UsageError(
                f'An evaluation split cannot be named {split!r}: "train", "time" and "best" start other names, and '
                'the name is a folder\'s too. Choose another, such as "train_eval".'
            )
        check_dataset(dataset, f"The evaluation set {split!r}")


def evaluate_splits(
    run: Run, folder: Callable[[], Path], poll: Poll, is_followed_up: bool = False, first_only: bool = False
) -> dict[str, float]:
    """The metrics by "split/name", on every rank.

    `is_followed_up` says that `after_evaluation` will be called. `first_only` takes one batch a split on each rank.
    """
    metrics: dict[str, float] = {}
    with (
        run.callbacks.evaluating(run.weights.trained, is_followed_up),
        model_kept(run),
        model_for_inference(run),
    ):
        for name in run.trainer.eval_data:
            values = _evaluate_split(run, name, folder, poll, first_only)
            metrics |= {f"{name}/{key}": value for key, value in values.items()}
    return _of_rank_zero(run, metrics, is_checked=not first_only)


def _of_rank_zero(run: Run, metrics: dict[str, float], is_checked: bool) -> dict[str, float]:
    """`derive_metrics` may give each rank its own, and the ranks would then disagree on whether to save or stop."""
    first, *others = run.context.all_gather_object(metrics)  # waits for every rank's results
    for name, value in first.items() if is_checked and run.context.is_main else ():
        differs = not all(np.isclose(value, theirs.get(name, value), equal_nan=True) for theirs in others)
        if differs and (name == run.best.monitor or not OF_THE_MACHINE.search(name)):
            run.deviate("metrics", _DIFFERS_BY_RANK.format(name))
    return first


def _evaluate_split(run: Run, name: str, folder: Callable[[], Path], poll: Poll, first_only: bool) -> dict[str, float]:
    split, averager, had_batch = Split(name, lambda: folder() / name), MetricAverager(), False
    with run.current.in_split(split) as logged:
        run.seeder.seed_for("evaluate", name)
        split.evaluators.update(run.trainer.build_evaluators(name))
        metric_objects.reset(split.evaluators, run.context)
        with closing(evaluation_batches(run, name, poll, first_only)) as batches:
            for batch in batches:
                had_batch = True
                run.parallelism.call(functools.partial(_evaluate_batch, run, batch, averager))
        run.seeder.seed_for("evaluate", name, "results")
        metrics = averager.averages(run.context) | metric_objects.results(split.evaluators, had_batch, run.context)
        derived = {key: float(value) for key, value in run.trainer.derive_metrics(dict(metrics)).items()}
        return averages_of_logged(logged) | metrics | derived


def _evaluate_batch(run: Run, batch: Batch, averager: MetricAverager) -> None:
    with run.numerics.forward_pass():
        values, logged = run.current.call_with(batch, run.trainer.eval_step)
    if not isinstance(values, Mapping | None):
        raise UsageError(f'eval_step gave a {type(values).__name__}. Return a dict, like {{"accuracy": correct}}.')
    for name, value in {**logged, **(values or {})}.items():
        averager.add(name, value, batch.size)
