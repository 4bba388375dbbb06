"""Samerun: one config is one run, however often it stops and on however many GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.callbacks.callback import Callback
    from framework.data.building import build
    from framework.engine.step import Step
    from framework.errors import UsageError
    from framework.launching.notebook import launch
    from framework.registry import register, register_task, task_to_trainer
    from framework.report.frames import read_curves, read_runs
    from framework.search.studies.function_study import Study
    from framework.tracking.tracker import Tracker
    from framework.trainer import Trainer

__version__ = "0.3.0"
__all__ = [
    "Callback",
    "Step",
    "Study",
    "Tracker",
    "Trainer",
    "UsageError",
    "build",
    "launch",
    "read_curves",
    "read_runs",
    "register",
    "register_task",
    "task_to_trainer",
]

_HOMES = {
    "Callback": "callbacks.callback",
    "Step": "engine.step",
    "Study": "search.studies.function_study",
    "Trainer": "trainer",
    "UsageError": "errors",
    "Tracker": "tracking.tracker",
    "build": "data.building",
    "launch": "launching.notebook",
    "read_curves": "report.frames",
    "read_runs": "report.frames",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the launcher and `--help` never pay for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"framework.{_HOMES.get(name, 'registry')}"), name)
