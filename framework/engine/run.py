"""The parts of one trainer's run, wired together. Each part keeps its own state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from framework.callbacks.runner import CallbackRunner
from framework.checkpoint.store import Checkpoint, CheckpointStore
from framework.checks.datasets import DataCheck
from framework.config.plain import for_the_record
from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.distributed.context import ProcessContext
from framework.engine.current import TrainerCallContext
from framework.engine.state.arithmetic import Arithmetic
from framework.engine.state.backups import Backups
from framework.errors import DamagedCheckpoint
from framework.parallel.numerics import Numerics
from framework.parallel.parallelism import choose_parallelism, refuse_if_sharded_by_hand
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.deviations import Deviations
from framework.run_folder.retention import Saved
from framework.seeding import Seeder
from framework.state.attributes import Attributes
from framework.state.best_metric import BestMetric
from framework.state.evaluation_status import EvaluationStatus
from framework.state.objects.holders import Holders
from framework.state.optimizers import Optimizers
from framework.state.progress import Progress
from framework.state.provenance import Provenance
from framework.state.run_state import Checkpointer, LoadSwitches
from framework.state.train_data import TrainData
from framework.state.train_flags import TrainFlags
from framework.state.user_state import TrainerState
from framework.state.weights import FirstWeights, Weights
from framework.torch_compat import unwrapped
from framework.trainer_protocol import TrainerProtocol


class Run:
    def __init__(
        self, trainer: TrainerProtocol, configs: Mapping[str, Any], settings: Settings, context: ProcessContext
    ) -> None:
        """The parts that need no model. The trainer builds that next, and then calls `take_model`."""
        self.trainer, self.settings, self.context = trainer, settings, context
        self.seeder = Seeder(settings.seed, context.device)
        self.arithmetic = Arithmetic(settings, context)
        self.parallelism = choose_parallelism(settings, context, self.arithmetic)
        sharding = self.parallelism.sharding
        self.numerics = Numerics(settings.train, context, self.arithmetic, sharding)
        self.current = TrainerCallContext()
        self.plan: BatchPlan = BatchPlan(
            settings.train,
            context.dp_size,
            lambda: self.data.loader.epoch_length,
            lambda: self.data.loader.grouped,
            in_waves=sharding is not None,
        )
        self.progress = Progress(self.plan, settings.train)
        self.deviations = Deviations(warns=context.is_main, are_accepted=settings.accept_deviation)
        self.provenance = Provenance(for_the_record(configs), settings.seed, context)
        self.data: TrainData = TrainData(trainer, settings, self.plan, context)
        self.evaluations = EvaluationStatus()
        self.best = BestMetric(settings.eval)
        self.backups = Backups()
        self.attributes = Attributes(self._find_holders, settings.trains, self.deviations, context)
        self.data_check = DataCheck(trainer, settings, self.attributes, self.deviations, context)
        self.trainer_state = TrainerState(trainer, self.seeder, self.deviations, context)
        self.callbacks = CallbackRunner(
            trainer, settings.train.callbacks, self.seeder, self.progress, self.deviations, context, self.parallelism
        )

    def take_model(self) -> None:
        model, settings = self.trainer.model, self.settings
        refuse_if_sharded_by_hand(model)
        first_weights = FirstWeights(model, settings.pretrained, loads=self.parallelism.has_first_weights)
        self.parallelism.place(model, vars(self.trainer))
        self.weights = Weights(model, settings, first_weights, self.current)
        if self.weights.average is not None:
            self.callbacks.add_built_in(self.weights.average)
        self.parallelism.prepare(model)
        self.flags = TrainFlags(
            lambda: unwrapped(self.trainer.model), settings.optim.freeze, lambda: self.attributes.holders.all_own_code
        )
        self.optimizers = Optimizers(
            self.trainer, settings, self.weights, self.plan, self.progress, self.seeder, self.deviations
        )
        self.checkpointer = Checkpointer(
            {
                "deviations": self.deviations,
                "arithmetic": self.arithmetic,
                "data_check": self.data_check,
                "weights": self.weights,
                "attributes": self.attributes,
                "trainer": self.trainer_state,
                "callbacks": self.callbacks,
                "progress": self.progress,
                "batch_plan": self.plan,
                "evaluations": self.evaluations,
                "best": self.best,
                "backups": self.backups,
                "data": self.data,
                "flags": self.flags,
                "provenance": self.provenance,
                "optimizers": self.optimizers,
            }
        )

    def _find_holders(self) -> Holders:
        trainer, models = self.trainer, {"self.model": unwrapped(self.trainer.model)}
        if self.weights.criterion is not None:
            models["self.criterion"] = self.weights.criterion
        datasets = {f"self.eval_data[{split!r}]": dataset for split, dataset in trainer.eval_data.items()}
        if "train_data" in vars(trainer):
            datasets["self.train_data"] = trainer.train_data
        return Holders(trainer, models, self.callbacks.of_user, datasets, self.optimizers.is_ours)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around training, an evaluation or a prediction."""
        self.numerics.apply_for_work()
        with self.attributes.generators.seeded():
            yield

    @property
    def eval_batch_size(self) -> int | None:
        """None if evaluation has a budget of tokens too."""
        return self.settings.eval.batch_size or self.plan.default_eval_batch_size

    @property
    def evaluates(self) -> bool:
        """During training."""
        return self.settings.eval.enabled and bool(self.trainer.eval_data)

    @property
    def at_pause(self) -> bool:
        return self.settings.pause_at is not None and self.progress.has_reached(self.settings.pause_at)

    @property
    def is_finished(self) -> bool:
        return self.progress.iteration >= self.progress.total_iterations or self.best.out_of_patience

    def deviate(self, kind: str, message: str) -> None:
        self.deviations.add(self.progress.iteration, kind, message)

    def note_unavoidable(self, kind: str, message: str) -> None:
        """A deviation that comes with other hardware, an upgrade or a setting which asks for it. It stops nothing."""
        self.deviations.add(self.progress.iteration, kind, message, stops=False)

    def refuse(self, message: str) -> None:
        """Stop for code that would give a wrong result."""
        self.deviations.refuse(self.progress.iteration, "code", message)

    @property
    def saved(self) -> Saved:
        """For the checkpoint of the present position."""
        return Saved(self.progress.checkpoint_name, self.best.protected, self.backups.names)

    @property
    def evaluation_may_steer(self) -> bool:
        """Whether later steps could depend on an evaluation, as far as that shows without a `state_dict`."""
        follows = self.callbacks.follow_evaluations or self.optimizers.schedules.follow_metric
        return follows or self.attributes.may_change

    def finish_step(self) -> None:
        self.progress.advance()
        self.checkpointer.note_step()
        self.optimizers.schedules.advance()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's content, sharing the live tensors. A collective."""
        self.seeder.seed_for("checkpoint", self.progress.iteration)  # so that `load_random` has a state to go back to
        return self.checkpointer.state_dict()

    def saved_tensors(self) -> list[torch.Tensor]:
        """The bulk of a checkpoint, found without calling the user's code."""
        saved = [p for p in self.weights.trained.parameters() if p.requires_grad or self.settings.saves_frozen]
        averaged = [p for p in saved if p.requires_grad and self.weights.average is not None]
        states = (state for optimizer in self.optimizers.by_name.values() for state in optimizer.state.values())
        moments = [v for state in states if isinstance(state, dict) for v in state.values() if torch.is_tensor(v)]
        return saved + averaged + moments

    def load(self, ref: CheckpointRef, switches: LoadSwitches) -> None:
        checkpoint = self._read(ref, with_optimizer=switches.load_optimize)
        if not self.settings.trains:  # weights are enough for that
            checkpoint.setdefault("num_iterations", 0)
            checkpoint.setdefault("num_samples", 0)
        _ = self.attributes.generators  # the record of what was built comes before anything is restored
        if switches.load_schedule:
            self.data_check.probe()
        if switches.load_schedule and switches.load_random:
            self.provenance.check_seed(checkpoint)
        self.checkpointer.load(checkpoint, switches)
        if switches.load_model and switches.load_optimize:
            self.weights.load_training_weights(checkpoint)
        if switches.load_random:
            seed = checkpoint.get("seed", self.settings.seed)
            Seeder(seed, self.context.device).seed_for("checkpoint", checkpoint.iteration)

    def _read(self, ref: CheckpointRef, with_optimizer: bool) -> Checkpoint:
        if (sharding := self.parallelism.sharding) is None:
            return CheckpointStore.load(ref, with_optimizer=with_optimizer)
        damage = None
        try:
            checkpoint = CheckpointStore.load(ref, sharding, with_optimizer)
        except DamagedCheckpoint as error:
            damage = error.damage
        for theirs in filter(None, self.context.all_gather_object(damage)):  # each rank checks the shards that it reads
            raise DamagedCheckpoint(theirs)
        self.weights.shard_by_name(checkpoint)
        return checkpoint
