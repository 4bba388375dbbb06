"""Going from stage to stage. Each begins as a resume does: the trainer is built anew, and loads the last checkpoint.

So a stop at a change of stage can make no difference, and whatever the user's code builds from the config follows it.
"""

import gc
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import nn

from framework import device as devices
from framework.callbacks.time_limit import TimeLimit
from framework.checkpoint.reading import peek_at_checkpoint
from framework.checks.stages import BuiltStage, check_follows, check_is_as_built
from framework.config.plain import for_the_record
from framework.config.stages import added_by_stage, blamed_on_stage, changes_of, has_stages, stage_configs
from framework.config.validation import parse_settings
from framework.data.batch_plan import BatchPlan
from framework.data.token_counts import describe_mixture
from framework.engine.preparing import check_stage
from framework.engine.run import Run
from framework.errors import UsageError, abridge
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.json_files import Row
from framework.source.usage import own_methods, usage_of
from framework.state.objects.as_given import AsGiven
from framework.state.objects.holders import OF_SAMERUN
from framework.state.objects.kinds import Kind, kind_of
from framework.state.objects.walker import ABSENT
from framework.state.run_state import LoadSwitches
from framework.state.stage import Stage, earlier_stages
from framework.state.stage_change import StageEnd

logger = logging.getLogger(__name__)

CALL = "_samerun_call"  # the attribute in which the constructor is handed its own arguments


