"""The user's project: its config, and the trainer class for the config's task."""

import importlib
import sys
from typing import Any

from framework.config.overrides import apply_overrides
from framework.errors import UsageError, suggest
from framework.launch.request import Request
from framework.registry import task_to_trainer
from framework.tasks import BUILT_IN, built_in_trainer


def load_project(request: Request, overrides: list[str]) -> tuple[type, dict[str, Any]]:
    """The trainer class and its config. For one task name, the config module beats `trainers`, which beats ours."""
    file = request.config
    sys.path.insert(0, str(file.project))
    if (file.project / "trainers").is_dir() or (file.project / "trainers.py").is_file():
        task_to_trainer.update(getattr(importlib.import_module("trainers"), "task_to_trainer", {}))
    configs = apply_overrides(file.load(), overrides)
    configs |= {**file.names, "out_dir": str(request.folder.path), "trainer_mode": request.trainer_mode}
    if request.pause_at is not None:
        configs["pause_at"] = request.pause_at
    if request.trainer_mode == "eval":
        configs["eval_ckpts"] = [str(path) for path in request.eval_checkpoints()]
    return _trainer_for(configs["task"]), configs


def _trainer_for(task: str) -> type:
    if task in task_to_trainer:
        return task_to_trainer[task]
    if task in BUILT_IN:
        return built_in_trainer(task)
    raise UsageError(
        f"Unknown task {task!r}, which is the name of the config's folder under output/. "
        f"{suggest(task, {*task_to_trainer, *BUILT_IN})} A new task needs @register_task({task!r}) on its trainer, "
        "imported by trainers/__init__.py or by the config."
    )
