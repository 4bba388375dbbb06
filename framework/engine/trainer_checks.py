"""Combinations of trainer and config that cannot work, refused or warned of as early as they can be seen."""

import inspect
import logging
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from framework.config.settings import DistributedSettings
from framework.distributed.context import ProcessContext
from framework.engine.run_parts import Run
from framework.engine.step import needs_closure
from framework.errors import UsageError, abridge, suggest
from framework.shards import is_sharded
from framework.torch_compat import foreach_norm

logger = logging.getLogger(__name__)

_OF_LIGHTNING = {  # and ours
    "training_step": "compute_loss",
    **dict.fromkeys(("validation_step", "test_step"), "eval_step"),
    "configure_optimizers": "build_optimizer",
    **dict.fromkeys(("on_fit_start", "on_train_start"), "before_training"),
    "on_before_optimizer_step": "before_update",
    **dict.fromkeys(("on_train_batch_end", "on_train_epoch_end"), "after_step"),
    "on_validation_epoch_end": "after_evaluation",
    **dict.fromkeys(("on_fit_end", "on_train_end"), "after_training"),
    "on_save_checkpoint": "state_dict",
    "on_load_checkpoint": "load_state_dict",
}


def warn_of_lightning_hooks(run: Run) -> None:
    """Unless our method of that kind is overridden too, and so may call it."""
    for theirs, ours in _OF_LIGHTNING.items() if run.context.is_main else ():
        classes = type(run.trainer).__mro__
        if hasattr(type(run.trainer), theirs) and sum(ours in vars(kind) for kind in classes) < 2:
            logger.warning("Samerun never calls %s, which is Lightning's name. Move its code into %s.", theirs, ours)


def check_optimizers(run: Run) -> None:
    unclaimed = set(run.weights.trained.parameters())
    for optimizer in run.optimizers.by_name.values():
        parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not parameters <= unclaimed:
            raise UsageError(
                "An optimizer has parameters that another has too, or that are not the model's and would be neither "
                "synced nor saved. Make each part of the module that build_model returns, and give it one optimizer."
            )
        unclaimed -= parameters
        if needs_closure(optimizer) and (run.settings.train.bitwise or run.optimizers.scaler.is_enabled()):
            raise UsageError(
                f"{type(optimizer).__name__} evaluates the loss again within a step, which works with neither fp16 "
                "nor train.bitwise. Turn those off, or choose another optimizer."
            )
    idle = [name for name, p in run.trainer.model.named_parameters() if p in unclaimed and p.requires_grad]
    if idle and run.settings.optim.parts:
        raise UsageError(
            f"No optimizer of optim.parts has {abridge(idle, 4)}, so they would never train. Add their module to "
            "optim.parts, or to optim.freeze. For other options on part of one optimizer, use optim.groups."
        )


def check_ddp_arguments(settings: DistributedSettings) -> None:
    """On one process too, where they are not used yet."""
    known = inspect.signature(nn.parallel.DistributedDataParallel).parameters
    for name in settings.ddp.keys() - known.keys():
        raise UsageError(f"distributed.ddp.{name}: torch's DDP takes no such argument. {suggest(name, known)}")


def check_modes(model: nn.Module, context: ProcessContext) -> None:
    """A pretrained backbone arrives in eval mode, and inside the user's module it would train with no dropout."""
    dropouts = {
        f"{name}."
        for name, module in model.named_modules()
        if (isinstance(module, nn.Dropout) and module.p) or vars(module).get("gradient_checkpointing") is True
    }
    for name, module in model.named_modules():
        trains = not module.training and any(parameter.requires_grad for parameter in module.parameters())
        if trains and any(dropout.startswith(f"{name}.") for dropout in dropouts) and context.is_main:
            logger.warning(
                "%s trains in eval mode, with no dropout and no gradient checkpointing. If that is not meant, call "
                "its .train().",
                name,
            )
            return


