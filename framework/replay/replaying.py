"""Training up to a step in a folder that is thrown away, on one process, and then taking that step under watch."""

import logging
import math
import os
import pdb
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from framework.checks.micro_batches import why_loss_spans_batch
from framework.config.overrides import parse_override, with_values
from framework.data.loading import Batch
from framework.distributed.group import join
from framework.engine.loop import Loop
from framework.engine.stages import build_trainer
from framework.engine.training import train
from framework.errors import Diverged, UsageError
from framework.launching.devices import available_cores
from framework.launching.launcher import set_environment
from framework.launching.project import import_project
from framework.launching.request import LaunchRequest
from framework.nested import copy_to_host
from framework.replay.findings import Findings
from framework.replay.history import History, Leg
from framework.replay.samples import describe, rank_samples
from framework.replay.streams import read_stream_as_on
from framework.replay.watching import StepWatch
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.curves import read_rows
from framework.session.starting_point import WHOLE_STATE
from framework.state.stage_change import StageEnd
from framework.torch_compat import uncompiled, unwrapped
from framework.tracking.texts import on_host
from framework.trainer import Trainer

_FURTHEST = 100  # steps beyond the one in question, to reach one that was logged
_OF_REPLAY = {
    "track": [],
    "checkpoint.enabled": False,
    "checkpoint.mirror": None,
    "distributed.shard": False,
    "train.log_every": 1,
    "train.profile": None,
    "accept_deviation": True,
}


@dataclass(frozen=True)
class ReplayOptions:
    device: str | None = None
    overrides: list[str] = field(default_factory=list)
    top: int = 10
    save: Path | None = None
    debug: bool = False


def replay(history: History, options: ReplayOptions) -> Findings:
    set_environment()
    request = LaunchRequest(str(history.config_file), "train", overrides=options.overrides)
    project = import_project(request)
    if not (isinstance(project.trainer_class, type) and issubclass(project.trainer_class, Trainer)):
        raise UsageError("A trainer with its own loop cannot be replayed. Inherit from Trainer.")
    join(options.device)
    findings, origin = Findings(history), history.checkpoint
    with tempfile.TemporaryDirectory(prefix="samerun-replay-") as scratch, _only_warnings():
        for number, leg in enumerate(history.legs()):
            stored = [text for text in leg.overrides if parse_override(text)[0] not in _OF_REPLAY]
            configs = project.configs(request, project.with_stored(stored, request))
            findings.note_leg(leg, configs)
            if "OMP_NUM_THREADS" not in os.environ and leg.hardware:  # sums round differently on another number
                torch.set_num_threads(min(leg.hardware["threads"], available_cores()))
            own = [*_OF_REPLAY.items(), ("out_dir", str(Path(scratch, str(number))))]
            trainer = _trainer_at(project.trainer_class, with_values(configs, own), origin)
            origin = _Replay(trainer, history, leg, options, findings).go_on()
    return findings


def _trainer_at(trainer_class: type, configs: dict[str, Any], checkpoint: Path | None) -> Trainer:
    """Ready for the step after the checkpoint, which may be the first of another stage."""
    trainer: Trainer = build_trainer(trainer_class, configs, CheckpointRef(checkpoint) if checkpoint else None)
    if checkpoint is not None:
        trainer.load_ckpt(str(checkpoint), **WHOLE_STATE)
    if trainer._samerun_stages and trainer._run.state.stage_has_ended and not trainer._run.state.stage.is_last:
        trainer._samerun_stages.begin_next(StageEnd.of(trainer._run.state))
    return trainer


