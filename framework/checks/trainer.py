"""Combinations of trainer and config that cannot work, refused as early as they can be seen."""

import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.checks.hooks import uncalled_hooks
from framework.config.settings import DistributedSettings
from framework.data.datasets.classes import numbered_otherwise
from framework.engine.run import Run
from framework.engine.step import needs_closure
from framework.errors import UsageError, abridge, suggest
from framework.metrics.step_result import StepResult
from framework.optim.schedules import ONLY
from framework.parallel.compiling import cuda_graphs_asked_by
from framework.shards import is_sharded, local
from framework.source.imported import is_users
from framework.state.train_flags import arrived_in_eval_mode
from framework.torch_compat import NormModule, foreach_norm, is_normalisation

logger = logging.getLogger(__name__)

_WITHOUT_UPDATE = 100  # steps
_DENSE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RNNBase, NormModule)


def check_methods(run: Run) -> None:
    own_code = run.attributes.holders.all_own_code
    if uncalled := list(uncalled_hooks(run.trainer, run.callbacks.of_user.values(), own_code)):
        run.refuse("\n".join(uncalled))
    has_phases = any(is_users(base) and "phases" in vars(base) for base in type(run.trainer).__mro__)
    if has_phases and ONLY in run.optimizers.by_name and not own_code.names("phases"):
        run.refuse(
            f"{type(run.trainer).__name__} has phases(), which names the optimizers to step, and its one optimizer has "
            'no name. Return a dict from build_optimizer, like {"policy": optimizer}, or take phases() out.'
        )


def check_class_numbers(run: Run) -> None:
    """A split that lacks a class's folder shifts the labels after it. Code that reads the classes may mend that."""
    own_code = run.attributes.holders.all_own_code
    if own_code.names("classes") or own_code.names("class_to_idx"):
        return
    for split, dataset in run.trainer.eval_data.items():
        if shifted := numbered_otherwise(run.trainer.train_data, dataset):
            run.refuse(
                f"The split {split!r} and the training set give different numbers to the class {abridge(shifted, 4)}. "
                'Give both the same "classes" list, or the same class folders, even if some are empty.'
            )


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
        if type(optimizer) is torch.optim.SparseAdam and (
            dense := _with_dense_gradients(run.trainer.model, parameters)
        ):
            raise UsageError(
                f"SparseAdam takes only sparse gradients, and those of {abridge(dense, 4)} are dense. Give it only "
                "embeddings with sparse=True, and the rest to another optimizer through optim.parts. Or choose Adam."
            )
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


def _with_dense_gradients(model: nn.Module, parameters: set[nn.Parameter]) -> list[str]:
    """Only those in torch's common layers, because a layer of the user's may make sparse gradients by itself."""
    return [
        name
        for path, layer in model.named_modules()
        if isinstance(layer, _DENSE_LAYERS) or (isinstance(layer, nn.Embedding | nn.EmbeddingBag) and not layer.sparse)
        for name, parameter in layer.named_parameters(path, recurse=False)
        if parameter.requires_grad and parameter in parameters
    ]


def check_ddp_arguments(settings: DistributedSettings) -> None:
    """On one process too, where they are not used yet."""
    known = inspect.signature(nn.parallel.DistributedDataParallel).parameters
    for name in settings.ddp.keys() - known.keys():
        raise UsageError(f"distributed.ddp.{name}: torch's DDP takes no such argument. {suggest(name, known)}")


def check_first_step(run: Run) -> None:
    """On rank 0, once a launch has taken its first step. So what a save would refuse shows at once, if it can."""
    unsaved = run.attributes.unsaved_here() if run.settings.checkpoint.enabled else []
    for problem in (*_parts_in_eval_mode(run), *_stray_parameters(run), *_unsaved(unsaved)):
        run.refuse(problem)


def _parts_in_eval_mode(run: Run) -> Iterator[str]:
    """Those that `TrainFlags` has left as they arrived, in case one is a teacher. A gradient shows that it is not."""
    trained = {p for optimizer in run.optimizers.by_name.values() for g in optimizer.param_groups for p in g["params"]}
    for name, part in arrived_in_eval_mode(run.trainer.model):
        layers = list(part.modules())
        drops = any(isinstance(m, nn.Dropout) and m.p for m in layers) or any(_has_dropout_rate(m) for m in layers)
        differs = drops or any(is_normalisation(m) or vars(m).get("gradient_checkpointing") is True for m in layers)
        if differs and any(p.grad is not None and p in trained for p in part.parameters()):
            yield (
                f"self.model.{name} is a pretrained model that trains in eval mode, as it was loaded: with no dropout, "
                "and no new statistics. Call its .train(). If some of its layers are meant to stay in eval mode, call "
                "their .eval() after that. If it is not meant to train, call its .requires_grad_(False)."
            )


