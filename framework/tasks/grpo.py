"""Group relative policy optimisation, from Shao et al., "DeepSeekMath" (2024), with the token mean of DAPO (2025)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from framework.config.settings import Count, Positive
from framework.config.validation import parse_section
from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.engine.step import Step
from framework.tasks.rollouts import PromptBatch, RolloutSettings, RolloutTrainer


class GRPOSettings(RolloutSettings):
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation an advantage is divided by: that of its prompt's rewards, of the step's, or none."""
    updates: Count = 1
    """The number of optimizer steps on each batch of answers."""
    epsilon: Positive = 0.2
    """How far the ratio of a token's new and old probability may move from 1 before it is clipped."""
    epsilon_high: Positive | None = None
    """Another limit for a ratio that rises. By default it is `epsilon`."""
    beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """The weight of the KL divergence from the reference. With 0, there is no reference."""


@dataclass
class Rollout:
    """A micro-batch's answers, with a row for each. Those to one prompt are next to each other."""

    inputs: Tensor
    targets: Tensor
    rewards: Tensor  # with a row for each prompt, on the host
    reference_log_probs: Tensor | None
    advantages: Tensor | None = None
    old_log_probs: Tensor | None = None  # under the weights that sampled them


class GRPOTrainer(RolloutTrainer):
    """A sample is a prompt. An iteration answers a batch of them, scores the answers, and learns from those."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.grpo = parse_section(GRPOSettings, configs, "grpo")
        super().__init__(configs, self.grpo)

    def needs_reference(self) -> bool:
        return self.grpo.beta > 0

    def take_step(self, step: Step) -> None:
        with self.without_dropout():
            rollouts = step.map(self.roll_out, self.with_seeds(step))
            rewards = step.gather([rollout.rewards for rollout in rollouts])
            advantages = self.advantages(torch.cat(rewards)).split([len(part) for part in rewards])
            for rollout, number in zip(rollouts, step.numbers, strict=True):
                rollout.advantages = advantages[number].reshape(-1, 1).to(self.device, torch.float32)
            for _ in range(self.grpo.updates):
                step.update(rollouts)

    def roll_out(self, batch: PromptBatch) -> Rollout:
        answers = self.answer(batch, self.grpo.generations)
        inputs, targets = self.rows_of(batch, answers)
        reference = self.reference_log_probs(inputs, targets, self.grpo.temperature) if self.needs_reference() else None
        return Rollout(inputs, targets, answers.rewards.nan_to_num(0), reference)

    def advantages(self, rewards: Tensor) -> Tensor:
        """Return how much better each answer is than its prompt's others. `rewards` has a row for each prompt."""
        shifted = rewards - rewards[:, :1]  # so that equal rewards give exactly 0
        centred = shifted - shifted.mean(1, keepdim=True)
        if self.grpo.scale_rewards == "none":
            return centred
        deviation = rewards.std(1, keepdim=True) if self.grpo.scale_rewards == "group" else rewards.std()
        return centred / (deviation + 1e-4)

    def compute_loss(self, batch: Rollout) -> Tensor:
        log_probs = self.log_probs(batch.inputs, batch.targets, self.grpo.temperature)
        if batch.old_log_probs is None:  # the first update has the weights that sampled
            batch.old_log_probs = log_probs.detach()
            self._log_mean("entropy", -log_probs, batch)
        losses = self.token_losses(log_probs, batch).where(batch.targets != NO_TARGET, 0)
        return losses.sum() / self.loss_count(batch).clamp(min=1)

    def token_losses(self, log_probs: Tensor, batch: Rollout) -> Tensor:
        """Return a loss for each place of each answer. Those with no target are left out afterwards."""
        assert batch.old_log_probs is not None and batch.advantages is not None
        ratio = (log_probs - batch.old_log_probs).exp()
        clipped = ratio.clamp(1 - self.grpo.epsilon, 1 + (self.grpo.epsilon_high or self.grpo.epsilon))
        losses = -torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
        self._log_mean("clipped", clipped * batch.advantages < ratio * batch.advantages, batch)
        if batch.reference_log_probs is None:
            return losses
        # Schulman's estimate. Weighted by the ratio, as in DeepSeek-V3.2, its gradient is that of the divergence.
        log_ratio = batch.reference_log_probs - log_probs
        kl = ratio * (log_ratio.exp() - log_ratio - 1)
        self._log_mean("kl", kl, batch)
        return losses + self.grpo.beta * kl

    def loss_count(self, batch: Rollout) -> Tensor:
        return (batch.targets != NO_TARGET).sum()

    def _log_mean(self, name: str, values: Tensor, batch: Rollout) -> None:
        self.log(name, ((values.detach() * (batch.targets != NO_TARGET)).sum(), self.loss_count(batch)))