@contextmanager
def _only_warnings() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class _Replay:
    """Of one leg, with the config and the micro-batches that its launch had."""

    def __init__(
        self, trainer: Trainer, history: History, leg: Leg, options: ReplayOptions, findings: Findings
    ) -> None:
        self._trainer, self._run, self._history, self._leg = trainer, trainer._run, history, leg
        self._options, self._findings = options, findings
        self._handed_on: Path | None = None

    def go_on(self) -> Path | None:
        """Returns a checkpoint for the next leg."""
        run = self._run
        if run.state.plan.is_auto and (size := run.state.plan.micro_batch_size or self._history.micro_batch_size()):
            run.state.plan.is_auto = False
            run.state.plan.set_micro_batch_size(size)
        if self._leg.processes > 1 and (reason := why_loss_spans_batch(self._trainer)):
            self._findings.doubt(f"The run had {self._leg.processes} processes, and {reason}, so it is one batch here.")
            run.state.plan.cut_as_on(1)
        else:
            run.state.plan.cut_as_on(self._leg.cut_for)
        read_stream_as_on(self._trainer, run.state, self._leg.processes)
        self._findings.note_trainer(self._leg, run.settings.train, run.context.device, run.numerics.rounding_tolerance)
        if not run.state.evaluation_may_steer():
            self._trainer.eval_data = {}  # no evaluation can have steered the run
            run.state.best.follow_nothing()
        train(self._trainer, self._drive)
        return self._handed_on

    def _drive(self, loop: Loop) -> None:
        run, history = self._run, self._history
        loop.make_pending_evaluation()
        if min(self._leg.end, history.iteration) > run.state.progress.total_iterations:
            raise UsageError(
                f"The checkpoint at the end of stage {run.state.stage.number} is gone, and a replay cannot pass from "
                "one stage to the next. Train up to the step again with `samerun fork`, and replay that run."
            )
        self._train_until(loop, min(self._leg.end, history.iteration - 1))
        if self._leg.end < history.iteration:
            self._handed_on = loop.folder.path / "handed_on.pt"
            torch.save(copy_to_host(run.state.state_dict()), self._handed_on)
        else:
            self._examine(loop)
        losses = {row["iter"]: row["train/loss"] for row in read_rows(loop.folder.metrics) if "train/loss" in row}
        self._findings.losses |= {step: loss for step, loss in losses.items() if step > self._leg.start}
        for deviation in run.state.deviations.found:
            self._findings.doubt(deviation["message"])

    def _train_until(self, loop: Loop, iteration: int) -> None:
        try:
            while self._run.state.progress.iteration < iteration:
                loop.do_what_is_due(loop.run_iteration())
        except Diverged as error:
            raise UsageError(f"The replay ends before it gets there. {error} Replay that iteration.") from None

    def _examine(self, loop: Loop) -> None:
        run, findings, model = self._run, self._findings, self._trainer.model
        batches = next(loop.batches)
        loop.batches = _in_front(batches, loop.batches)
        with loop.metrics.display.paused(), uncompiled(model):
            findings.size = sum(batch.size for batch in batches)
            findings.has_indices, findings.settings = batches[0].indices is not None, run.settings.train
            if self._options.save is not None:
                _save(batches, self._history.iteration, self._options.save)
            if not run.settings.train.skips_step(self._history.iteration):
                self._rank(batches)
            if self._options.debug:
                _debug(self._trainer, [batch.data for batch in batches])
            findings.watch = watch = StepWatch(unwrapped(model))
            run.callbacks.observers.append(watch)
            with watch.watching():
                result = loop.run_iteration()
            run.callbacks.observers.remove(watch)
        findings.loss = result.loss().item()
        findings.texts = {name: on_host(text.table) for name, text in run.state.current.texts.items()}
        if math.isfinite(findings.loss):
            with suppress(Diverged):
                loop.do_what_is_due(result)
                self._reach_a_logged_step(loop)

    def _rank(self, batches: list[Batch]) -> None:
        run, loader = self._run, self._run.state.data.loader
        try:
            self._findings.samples = rank_samples(self._trainer, batches, loader, run.stepper, run.rollback)
        except Exception as error:  # the user's code has never met a batch of one, and the rest is still of use
            self._findings.why_no_samples = f"{type(error).__name__}: {error}"
        for sample in self._findings.samples[: self._options.top]:
            self._findings.shown.append((sample, describe(self._trainer, loader, sample)))

    def _reach_a_logged_step(self, loop: Loop) -> None:
        history, furthest = self._history, min(self._leg.end, self._history.iteration + _FURTHEST)
        furthest = min(furthest, self._run.state.progress.total_iterations)
        logged = [step for step in history.losses if history.start < step <= furthest]
        while logged and self._run.state.progress.iteration < min(logged):
            loop.do_what_is_due(loop.run_iteration())


def _in_front(first: list[Batch], rest: Generator[list[Batch], None, None]) -> Generator[list[Batch], None, None]:
    with closing(rest):
        yield first
        yield from rest


def _save(batches: list[Batch], iteration: int, file: Path) -> None:
    indices = [None if batch.indices is None else batch.indices.tolist() for batch in batches]
    try:
        with file.open("xb") as stream:
            torch.save(
                {"iter": iteration, "micro_batches": [batch.data for batch in batches], "indices": indices}, stream
            )
    except OSError as error:
        raise UsageError(f"--save cannot write to {file}: {error.strerror}. Choose another file.") from None


def _debug(trainer: Trainer, micro_batches: list[Any]) -> None:
    print("Just before the step. You have `trainer` and `micro_batches`, and `c` takes the step.")
    pdb.Pdb(nosigint=True).set_trace()
    print("Taking the step.")
