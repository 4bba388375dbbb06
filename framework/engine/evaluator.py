"""The metrics of the present weights on every split."""

import functools
import re
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from framework.config.settings import Settings
from framework.data.evaluation import ALL, EvaluationPass
from framework.data.loading import Batch
from framework.engine.forward import Forward
from framework.engine.inference import Inference, Poll
from framework.errors import UsageError
from framework.metrics import evaluators
from framework.metrics.averages import MetricAverager, averages_of_logged
from framework.metrics.texts import write_texts_of_split
from framework.state.current import Split
from framework.state.run_state import RunState
from framework.trainer_protocol import TrainerProtocol

OF_THE_MACHINE = re.compile(r"time|sec|_ms\b|duration|elapsed|latency|speed|throughput|fps|mem|rank", re.IGNORECASE)
_DIFFERS_BY_RANK = (
    "The ranks have different values of {}, and rank 0's counts, so it depends on the process count. A rank sees only "
    "its own batches: for a metric over the whole split, use build_evaluators."
)


class Evaluator:
    """Runs `eval_step` over the splits, and averages what it reports."""

    def __init__(
        self, trainer: TrainerProtocol, settings: Settings, state: RunState, inference: Inference, forward: Forward
    ) -> None:
        self._trainer, self._settings, self._inference, self._forward = trainer, settings, inference, forward
        self._state, self._plan, self._current, self._best = state, state.plan, state.current, state.best
        self._deviations, self._context = state.deviations, forward.parallelism.context
        self._checked: set[str] = set()  # the splits whose readers have been compared
        self.trial_like: tuple[int, int | None] | None = None  # another launch's processes and batch size

    @property
    def batch_size(self) -> int | None:
        """None if evaluation has a budget of tokens too."""
        return self._settings.eval.batch_size or self._plan.default_eval_batch_size

    def evaluate(
        self, folder: Callable[[], Path], poll: Poll, is_followed_up: bool = False, first_only: bool = False
    ) -> dict[str, float]:
        """The metrics by "split/name", on every rank. `first_only` takes one batch a split on each rank."""
        metrics: dict[str, float] = {}
        with self._inference.models_ready(self.batch_size, is_followed_up):
            for name in self._trainer.eval_data:
                values = self._of_split(name, folder, poll, first_only)
                metrics |= {f"{name}/{key}": value for key, value in values.items()}
            metrics |= self._inference.benchmark_scores(poll, is_trial=first_only)
        return self._of_rank_zero(metrics, is_checked=not first_only)

    def _of_split(self, name: str, folder: Callable[[], Path], poll: Poll, first_only: bool) -> dict[str, float]:
        trainer, context, seeder = self._trainer, self._context, self._forward.seeder
        split, averager, had_batch = Split(name, lambda: folder() / name, self.batch_size), MetricAverager(), False
        with self._current.in_split(split) as logged:
            seeder.seed_for("evaluate", name)
            split.evaluators.update(trainer.build_evaluators(name))
            evaluators.reset(split.evaluators, context)
            with closing(self._batches(name, poll, first_only)) as batches:
                for batch in batches:
                    had_batch = True
                    self._forward.parallelism.call(functools.partial(self._add_batch, name, batch, averager))
            seeder.seed_for("evaluate", name, "results")
            metrics = averager.averages(context) | evaluators.results(split.evaluators, had_batch, context)
            derived = {key: float(value) for key, value in trainer.derive_metrics(dict(metrics)).items()}
            write_texts_of_split(self._state, context)
            return averages_of_logged(logged) | metrics | derived

    def _batches(self, split: str, poll: Poll, first_only: bool) -> Generator[Batch, None, None]:
        context, settings, dataset = self._context, self._settings, self._trainer.eval_data[split]
        if split not in self._checked:
            EvaluationPass(split, dataset, context, settings.seed, settings.data.num_workers).check_readers()
            self._checked.add(split)
        workers = 0 if first_only else settings.data.num_workers
        count, size = (self.trial_like or (context.dp_size, self.batch_size)) if first_only else (None, self.batch_size)
        numbers = ALL[: settings.eval.max_batches][:count]
        one_pass = EvaluationPass(split, dataset, context, settings.seed, workers)
        batches = one_pass.batches(self._trainer.collate, size, settings.train, numbers)
        if not (yield from self._inference.deal(split, batches, poll)):
            raise UsageError(f"The evaluation set {split!r} is empty: it gave no samples. Check its path and filters.")

    def _add_batch(self, split: str, batch: Batch, averager: MetricAverager) -> None:
        values, logged = self._inference.call(self._trainer.eval_step, split, batch)
        if not isinstance(values, Mapping | None):
            raise UsageError(f'eval_step gave a {type(values).__name__}. Return a dict, like {{"accuracy": correct}}.')
        for name, value in {**logged, **(values or {})}.items():
            averager.add(name, value, batch.size)

    def _of_rank_zero(self, metrics: dict[str, float], is_checked: bool) -> dict[str, float]:
        """`derive_metrics` may give each rank its own, and the ranks would then disagree on whether to save or stop."""
        first, *others = self._context.all_gather_object(metrics)  # waits for every rank's results
        if is_checked and self._context.is_main:
            for name, value in first.items():
                differs = not all(np.isclose(value, theirs.get(name, value), equal_nan=True) for theirs in others)
                if differs and (name == self._best.monitor or not OF_THE_MACHINE.search(name)):
                    self._deviations.add("metrics", _DIFFERS_BY_RANK.format(name))
        return first
