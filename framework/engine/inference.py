"""One pass of the model over a split, with no gradients: dealing out its batches to the ranks."""

import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager

import torch

from framework.data.evaluation import ALL, EvaluationPass
from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.engine.run import Run
from framework.errors import UsageError, out_of_memory_advice
from framework.parallel.buffers import Buffers
from framework.state.train_flags import in_eval_mode
from framework.torch_compat import uncompiled

# Called with the split's name before each batch. Returns the signal that this rank has had, if any.
Poll = Callable[[str], signal.Signals | None]


class EvaluationInterrupted(Exception):
    """Raised on all ranks together."""

    def __init__(self, number: signal.Signals) -> None:
        self.signal = number


@contextmanager
def model_for_inference(run: Run) -> Iterator[None]:
    """In eval mode, with the weights that are meant to be used, such as a moving average. Afterwards as it was."""
    fix = f"Lower eval.batch_size from {run.eval_batch_size}." if run.eval_batch_size else "Give eval.batch_size."
    with (
        out_of_memory_advice(f"in an evaluation. {fix}"),
        torch.no_grad(),
        uncompiled(run.trainer.model),
        in_eval_mode(run.trainer.model),
        run.weights.schedule_free.evaluated(),
        run.weights.replaced(run.callbacks.evaluation_weights()),
    ):
        yield


def evaluation_batches(run: Run, split: str, poll: Poll, first_only: bool) -> Generator[Batch, None, None]:
    """This rank's, ready for the model. A collective."""
    context, settings, dataset = run.context, run.settings, run.trainer.eval_data[split]
    if split not in run.data.checked_splits:
        EvaluationPass(split, dataset, context, settings.seed, settings.data.num_workers).check_readers()
        run.data.checked_splits.add(split)
    one_pass = EvaluationPass(split, dataset, context, settings.seed, 0 if first_only else settings.data.num_workers)
    numbers = ALL[: settings.eval.max_batches][: context.dp_size if first_only else None]
    batches = one_pass.batches(run.trainer.collate, run.eval_batch_size, settings.train, numbers)
    if not (yield from in_waves(run, split, batches, poll)):
        raise UsageError(f"The evaluation set {split!r} is empty: it gave no samples. Check its path and filters.")


def in_waves(
    run: Run,
    split: str,
    batches: Generator[Batch, None, None],
    poll: Poll,
    after_wave: Callable[[], None] = lambda: None,
) -> Generator[Batch, None, int]:
    """Each batch on the device, with the generators seeded for it. In a wave, every rank has one batch or none.

    Returns the number of waves. A collective.
    """
    context, waves = run.context, 0
    with closing(batches), Buffers(run.weights.trained, with_caches=True).unchanged() as buffers:
        while True:
            batch = next(batches, None)
            # Waits for the other ranks' previous batch, so that all can leave at the same one after a signal.
            any_has_one, stop = context.all_reduce_max(int(batch is not None), poll(split) or 0)
            if stop:
                raise EvaluationInterrupted(signal.Signals(stop))
            if not any_has_one:
                return waves
            waves += 1
            with run.parallelism.uneven_calls():
                if batch is not None:
                    run.seeder.seed_for("evaluate", split, "forward", batch.number)
                    yield (
                        batch._replace(data=to_device(batch.data, context.device)) if context.on_accelerator else batch
                    )
                    buffers.restore()  # some move in eval mode too, and a batch would then depend on those of its rank
            after_wave()
