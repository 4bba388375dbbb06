"""A class for each sample."""

from framework.tasks.classification import ClassificationTrainer

__all__ = ["ClassificationTrainer"]
