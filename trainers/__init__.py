"""This checkout's own networks and datasets, laid out as in any user's project."""

from samerun import task_to_trainer
from samerun.tasks.classification import ClassificationTrainer

task_to_trainer.setdefault("classification", ClassificationTrainer)

__all__ = ["task_to_trainer"]
