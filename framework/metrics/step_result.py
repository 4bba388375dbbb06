"""What a step produced on this rank. It stays on the device unless the step is logged."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from framework.data.batch_plan import StepLayout


@dataclass
class MicroBatchResult:
    number: int
    size: int
    terms: dict[str, torch.Tensor]  # weighted: over all micro-batches they add up to the step's loss
    logged: dict[str, Any]


@dataclass
class StepResult:
    iteration: int  # counted from 1
    position: int
    layout: StepLayout
    rates: dict[str, float]
    device: torch.device
    micro_batches: list[MicroBatchResult] = field(default_factory=list)
    grad_norms: dict[str, torch.Tensor] = field(default_factory=dict)  # by optimizer
    first_terms: list[torch.Tensor] = field(default_factory=list)  # of this rank's first forward pass, not weighted
    updated: list[str] = field(default_factory=list)  # the optimizers that have stepped
    skipped: bool = False

    def loss(self) -> torch.Tensor:
        """This rank's part."""
        return total([term for micro in self.micro_batches for term in micro.terms.values()], self.device)

    def exact_loss(self) -> torch.Tensor:
        """The same in float64, for a line search."""
        terms = (term.double() for micro in self.micro_batches for term in micro.terms.values())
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
