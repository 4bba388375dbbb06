"""What a step produced on this rank. It stays on the device unless the step is logged."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from framework.data.batch_plan import StepLayout


class MicroBatchLoss(NamedTuple):
    """One micro-batch's part in one backward pass."""

    number: int
    backward: int  # which of the step's backward passes
    terms: dict[str, torch.Tensor]  # weighted: over all micro-batches they add up to the loss of that pass


@dataclass
class StepResult:
    """Filled in as the step goes on."""

    iteration: int  # counted from 1
    position: int
    layout: StepLayout
    rates: dict[str, float]
    device: torch.device
    backwards: list[str] = field(default_factory=list)  # the optimizer of each backward pass
    losses: list[MicroBatchLoss] = field(default_factory=list)
    logged: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # by each call: its samples and its values
    logged_by_step: dict[str, Any] = field(default_factory=dict)  # by a `take_step` of the user's, outside those calls
    samples: int = 0  # on this rank, in such a step
    wants_row: bool = False  # `Trainer.is_due` has said yes in such a step, on any rank
    first_terms: list[torch.Tensor] = field(default_factory=list)  # of this rank's first loss, not weighted
    grad_norms: dict[str, torch.Tensor] = field(default_factory=dict)  # by optimizer
    updated: list[str] = field(default_factory=list)  # the optimizers that have stepped
    skipped: bool = False
    spike: str | None = None  # why, if a callback has had it skipped

    def loss(self) -> torch.Tensor:
        """This rank's part of the sum over the optimizers of each one's mean loss."""
        terms: list[torch.Tensor] = []
        for micro in self.losses:
            passes = self.backwards.count(self.backwards[micro.backward])
            terms += micro.terms.values() if passes == 1 else [term / passes for term in micro.terms.values()]
        return total(terms, self.device)

    def exact_loss(self) -> torch.Tensor:
        """Of a single pass, in float64, for a line search."""
        terms = (term.double() for micro in self.losses for term in micro.terms.values())
        return sum(terms, torch.zeros((), dtype=torch.float64, device=self.device))

    def first_loss(self) -> torch.Tensor:
        return total(self.first_terms, self.device)

    def grad_norm(self) -> torch.Tensor:
        return total(list(self.grad_norms.values()), self.device)


def total(values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """In one dtype, whatever this rank happens to have, because the ranks add these up."""
    if not values:
        return torch.zeros((), device=device)
    added = functools.reduce(torch.add, values)
    return added if added.dtype is torch.float32 else added.float()
