"""A student that learns from a teacher."""

from framework.tasks.distillation import (
    ClassifierDistillationTrainer,
    DistillationTrainer,
    LanguageModelDistillationTrainer,
)

__all__ = ["ClassifierDistillationTrainer", "DistillationTrainer", "LanguageModelDistillationTrainer"]
