"""Training one stretch with today's code, in a scratch folder. Every rank does it."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import torch
from torch.utils.data import IterableDataset

from framework import device as devices
from framework.callbacks.callback import MicroBatchObserver
from framework.checkpoint.reading import peek_at_checkpoint
from framework.checkpoint.store import Checkpoint
from framework.checks.micro_batches import why_one_micro_batch_each
from framework.config.overrides import with_values
from framework.config.plain import for_the_record
from framework.config.stages import has_stages, stage_configs
from framework.config.validation import group_settings, wants_repeatable_sums
from framework.data.batch_plan import BatchPlan
from framework.data.dealing import deal
from framework.data.loading import Batch
from framework.distributed.group import join, leave
from framework.distributed.launchers import placement
from framework.engine.loop import Loop
from framework.engine.run import Run
from framework.engine.stages import build_trainer
from framework.engine.training import train
from framework.errors import UsageError
from framework.launching.project import Project
from framework.optim.groups import select
from framework.run_folder.checkpoints import CheckpointRef
from framework.session.folder import FolderSession
from framework.session.starting_point import WHOLE_STATE
from framework.shards import local
from framework.source.imported import package_versions
from framework.state.migrations import migrate
from framework.trainer import Trainer
from framework.verify.against.config_keys import as_if_built, decisive_keys, patterns_in
from framework.verify.against.orders import JOURNALS, Facts, Orders
from framework.verify.against.renaming import left_behind, names_in

_IN_SCRATCH: dict[str, Any] = {
    "track": [],
    "checkpoint.mirror": None,
    "checkpoint.enabled": False,
    "accept_deviation": True,
}
_OF_EACH_STAGE = {"train.log_every": 1, "train.profile": None}


class Retraining:
    def __init__(self, project: Project, orders: Orders) -> None:
        self._project, self._orders, self._facts = project, orders, Facts()
        self._checkpoint = CheckpointRef(orders.checkpoint) if orders.checkpoint else None
        self._has_stepped = False

    def train(self) -> None:
        project, request = self._project, self._orders.request
        if not (isinstance(project.trainer_class, type) and issubclass(project.trainer_class, Trainer)):
            raise UsageError("A trainer with its own loop cannot be compared with a run. Inherit from Trainer.")
        self._note(as_written=decisive_keys(for_the_record(project.configs(request, []))))
        configs = project.configs(request, project.with_stored(self._orders.launch.overrides, request))
        latest = project.configs(request, project.with_stored(self._orders.latest_overrides, request))
        self._given, self._latest = decisive_keys(for_the_record(configs)), decisive_keys(for_the_record(latest))
        self._note(config=self._given, latest_config=self._latest)
        configs = _for_scratch(configs)
        group = group_settings(configs)
        context = join(request.device, group.timeout, group.backend, repeatable=wants_repeatable_sums(configs))
        with FolderSession.hold(request.folder.path, context, launch={}):
            train(self._build(configs), self._drive)
        leave()

    def _build(self, configs: dict[str, Any]) -> Trainer:
        trainer: Trainer = build_trainer(self._project.trainer_class, configs, self._checkpoint)
        if not has_stages(configs):  # a run records it with what the constructor has added
            built = decisive_keys(trainer._run.state.provenance.config)
            self._note(config=built, latest_config=as_if_built(self._latest, self._given, built))
        self._try_out_as_the_run_did(trainer._run)
        if self._checkpoint is not None:
            trainer.load_ckpt(str(self._checkpoint), **WHOLE_STATE)
            _adopt_checkpoint(trainer._run, self._checkpoint, configs)
        self._cut_as_the_run_did(trainer._run)
        _nudge(trainer._run, self._orders.nudge)
        return trainer

    def _note(self, **facts: Any) -> None:
        self._facts = self._facts.model_copy(update=facts)
        if placement().rank == 0:
            self._facts.write(self._orders.request.folder.path)

    def _try_out_as_the_run_did(self, run: Run) -> None:
        """A launch begins by evaluating one batch on each process."""
        if self._checkpoint is None:
            size = self._orders.eval_batch_size or run.evaluator.batch_size
            run.evaluator.trial_like = self._orders.launch.processes, size

    def _has_runs_trial(self, run: Run) -> bool:
        """Not if each process reads its own part of a stream."""
        counts, readers = {self._orders.launch.processes, run.context.dp_size}, max(run.settings.data.num_workers, 1)
        splits = run.trainer.eval_data.values() if run.state.evaluates and len(counts) > 1 else ()
        streams = (data for data in splits if isinstance(data, IterableDataset))
        return all(deal(data, count * readers).way == "positions" for data in streams for count in counts)

    def _cut_as_the_run_did(self, run: Run) -> None:
        """Dropout masks and BatchNorm's batches follow the micro-batches."""
        launch, plan, data = self._orders.launch, run.state.plan, run.trainer.train_data
        if run.context.dp_size != launch.processes:
            is_split = isinstance(data, IterableDataset) and deal(data, launch.processes, True).way != "positions"
            if reason := "each reads its own part of the stream" if is_split else why_one_micro_batch_each(run.trainer):
                raise UsageError(
                    f"The run had {launch.processes} processes, and {run.context.dp_size} cannot take the same steps, "
                    f"because {reason}. Give --nproc {launch.processes}."
                )
        if plan.is_auto and (size := plan.micro_batch_size or launch.micro_batch_size):
            plan.is_auto = False
            plan.set_micro_batch_size(size)
        plan.cut_as_on(launch.cut_for)

    def _drive(self, loop: Loop) -> None:
        """Once for each stage."""
        run, state, progress, end = loop.run, loop.state, loop.progress, self._orders.end
        if not self._facts.has_begun:
            self._begin(loop)
        elif not self._has_stepped:  # this stage has loaded the checkpoint again
            _nudge(run, self._orders.nudge)
        if not state.plan.is_auto:
            self._cut_as_the_run_did(run)
        self._note(samples_in=self._facts.samples_in | {state.stage.number: _samples_in_units(state.plan)})
        loop.journal.record_first_steps(JOURNALS.format(progress.iteration), end - progress.iteration)
        loop.make_pending_evaluation()
        while progress.iteration < end and not state.stage_has_ended:
            self._take_step(loop)
        loop.journal.catch_up()
        if progress.iteration == end or state.stage.is_last:
            self._note(reached=progress.iteration, modules=_imported_modules())
            if self._checkpoint is None:
                self._note(names=names_in(state.state_dict()))
        elif state.origin is not None:
            loop.end_stage()
        else:  # the stretch begins at the end of this stage
            state.origin, loop.next_stage_follows = self._checkpoint, True

    def _begin(self, loop: Loop) -> None:
        run, state = loop.run, loop.state
        lost = list[str]()
        if self._checkpoint is not None:
            saved, code = migrate(peek_at_checkpoint(self._checkpoint.file)), state.attributes.holders.all_own_code
            lost = left_behind(saved, state.state_dict(), code)
            known = saved["deviations"]
            lost += [row["message"] for row in state.deviations.found if row["kind"] == "state" and row not in known]
        numerics = run.numerics
        self._note(conditions=numerics.conditions(), repeatable=numerics.is_repeatable)
        self._note(tolerance=numerics.rounding_tolerance, packages=package_versions(), modules=_imported_modules())
        patterns = [*self._orders.patterns, *patterns_in(self._facts.latest_config or {})]
        self._note(selected=_selected(state.weights.model, patterns), has_runs_trial=self._has_runs_trial(run))
        self._note(has_begun=True, left_behind=lost, has_after_evaluation=run.callbacks.is_heard("after_evaluation"))
        if self._orders.evaluates and state.evaluates:
            with run.rollback.user_state_kept():
                metrics = run.evaluator.evaluate(lambda: loop.folder.eval_predictions, loop.poll)
            self._note(evaluation=metrics)

    def _take_step(self, loop: Loop) -> None:
        if self._has_stepped:
            loop.do_what_is_due(loop.run_iteration())
            return
        self._has_stepped, watch = True, _DrawWatch(loop.context.device)
        loop.run.callbacks.observers.append(watch)
        result = loop.run_iteration()
        loop.run.callbacks.observers.remove(watch)
        self._note(draws=watch.has_drawn)
        loop.do_what_is_due(result)


