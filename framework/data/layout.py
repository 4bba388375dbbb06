"""How a step's global batch is cut into numbered micro-batches and dealt to the ranks."""

from dataclasses import dataclass
from itertools import pairwise


def split_evenly(length: int, parts: int) -> tuple[range, ...]:
    """Contiguous runs that cover `range(length)`. The first ones are longer where the numbers don't divide."""
    size, longer = divmod(length, parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))


@dataclass(frozen=True)
class StepLayout:
    batch_size: int
    micro_batches: tuple[range, ...]  # by number: the offsets that it takes from the global batch
    shares: tuple[range, ...]  # by rank: the numbers of its micro-batches. Rank 0 always has number 0.

    @classmethod
    def cut(cls, batch_size: int, micro_batch_size: int | None, world_size: int) -> "StepLayout":
        if micro_batch_size is None:
            micro_batches = split_evenly(batch_size, min(world_size, batch_size))
        else:
            starts = range(0, batch_size, micro_batch_size)
            micro_batches = tuple(range(start, min(start + micro_batch_size, batch_size)) for start in starts)
        return cls(batch_size, micro_batches, split_evenly(len(micro_batches), world_size))
