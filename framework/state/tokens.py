"""How many tokens a run has trained on."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.data.batch_plan import BatchPlan
from framework.data.loading import Batch
from framework.data.orders import Indices
from framework.distributed.context import ProcessContext


class Tokens:
    """Where all samples are equally long, the count follows from the position. Otherwise each rank counts its own."""

    def __init__(self, plan: BatchPlan, find_lengths: Callable[[], Indices | None], context: ProcessContext) -> None:
        self._plan, self._find_lengths, self._context = plan, find_lengths, context
        self._shared: int | None = 0  # None for a run that began without counting
        self._mine = 0  # since the ranks last added theirs up

    @cached_property
    def _lengths(self) -> Indices | None:
        return None if self._plan.tokens_per_sample else self._find_lengths()

    def add(self, batches: Sequence[Batch]) -> None:
        """This rank's micro-batches of a step."""
        if self._lengths is not None:
            self._mine += sum(int(self._lengths[batch.indices].sum()) for batch in batches)

    def total(self, position: int) -> int | None:
        """None if the training set does not say what a token is. A collective."""
        if self._plan.tokens_per_sample:
            return self._plan.tokens_at(position)
        if self._lengths is None or self._shared is None:
            return None
        self._shared, self._mine = self._shared + sum(self._context.gather_shares(self._mine)), 0
        return self._shared

    def state_dict(self) -> dict[str, Any]:
        return {} if self._lengths is None else {"tokens": self.total(0)}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._shared, self._mine = checkpoint.get("tokens"), 0
