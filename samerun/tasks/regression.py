"""One or several numbers for each sample."""

from framework.tasks.regression import RegressionTrainer

__all__ = ["RegressionTrainer"]
