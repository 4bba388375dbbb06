"""This project's tasks. Importing a module registers the tasks in it."""

from samerun import task_to_trainer
from trainers import spirals

__all__ = ["spirals", "task_to_trainer"]