def _for_scratch(configs: dict[str, Any]) -> dict[str, Any]:
    """Lengths and evaluations stay as they are, for schedules follow them."""
    values = [*_IN_SCRATCH.items(), *_OF_EACH_STAGE.items()]
    for number in range(len(stage_configs(configs))) if has_stages(configs) else ():
        of_stage = _OF_EACH_STAGE | {"checkpoint": {"enabled": False}}
        values += [(f"train.stages.{number}.{key}", value) for key, value in of_stage.items()]
    return with_values(configs, values)


def _adopt_checkpoint(run: Run, checkpoint: CheckpointRef, configs: Mapping[str, Any]) -> None:
    """Go on as if today's config had saved it, and in this process.

    A resume would copy it into the scratch folder, and refuse a renamed class as a change to steps that are done.
    """
    run.state.origin = None
    run.state.provenance.load_state_dict(Checkpoint({"config": None}, checkpoint))
    stages = zip(run.state.stage.earlier, map(for_the_record, stage_configs(configs)), strict=False)
    run.state.stage.earlier = [end | {"config": config} for end, config in stages]


@torch.no_grad()
def _nudge(run: Run, share: float) -> None:
    """In the same way on every rank that has the same weights."""
    if not share:
        return
    generator = torch.Generator().manual_seed(0)
    for tensor in (*run.state.weights.all_models.parameters(), *run.callbacks.evaluation_weights().values()):
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point():
            values = local(tensor.detach())
            values.mul_((1 + share * torch.randn(values.shape, generator=generator)).to(values.device))


class _DrawWatch(MicroBatchObserver):
    """Whether a forward pass draws from the device's generator, as dropout does."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.default_generator if device.type == "cpu" else devices.generator(device)
        self.has_drawn = False

    def before_forward(self, batch: Batch, position: int) -> None:
        """The generator is seeded only after this."""

    def after_forward(self, batch: Batch, terms: Mapping[str, torch.Tensor]) -> None:
        fresh = torch.Generator(self._generator.device).manual_seed(self._generator.initial_seed())
        self.has_drawn |= not torch.equal(fresh.get_state(), self._generator.get_state())


def _samples_in_units(plan: BatchPlan) -> dict[str, Fraction]:
    """Empty where steps differ in size."""
    known = {"sap": 1, "ep": plan.epoch_length, "tok": plan.tokens_per_sample and Fraction(1, plan.tokens_per_sample)}
    return {} if plan.grouped else {unit: Fraction(samples) for unit, samples in known.items() if samples}


def _selected(model: torch.nn.Module, patterns: list[str]) -> dict[str, list[int]]:
    """Without the patterns that match nothing."""
    numbers, found = {parameter: number for number, parameter in enumerate(model.parameters())}, {}
    for pattern in set(patterns):
        with suppress(UsageError):
            found[pattern] = sorted(numbers[parameter] for parameter in select(model, [pattern], ""))
    return found


def _imported_modules() -> list[str]:
    return [name for name in list(sys.modules) if "." not in name]
