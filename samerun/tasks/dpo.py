"""Learning from pairs of a chosen and a rejected answer."""

from framework.tasks.dpo import DPOTrainer, Pairs

__all__ = ["DPOTrainer", "Pairs"]
