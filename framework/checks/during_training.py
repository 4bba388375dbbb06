"""What can only be seen once steps have been taken: parts that never train, and state that no resume brings back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.errors import UsageError, abridge
from framework.metrics.step_result import StepResult
from framework.shards import local
from framework.state.attributes import Attributes
from framework.state.optimizers import Optimizers
from framework.state.run_state import RunState
from framework.state.train_flags import arrived_in_eval_mode
from framework.state.weights import Weights
from framework.torch_compat import foreach_norm, is_normalisation, unwrapped
from framework.trainer_protocol import TrainerProtocol

_WITHOUT_UPDATE = 100  # steps


def check_first_step(state: RunState, trainer: TrainerProtocol, saves: bool) -> None:
    """On rank 0, once a launch has taken its first step. So what a save would refuse shows at once, if it can."""
    unsaved = state.attributes.unsaved_here() if saves else []
    in_eval_mode = _parts_in_eval_mode(trainer.model, state.optimizers)
    for problem in (*in_eval_mode, *_stray_parameters(trainer, state.weights, state.attributes), *_unsaved(unsaved)):
        state.deviations.refuse(problem)


def _parts_in_eval_mode(model: nn.Module, optimizers: Optimizers) -> Iterator[str]:
    """Those that `TrainFlags` has left as they arrived, in case one is a teacher. A gradient shows that it is not."""
    trained = {p for optimizer in optimizers.by_name.values() for g in optimizer.param_groups for p in g["params"]}
    for name, part in arrived_in_eval_mode(model):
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


def _stray_parameters(trainer: TrainerProtocol, weights: Weights, attributes: Attributes) -> Iterator[str]:
    """A loss or a head that is kept beside the model would never train. A module in eval mode is not meant to."""
    nodes, known = list(attributes.holders.to_seed()), set(weights.trained.parameters())
    for optimizer in (node.value for node in nodes if isinstance(node.value, Optimizer)):  # one that the user steps
        known.update(parameter for group in optimizer.param_groups for parameter in group["params"])
    changed, of_model = attributes.changed_by_steps(), set(weights.trained.modules())
    for node in nodes:
        if isinstance(node.value, nn.Module) and node.value.training and node.value not in of_model:
            held: list[Any] = list(node.value.parameters())
        else:
            held = [node.value] if isinstance(node.value, torch.Tensor) and node.value.is_leaf else []
            held = held if isinstance(node.value, nn.Parameter) or node.owner is trainer else []
        stray = [p for p in held if p.grad is not None and p not in known]
        is_moved_by_hand = stray and any(f"{path}.".startswith(f"{node.path}.") for path in changed)
        if stray and not is_moved_by_hand and not attributes.holders.steering.names("grad"):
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
            "another run. Make it in before_training, and let self.num_iterations decide when it acts. Or save what "
            "it needs in state_dict, and make it in load_state_dict. If it affects no result, name it in the class "
            'that has it: transient = ("name",).'
        )


def why_not_resumable(weights: Weights, attributes: Attributes) -> Iterator[str]:
    """At a save: what a resume from it could not bring back. Every rank finds the same."""
    if names := weights.built.changed_parameters():
        yield (
            f"The model's parameters have changed since it was built ({abridge(names, 4)}), as they do when it is "
            "pruned or grown. A resume builds it anew, and could not load them. Give the model its final "
            "parameters in build_model (torch.nn.utils.prune.identity does that), and change only their values later."
        )
    yield from _unsaved(attributes.unsaved)


class StillTheSame:
    """The schedules, the reducers and the checkpoints hold on to the optimizers and the model of the start."""

    def __init__(self, trainer: TrainerProtocol, weights: Weights, optimizers: Optimizers) -> None:
        self._trainer, self._model, self._optimizers = trainer, weights.model, optimizers
        self._built = {name: schedule.optimizer for name, schedule in optimizers.schedules.items()}
        self._groups = [(optimizer, len(optimizer.param_groups)) for optimizer in self._built.values()]

    def check(self) -> None:
        if self._optimizers.by_name != self._built:
            raise UsageError(
                "self.optimizer was assigned during training, which a resume could not do again. Return all the "
                "optimizers from build_optimizer. To thaw a part later, give the optimizer its parameters from the "
                "start, and call their requires_grad_(True). To change to another kind of optimizer, use train.stages."
            )
        if self._trainer.model is not self._model and unwrapped(self._trainer.model) is not self._model:
            raise UsageError(
                "self.model was assigned after the optimizer was built, so the new model would never train. Return it "
                "from build_model, or copy its weights with self.model.load_state_dict."
            )
        for optimizer, count in self._groups:
            if len(optimizer.param_groups) != count:
                raise UsageError(
                    "The optimizer has gained a parameter group during training, which a resume could not rebuild. "
                    "Give it every group from the start, and unfreeze parameters with requires_grad_(True)."
                )


class NoUpdateCheck:
    """A single step may have nothing to learn from. A run whose weights never move has a loss that is cut off."""

    def __init__(self, state: RunState, is_main: bool) -> None:
        self._weights, self._progress, self._holders = state.weights, state.progress, state.attributes.holders
        has_updated = any(name.startswith("train/grad_norm") for name in state.evaluations.last_values)
        is_early = state.progress.iteration < _WITHOUT_UPDATE
        self._refuse, self._is_open = state.deviations.refuse, is_main and is_early and not has_updated
        self._norms: list[float] | None = None
        self._steps = 0  # with a backward pass, and no update

    def after(self, result: StepResult) -> None:
        if not self._is_open or not (result.backwards or result.updated):
            return
        self._steps += 1
        trainable = [local(p.detach()) for p in self._weights.trained.parameters() if p.requires_grad]
        if result.updated or result.skipped or not trainable:
            self._is_open = False
        elif self._norms is None:
            self._norms = list(map(float, foreach_norm(trainable)))
        elif self._steps >= _WITHOUT_UPDATE or result.iteration >= self._progress.total_iterations:
            self._is_open = False
            if self._norms == list(map(float, foreach_norm(trainable))):
                self._explain()

    def _explain(self) -> None:
        if all(parameter.grad is None for parameter in self._weights.trained.parameters()):
            self._refuse(
                "No parameter has got a gradient since the run began, so nothing is learnt. Is the loss detached, "
                "as it is by .item(), .detach() or torch.no_grad()? Or has it had no target, as when grpo.cut_off "
                "masks every answer?"
            )
        elif not any(map(self._holders.steering.names, ("grad", "grad_norm", "apply", "update"))):
            self._refuse("take_step computes gradients and never uses them, so nothing is learnt. Call step.apply().")
