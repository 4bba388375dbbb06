"""What a callback is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from framework.data.loading import Batch

# Has each job called on one rank, where it may use the model, and gives all their results. A collective.
Share = Callable[[Sequence[Callable[[], Any]]], list[Any]]


class Callback:
    """Override what you need. Each method runs on every rank, after the trainer's own of that name, if it has one.

    It has the global random generators to itself, so adding a callback changes no draw of the run.
    """

    state_key: str | None = None  # names its state in a checkpoint, and its seed. None stands for the class's name.
    transient: Collection[str] = ()  # the attributes that are neither saved nor watched

    # What our own callbacks can promise, to save time.
    _draws_random_numbers = True
    _state_follows_batches = True  # so that it may differ by rank, and any forward pass may change it

    def setup(self, trainer: Any) -> None:
        """Called once the model and the optimizer are built, before a checkpoint is loaded. Also for `eval`."""

    def before_training(self, trainer: Any) -> None:
        """Called at every launch, after a checkpoint has been loaded."""

    def before_update(self, trainer: Any) -> None:
        """Called before the optimizer steps. The gradients are summed over the ranks, unscaled and clipped."""

    def after_step(self, trainer: Any) -> None:
        """Called after the update, and before logging, evaluating and saving."""

    def before_evaluation(self, trainer: Any) -> None:
        """Called before every evaluation. If no `after_evaluation` follows, the weights and the state are put back."""

    def after_evaluation(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Called after each evaluation during training, before the save. Not after the evaluation of a pause."""

    def after_training(self, trainer: Any) -> None:
        """Called when the run has finished, and its last checkpoint is on disk."""

    def evaluation_weights(self) -> Mapping[str, torch.Tensor]:
        """Return parameters and buffers, by name, to evaluate and export in place of the model's own."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return state that Samerun cannot save by itself, as tensors, numbers, strings, lists, tuples and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors arrive on the CPU."""


class UpdateJudge(ABC):
    """For a callback that may have an update skipped. Not public."""

    @abstractmethod
    def why_to_skip(self, trainer: Any, phase: str, loss: float, grad_norm: float) -> str | None:
        """Every rank is asked with the same numbers, those of the whole step. The norm is from before clipping."""


class Benchmark(ABC):
    """For a callback that adds scores to each evaluation, as a further split would. Not public."""

    split: str
    has_changed = False  # since the checkpoint, so that earlier scores cannot be compared with later ones

    @abstractmethod
    def scores(self, share: Share, is_trial: bool) -> dict[str, float]:
        """Called on every rank, with the weights to evaluate in place. A trial need only give the right names."""


class MicroBatchObserver(ABC):
    """For a callback that also watches each micro-batch of a real step, and changes nothing. Not public."""

    @abstractmethod
    def before_forward(self, batch: Batch, position: int) -> None:
        """`position` is that of its first sample in the run."""

    @abstractmethod
    def after_forward(self, batch: Batch, terms: Mapping[str, torch.Tensor]) -> None: ...

    def before_clipping(self, parameters: Sequence[torch.nn.Parameter]) -> None:  # noqa: B027
        """The gradients of one optimizer's parameters are summed and unscaled."""
