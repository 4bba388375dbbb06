"""Whether the trainer's loss allows the way in which a step is cut into micro-batches."""

import logging

from framework.data.batch_plan import BatchPlan
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.compiling import cuda_graphs_asked_by
from framework.trainer_protocol import TrainerProtocol

logger = logging.getLogger(__name__)


def why_loss_spans_batch(trainer: TrainerProtocol) -> str | None:
    if trainer.loss_spans_batch:
        return "the trainer declares loss_spans_batch"
    for name, module in trainer.model.named_modules():
        if "SyncBatchNorm" in type(module).__name__:  # by name, because detectron2 has one of its own
            return f"{name or 'the model'} is a SyncBatchNorm, which takes its statistics over all processes"
    return None


def why_one_micro_batch_each(trainer: TrainerProtocol) -> str | None:
    """Why a process cannot accumulate gradients."""
    if cause := _cuda_graphs(trainer):
        return f"{cause} uses CUDA graphs"
    return why_loss_spans_batch(trainer)


def _cuda_graphs(trainer: TrainerProtocol) -> str | None:
    """A CUDA graph writes each micro-batch's gradient over that of the one before."""
    return cuda_graphs_asked_by(trainer.settings.train) if trainer.device.type == "cuda" else None


def check_loss_separates(trainer: TrainerProtocol, plan: BatchPlan) -> None:
    if reason := why_loss_spans_batch(trainer):
        if trainer.settings.train.bitwise:
            raise UsageError(
                f"train.bitwise needs a loss that each micro-batch can compute alone, but {reason}. "
                "Turn train.bitwise off."
            )
        if plan.is_auto:
            raise UsageError(f'train.micro_batch_size cannot be "auto", because {reason}. Leave it unset.')


def check_micro_batches(trainer: TrainerProtocol, plan: BatchPlan, context: ProcessContext) -> None:
    reason, ranks = why_loss_spans_batch(trainer), context.dp_size
    if reason and plan.grouped and ranks > 1:
        raise UsageError(
            f"Steps by tokens or by batch_groups vary in size, and each process needs an equal share because {reason}. "
            "Give train.batch_size, and the dataset no batch_groups."
        )
    for layout in plan.layouts:
        count = len(layout.micro_batches)
        if reason and (count != ranks or layout.batch_size != ranks * len(layout.micro_batches[0])):
            raise UsageError(
                f"Each process needs one equal micro-batch, with no accumulation, because {reason}. Leave "
                f"train.micro_batch_size unset, and make train.batch_size ({layout.batch_size}) a multiple of {ranks}."
            )
    counts = [len(layout.micro_batches) for layout in plan.layouts]
    if max(counts) > ranks and (cause := _cuda_graphs(trainer)):
        raise UsageError(
            f"{cause} uses CUDA graphs, which cannot add up several micro-batches on one GPU. Compile without them, "
            "as the modes default and max-autotune-no-cudagraphs do, or raise train.micro_batch_size."
        )
    fewest = max(counts) if plan.grouped else min(counts)  # a group's last step may be small
    if fewest < ranks and context.is_main:
        logger.warning(
            "A step has %d micro-batch(es) for %d processes, so %d will idle. Lower train.micro_batch_%s or "
            "raise train.batch_%s to use them all.",
            *(fewest, ranks, ranks - fewest, *["tokens" if trainer.settings.train.batch_tokens else "size"] * 2),
        )
