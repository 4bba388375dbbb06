"""What a researcher subclasses."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from framework.data.datasets import build_dataset
from framework.data.loading import check_dataset
from framework.data.stacking import only_stacks
from framework.distributed.collectives import gather_rows
from framework.distributed.context import world
from framework.engine import modes
from framework.engine.acceleration import accelerate
from framework.engine.evaluation import check_splits
from framework.engine.losses import loss_as_metrics
from framework.engine.numerics import set_numerics
from framework.engine.state import RunState
from framework.engine.weights import Weights
from framework.errors import UsageError
from framework.optim.building import build_optimizers, build_scheduler
from framework.optim.schedules import by_name
from framework.optim.step_counts import in_steps
from framework.registry import build_entry, subclasses_in
from framework.run_folder.checkpoints import followed


class Trainer:
    """Override `compute_loss`, and whatever else the config cannot say.

    The constructor builds the training data, the evaluation data, the model and the optimizer, in that order. Each is
    built under a seed of its own, the same on every rank.
    """

    # Set this if the loss of one sample depends on other ranks' samples, as with contrastive negatives.
    loss_spans_batch = False

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.configs = configs
        self._run = run = RunState(self, configs)
        self.device, self.rank = world().device, world().rank
        set_numerics(run.settings.train, run.token)
        # To evaluate, training data that the config describes need not be there.
        if run.settings.trainer_mode != "eval" or type(self).build_train_data is not Trainer.build_train_data:
            check_dataset(self.train_data, "The training set")
        run.seed_for("build", "eval_data")
        self.eval_data = self.build_eval_data()
        check_splits(self.eval_data)
        run.seed_for("build", "model")
        self.model = self.build_model()
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"The model is a {type(self.model).__name__}. Make it a torch.nn.Module.")
        if any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers()))):
            raise UsageError("The model has lazy layers with no shape yet. Call it once in build_model, on a sample.")
        self.model.to(self.device)
        run.weights = Weights(self.model, run.settings)
        accelerate(self.model, run.settings.train)
        self.optimizer: Any = self.build_optimizer()

    # Building. Each defaults to the config.

    def build_model(self) -> nn.Module:
        spec = self._run.settings.model
        if spec is None:
            raise UsageError('There is no model. Add "model": {"name": ...} to the config, or override build_model.')
        return spec if isinstance(spec, nn.Module) else build_entry(spec, "model", known=subclasses_in(nn, nn.Module))

    def build_train_data(self) -> Any:
        """A dataset with `__getitem__` and `__len__`, or an `IterableDataset`."""
        data = self._run.settings.data
        if data.train is None:
            raise UsageError("There is no training set. Add data.train to the config, or override build_train_data.")
        return build_dataset(data.train, "data.train", data.root)

    def build_eval_data(self) -> Mapping[str, Any]:
        """A dataset for each named split."""
        data = self._run.settings.data
        return {split: build_dataset(spec, f"data.evaluate.{split}", data.root) for split, spec in data.splits.items()}

    def build_optimizer(self) -> Optimizer | Mapping[str, Optimizer]:
        """One optimizer, or several by name. Several take turns within each step: see `phases`."""
        return build_optimizers(self._run.settings.optim, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """A scheduler, or None. It steps once an iteration, from the end of the warm-up."""
        run = self._run
        name = next(name for name, candidate in by_name(self.optimizer).items() if candidate is optimizer)
        steps = max(run.total_iterations - run.warmup(name), 1)
        entry = in_steps(
            run.settings.optim.part(name).scheduler,
            lambda length: run.settings.train.in_iterations(length, run.feed.epoch_length, after=run.warmup(name)),
            "optim.scheduler",
        )
        return build_scheduler(entry, optimizer, steps, lambda: run.selection.mode)

    def build_evaluators(self, split: str) -> Mapping[str, Any]:
        """Metrics over a whole split, from torchmetrics or detectron2. `eval_step` feeds them in `self.evaluators`."""
        return {}

    # The data.

    @only_stacks
    def collate(self, samples: list[Any]) -> Any:
        """Make a batch of samples. It may run in a loader worker."""
        return default_collate(samples)

    def epoch_indices(self, epoch: int, key: int) -> Any:
        """An epoch's dataset indices, as a pure function of the 64-bit `key`. None shuffles the whole dataset."""
        dataset = self.train_data
        return dataset.epoch_indices(epoch, key) if hasattr(type(dataset), "epoch_indices") else None

    # The maths. A batch arrives on the device.

    def phases(self) -> list[str]:
        """With several optimizers: those to step in this iteration, in order. `self.phase` says whose turn it is."""
        return list(self.optimizer)

    def compute_loss(self, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """The batch's mean loss, or a dict of named terms to add up."""
        raise UsageError(f"{type(self).__name__} has no loss. Give it a compute_loss(self, batch) method.")

    def loss_count(self, batch: Any) -> Any:
        """How many items (tokens, boxes) that mean is over: a number, or a dict by term. None counts samples."""
        return None

    def eval_step(self, batch: Any) -> Mapping[str, Any] | None:
        """Metrics by name: each one value per sample, a `(sum, count)` pair, or the batch's mean."""
        return loss_as_metrics(self.compute_loss(batch), self.loss_count(batch))

    def derive_metrics(self, metrics: dict[str, float]) -> Mapping[str, float]:
        """Further metrics that follow from a split's finished ones, as perplexity does from the loss."""
        return {}

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The rows of all ranks' tensors, with gradients. In an evaluation a batch stands alone, and is returned."""
        if not self.loss_spans_batch:
            raise UsageError(f"To use all_gather, declare loss_spans_batch = True on {type(self).__name__}.")
        return gather_rows(tensor) if self._run.eval_dir is None else tensor

    def log(self, name: str, value: Any) -> None:
        """Record a value without optimising it, in any form that `eval_step` may give.

        It appears as "train/<name>", or from within an evaluation as "<split>/<name>".
        """
        self._run.notes[name] = value.detach() if isinstance(value, torch.Tensor) else value

    # State of your own, to be checkpointed.

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers, strings, lists, tuples and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors arrive on the CPU."""
        raise UsageError(f"{type(self).__name__} has state in its checkpoints, but no load_state_dict. Add one.")

    # Callback points. Each runs on every rank.

    def before_training(self) -> None:
        """At every launch, after a checkpoint has been loaded."""

    def before_update(self) -> None:
        """The gradients are summed over the ranks, unscaled and clipped."""

    def after_step(self) -> None:
        """`num_iterations` counts the step already. Logging, evaluation and saving come next."""

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        """After each evaluation during training but that of a pause, and before the save that may follow."""

    def after_training(self) -> None:
        """The run has finished, and its last checkpoint is on disk."""

    # To read.

    @cached_property
    def train_data(self) -> Any:
        with self._run.seeded_aside("build", "train_data"):
            return self.build_train_data()

    @property
    def scheduler(self) -> Any:
        schedules = self._run.schedules
        return schedules.shaped({name: schedule.scheduler for name, schedule in schedules.items()})

    @property
    def phase(self) -> str | None:
        """With several optimizers, the name of the one whose loss is being asked for."""
        return self._run.phase

    @property
    def batch_indices(self) -> list[int] | None:
        """The dataset indices of the batch in `compute_loss` or `eval_step`. None for an `IterableDataset`."""
        batch = self._run.batch
        return None if batch is None or batch.indices is None else batch.indices.tolist()

    @property
    def evaluators(self) -> Mapping[str, Any]:
        return self._run.evaluators

    @property
    def num_iterations(self) -> int:
        """Finished steps: 0 during the first."""
        return self._run.num_iterations

    @property
    def num_samples(self) -> int:
        return self._run.num_samples

    @property
    def total_iterations(self) -> int:
        return self._run.total_iterations

    @property
    def eval_dir(self) -> Path:
        """A folder for the files of this evaluation and split, shared by the ranks."""
        if self._run.eval_dir is None:
            raise UsageError("self.eval_dir exists only during an evaluation. Use it in eval_step.")
        (folder := self._run.eval_dir()).mkdir(parents=True, exist_ok=True)
        return folder

    # To call. This is all that the launcher asks of a trainer.

    def train(self) -> None:
        modes.train(self._run)

    def evaluate(self) -> dict[str, float]:
        """Evaluate the present weights, and add a row to eval.jsonl."""
        return modes.evaluate(self._run)

    def load_ckpt(
        self,
        path: str,
        load_model: bool = True,
        load_schedule: bool = True,
        load_random: bool = True,
        load_optimize: bool = True,
    ) -> None:
        """Load parts of a checkpoint file.

        load_model: the weights, the buffers and the trainer's own state.
        load_schedule: the counters, the position in the data, the best evaluation and the patience used.
        load_random: the global random generators.
        load_optimize: the optimizer, the scheduler and the loss scale.
        """
        self._run.load(
            followed(Path(path).expanduser().absolute()), load_model, load_schedule, load_random, load_optimize
        )
