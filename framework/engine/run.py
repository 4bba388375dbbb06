"""The parts of one trainer's run, wired together. Each is given those that it uses."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from framework.callbacks.runner import CallbackRunner
from framework.checks.before_training import check_model, refuse_if_sharded_by_hand
from framework.checks.datasets import DataCheck
from framework.config.settings import Settings
from framework.data.folds import Folds
from framework.distributed.group import join_if_launched
from framework.engine.evaluator import Evaluator
from framework.engine.forward import Forward
from framework.engine.inference import Inference
from framework.engine.stepper import Stepper, has_own_step
from framework.parallel.choosing import choose_parallelism
from framework.parallel.numerics import Numerics
from framework.parallel.parallelism import MODEL
from framework.run_folder.checkpoints import CheckpointRef
from framework.seeding import Seeder
from framework.state.auxiliary_models import AuxiliaryEntries
from framework.state.rollback import Rollback
from framework.state.run_state import LoadSwitches, RunState
from framework.state.stage import Stage
from framework.state.stage_change import StageEnd, for_next_stage
from framework.state.weights import FirstWeights, named_auxiliary
from framework.trainer_protocol import TrainerProtocol


class Run:
    """Only the entry points get it: training with its loop, an evaluation and a prediction."""

    def __init__(self, trainer: TrainerProtocol, settings: Settings, stage: Stage) -> None:
        """Joins the job, and makes the parts that need no model. The trainer builds its models next."""
        group, shard = settings.distributed, settings.distributed.shard
        needs_group = bool(shard and (shard.cpu_offload or shard.param_dtype))
        job = join_if_launched(group.timeout, group.backend, settings.train.is_deterministic, needs_group)
        self.trainer, self.settings = trainer, settings
        self.parallelism = parallelism = choose_parallelism(settings, job)
        self.context = context = parallelism.context
        self.seeder = Seeder(settings.seed, context.device)
        self.numerics = Numerics(settings, context, parallelism.sharding)
        self.callbacks = CallbackRunner(trainer, settings.train.callbacks, self.seeder, parallelism)
        self.state = state = RunState(
            trainer, settings, parallelism, self.seeder, self.callbacks, self.numerics.kernels(), stage
        )
        self.folds = folds = Folds(settings.train.folds, settings.data) if settings.train.folds else None
        self.data_check = DataCheck(trainer, settings, state.attributes, state.deviations, context, folds)
        state.data_check = self.data_check
        entries = settings.train.auxiliary_entries
        self.auxiliary_entries = AuxiliaryEntries(entries, self.seeder, parallelism.loads_pretrained)
        self.numerics.apply()

    def building_train_data(self) -> AbstractContextManager[None]:
        """A set that is cut into folds must be the same for every seed, even if it is drawn or shuffled at random."""
        seeder = Seeder(0, self.context.device) if self.folds else self.seeder
        return seeder.aside("build", "train_data")

    def take_model(self, model: nn.Module) -> None:
        """Gives it its first weights."""
        check_model(model)
        refuse_if_sharded_by_hand(model)
        loads = self.parallelism.loads_pretrained
        self._first_weights = FirstWeights(model, self.settings.pretrained, loads, vars(self.trainer))

    def place_models(self, auxiliary: Mapping[str, nn.Module]) -> None:
        """Puts all models on their devices, and makes the other parts."""
        trainer, settings, state, parallelism = self.trainer, self.settings, self.state, self.parallelism
        models = {MODEL: trainer.model, **named_auxiliary(auxiliary)}
        parallelism.place(models, vars(trainer))
        for model in auxiliary.values():  # only now, because transformers then chooses kernels for the device
            model.eval()
        state.add_models(self._first_weights, auxiliary)
        parallelism.compile(models)
        if state.weights.average is not None:
            self.callbacks.built_in.append(state.weights.average)
        self.rollback = Rollback(state, self.context.device, settings.trains, copies_shards=has_own_step(trainer))
        self.forward = Forward(self.seeder, self.numerics, parallelism, state.current, state.optimizers)
        self.stepper = Stepper(trainer, state, settings.train, self.forward)
        self.inference = Inference(trainer, state.weights, self.callbacks, self.rollback, self.forward)
        self.evaluator = Evaluator(trainer, settings, state, self.inference, self.forward)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around training, an evaluation or a prediction."""
        self.numerics.apply_for_work()
        with self.state.attributes.generators.seeded():
            yield

    def load(self, ref: CheckpointRef, switches: LoadSwitches, after: StageEnd | None = None) -> None:
        """`after` says that the checkpoint is that of the stage before, which has just ended."""
        checkpoint = self.state.read(ref, with_optimizer=switches.load_optimize)
        _ = self.state.attributes.generators  # the record of what was built comes before anything is restored
        if switches.load_schedule:
            self.data_check.probe()
        if after is not None:
            for_next_stage(checkpoint, self.state, after, self.data_check.has_training_set)
        self.state.load(checkpoint, switches)
