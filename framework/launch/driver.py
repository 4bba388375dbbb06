"""Taking a trainer class through the mode that was asked for, whether or not it inherits from ours."""

import logging
import os
from pathlib import Path
from typing import Any

from framework.config.overrides import show_override
from framework.config.plain import for_the_record
from framework.config.validation import group_settings, wants_repeatable_sums
from framework.distributed.collectives import barrier, on_rank_zero
from framework.distributed.context import join, leave
from framework.engine.session import WHOLE_STATE, Session
from framework.errors import UsageError
from framework.launch.request import LaunchRequest
from framework.logs.capture import show_debug_records
from framework.run_folder.checkpoints import samples_in_name
from framework.source.record import Code
from framework.trainer import Trainer

logger = logging.getLogger(__name__)

_FOR_EVALUATION = {"load_model": True, "load_schedule": True, "load_random": False, "load_optimize": False}


def drive(trainer_class: type, configs: dict[str, Any], request: LaunchRequest, overrides: list[str]) -> None:
    ours = isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)
    if request.pause_at is not None and not ours:
        raise UsageError("A trainer with its own loop cannot be paused. Leave out --pause_at, or inherit from Trainer.")
    if not ours:  # such a trainer often has no other way to show its progress
        show_debug_records()
    group = group_settings(configs if ours else {})
    join(request.device, group.timeout, group.backend, repeatable=ours and wants_repeatable_sums(configs))
    launch = {
        "config": list(request.config.names.values()),
        "config_file": os.path.relpath(request.config.path, request.folder.path),
        "overrides": overrides,
        "resume_from": request.resume_from,
    }
    with Session.hold(request.folder.path, launch) as session:
        if remembered := [text for text in overrides if text not in request.overrides]:
            logger.info(
                "Remembered from the run's earlier launches: --set %s", " --set ".join(map(show_override, remembered))
            )
        if request.trainer_mode == "eval":
            _evaluate(trainer_class, configs, session, ours)
        else:
            # A restarted job has gone past its --resume_from, unless it died before it had a checkpoint.
            gone_past = session.restarted and on_rank_zero(session.folder.checkpoints)
            origin = None if request.resume_from is None or gone_past else request.origin()
            resumes = session.resumes(request.trainer_mode) or origin is not None
            if resumes:
                configs["trainer_mode"] = "train_resume"
            (_train if ours else _train_foreign)(trainer_class, configs, session, origin, resumes)
    leave()


def _train(trainer_class: type, configs: dict[str, Any], session: Session, origin: Path | None, resumes: bool) -> None:
    trainer = trainer_class(configs=configs)
    if origin is not None:
        trainer.load_ckpt(str(origin), **WHOLE_STATE)
    elif resumes:
        session.load_newest(trainer)
    trainer.train()


def _train_foreign(
    trainer_class: type, configs: dict[str, Any], session: Session, origin: Path | None, resumes: bool
) -> None:
    """Its checkpoint is chosen by name. Its constructor may write to the folder, so room is made first."""
    if origin is None and resumes:
        origin = next(iter(session.checkpoints()), None)
    plain = for_the_record(configs)
    with session.room_made(origin, (origin and samples_in_name(origin.parent)) or 0, needed=0):
        trainer = trainer_class(configs=configs)
        if origin is not None:
            logger.info("Resuming from %s", origin)
            trainer.load_ckpt(str(origin), **WHOLE_STATE)
        session.begin_training(plain, 0, Code.of_this_process)
    trainer.train()
    barrier()  # waits for every rank to finish
    on_rank_zero(lambda: session.folder.end_if_running("finished"))


def _evaluate(trainer_class: type, configs: dict[str, Any], session: Session, ours: bool) -> None:
    files, plain = list(configs["eval_ckpts"]), for_the_record(configs)
    trainer = trainer_class(configs=configs)
    for file in files:
        trainer.load_ckpt(file, **_FOR_EVALUATION)
        if not ours:
            session.begin_evaluation(plain)
            logger.info("Evaluating %s", file)
        trainer.evaluate()