def check_stray_parameters(run: Run) -> None:
    """After a launch's first step: a loss or a head that the trainer keeps beside its model would never train."""
    held = vars(run.trainer)
    known = set(run.weights.trained.parameters())
    for optimizer in (value for value in held.values() if isinstance(value, Optimizer)):  # one that it steps itself
        known.update(parameter for group in optimizer.param_groups for parameter in group["params"])
    for name, value in held.items():
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(p, nn.Parameter) and p.grad is not None and p not in known for p in parameters):
            logger.warning(
                "self.%s gets gradients, but is no part of the model, so it is neither trained nor saved. Make it a "
                "part of what build_model returns, or freeze it with requires_grad_(False).",
                name,
            )


def check_resumable(run: Run) -> Iterator[str]:
    """At a save: what a resume from it could not bring back."""
    if names := run.weights.built.changed_parameters():
        yield (
            f"The model's parameters have changed since it was built ({abridge(names, 4)}), as they do when it is "
            "pruned or grown. A resume builds it anew, and will refuse this checkpoint. Give the model its final "
            "parameters in build_model (torch.nn.utils.prune.identity does that), and change only their values later."
        )
    for account in run.optimizers.unsaved():
        yield f"{account}, so a resume would be another run. Add that to its state_dict and load_state_dict."


@torch.no_grad()
def check_ranks_agree(run: Run) -> None:
    """A collective. A checkpoint has rank 0's parameters, and the ranks are only ever sent gradients."""
    parameters = {
        p: name for p, name in run.weights.parameter_names().items() if p.is_floating_point() and not is_sharded(p)
    }
    if run.context.world_size == 1 or not parameters:
        return
    norms = torch.stack([norm.double() for norm in foreach_norm(list(parameters))]).cpu().nan_to_num()
    first, *others = run.context.all_gather_object(norms.tolist())  # waits for every rank's norms
    agree = torch.isclose(torch.tensor(others), torch.tensor(first), rtol=1e-5, atol=0).all(0).tolist()
    if names := [name for name, same in zip(parameters.values(), agree, strict=True) if not same]:
        run.deviate(
            "ranks",
            f"The ranks have different values of {abridge(names, 4)}, so the result depends on the process count. "
            "Change parameters only from what all ranks share, and keep what a forward pass updates in a buffer.",
        )


def check_loss_separates(run: Run) -> None:
    if reason := why_loss_spans_batch(run):
        if run.settings.train.bitwise:
            raise UsageError(
                f"train.bitwise needs a loss that each micro-batch can compute alone, but {reason}. "
                "Turn train.bitwise off."
            )
        if run.plan.is_auto:
            raise UsageError(f'train.micro_batch_size cannot be "auto", because {reason}. Leave it unset.')


def check_micro_batches(run: Run) -> None:
    reason, ranks = why_loss_spans_batch(run), run.context.dp_size
    if reason and run.plan.grouped and ranks > 1:
        raise UsageError(
            f"Steps by tokens or by batch_groups vary in size, and each process needs an equal share because {reason}. "
            "Give train.batch_size, and the dataset no batch_groups."
        )
    for layout in run.plan.layouts:
        count = len(layout.micro_batches)
        if reason and (count != ranks or layout.batch_size != ranks * len(layout.micro_batches[0])):
            raise UsageError(
                f"Each process needs one equal micro-batch, with no accumulation, because {reason}. Leave "
                f"train.micro_batch_size unset, and make train.batch_size ({layout.batch_size}) a multiple of {ranks}."
            )
    counts = [len(layout.micro_batches) for layout in run.plan.layouts]
    fewest = max(counts) if run.plan.grouped else min(counts)  # a group's last step may be small
    if fewest < ranks and run.context.is_main:
        logger.warning(
            "A step has %d micro-batch(es) for %d processes, so %d will idle. Lower train.micro_batch_%s or "
            "raise train.batch_%s to use them all.",
            *(fewest, ranks, ranks - fewest, *["tokens" if run.settings.train.batch_tokens else "size"] * 2),
        )


def why_loss_spans_batch(run: Run) -> str | None:
    if run.trainer.loss_spans_batch:
        return "the trainer declares loss_spans_batch"
    for name, module in run.trainer.model.named_modules():
        if "SyncBatchNorm" in type(module).__name__:  # by name, because detectron2 has one of its own
            return f"{name or 'the model'} is a SyncBatchNorm, which takes its statistics over all processes"
    return None
