"""What a run is at this step: a map from names to parts, each of which saves and loads its own keys."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from framework.callbacks.runner import CallbackRunner
from framework.checkpoint.reading import FORMAT, read_checkpoint
from framework.checkpoint.store import Checkpoint
from framework.config.plain import for_the_record
from framework.config.settings import Settings
from framework.config.task_keys import keys_of_tasks
from framework.data.batch_plan import BatchPlan
from framework.data.loading import Batch
from framework.data.token_counts import token_lengths, tokens_per_sample
from framework.errors import DamagedCheckpoint, UsageError
from framework.parallel.parallelism import Parallelism
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.retention import Saved
from framework.seeding import Seeder
from framework.source.usage import Usage
from framework.state.attributes import Attributes
from framework.state.auxiliary_models import AuxiliaryWeights
from framework.state.backups import Backups
from framework.state.best_metric import BestMetric
from framework.state.current import Current
from framework.state.deviations import Deviations
from framework.state.evaluation_status import EvaluationStatus
from framework.state.migrations import migrate
from framework.state.objects.holders import Holders
from framework.state.optimizers import Optimizers
from framework.state.progress import Progress
from framework.state.provenance import Provenance
from framework.state.stage import Stage
from framework.state.tokens import Tokens
from framework.state.train_data import TrainData
from framework.state.train_flags import TrainFlags
from framework.state.user_state import UserState
from framework.state.weights import FirstWeights, Weights
from framework.torch_compat import unwrapped
from framework.trainer_protocol import TrainerProtocol


class Stateful(Protocol):
    """A part of a run that a checkpoint holds."""

    def state_dict(self) -> dict[str, Any]:
        """Its own keys of the checkpoint. Those are the file format, so it spells them out. May be a collective."""

    def load_state_dict(self, checkpoint: Checkpoint) -> None: ...


class LoadSwitches(NamedTuple):
    """The arguments of `Trainer.load_ckpt`."""

    load_model: bool = True
    load_schedule: bool = True
    load_random: bool = True
    load_optimize: bool = True


# In the order in which they are loaded, each with the switch that loads it.
_PARTS = {
    "stage": "load_schedule",
    "deviations": "load_schedule",
    "data_check": "load_schedule",
    "weights": "load_model",
    "auxiliary_weights": "load_model",
    "attributes": "load_model",
    "user_state": "load_model",
    "progress": "load_schedule",
    "plan": "load_schedule",
    "tokens": "load_schedule",
    "evaluations": "load_schedule",
    "best": "load_schedule",
    "backups": "load_schedule",
    "data": "load_schedule",
    "flags": "load_schedule",
    "provenance": "load_schedule",
    "optimizers": "load_optimize",
}


class RunState:
    """Each attribute that `_PARTS` names is a `Stateful`."""

    data_check: Stateful  # which the caller adds, from `checks`

    def __init__(
        self,
        trainer: TrainerProtocol,
        settings: Settings,
        parallelism: Parallelism,
        seeder: Seeder,
        callbacks: CallbackRunner,
        kernels: Mapping[str, Any],
        stage: Stage,
    ) -> None:
        """The parts that need no model. `add_models` makes the others."""
        self._trainer, self._settings, self._seeder, self._callbacks = trainer, settings, seeder, callbacks
        self.trainer_name = type(trainer).__name__
        self._sharding, self._context = parallelism.sharding, (context := parallelism.context)
        self.origin: CheckpointRef | None = None  # the checkpoint that has the present position, if one has
        self.weights_origin: CheckpointRef | None = None  # and the one that has the present weights
        self.stage, self.current = stage, Current()
        self.plan: BatchPlan = BatchPlan(
            settings.train,
            context.dp_size,
            lambda: self.data.loader.epoch_length,
            lambda: self.data.loader.grouped,
            parallelism.micro_batches_in_a_row,
            stage.start,
            lambda: tokens_per_sample(trainer.train_data),
        )
        self.progress = Progress(self.plan, settings.train, stage)
        self.deviations = Deviations(lambda: self.progress.iteration, context.is_main, settings.accept_deviation)
        self.provenance = Provenance(
            for_the_record(trainer.configs), stage, settings, kernels, context, keys_of_tasks(type(trainer))
        )
        self.data: TrainData = TrainData(trainer, settings, self.plan, context)
        self.tokens = Tokens(
            self.plan, lambda: token_lengths(trainer.train_data, bool(settings.train.batch_tokens)), context
        )
        self.evaluations = EvaluationStatus()
        self.best = BestMetric(settings.eval)
        self.backups = Backups()
        self.attributes = Attributes(self._find_holders, settings.trains, self.deviations, context)
        self.user_state = UserState(trainer, callbacks, seeder, self.deviations, context)

    def add_models(self, first_weights: FirstWeights, auxiliary: Mapping[str, nn.Module]) -> None:
        """Once they are on their devices."""
        trainer, settings = self._trainer, self._settings
        self.weights = Weights(trainer.model, auxiliary, settings, first_weights, self.current, self._context)
        self.auxiliary_weights = AuxiliaryWeights(auxiliary, self._settings, self.deviations, self._context)
        self.flags = TrainFlags(self.weights, settings.optim.freeze, self._own_code)
        self.optimizers = Optimizers(
            trainer, settings, self.weights, self.plan, self.progress, self._seeder, self.deviations, self._own_code
        )

    def _own_code(self) -> Usage:
        return self.attributes.holders.all_own_code

    def _find_holders(self) -> Holders:
        trainer = self._trainer
        models = {f"self.{name}": model for name, model in self.weights.by_name().items()}
        models["self.model"] = unwrapped(trainer.model)
        datasets = {f"self.eval_data[{split!r}]": dataset for split, dataset in trainer.eval_data.items()}
        if "train_data" in vars(trainer):
            datasets["self.train_data"] = trainer.train_data
        return Holders(trainer, models, self._callbacks.of_user, datasets, self.optimizers.is_ours)

    # Where the run stands.

    @property
    def stage_has_ended(self) -> bool:
        return self.progress.iteration >= self.progress.total_iterations or self.best.out_of_patience

    @property
    def is_finished(self) -> bool:
        return self.stage_has_ended and self.stage.is_last

    @property
    def will_be_loaded(self) -> bool:
        """Whether a checkpoint will be saved to go on from, as the next stage does even if saving is turned off."""
        return self._settings.checkpoint.enabled or not self.stage.is_last

    @property
    def run_length(self) -> int:
        """In iterations, with the later stages. Only to show, for no step may depend on them."""
        ends_early = self.best.out_of_patience and not self.stage.is_last
        return (self.progress.iteration if ends_early else self.progress.total_iterations) + sum(
            self.stage.later_lengths
        )

    @property
    def at_pause(self) -> bool:
        return self._settings.pause_at is not None and self.progress.has_reached(self._settings.pause_at)

    @property
    def evaluates(self) -> bool:
        """During training."""
        return self._settings.eval.enabled and bool(self._trainer.eval_data)

    @property
    def saved(self) -> Saved:
        """For the checkpoint of the present position."""
        return Saved(self.progress.checkpoint_name, [*self.best.protected, *self.stage.protected], self.backups.names)

    def evaluation_may_steer(self) -> bool:
        """Whether later steps could depend on an evaluation. It calls the trainer's `state_dict`, on every rank."""
        is_heard = any(map(self._callbacks.is_heard, ("before_evaluation", "after_evaluation")))
        has_state = bool(self._trainer.state_dict()) or self.attributes.may_change
        return is_heard or has_state or self.optimizers.schedules.follow_metric

    def advance(self, batches: Sequence[Batch]) -> None:
        """By one step, of which these were this rank's micro-batches."""
        self.tokens.add(batches)
        self.progress.advance()
        self.origin = self.weights_origin = None
        self.optimizers.advance()

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's content, sharing the live tensors. A collective."""
        self._seeder.seed_for("checkpoint", self.progress.iteration)  # so that `load_random` has a state to go back to
        content = {"format": FORMAT}
        for name in _PARTS:
            content |= getattr(self, name).state_dict()
        return content

    def read(self, ref: CheckpointRef, with_optimizer: bool) -> Checkpoint:
        """In today's format. A collective, if the run is sharded: each rank reads and checks its own rows."""
        if self._sharding is None:
            return Checkpoint(migrate(read_checkpoint(ref.file, None, with_optimizer)), ref)
        damage = None
        try:
            checkpoint = Checkpoint(migrate(read_checkpoint(ref.file, self._sharding, with_optimizer)), ref)
        except DamagedCheckpoint as error:
            damage = error.damage
        for theirs in filter(None, self._context.all_gather_object(damage)):
            raise DamagedCheckpoint(theirs)
        self.weights.shard_by_name(checkpoint)
        return checkpoint

    def load(self, checkpoint: Checkpoint, switches: LoadSwitches) -> None:
        self._check_fits(checkpoint, switches)
        for name, switch in _PARTS.items():
            if getattr(switches, switch):
                getattr(self, name).load_state_dict(checkpoint)
        if switches.load_model:
            self.weights_origin = checkpoint.ref
        if switches.load_schedule:
            self.origin = checkpoint.ref
        if switches.load_model and switches.load_optimize:
            self.weights.load_training_weights(checkpoint)
        if switches.load_schedule and switches.load_optimize:
            for kind, message in checkpoint["changes"]:
                self.deviations.note(kind, message)
        if switches.load_random:
            seed = checkpoint.get("seed", self._settings.seed)
            Seeder(seed, self._context.device).seed_for("checkpoint", checkpoint.iteration)

    def _check_fits(self, checkpoint: Checkpoint, switches: LoadSwitches) -> None:
        if not self._settings.trains:  # weights are enough for that
            checkpoint.setdefault("num_iterations", 0)
            checkpoint.setdefault("num_samples", 0)
        if switches.load_schedule and switches.load_random:
            self.provenance.check_seed(checkpoint)
        if switches.load_schedule and self._settings.trains:
            self.stage.check_fits(checkpoint)
        needed = ["num_iterations", "num_samples"] if switches.load_schedule else []
        needed += ["optimizer", "num_iterations"] if switches.load_optimize else []
        if missing := [key for key in needed if checkpoint.get(key) is None]:
            raise UsageError(
                f"{checkpoint.ref} has no {missing[0]!r}, so a run cannot go on from it. Use a whole checkpoint."
            )
