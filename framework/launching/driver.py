"""Taking a trainer class through the mode that was asked for, whether or not it inherits from ours."""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.checks.config import check_config
from framework.config.identity import params_hash
from framework.config.overrides import parse_override, show_override
from framework.config.plain import for_the_record
from framework.config.secrets import masked
from framework.config.stages import has_stages, refuse_overruled
from framework.config.unread_keys import KeyPath
from framework.config.validation import group_settings, mirror_url, wants_repeatable_sums
from framework.distributed.group import join, leave
from framework.distributed.job import describe_job, is_restart
from framework.distributed.launchers import current_launcher
from framework.engine.stages import Stages, build_trainer, stages_before
from framework.errors import DamagedCheckpoint, UsageError
from framework.launching.commands import command_of
from framework.launching.fetching import with_local_paths
from framework.launching.project import Project
from framework.launching.remembered import checkpoint_overrides, own_mirror
from framework.launching.request import LaunchRequest
from framework.launching.same_launch import check_hosts_agree
from framework.launching.trust import note_given_overrides
from framework.launching.worker import Adapter
from framework.logs.capture import show_debug_records
from framework.mirror.bucket import is_url
from framework.mirror.mirror import MirrorTarget
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.earlier_run import EarlierRun, asked_for
from framework.run_folder.json_files import read_json
from framework.session.folder import FolderSession
from framework.session.starting_point import WHOLE_STATE, StartingPoint
from framework.source.record import Code
from framework.trainer import Trainer

logger = logging.getLogger(__name__)

FOR_INFERENCE = {"load_model": True, "load_schedule": True, "load_random": False, "load_optimize": False}


def drive(project: Project, request: LaunchRequest, adapt: Adapter | None) -> None:
    note_given_overrides(request.overrides)
    trainer_class = project.trainer_class
    request = replace(request, overrides=project.with_stored(own_mirror(request), request))
    overrides = _overrides(project, request, goes_on=_would_go_on(project, request))
    configs = project.configs(request, overrides)
    configs = adapt(trainer_class, configs) if adapt else configs
    ours = isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)
    if ours and configs.get("accept_deviation"):
        raise UsageError(
            "accept_deviation is for one launch, and in the config it would hold for all. Take it out, and give "
            "--accept_deviation."
        )
    if not ours:
        _check_foreign(request, configs)
        show_debug_records()  # such a trainer often has no other way to show its progress
    group, mirror = group_settings(configs if ours else {}), _mirror(configs, request) if ours else None
    context = join(request.device, group.timeout, group.backend, repeatable=ours and wants_repeatable_sums(configs))
    if ours and context.world_size > 1 and current_launcher().may_span_hosts:
        check_hosts_agree(request, configs, context)
    launch: dict[str, Any] = {
        "config": list(request.config.names.values()),
        "config_file": os.path.relpath(request.config.path, request.folder.path),
        "overrides": overrides,
        "resume_from": masked(request.resume_from),
    }
    reads_url = not request.trains and request.url_to_read is not None
    with ExitStack() as stack:
        session = stack.enter_context(FolderSession.hold(request.folder.path, context, launch, mirror, reads_url))
        if not (mirror and mirror.part):  # only the search can name a trial's place in the mirror
            session.command = command_of(request)
        session.restore(request.trainer_mode, configs)
        if session.mirroring is not None or request.url_to_read or request.leaves_start_open:
            # Rank 0 may now remember more.
            request = stack.enter_context(with_local_paths(request, session))
            goes_on = session.goes_on_unasked or session.restarted
            launch["overrides"] = overrides = context.on_main(lambda: _overrides(project, request, goes_on))
            configs = project.configs(request, overrides)
        if request.accept_deviation and session.is_job_restart:
            logger.info("--accept_deviation was for this job's first launch, and does not hold for this one.")
        elif request.accept_deviation:
            configs["accept_deviation"] = True
        if remembered := [text for text in overrides if text not in request.overrides]:
            logger.info(
                "Remembered from the run's earlier launches: --set %s", " --set ".join(map(show_override, remembered))
            )
        added = project.added_keys(request)
        if request.trainer_mode == "eval":
            _evaluate(trainer_class, configs, session, ours, added)
        elif request.trainer_mode == "predict":
            trainer = build_trainer(trainer_class, configs, CheckpointRef(Path(configs["eval_ckpts"][0])))
            trainer.load_ckpt(configs["eval_ckpts"][0], **FOR_INFERENCE)
            _check_config(trainer, added)
            Trainer.write_predictions(trainer)  # a subclass may use the name for something else
        else:
            launch["asked_for"] = asked_for(configs)
            start = StartingPoint(
                session, request.trainer_mode, request.origin if request.resume_from is not None else None
            )
            if start.resumes:
                configs["trainer_mode"] = "train_resume"
            if ours:
                refuse_overruled(configs, [parse_override(text)[0] for text in request.overrides])
                trainer = _trainer_to_train(trainer_class, configs, session, start)
                start.load_into(trainer)
                if request.retrace is not None:
                    request.retrace.cut_steps(trainer)
                    if request.retrace.check is not None:
                        request.retrace.check(trainer)
                _check_config(trainer, added)
                trainer.train()
            else:
                _train_foreign(trainer_class, configs, session, start)
        current_launcher().note_success()
    leave()


