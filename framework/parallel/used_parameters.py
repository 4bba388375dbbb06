"""Which parameters got a gradient on any rank, without waiting for the device."""

import torch

from framework.data.batch_plan import StepLayout
from framework.distributed.context import ProcessContext


class UsedParameters:
    """Each rank sends a map of those that it used along with the gradients. One that used them all need not look.

    Looking waits for a GPU. So a rank that had to says so in its step's report, and once that has reached all ranks,
    their hosts tell each other directly.
    """

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self.has_waited = False  # this rank
        self.asks_hosts = False  # the same on every rank

    def anywhere(self, here: list[bool], used_map: torch.Tensor, layout: StepLayout) -> list[bool]:
        """A collective. `used_map` has been added up over the ranks."""
        context = self._context
        if context.dp_size == 1:
            return here
        if context.on_accelerator and here and (self.asks_hosts or not all(layout.shares)):
            anywhere = context.all_reduce_max(*map(int, here))  # waits until every rank has queued its step
            return list(map(bool, anywhere))
        if all(here):
            return here
        self.has_waited = context.on_accelerator
        return used_map.bool().tolist()
