"""Combinations of trainer and config that cannot work, refused before the first step."""

import inspect
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from framework.callbacks.callback import Callback
from framework.checks.hooks import uncalled_hooks
from framework.config.settings import DistributedSettings
from framework.data.datasets.classes import numbered_otherwise
from framework.data.loading import check_dataset
from framework.errors import UsageError, abridge, suggest
from framework.optim.building import needs_closure
from framework.optim.combined import members_of
from framework.registry import argument_names
from framework.shards import is_sharded
from framework.source.imported import is_users
from framework.source.usage import Usage
from framework.state.optimizers import Optimizers
from framework.state.weights import Weights
from framework.torch_compat import NormModule
from framework.trainer_protocol import TrainerProtocol

Refuse = Callable[[str], None]

_DENSE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RNNBase, NormModule)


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


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}. Make it a torch.nn.Module.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise UsageError("The model has lazy layers with no shape yet. Call it once in build_model, on a sample.")


def refuse_if_sharded_by_hand(model: nn.Module) -> None:
    is_wrapped = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if is_wrapped or any(map(is_sharded, model.parameters())):
        raise UsageError(
            "The trainer has sharded the model by itself, and Samerun can then neither sum its gradients nor save it. "
            'Take out fully_shard, and add "distributed": {"shard": {"modules": [...]}} to the config, with the names '
            'or classes of the same modules, or just "shard": True.'
        )


def check_methods(trainer: TrainerProtocol, callbacks: Iterable[Callback], own_code: Usage, refuse: Refuse) -> None:
    name, take_step = type(trainer).__name__, type(trainer).take_step
    try:
        inspect.signature(take_step).bind(trainer, None)
    except TypeError:
        raise UsageError(
            f"Samerun calls {name}.take_step(step) for each iteration, and yours takes other arguments. If it is meant "
            "for something else, rename it."
        ) from None
    if inspect.isgeneratorfunction(take_step) or inspect.iscoroutinefunction(take_step):
        raise UsageError(
            f"{name}.take_step would never run, because it has `yield` or `async`. Make it a plain method."
        )
    if inspect.isroutine(assigned := vars(trainer).get("take_step")) and "step" in (argument_names(assigned) or ()):
        raise UsageError(f"self.take_step is assigned, and Samerun calls only the method of {name}. Define it there.")
    if uncalled := list(uncalled_hooks(trainer, callbacks, own_code)):
        refuse("\n".join(uncalled))
    has_phases = any(is_users(base) and "phases" in vars(base) for base in type(trainer).__mro__)
    if has_phases and not isinstance(trainer.optimizer, Mapping) and not own_code.names("phases"):
        refuse(
            f"{name} has phases(), which names the optimizers to step, and its one optimizer has "
            'no name. Return a dict from build_optimizer, like {"policy": optimizer}, or take phases() out.'
        )


def check_class_numbers(trainer: TrainerProtocol, own_code: Usage, refuse: Refuse) -> None:
    """A split that lacks a class's folder shifts the labels after it. Code that reads the classes may mend that."""
    if own_code.names("classes") or own_code.names("class_to_idx"):
        return
    for split, dataset in trainer.eval_data.items():
        if shifted := numbered_otherwise(trainer.train_data, dataset):
            refuse(
                f"The split {split!r} and the training set give different numbers to the class {abridge(shifted, 4)}. "
                'Give both the same "classes" list, or the same class folders, even if some are empty.'
            )


def check_optimizers(trainer: TrainerProtocol, weights: Weights, optimizers: Optimizers) -> None:
    unclaimed = set(weights.trained.parameters())
    for optimizer in optimizers.by_name.values():
        parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not parameters <= unclaimed:
            raise UsageError(
                "An optimizer has parameters that another has too, or that are not the model's and would be neither "
                "synced nor saved. Make each part of the module that build_model returns, and give it one optimizer."
            )
        unclaimed -= parameters
        for member in members_of([optimizer]):
            if type(member) is torch.optim.SparseAdam and (dense := _with_dense_gradients(trainer.model, member)):
                raise UsageError(
                    f"SparseAdam takes only sparse gradients, and those of {abridge(dense, 4)} are dense. Give it only "
                    'embeddings with sparse=True, by a rule of optim.groups with "optimizer": "SparseAdam".'
                )
        if needs_closure(optimizer) and (trainer.settings.train.bitwise or optimizers.scaler.is_enabled()):
            raise UsageError(
                f"{type(optimizer).__name__} evaluates the loss again within a step, which works with neither fp16 "
                "nor train.bitwise. Turn those off, or choose another optimizer."
            )
    idle = [name for name, p in trainer.model.named_parameters() if p in unclaimed and p.requires_grad]
    if idle and trainer.settings.optim.parts:
        raise UsageError(
            f"No optimizer of optim.parts has {abridge(idle, 4)}, so they would never train. Add their module to "
            "optim.parts, or to optim.freeze. For other options on part of one optimizer, use optim.groups."
        )


def _with_dense_gradients(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """Only those in torch's common layers, because a layer of the user's may make sparse gradients by itself."""
    parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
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
