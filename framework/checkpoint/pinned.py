"""Pinned buffers on the host, for copies of tensors that are on an accelerator.

torch rounds each pinned allocation up to a power of two, which can nearly double the memory that a checkpoint locks. So
the buffers are cut from a few slabs whose sizes are powers of two already.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_ALIGNMENT = 512  # bytes
_LARGEST_SLAB = 2**32  # bytes, unless one tensor needs more


class Layout(NamedTuple):
    """Where each buffer lies in a few large slabs of pinned memory."""

    slabs: list[int]  # their sizes, in bytes
    places: dict[int, tuple[int, int]]  # by the number of a buffer: that of its slab, and its offset there


def lay_out(sizes: Sequence[int]) -> Layout:
    """From the largest buffer to the smallest, each goes into the first slab that has room."""
    sizes = [size + -size % _ALIGNMENT for size in sizes]
    layout, used, left = Layout([], {}), list[int](), sum(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size = sizes[number]
        slab = next((n for n, total in enumerate(layout.slabs) if total - used[n] >= size), len(used))
        if slab == len(used):
            fits_it, can_be_filled = 1 << (size - 1).bit_length(), 1 << (left.bit_length() - 1)
            layout.slabs.append(max(fits_it, min(can_be_filled, _LARGEST_SLAB)))
            used.append(0)
        layout.places[number] = slab, used[slab]
        used[slab] += size
        left -= size
    return layout


def pinned_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What `empty_like` would give for each, pinned. None of them may be empty."""
    layout, buffers = lay_out([tensor.nbytes for tensor in tensors]), []
    slabs = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy() for size in layout.slabs]
    for number, tensor in enumerate(tensors):
        slab, offset = layout.places[number]
        # Through numpy, so that each has a storage of its own. For a view, torch.save would write the whole slab.
        memory = torch.from_numpy(slabs[slab][offset : offset + tensor.nbytes]).view(tensor.dtype)
        buffers.append(memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()))
    return buffers
