"""Learning from rewards for the model's own answers."""

from framework.tasks.grpo import GRPOTrainer, Rollout

__all__ = ["GRPOTrainer", "Rollout"]