def _has_dropout_rate(module: nn.Module) -> bool:
    return any("drop" in name and isinstance(value, float) and value > 0 for name, value in vars(module).items())


def _stray_parameters(run: Run) -> Iterator[str]:
    """A loss or a head that is kept beside the model would never train. A module in eval mode is not meant to."""
    nodes, known = list(run.attributes.holders.to_seed()), set(run.weights.trained.parameters())
    for optimizer in (node.value for node in nodes if isinstance(node.value, Optimizer)):  # one that the user steps
        known.update(parameter for group in optimizer.param_groups for parameter in group["params"])
    changed, of_model = run.attributes.changed_by_steps(), set(run.weights.trained.modules())
    for node in nodes:
        if isinstance(node.value, nn.Module) and node.value.training and node.value not in of_model:
            held: list[Any] = list(node.value.parameters())
        else:
            held = [node.value] if isinstance(node.value, torch.Tensor) and node.value.is_leaf else []
            held = held if isinstance(node.value, nn.Parameter) or node.owner is run.trainer else []
        stray = [p for p in held if p.grad is not None and p not in known]
        is_moved_by_hand = stray and any(f"{path}.".startswith(f"{node.path}.") for path in changed)
        if stray and not is_moved_by_hand and not run.attributes.holders.steering.names("grad"):
            yield (
                f"{node.path} gets gradients, but is no part of the model, so it would never train. Make it a part of "
                "what build_model returns. If it is not meant to train, call its .requires_grad_(False)."
            )
            return
        known.update(held)
        if isinstance(node.value, nn.Module) and not node.value.training:
            known.update(node.value.parameters())


def _unsaved(names: list[str]) -> Iterator[str]:
    if names:
        yield (
            f"A checkpoint cannot hold {abridge(names, 4)}, which has changed during training, so a resume would be "
            "another run. Make it in before_training, and let self.num_iterations decide when it acts. Or save what it "
            "needs in state_dict, and make it in load_state_dict. If it affects no result, name it in the class that "
            'has it: transient = ("name",).'
        )


def check_resumable(run: Run) -> Iterator[str]:
    """At a save: what a resume from it could not bring back. Every rank finds the same."""
    if names := run.weights.built.changed_parameters():
        yield (
            f"The model's parameters have changed since it was built ({abridge(names, 4)}), as they do when it is "
            "pruned or grown. A resume builds it anew, and could not load them. Give the model its final "
            "parameters in build_model (torch.nn.utils.prune.identity does that), and change only their values later."
        )
    yield from _unsaved(run.attributes.unsaved)


class NoUpdateCheck:
    """A single step may have nothing to learn from. A run whose weights never move has a loss that is cut off."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_open = run, run.progress.iteration == 0 and run.context.is_main
        self._norms: list[float] | None = None

    def after(self, result: StepResult) -> None:
        run = self._run
        if not self._is_open or run.settings.train.skips_step(result.iteration):
            return
        trainable = [local(p.detach()) for p in run.weights.trained.parameters() if p.requires_grad]
        if result.updated or result.skipped or not trainable:
            self._is_open = False
        elif self._norms is None:
            self._norms = list(map(float, foreach_norm(trainable)))
        elif result.iteration >= min(_WITHOUT_UPDATE, run.progress.total_iterations):
            self._is_open = False
            if self._norms == list(map(float, foreach_norm(trainable))):
                run.refuse(
                    "No parameter has got a gradient since the run began, so nothing is learnt. Is the loss detached, "
                    "as it is by .item(), .detach() or torch.no_grad()?"
                )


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


def why_one_micro_batch_each(run: Run) -> str | None:
    """Why a process cannot accumulate gradients."""
    if run.context.device.type == "cuda" and (cause := cuda_graphs_asked_by(run.settings.train)):
        return f"{cause} uses CUDA graphs"
    return why_loss_spans_batch(run)


def why_loss_spans_batch(run: Run) -> str | None:
    if run.trainer.loss_spans_batch:
        return "the trainer declares loss_spans_batch"
    for name, module in run.trainer.model.named_modules():
        if "SyncBatchNorm" in type(module).__name__:  # by name, because detectron2 has one of its own
            return f"{name or 'the model'} is a SyncBatchNorm, which takes its statistics over all processes"
    return None
