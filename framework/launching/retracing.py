"""A launch that takes its code, its `--set` values and its micro-batches from a stored run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Retrace:
    """What `samerun fork` and `samerun reproduce` add to a request."""

    command: list[str]  # the user's, which goes on after a stop
    overrides: list[str]  # the stored run's. They come before the request's own.
    code: str | None = None  # a folder with the stored code. Without one, the project's files are run.
    cut_for: int | None = None
    micro_batch_size: int | None = None  # what "auto" came to
    goes_on_by_itself: bool = False  # after its pause
    check: Callable[[Any], None] | None = None  # gets the loaded trainer. Each rank sets its own.

    def cut_steps(self, trainer: Any) -> None:
        """As the stored run did, however many processes there are now."""
        from framework.checks.micro_batches import why_one_micro_batch_each  # late, because it imports torch

        plan = trainer._run.state.plan
        if self.cut_for and not why_one_micro_batch_each(trainer):
            plan.cut_as_on(self.cut_for)
        if plan.is_auto and not plan.micro_batch_size:
            plan.set_micro_batch_size(self.micro_batch_size)
