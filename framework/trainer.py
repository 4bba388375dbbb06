"""What a researcher subclasses."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from framework.checks.before_training import check_splits
from framework.config.intervals import parse_interval, parse_point
from framework.config.settings import Settings
from framework.config.stages import has_stages
from framework.config.validation import parse_settings
from framework.data.building import data_root
from framework.data.datasets import build_dataset
from framework.data.datasets.chat_entries import chat_defaults
from framework.data.datasets.classes import class_names, has_inferred_classes, shared_classes
from framework.data.datasets.documents import check_held_out, wait_for_tokenizing
from framework.data.loading import check_dataset
from framework.data.no_dataset import Numbers
from framework.data.stacking import only_stacks
from framework.engine.batch_norm import measure_batch_norm
from framework.engine.evaluation import evaluate
from framework.engine.prediction import predict
from framework.engine.run import Run
from framework.engine.stages import CALL, Call, Stages
from framework.engine.step import Step
from framework.engine.training import train
from framework.errors import UsageError
from framework.huggingface.loading import load_frozen_model, load_model
from framework.metrics.losses import loss_as_metrics
from framework.optim.building import build_optimizers, build_scheduler
from framework.optim.combined import Combined
from framework.optim.schedules import ONLY, name_of
from framework.optim.step_counts import in_steps
from framework.registry import Factories, build_entry, subclasses_in
from framework.run_folder.checkpoints import CheckpointRef, followed
from framework.state.auxiliary_models import AuxiliaryModels, freeze_auxiliary_models
from framework.state.run_state import LoadSwitches
from framework.state.stage import Stage
from framework.tracking.pictures import file_stem, to_png, write_png
from framework.tracking.texts import LONGEST_NAME, to_table
from framework.trainer_protocol import as_default

logger = logging.getLogger(__name__)

T = TypeVar("T")


@contextmanager
def _optional_to_predict(settings: Settings, name: str) -> Iterator[None]:
    """A prediction may run on a machine that has only its own data."""
    try:
        yield
    except (UsageError, OSError) as error:
        if settings.trainer_mode != "predict":
            raise
        logger.info("%s cannot be built here, and is left out. %s", name, error)


def _model_of_entry(entry: Any, where: str, from_hub: Callable[..., nn.Module] = load_model) -> nn.Module:
    known: Factories = {**subclasses_in(nn, nn.Module), "huggingface": from_hub}
    return entry if isinstance(entry, nn.Module) else build_entry(entry, where, known=known)


class _assignable_property(Generic[T]):
    """A subclass may already use the name for an attribute of its own."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self.fget, self.__doc__ = getter, getter.__doc__

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self.fget(trainer)  # type: ignore[return-value]


