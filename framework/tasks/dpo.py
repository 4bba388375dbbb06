"""Rafailov et al., "Direct Preference Optimization: Your Language Model is Secretly a Reward Model" (2023)."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.config.settings import Positive, Section
from framework.config.validation import parse_section
from framework.data.datasets.preference_rows import SIDES, pair_of
from framework.data.datasets.tokenized_rows import NO_TARGET, ids_and_labels, marked
from framework.engine.step import Step
from framework.errors import UsageError
from framework.tasks.language_model import checked_rows, predicted_answers
from framework.tasks.policy import PolicyTrainer
from framework.tasks.predicting import files_of_batch
from framework.tasks.token_batches import TokenSample, token_sample


class DPOSettings(Section):
    beta: Positive = 0.1
    """How strongly the model is held to the reference. A reward is beta times the log-ratio of the two."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """`"sigmoid"` is DPO's own. `"ipo"` (Azar et al., 2023) aims at a fixed margin for each token."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of the pairs that you believe to be the wrong way round. It is for the sigmoid loss."""
    sft_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """The weight of a supervised term: the mean cross-entropy of the chosen answers' tokens."""


class Pairs(NamedTuple):
    """The rows of all chosen answers, and then those of the rejected ones."""

    inputs: Tensor
    targets: Tensor


class DPOTrainer(PolicyTrainer):
    """A sample is a prompt with a chosen and a rejected answer. For another loss, override `preference_losses`."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.dpo = parse_section(DPOSettings, configs, "dpo")
        if self.dpo.label_smoothing and self.dpo.loss != "sigmoid":
            raise UsageError('dpo.label_smoothing is for the loss "sigmoid". Take one of the two out.')
        super().__init__(configs)

    def take_step(self, step: Step) -> None:
        with self.without_dropout():
            super().take_step(step)

    def compute_loss(self, batch: Pairs) -> Any:
        log_probs, log_ratios = self.score(batch)
        for name, values in self.describe(log_probs, log_ratios).items():
            self.log(name, values)
        lengths = (batch.targets != NO_TARGET).sum(1).view(2, -1)
        loss = self.preference_losses(log_ratios, lengths).mean()
        if not self.dpo.sft_weight:
            return loss
        return {"preference": loss, "sft": self.dpo.sft_weight * -log_probs[0].sum() / lengths[0].sum()}

    def score(self, batch: Pairs) -> tuple[Tensor, Tensor]:
        """Return each answer's log-probability, and that less the reference's. Each has the shape (2, pairs)."""
        of_reference = self.reference_log_probs(*batch)
        log_probs = self.log_probs(*batch)
        return log_probs.sum(1).view(2, -1), (log_probs - of_reference).sum(1).view(2, -1)

    def preference_losses(self, log_ratios: Tensor, lengths: Tensor) -> Tensor:
        """Return a loss for each pair. Each argument has a row for the chosen answers, and one for the rejected."""
        beta, smoothing = self.dpo.beta, self.dpo.label_smoothing
        if self.dpo.loss == "ipo":
            chosen, rejected = log_ratios / lengths
            return torch.square(chosen - rejected - 1 / (2 * beta))
        margins = beta * (log_ratios[0] - log_ratios[1])
        return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)

    def loss_count(self, batch: Pairs) -> Any:
        """The supervised term is a mean over the chosen tokens, and the rest over the pairs."""
        return {"sft": (batch.targets.chunk(2)[0] != NO_TARGET).sum()} if self.dpo.sft_weight else None

    @torch.no_grad()
    def describe(self, log_probs: Tensor, log_ratios: Tensor) -> dict[str, Tensor]:
        """Return what is logged, with a value for each pair."""
        chosen, rejected = self.dpo.beta * log_ratios
        return {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "reward/chosen": chosen,
            "reward/rejected": rejected,
            "log_prob/chosen": log_probs[0].detach(),
            "log_prob/rejected": log_probs[1].detach(),
            "ranking_accuracy": log_probs[0] > log_probs[1],
        }

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        return {}

    def collate(self, samples: list[Any]) -> Any:
        """A prediction gets the prompts too. Its samples need have no answers."""
        is_predicted = self.predicted_dataset() is not None
        if is_predicted and not all(isinstance(sample, Mapping) and sample.get("chosen") for sample in samples):
            return [torch.tensor(self.prompt_ids(sample)) for sample in samples], None
        chosen, rejected = zip(*map(self._sides_of, samples), strict=True)
        pairs = Pairs(*checked_rows(self, [*chosen, *rejected]))
        return ([answer.first_prompt for answer in chosen], pairs) if is_predicted else pairs

    def _sides_of(self, sample: Any) -> list[TokenSample]:
        with self.reading(sample):
            if isinstance(sample.get("chosen"), Mapping) and "input_ids" in sample["chosen"]:
                return [token_sample(sample[side]) for side in SIDES]
            return [token_sample(ids_and_labels(marked(side))) for side in pair_of(self.row_reader, sample)]

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """The model's own answer to each prompt, and how it rates the sample's two."""
        prompts, pairs = batch
        ratings = {} if pairs is None else self.describe(*self.score(pairs))
        return files_of_batch(self) | ratings | predicted_answers(self, prompts)
