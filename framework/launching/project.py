"""The user's project: its config, and the trainer class for the config's task."""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.overrides import added_keys, apply_overrides, merge_overrides, parse_override
from framework.config.plain import check_depth, for_the_record
from framework.errors import UsageError, suggest
from framework.launching.devices import set_allocator_default
from framework.launching.request import LaunchRequest
from framework.launching.smoke import for_smoke_test
from framework.launching.trust import check_stored_overrides, note_given_config
from framework.registry import task_to_trainer
from framework.source.imported import imported_sources
from framework.source.snapshot import source_exists, use_snapshot
from framework.source.stored import use_stored_code
from framework.tasks import BUILT_IN, built_in_trainer


@dataclass(frozen=True)
class Project:
    """A trainer class and its config, as imported from the user's files."""

    trainer_class: type
    as_written: Mapping[str, Any]

    def overrides(self, request: LaunchRequest) -> list[str]:
        """The request's --set values, after those that its checkpoint remembers."""
        # These import torch, whose variables the config may set.
        from framework.launching.remembered import remembered_overrides
        from framework.trainer import Trainer

        if request.retrace is not None:
            stored = request.retrace.overrides
            # The user has asked to run that run's code, and its values can do no more harm than that.
            return (
                merge_overrides(stored, request.overrides) if request.stored_code else self.with_stored(stored, request)
            )
        ours = isinstance(self.trainer_class, type) and issubclass(self.trainer_class, Trainer)
        return self.with_stored(remembered_overrides(request, opens_checkpoints=ours), request)

    def with_stored(self, stored: list[str], request: LaunchRequest) -> list[str]:
        """The request's --set values, after ones that were read from a run's files and have been found safe to use."""
        # Only training writes to a mirror.
        used = [text for text in stored if request.trains or parse_override(text)[0] != "checkpoint.mirror"]
        check_stored_overrides(used, request.overrides, "The run", request.config.project, self.as_written)
        return merge_overrides(stored, request.overrides)

    def added_keys(self, request: LaunchRequest) -> list[tuple[str, ...]]:
        """By this launch's own --set values, and not by those that it remembers."""
        return added_keys(self.as_written, request.overrides)

    def configs(self, request: LaunchRequest, overrides: list[str]) -> dict[str, Any]:
        configs = apply_overrides(self.as_written, overrides)
        check_depth(configs)
        for_the_record(configs)  # which notes the secrets, before any traceback can show one
        configs = for_smoke_test(configs) if request.smoke else configs
        configs |= {**request.config.names, "out_dir": str(request.folder.path), "trainer_mode": request.trainer_mode}
        if request.pause_at is not None:
            configs["pause_at"] = request.pause_at
        if not request.trains:
            configs["eval_ckpts"] = [str(path) for path in request.eval_checkpoints()]
        return configs


def load_project(request: LaunchRequest) -> tuple[type, dict[str, Any], list[str]]:
    """The trainer class, its config, and all the --set values that went into that."""
    project = import_project(request)
    overrides = project.overrides(request)
    return project.trainer_class, project.configs(request, overrides), overrides


def import_project(request: LaunchRequest) -> Project:
    """For one task name, the config module beats `trainers`, which beats ours."""
    file = request.config
    if request.stored_code:
        use_stored_code(file.project, request.stored_code)
    else:
        note_given_config(file.path)
    if request.snapshot is not None:
        use_snapshot(file.project, Path(request.snapshot), is_whole=request.is_shipped)
    sys.path.insert(0, str(file.project))
    if _has_trainers(request):
        task_to_trainer.update(getattr(importlib.import_module("trainers"), "task_to_trainer", {}))
    as_written = file.load()
    set_allocator_default()
    imported_sources(file.project)  # now, before anybody can edit them
    return Project(_trainer_for(file.names["task"], as_written), as_written)


def _has_trainers(request: LaunchRequest) -> bool:
    if code := request.whole_copy:
        return (code / "trainers").is_dir() or (code / "trainers.py").is_file()
    project = request.config.project
    return (project / "trainers").is_dir() or source_exists(project / "trainers.py")


def _trainer_for(task: str, configs: Mapping[str, Any]) -> type:
    if task in task_to_trainer:
        return task_to_trainer[task]
    if task in BUILT_IN:
        trainer: Any = built_in_trainer(task)
        return trainer.class_for(configs) if hasattr(trainer, "class_for") else trainer  # type: ignore[no-any-return]
    raise UsageError(
        f"Unknown task {task!r}, which is the name of the config's folder under output/. "
        f"{suggest(task, {*task_to_trainer, *BUILT_IN})} A new task needs @register_task({task!r}) on its trainer, "
        "imported by trainers/__init__.py or by the config."
    )
