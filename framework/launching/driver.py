"""Taking a trainer class through the mode that was asked for, whether or not it inherits from ours."""

import logging
import os
from contextlib import ExitStack
from typing import Any

from framework.config.overrides import show_override
from framework.config.plain import for_the_record
from framework.config.secrets import masked
from framework.config.unread_keys import KeyPath
from framework.config.validation import group_settings, mirror_url, wants_repeatable_sums
from framework.distributed.group import join, leave
from framework.engine.config_check import check_config
from framework.engine.folder_session import FolderSession
from framework.engine.starting_point import WHOLE_STATE, StartingPoint
from framework.errors import UsageError
from framework.launching.fetching import with_local_paths
from framework.launching.project import Project
from framework.launching.request import LaunchRequest
from framework.launching.worker import Adapter
from framework.logs.capture import show_debug_records
from framework.mirror.mirror import MirrorTarget
from framework.source.record import Code
from framework.trainer import Trainer

logger = logging.getLogger(__name__)

FOR_INFERENCE = {"load_model": True, "load_schedule": True, "load_random": False, "load_optimize": False}


def drive(project: Project, request: LaunchRequest, adapt: Adapter | None) -> None:
    trainer_class, overrides = project.trainer_class, project.overrides(request)
    configs = project.configs(request, overrides)
    configs = adapt(trainer_class, configs) if adapt else configs
    ours = isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)
    if (request.smoke or request.trainer_mode == "predict") and not ours:
        asked = "--smoke" if request.smoke else "--trainer_mode predict"
        raise UsageError(f"{asked} does not work for a trainer with its own loop. Inherit from Trainer.")
    if request.pause_at is not None and not ours:
        raise UsageError("A trainer with its own loop cannot be paused. Leave out --pause_at, or inherit from Trainer.")
    if not ours:  # such a trainer often has no other way to show its progress
        show_debug_records()
    group, mirror = group_settings(configs if ours else {}), _mirror(configs, request, ours)
    context = join(request.device, group.timeout, group.backend, repeatable=ours and wants_repeatable_sums(configs))
    launch = {
        "config": list(request.config.names.values()),
        "config_file": os.path.relpath(request.config.path, request.folder.path),
        "overrides": overrides,
        "resume_from": masked(request.resume_from),
    }
    reads_url = not request.trains and request.url_to_read is not None
    with ExitStack() as stack:
        session = stack.enter_context(FolderSession.hold(request.folder.path, context, launch, mirror, reads_url))
        session.restore(request.trainer_mode, configs)
        if session.mirroring is not None or request.url_to_read:  # rank 0 may now remember more
            request = stack.enter_context(with_local_paths(request, session))
            launch["overrides"] = overrides = context.on_main(lambda: project.overrides(request))
            configs = project.configs(request, overrides)
        if remembered := [text for text in overrides if text not in request.overrides]:
            logger.info(
                "Remembered from the run's earlier launches: --set %s", " --set ".join(map(show_override, remembered))
            )
        added = project.added_keys(request)
        if request.trainer_mode == "eval":
            _evaluate(trainer_class, configs, session, ours, added)
        elif request.trainer_mode == "predict":
            trainer = trainer_class(configs=configs)
            trainer.load_ckpt(configs["eval_ckpts"][0], **FOR_INFERENCE)
            check_config(trainer._run, added)
            Trainer.write_predictions(trainer)  # a subclass may use the name for something else
        else:
            start = StartingPoint(
                session, request.trainer_mode, request.origin if request.resume_from is not None else None
            )
            if start.resumes:
                configs["trainer_mode"] = "train_resume"
            if ours:
                trainer = trainer_class(configs=configs)
                start.load_into(trainer)
                check_config(trainer._run, added)
                trainer.train()
            else:
                _train_foreign(trainer_class, configs, session, start)
    leave()


def _mirror(configs: dict[str, Any], request: LaunchRequest, ours: bool) -> MirrorTarget | None:
    if not request.trains:
        return None
    if not ours:
        if isinstance(section := configs.get("checkpoint"), dict) and section.get("mirror"):
            logger.warning("checkpoint.mirror does nothing for a trainer with its own loop. Inherit from Trainer.")
        return None
    if (url := mirror_url(configs)) is None:
        return None
    return MirrorTarget(f"{url}/{request.mirror_part}" if request.mirror_part else url, request.mirror_is_copy)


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
    trainer = trainer_class(configs=configs)
    for file in files:
        trainer.load_ckpt(file, **FOR_INFERENCE)
        if ours and file == files[0]:
            check_config(trainer._run, added)
        if not ours:
            session.begin_evaluation(plain)
            logger.info("Evaluating %s", file)
        trainer.evaluate()
