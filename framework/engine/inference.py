"""One pass of the model over a split, with no gradients, as an evaluation and a prediction make it."""

import functools
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from framework.callbacks.runner import CallbackRunner
from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.engine.forward import Forward, Logged
from framework.errors import UsageError, out_of_memory_advice
from framework.parallel.buffers import Buffers
from framework.parallel.parallelism import MODEL, as_one_module
from framework.state.rollback import Rollback
from framework.state.train_flags import in_eval_mode
from framework.state.weights import Weights
from framework.torch_compat import map_nested_tensors, uncompiled
from framework.trainer_protocol import TrainerProtocol

# Called with the split's name before each batch. Returns the signal that this rank has had, if any.
Poll = Callable[[str], signal.Signals | None]


class EvaluationInterrupted(Exception):
    """Raised on all ranks together."""

    def __init__(self, number: signal.Signals) -> None:
        self.signal = number


class Inference:
    """Gets the models ready for such a pass, and deals its batches out to the ranks."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        weights: Weights,
        callbacks: CallbackRunner,
        rollback: Rollback,
        forward: Forward,
    ) -> None:
        self._trainer, self._weights, self._callbacks, self._rollback = trainer, weights, callbacks, rollback
        self._seeder, self._parallelism, self._forward = forward.seeder, forward.parallelism, forward
        self._needs_gradients = False

    @contextmanager
    def models_ready(self, batch_size: int | None, is_followed_up: bool = False) -> Iterator[None]:
        """In eval mode, with the weights that are meant to be used, such as a moving average. Afterwards as they were.

        `is_followed_up` says that `after_evaluation` will be called.
        """
        weights = self._weights
        fix = f"Lower eval.batch_size from {batch_size}." if batch_size else "Give eval.batch_size."
        models = as_one_module({MODEL: self._trainer.model, **weights.auxiliary})
        with (
            self._announced(is_followed_up),
            self._rollback.models_kept(),
            out_of_memory_advice(f"in an evaluation. {fix}"),
            torch.no_grad(),
            uncompiled(models),
            in_eval_mode(models),
            weights.schedule_free.evaluated(),
            weights.replaced(self._callbacks.evaluation_weights()),
        ):
            yield

    @contextmanager
    def _announced(self, is_followed_up: bool) -> Iterator[None]:
        """Calls `before_evaluation`, which may swap weights in and count on `after_evaluation` to swap them out.

        Where that call will not come, because the evaluation is no part of the run or is cut short, this undoes it.
        """
        if not self._callbacks.is_heard("before_evaluation"):
            yield
            return
        undo = self._rollback.snapshot_for_callbacks()
        try:
            self._callbacks.call("before_evaluation")
            yield
        except BaseException:
            undo()
            raise
        if not is_followed_up:
            undo()

    def call(self, method: Callable[[Any], Any], split: str, batch: Batch) -> tuple[Any, Logged]:
        """Without gradients, unless it turns out to differentiate the model, as a physics-informed loss does."""
        if not self._needs_gradients:
            try:
                return self._forward.call(method, batch, batch.data)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
            self._needs_gradients = True
            self._seeder.seed_for("evaluate", split, "forward", batch.number)
        with torch.enable_grad():
            values, logged = self._forward.call(method, batch, batch.data)
        return map_nested_tensors(torch.Tensor.detach, values), logged

    def benchmark_scores(self, poll: Poll, is_trial: bool) -> dict[str, float]:
        """Within `models_ready`. A collective."""
        metrics = dict[str, float]()
        for benchmark in self._callbacks.benchmarks:
            scores = benchmark.scores(functools.partial(self._share, benchmark.split, poll), is_trial)
            for name, score in scores.items():
                if (key := f"{benchmark.split}/{name}") in metrics:
                    raise UsageError(f"Two callbacks give {key}. Name each task in one of them only.")
                metrics[key] = score
        return metrics

    def _share(self, split: str, poll: Poll, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """Deals out calls of the models as if they were batches, and gives every rank all results. A collective."""
        context, results = self._parallelism.context, dict[int, Any]()
        mine = (Batch(number, 1, None) for number in range(context.dp_rank, len(jobs), context.dp_size))
        with closing(self.deal(split, mine, poll)) as batches:
            for batch in batches:
                job = functools.partial(self._forward.call, lambda call: call(), batch, jobs[batch.number])
                results[batch.number], _ = self._parallelism.call(job)
        for theirs in context.gather_shares(results):  # all have finished their jobs
            results |= theirs
        return [results[number] for number in range(len(jobs))]

    def deal(
        self,
        split: str,
        batches: Generator[Batch, None, None],
        poll: Poll,
        after_round: Callable[[], None] = lambda: None,
    ) -> Generator[Batch, None, int]:
        """Each batch on the device, with the generators seeded for it. In a round, every rank has one batch or none.

        Returns the number of rounds. A collective.
        """
        context, rounds = self._parallelism.context, 0
        with closing(batches), Buffers(self._weights.all_models, with_caches=True).unchanged() as buffers:
            while True:
                batch = next(batches, None)
                # Waits for the other ranks' previous batch, so that all can leave at the same one after a signal.
                any_has_one, stop = context.all_reduce_max(int(batch is not None), poll(split) or 0)
                if stop:
                    raise EvaluationInterrupted(signal.Signals(stop))
                if not any_has_one:
                    return rounds
                rounds += 1
                with self._parallelism.uneven_calls():
                    if batch is not None:
                        self._seeder.seed_for("evaluate", split, "forward", batch.number)
                        if context.on_accelerator:
                            batch = batch._replace(data=to_device(batch.data, context.device))
                        yield batch
                        buffers.restore()  # some move in eval mode too, and a batch would depend on those of its rank
                after_round()