class Call(NamedTuple):
    """The arguments with which a trainer was made."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def for_stage(self, number: int) -> "Call":
        def resolve(value: Any) -> Any:
            return stage_configs(value)[number] if has_stages(value) else value

        return Call(tuple(map(resolve, self.args)), {name: resolve(value) for name, value in self.kwargs.items()})


class Stages:
    """Builds one trainer for one stage after another. It stays the same object, which a script may hold."""

    def __init__(self, trainer: Any, call: Call, configs: Mapping[str, Any]) -> None:
        parse_settings(configs)
        self._trainer, self._call, self._configs = trainer, call, configs
        self._whole, self._plain = for_the_record(configs), list(map(for_the_record, stage_configs(configs)))
        self._earlier: Sequence[Row] = ()
        self._began = time.monotonic()
        self._given: list[AsGiven] = []
        self._outlasting: list[AsGiven] = []  # of a trial, to be put back once all its builds are over
        self._of_script: dict[str, Any] = {}  # attributes that were set from outside, once the trainer was made
        self._is_as_script_left_it = False
        self._mixtures: dict[int, str] = {}
        self.lengths: list[int] | None = None  # of each stage, in iterations, once all have been checked

    @classmethod
    def begun_by_script(cls, trainer: Any, call: Call, configs: Mapping[str, Any]) -> "Stages":
        """From within the trainer's first constructor, whose subclass has had the config as it is written."""
        stages = cls(trainer, call, configs)
        names = usage_of(own_methods(type(trainer), "__init__"), [type(trainer)]).strings
        first = [key for key in changes_of(configs["train"]["stages"][0]) if str(key).partition(".")[0] in names]
        if first:
            raise UsageError(
                f"The constructor of {type(trainer).__name__} gets the config before the first stage has changed "
                f"{abridge(first, 4)}. Move that from train.stages.0 to the config itself, which means the same."
            )
        stages._is_as_script_left_it, stages._given = True, [AsGiven(call)]
        return stages

    @classmethod
    def of_class(cls, trainer_class: type, configs: Mapping[str, Any]) -> "Stages":
        """With a trainer that has yet to be built."""
        return cls(object.__new__(trainer_class), Call((), {"configs": configs}), configs)

    @property
    def trainer(self) -> Any:
        return self._trainer

    @property
    def run(self) -> Run:
        return self._trainer._run  # type: ignore[no-any-return]

    # For the trainer's constructor.

    def config_in(self, configs: Mapping[str, Any]) -> Mapping[str, Any]:
        """It still has stages if a script or a subclass's constructor has made it."""
        return stage_configs(configs)[len(self._earlier)] if has_stages(configs) else configs

    def stage(self) -> Stage:
        stage = Stage(self._earlier, self._plain, self._whole)
        stage.added_keys = added_by_stage(self._configs, stage.number)
        self._tell_of_later(stage)
        return stage

    def _tell_of_later(self, stage: Stage) -> None:
        stage.later_lengths = (self.lengths or [])[stage.number + 1 :]
        stage.later_mixtures = [text for number, text in self._mixtures.items() if number > stage.number]

    def note_model(self, model: nn.Module, is_sharded: bool) -> None:
        """Before Samerun has changed it. The next build may give the same one."""
        if not is_sharded:
            self._given.append(AsGiven(model))
        elif self._given[0].has_weights:
            raise UsageError(
                "Each of train.stages shards its model anew, and the config holds one that is built already. Give "
                'it as an entry, like {"name": MyNet}, or make it in build_model.'
            )

    # Building.

    def build(self, earlier: Sequence[Row]) -> None:
        """For the stage after these."""
        if len(earlier) >= len(self._plain):
            raise UsageError(
                f"The checkpoint is from stage {len(earlier)}, and train.stages now ends with stage "
                f"{len(self._plain) - 1}. Put the stages back, or go back with --resume_from."
            )
        trainer = self._trainer
        self._take_down()
        self._earlier, self._given = earlier, [AsGiven(self._call)]
        call = self._call.for_stage(len(earlier))
        trainer._samerun_stages = self
        type(trainer).__init__(trainer, *call.args, **call.kwargs)
        vars(trainer).update(self._of_script)
        for callback in self.run.callbacks.by_key.values():
            if isinstance(callback, TimeLimit):
                callback.count_from(self._began)

    def build_for(self, checkpoint: CheckpointRef) -> None:
        """For the stage that saved it, unless the trainer is built for that already."""
        content = peek_at_checkpoint(checkpoint.file)
        earlier = earlier_stages(content) if content else self._earlier  # loading says what is wrong with it
        self.note_attributes_of_script()
        if Stage(earlier).start != Stage(self._earlier).start:
            self.build(earlier)

    def begin_next(self, end: StageEnd) -> None:
        self.build(end.stages)
        self.run.load(end.checkpoint, LoadSwitches(), after=end)

    def each_built(self) -> Iterator[Any]:
        """The trainer, built for each stage in turn, with nothing trained or loaded."""
        ends: list[Row] = []
        for number in range(len(self._plain)):
            with blamed_on_stage(number), _without_news():
                self.build(ends)
            ends = [*ends, _planned_end(self.run.state.plan)]
            yield self._trainer

    def _take_down(self) -> None:
        """Frees the models and the optimizer first, for there may be no room for two of them."""
        device = getattr(self._trainer, "device", None)
        vars(self._trainer).clear()
        while self._given:
            self._given.pop().restore()
        if device is not None:
            gc.collect()
            devices.empty_cache(device)

    def note_attributes_of_script(self) -> None:
        """Before anything is loaded or trained. A twin shows what a script has done to its trainer since it made it.

        Later stages get the attributes that it has set. They cannot get its other changes.
        """
        if not self._is_as_script_left_it:
            return
        self._is_as_script_left_it, own = False, self._trainer
        if trains := self.run.settings.trains:  # before the trial, which would take back what these make on first use
            built, samples = BuiltStage.of(own, self.run.state), self.run.data_check.samples_of_training_set()
        with self._trial() as twin, _without_news():
            twin.build(())
            if trains:
                is_same_set = twin.run.data_check.has_training_set(samples)
                check_is_as_built(built, BuiltStage.of(twin.trainer, twin.run.state), is_same_set)
            self._of_script = {
                name: value
                for name, value in vars(own).items()
                if name not in OF_SAMERUN and _differs(value, vars(twin.trainer).get(name, ABSENT))
            }

    @contextmanager
    def _trial(self) -> Iterator["Stages"]:
        """Of another trainer, which is thrown away. What it has changed for this one, or in globals, is put back."""
        kind = type(self._trainer)
        trial, code = Stages(object.__new__(kind), self._call, self._configs), usage_of(own_methods(kind), [kind])
        trial._outlasting = [AsGiven(dict(vars(self._trainer)), code.globals, shallow=code.namespaces.values())]
        try:
            yield trial
        finally:
            trial._take_down()
            while trial._outlasting:
                trial._outlasting.pop().restore()

    # Checking.

    def check(self, earlier: Sequence[Row]) -> None:
        """Builds a trainer for each stage after these, one at a time, and refuses what would not work. A collective."""
        ends, lengths, before = list(earlier), [0] * len(earlier), None
        with self._trial() as trial, _without_news():
            for number in range(len(earlier), len(self._plain)) if len(earlier) + 1 < len(self._plain) else ():
                with blamed_on_stage(number) if before else nullcontext():
                    trial.build(ends)
                    built = BuiltStage.of(trial.trainer, trial.run.state)
                    if before is not None:
                        check_follows(before, built, may_set_state=bool(trial.run.state.stage.own_keys))
                    else:  # the next build may get the same datasets out of a cache, and change them
                        trial._outlasting.append(AsGiven(trial.trainer.train_data, trial.trainer.eval_data))
                    check_stage(trial.run, is_tried_out=before is not None)
                before, ends = built, [*ends, _planned_end(trial.run.state.plan)]
                lengths.append(ends[-1]["iter"] - trial.run.state.plan.start_iteration)
                samples = ends[-1]["samples"] - trial.run.state.plan.start
                if number > len(earlier) and (lines := describe_mixture(trial.trainer.train_data, samples)):
                    self._mixtures[number] = f"In stage {number}, the sets will give:{''.join(lines)}"
        self.lengths = lengths

    def check_from_script(self) -> None:
        """Once the trainer has loaded what it goes on from."""
        self.note_attributes_of_script()
        self.check(self._earlier)
        self._tell_of_later(self.run.state.stage)


def _planned_end(plan: BatchPlan) -> Row:
    last = plan.total_iterations(0, 0)
    return {"iter": last, "samples": plan.position_after(last - plan.start_iteration), "checkpoint": None, "best": None}


def _differs(value: Any, other: Any) -> bool:
    return type(value) is not type(other) or (kind_of(value) is Kind.VALUE and bool(value != other))


def stages_before(checkpoint: CheckpointRef | None) -> list[Row]:
    """The ends of the stages before the one that saved it."""
    return earlier_stages(peek_at_checkpoint(checkpoint.file)) if checkpoint else []


def build_trainer(trainer_class: Any, configs: dict[str, Any], checkpoint: CheckpointRef | None = None) -> Any:
    """For the stage of the checkpoint that it is going to load, so that it needs nothing of the other stages."""
    if not has_stages(configs):
        return trainer_class(configs=configs)
    stages = Stages.of_class(trainer_class, configs)
    stages.build(stages_before(checkpoint))
    return stages.trainer


@contextmanager
def _without_news() -> Iterator[None]:
    """What building has to say is said when the stage begins."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