class Trainer:
    """Subclass this, and override `compute_loss` and whatever else the config cannot say.

    The constructor builds the training data, the evaluation data, the model, the auxiliary models and the optimizer, in
    that order. Each is built under a seed of its own, which is the same on every rank. After that you can read:

    - `configs`: the config, as a dict.
    - `model`: your own module, never a wrapper. You may call any part of it.
    - `auxiliary_models`: what `build_auxiliary_models` returned, by name.
    - `optimizer`: what `build_optimizer` returned.
    - `eval_data`: the evaluation datasets, by split.
    - `device` and `rank`: those of this process.

    Set the class attribute `loss_spans_batch = True` if the loss of one sample depends on other samples, as with
    contrastive negatives.

    Every attribute that changes during training is saved and restored. Name those that should not be in the class
    attribute `transient`.
    """

    loss_spans_batch = False
    transient: Collection[str] = ()
    auxiliary_models: Mapping[str, nn.Module] = AuxiliaryModels()

    _samerun_stages: Stages | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        trainer = super().__new__(cls)
        vars(trainer)[CALL] = Call(args, kwargs)  # each of `train.stages` calls the constructor again
        return trainer

    def __init__(self, configs: Mapping[str, Any]) -> None:
        call = vars(self).pop(CALL, None)
        if self._samerun_stages is None and has_stages(configs):
            self._samerun_stages = Stages.begun_by_script(self, call, configs)
        stages = self._samerun_stages
        self.configs = configs = stages.config_in(configs) if stages else configs
        self._run = run = Run(self, settings := parse_settings(configs), stages.stage() if stages else Stage())
        self.device, self.rank = run.context.device, run.context.rank
        # To evaluate, training data that the config describes need not be there. An override may set attributes.
        if settings.trains or run.folds or type(self).build_train_data is not Trainer.build_train_data:
            with _optional_to_predict(settings, "The training set"):
                check_dataset(self.train_data, "The training set")
        run.seeder.seed_for("build", "eval_data")
        self.eval_data: Mapping[str, Any] = {}
        with _optional_to_predict(settings, "The evaluation data"), data_root(settings.data.root):
            check_splits(splits := self.build_eval_data())
            self.eval_data = run.folds.with_held_out(splits) if run.folds else splits
        datasets = {"the training set": vars(self).get("train_data"), **self.eval_data}
        wait_for_tokenizing(datasets.values(), run.context)
        check_held_out(vars(self).get("train_data"), self.eval_data)
        shared_classes({name: dataset for name, dataset in datasets.items() if has_inferred_classes(dataset)})
        run.seeder.seed_for("build", "model")
        builders = type(self).build_model, type(self).build_auxiliary_models
        is_built_in = all(getattr(method, "__module__", "").startswith("framework.") for method in builders)
        with run.parallelism.building(is_built_in):
            self.model: nn.Module = self.build_model()
        if stages:
            stages.note_model(self.model, is_sharded=run.parallelism.sharding is not None)
        run.take_model(self.model)
        auxiliary = AuxiliaryModels()
        with _optional_to_predict(settings, "An auxiliary model"), run.seeder.aside("build", "auxiliary_models"):
            with run.parallelism.building(is_built_in):
                built = self.build_auxiliary_models()
            auxiliary = freeze_auxiliary_models(built, self.model)
            run.auxiliary_entries.check_are_among(auxiliary)
        if auxiliary:  # a subclass that has none may use the name for something else
            self.auxiliary_models = auxiliary
        run.place_models(auxiliary)
        self.optimizer: Any = self.build_optimizer()
        run.callbacks.call("setup")

    # Building. Each defaults to the config.

    def build_model(self) -> nn.Module:
        """Return the network. By default it is built from the config's `model`. Samerun moves it to the device."""
        spec = self.settings.model
        if spec is None:
            raise UsageError('There is no model. Add "model": {"name": ...} to the config, or override build_model.')
        return _model_of_entry(spec, "model")

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        """Return models that no optimizer trains, by name: a teacher, a reference. The default is the config's.

        `self.model` has its `pretrained` weights by now, so you may copy it. Samerun freezes these models, puts them in
        eval mode, and places and shards them like the model. See docs/guides/auxiliary-models.md.
        """
        return self._run.auxiliary_entries.build(self.model, partial(_model_of_entry, from_hub=load_frozen_model))

    def build_train_data(self) -> Any:
        """Return a dataset with `__getitem__` and `__len__`, or an `IterableDataset`. The default is `data.train`."""
        data = self.settings.data
        if data.has_no_dataset:
            return Numbers(1)
        if data.train is None:
            raise UsageError(
                "There is no training set. Add data.train to the config, or override build_train_data. If the loss "
                'needs no data, say so with "data": {"train": None}.'
            )
        return self._dataset_of_entry(data.train, "data.train")

    def build_eval_data(self) -> Mapping[str, Any]:
        """Return a dataset for each split, like `{"val": dataset}`. The default is `data.evaluate`."""
        data, splits = self.settings.data, self.settings.data.splits
        if data.has_no_dataset and data.evaluate is None and type(self).build_train_data is Trainer.build_train_data:
            return {"val": Numbers(self.settings.train.batch_sizes[0])}
        return {split: self._dataset_of_entry(spec, f"data.evaluate.{split}") for split, spec in splits.items()}

    def build_predict_data(self) -> Mapping[str, Any]:
        """Return a dataset for each split to predict. The default is `data.predict`, or else the evaluation splits."""
        if not (entries := self.settings.data.predicted_splits):
            if not self.eval_data and self._run.folds:
                _ = self.train_data  # which says why, if it could not be built
                return self._run.folds.with_held_out(self.build_eval_data())
            return self.eval_data or self.build_eval_data()  # and so does this
        return {split: self._dataset_of_entry(spec, f"data.predict.{split}") for split, spec in entries.items()}

    def _dataset_of_entry(self, spec: Any, where: str) -> Any:
        settings = self.settings
        to_predict = settings.trainer_mode == "predict" or where.startswith("data.predict")
        for_chat = chat_defaults(settings.model, settings.data.train) | {"to_predict": to_predict}
        is_training_set_again = self._run.folds and where == "data.evaluate.val"
        with self._run.building_train_data() if is_training_set_again else nullcontext():
            return build_dataset(spec, where, settings.data.root, for_chat=for_chat)

    def build_optimizer(self) -> Optimizer | Mapping[str, Optimizer]:
        """Return an optimizer for `self.model`, or a dict of several by name. The default is the config's `optim`."""
        return build_optimizers(self.settings.optim, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """Return a scheduler, or None. The default is `optim.scheduler`.

        It steps once in every iteration, from the end of the warm-up. This method may be called more than once. To a
        scheduler, a stage is the whole run: here and in its steps, the trainer's counters count from the stage's start.
        """
        plan, best = self._run.state.plan, self._run.state.best
        settings = self.settings.optim.part(name_of(optimizer, self.optimizer))
        warmup = plan.in_iterations(settings.warmup)
        entry = in_steps(
            settings.scheduler, plan.in_iterations, range(warmup, self.total_iterations), "optim.scheduler"
        )
        return build_scheduler(entry, optimizer, max(self.total_iterations - warmup, 1), lambda: best.mode)

    def train_criterion(self, criterion: nn.Module) -> None:
        """Train the parameters of a loss module too, such as a temperature. Call this at the end of your constructor.

        They form the last group of the one optimizer, and are saved beside the model, so that an export has none.
        """
        if not isinstance(self.optimizer, Optimizer) or self._run.state.weights.criterion is not None:
            raise UsageError("train_criterion is for one criterion and one optimizer. Make it a part of the model.")
        of_model = set(self.model.parameters())
        if own := [p for p in criterion.to(self.device).parameters() if p.requires_grad and p not in of_model]:
            if isinstance(self.optimizer, Combined):
                raise UsageError(
                    "The loss has parameters, and Muon or optim.groups gives the run several optimizers, none of which "
                    "is theirs. Make them a part of the model, or use one optimizer."
                )
            self.optimizer.add_param_group({"params": own})
            self._run.state.weights.criterion = criterion

    def build_evaluators(self, split: str) -> Mapping[str, Any]:
        """Return metrics over a whole split, by name: torchmetrics objects or detectron2 evaluators.

        Feed them in `eval_step`, where they are `self.evaluators`.
        """
        return {}

    # The data.

    @only_stacks
    def collate(self, samples: list[Any]) -> Any:
        """Make a batch from a list of samples, by default with torch's `default_collate`. It may run in a worker."""
        return default_collate(samples)

    def epoch_indices(self, epoch: int, key: int) -> Any:
        """Return the dataset indices of an epoch, in order, or None for a shuffle of the whole dataset.

        The result must depend only on `epoch` and the 64-bit `key`, and all epochs must be equally long. By default the
        dataset's own method of this name is used, if it has one.
        """
        dataset = self.train_data
        return dataset.epoch_indices(epoch, key) if hasattr(type(dataset), "epoch_indices") else None

    # The maths. A batch arrives on the device.

    @as_default
    def take_step(self, step: Step) -> None:
        """Do one iteration. That is `step.update()`, once for each of `phases` if the optimizers take turns.

        Your own runs on every rank, without gradients. Saves, evaluations and stops fall between iterations. See
        docs/guides/custom-steps.md.
        """
        if ONLY in self._run.state.optimizers.by_phase:
            step.update()
            return
        for phase in list(self.phases()):
            step.update(phase=phase)

    def phases(self) -> list[str]:
        """With several optimizers: return the names of those to step in this iteration, in order."""
        return list(self.optimizer)

    def compute_loss(self, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """Return the mean loss of the batch, or a dict of named terms to add up.

        The batch is on the device already, whatever its nesting of dicts, lists, tuples, dataclasses and objects with
        `.to`.
        """
        raise UsageError(f"{type(self).__name__} has no loss. Give it a compute_loss(self, batch) method.")

    @as_default
    def loss_count(self, batch: Any) -> Any:
        """Return how many items, such as tokens, the loss is a mean over: a number, or a dict with one for each term.

        None means that the loss is a mean over the samples.
        """
        return None

    def eval_step(self, batch: Any) -> Mapping[str, Any] | None:
        """Return metrics by name. Each is one value per sample, a `(sum, count)` pair, or the mean of the batch.

        By default these are the loss and its terms.
        """
        count = self.loss_count(batch)  # first, as in a step
        return loss_as_metrics(self.compute_loss(batch), count, self.device)

    def predict_step(self, batch: Any) -> Mapping[str, Any]:
        """Return what to write, by name. Each value is a tensor, an array or a list with an entry for each sample."""
        raise UsageError(
            f"{type(self).__name__} has no predict_step(self, batch). Add one that returns values by sample, like "
            '{"label": self.model(batch[0]).argmax(1)}.'
        )

    def derive_metrics(self, metrics: dict[str, float]) -> Mapping[str, float]:
        """Return more metrics that follow from the finished ones of a split, as perplexity follows from the loss."""
        return {}

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Join the rows of this tensor from all ranks, with gradients. In an evaluation, it returns its argument."""
        if not self.loss_spans_batch:
            raise UsageError(f"To use all_gather, declare loss_spans_batch = True on {type(self).__name__}.")
        return tensor if self._run.state.current.split else self._run.context.all_gather_with_grad(tensor)

    def log(self, name: str, value: Any) -> None:
        """Record a value without optimising it, in any form that `eval_step` may give.

        It appears as "train/<name>" if the step is logged, or from within an evaluation as "<split>/<name>".
        """
        self._run.state.current.logged[name] = self._run.parallelism.to_keep(value) if torch.is_tensor(value) else value

    def log_image(self, name: str, image: Any) -> None:
        """Record a picture: a tensor or an array, a batch of them, a PIL image or a matplotlib figure."""
        current, stem = self._run.state.current, file_stem(name)
        # Of several batches that log one name, the first has the last word, on any number of processes.
        replaces = current.batch.number == 0 if current.batch else True
        if current.split is not None:
            replaces &= self._run.context.is_main
            write_png(to_png(image), current.split.folder() / f"{stem}.png", replaces)
        elif replaces or stem not in current.images:
            current.images[stem] = to_png(image)

    def log_text(self, name: str, rows: str | Sequence[Mapping[str, Any]]) -> None:
        """Record a string, or a table: a list of dicts with the same keys, whose values are strings or numbers.

        In training it is kept only if the step is logged. Of several batches that log one name, the first counts.
        """
        stem, table = file_stem(name, "text", LONGEST_NAME), to_table(rows, self._run.parallelism.to_keep)
        self._run.state.current.add_text(stem, table)

    # Requests. Any rank may make one, and all act on it at the same step, at most three steps later.

    def request_stop(self) -> None:
        """Pause the run, as `--pause_at` does: evaluate, save and exit. Any one rank may call this."""
        self._run.state.current.requests.stop = True

    def request_save(self) -> None:
        """Save a checkpoint, at most three steps from now. Any one rank may call this."""
        self._run.state.current.requests.save = True

    def request_evaluation(self) -> None:
        """Evaluate two steps from now. The result may become the best, but does not count for patience or plateaus."""
        self._run.state.current.requests.evaluation = True

    # For callbacks.

    def is_due(self, every: int | str) -> bool:
        """Whether the step that has just finished reached a point of an interval, like 100 or "0.5ep".

        If so, what is logged in `after_step` is written, whatever `train.log_every` says.
        """
        is_due = self._run.state.progress.is_due(parse_interval(every))
        self._run.state.current.has_row |= is_due
        return is_due

    def has_reached(self, point: int | str) -> bool:
        """Whether the run has come this far. The point is an iteration, or like `"2ep"`."""
        return not point or self._run.state.progress.has_reached(parse_point(point))

    def iterations_in(self, length: int | str) -> int:
        """The number of steps that a length like `"2ep"` takes, from the start of the run or of the present stage."""
        return self._run.state.plan.in_iterations(parse_point(length)) if length else 0

    def measure_batch_norm(self, weights: Mapping[str, torch.Tensor], steps: int) -> dict[str, torch.Tensor]:
        """Return BatchNorm's statistics for these weights, from the run's first steps. Call it on every rank."""
        run = self._run
        return measure_batch_norm(weights, steps, run.state, run.stepper, run.forward, run.rollback)

    # State of your own that is more than attributes.

    def state_dict(self) -> dict[str, Any]:
        """Return state that Samerun cannot save by itself, as tensors, numbers, strings, lists, tuples and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors arrive on the CPU."""
        raise UsageError(f"{type(self).__name__} has state in its checkpoints, but no load_state_dict. Add one.")

    # Callback points. Each runs on every rank.

    @as_default
    def before_training(self) -> None:
        """Called at every launch, after a checkpoint has been loaded."""

    @as_default
    def before_update(self) -> None:
        """Called before the optimizer steps. The gradients are summed over the ranks, unscaled and clipped."""

    @as_default
    def after_step(self) -> None:
        """Called after the update, and before logging, evaluating and saving. `num_iterations` counts the step."""

    @as_default
    def after_evaluation(self, metrics: dict[str, float]) -> None:
        """Called after each evaluation during training, before the save. Not after the evaluation of a pause."""

    @as_default
    def after_training(self) -> None:
        """Called when the run has finished, and its last checkpoint is on disk."""

    # To read.

    @cached_property
    def train_data(self) -> Any:
        """The training set. With `train.folds` it is a `Subset`, without the samples that are held out."""
        with self._run.building_train_data(), data_root(self.settings.data.root):
            dataset, folds = self.build_train_data(), self._run.folds
            return folds.training_part(dataset) if folds else dataset

    @property
    def scheduler(self) -> Any:
        """The scheduler, or with several optimizers a dict of them. You cannot assign it: see `build_scheduler`."""
        schedules = self._run.state.optimizers.schedules
        return schedules.shaped({name: schedule.scheduler for name, schedule in schedules.items()})

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        raise UsageError(
            "self.scheduler cannot be assigned: Samerun steps the scheduler, saves it, and builds it again when a "
            "resume changes the run's length. Return yours from build_scheduler(self, optimizer) instead."
        )

    @property
    def settings(self) -> Settings:
        """The config's keys that Samerun reads, typed and with their defaults, like `settings.train.precision`."""
        return self._run.settings

    @property
    def split(self) -> str | None:
        """The name of the split that is being evaluated or predicted. At other times it is None."""
        split = self._run.state.current.split
        return split.name if split else None

    @property
    def phase(self) -> str | None:
        """Of several optimizers, the name of the one whose loss is asked for. Reading it makes them take turns."""
        return self._run.state.current.phase

    @property
    def batch_indices(self) -> list[int] | None:
        """The dataset indices of the batch in `compute_loss` or `eval_step`. None for an `IterableDataset`."""
        batch = self._run.state.current.batch
        return None if batch is None or batch.indices is None else batch.indices.tolist()

    def sample_numbers(self) -> list[int]:
        """Return a number for each sample in `eval_step` or `predict_step`: its index, or its place in a stream."""
        batch, split = self._run.state.current.batch, self._run.state.current.split
        if batch is None or split is None:
            raise UsageError("sample_numbers is for eval_step and predict_step. In training, use self.batch_indices.")
        first = batch.number * (split.batch_size or 0)
        return self.batch_indices or list(range(first, first + batch.size))

    def predicted_dataset(self) -> Any:
        """Return the dataset that is being predicted, whose samples may have no targets. At other times it is None."""
        split = self._run.state.current.split
        return split.predicted if split else None

    def trained_classes(self) -> list[Any] | None:
        """Return the names of the classes by number, as the loaded checkpoint or else the datasets have them."""
        known = map(class_names, (vars(self).get("train_data"), *self.eval_data.values()))
        return self._run.state.data.saved_classes or next(filter(None, known), None)

    @property
    def evaluators(self) -> Mapping[str, Any]:
        """During an evaluation, what `build_evaluators` returned for its split."""
        split = self._run.state.current.split
        return split.evaluators if split else {}

    @property
    def num_iterations(self) -> int:
        """The number of finished steps. It is 0 during the first."""
        progress = self._run.state.progress
        return max(progress.iteration - progress.zero[0], 0)

    @property
    def num_samples(self) -> int:
        """The number of samples in the finished steps, over all processes."""
        progress = self._run.state.progress
        return max(progress.samples - progress.zero[1], 0)

    @property
    def total_iterations(self) -> int:
        """The length of the run, in steps. With `train.stages`, up to the end of the present stage."""
        progress = self._run.state.progress
        return progress.total_iterations - progress.zero[0]

    @_assignable_property
    def stage(self) -> int:
        """The number of the present one of `train.stages`, from 0."""
        return self._run.state.stage.number

    @_assignable_property
    def stage_start(self) -> int:
        """The number of steps before the present stage."""
        return self._run.state.plan.start_iteration - self._run.state.progress.zero[0]

    @property
    def eval_dir(self) -> Path:
        """A folder for the files of this evaluation and split, shared by the ranks."""
        if (split := self._run.state.current.split) is None:
            raise UsageError("self.eval_dir exists only during an evaluation. Use it in eval_step.")
        (folder := split.folder()).mkdir(parents=True, exist_ok=True)
        return folder

    # To call. This is all that the launcher asks of a trainer.

    def train(self) -> None:
        """Train to the end of the run. A stop signal raises `SystemExit` once the checkpoint is safe."""
        train(self)

    def evaluate(self) -> dict[str, float]:
        """Evaluate the present weights, and add a row to eval.jsonl."""
        return evaluate(self._run)

    def write_predictions(self) -> dict[str, Path]:
        """Predict with the present weights. Returns the file of rows for each split."""
        return predict(self._run)

    def load_ckpt(
        self,
        path: str,
        load_model: bool = True,
        load_schedule: bool = True,
        load_random: bool = True,
        load_optimize: bool = True,
    ) -> None:
        """Load a checkpoint file, or only some parts of it.

        - `load_model`: the weights, the buffers and the trainer's own state.
        - `load_schedule`: the counters, the position in the data, the best evaluation and the patience used.
        - `load_random`: the global random generators. Training seeds them by position anyway.
        - `load_optimize`: the optimizer, the scheduler and the loss scale.
        """
        switches = LoadSwitches(load_model, load_schedule, load_random, load_optimize)
        checkpoint = CheckpointRef(followed(Path(path).expanduser().absolute()))
        if self._samerun_stages is not None and load_schedule:
            self._samerun_stages.build_for(checkpoint)
        self._run.load(checkpoint, switches)
