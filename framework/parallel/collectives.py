"""Two large collectives. gloo's own go through a fresh copy of the whole tensor."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from framework.torch_compat import all_gather_into, reduce_scatter_into


def gather_shards(whole: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Waits for every rank's. On an accelerator, only its stream waits."""
    if not whole.is_cpu:
        all_gather_into(whole, mine, group)
        return
    shards = whole.view(group.size(), -1)
    shards[group.rank()].copy_(mine)
    sources = dist.get_process_group_ranks(group)
    for work in [dist.broadcast(*pair, group, async_op=True) for pair in zip(shards, sources, strict=True)]:
        work.wait()


def start_reduce_scatter(table: torch.Tensor, group: dist.ProcessGroup) -> Callable[[], torch.Tensor]:
    """Uses up `table`, which has a row for each rank. The result waits for the sum of this rank's row, and gives it."""
    sums = table.new_empty(table.shape[1])
    work = (
        dist.all_reduce(table, group=group, async_op=True)
        if table.is_cpu
        else reduce_scatter_into(sums, table.view(-1), group)
    )

    def result() -> torch.Tensor:
        work.wait()
        return sums.copy_(table[group.rank()]) if table.is_cpu else sums

    return result