def _trainer_to_train(
    trainer_class: type, configs: dict[str, Any], session: FolderSession, start: StartingPoint
) -> Any:
    if not has_stages(configs):
        return trainer_class(configs=configs)
    stages, origin = Stages.of_class(trainer_class, configs), next(iter(start.candidates()), None)
    if origin is not None and session.store.holds(origin):
        with suppress(DamagedCheckpoint):  # loading says so, and takes the one before
            session.provide(origin)
    earlier = session.context.on_main(lambda: stages_before(origin))
    summary = session.context.on_main(lambda: read_json(session.folder.summary) if session.store.holds(origin) else {})
    if (summary.get("params_hash"), summary.get("stage")) == (params_hash(for_the_record(configs)), len(earlier)):
        stages.lengths = [0] * (len(earlier) + 1) + summary["later_stages"]  # an earlier launch has checked them
    else:
        stages.check(earlier)
    stages.build(earlier)
    return stages.trainer


def _check_config(trainer: Trainer, added: list[KeyPath]) -> None:
    check_config(trainer, trainer._run.callbacks, trainer._run.state.provenance, added)


def _would_go_on(project: Project, request: LaunchRequest) -> bool:
    """As far as the folder tells before it is held. The run's mirror must be known by then, and may be remembered."""
    if not request.leaves_start_open or not (record := request.folder.read_record()):
        return False
    if is_restart(describe_job([current_launcher().restart_id()]), record.get("job", {})):
        return True
    return EarlierRun.in_folder(request.folder).obstacle(project.configs(request, request.overrides)) is None


def _overrides(project: Project, request: LaunchRequest, goes_on: bool) -> list[str]:
    if request.leaves_start_open and goes_on:
        return project.with_stored(checkpoint_overrides(request), request)
    return project.overrides(request)


def _check_foreign(request: LaunchRequest, configs: dict[str, Any]) -> None:
    if request.smoke or request.trainer_mode == "predict":
        asked = "--smoke" if request.smoke else "--trainer_mode predict"
        raise UsageError(f"{asked} does not work for a trainer with its own loop. Inherit from Trainer.")
    if request.pause_at is not None:
        raise UsageError("A trainer with its own loop cannot be paused. Leave out --pause_at, or inherit from Trainer.")
    section = configs.get("checkpoint")
    if request.trains and isinstance(section, dict) and is_url(section.get("mirror")):  # any other value is its own
        raise UsageError(
            "A trainer with its own loop cannot be mirrored, so nothing would reach checkpoint.mirror. Take that key "
            "out, or inherit from Trainer."
        )


def _mirror(configs: dict[str, Any], request: LaunchRequest) -> MirrorTarget | None:
    if not request.trains or (url := mirror_url(configs)) is None:
        return None
    return MirrorTarget(url, request.mirror_part, request.mirror_is_copy)


def _train_foreign(trainer_class: type, configs: dict[str, Any], session: FolderSession, start: StartingPoint) -> None:
    """Its checkpoint is chosen by name. Its constructor may write to the folder, so room is made first."""
    origin, plain = next(iter(start.candidates()), None), for_the_record(configs)
    with session.room_made(origin, (origin and origin.samples) or 0, needed=0):
        trainer = trainer_class(configs=configs)
        if origin is not None:
            logger.info("Resuming from %s", origin)
            trainer.load_ckpt(str(origin), **WHOLE_STATE)
        session.begin_training(plain, 0, Code.of_this_process)
    trainer.train()
    session.context.barrier()  # waits for every rank to finish
    session.context.on_main(lambda: session.folder.end_if_running("finished"))


def _evaluate(
    trainer_class: type, configs: dict[str, Any], session: FolderSession, ours: bool, added: list[KeyPath]
) -> None:
    files, plain = list(configs["eval_ckpts"]), for_the_record(configs)
    trainer = (
        build_trainer(trainer_class, configs, CheckpointRef(Path(files[0]))) if ours else trainer_class(configs=configs)
    )
    for file in files:
        trainer.load_ckpt(file, **FOR_INFERENCE)
        if ours and file == files[0]:
            _check_config(trainer, added)
        if not ours:
            session.begin_evaluation(plain)
            logger.info("Evaluating %s", file)
        trainer.evaluate()
