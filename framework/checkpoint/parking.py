"""Copies of weights that are not needed for a while, kept out of the memory that the model computes in."""

import logging
import mmap
import tempfile
from collections.abc import Mapping

import torch

from framework.checkpoint.mapped import note_mapped, release
from framework.nested import is_plain_tensor

logger = logging.getLogger(__name__)

_MOST_IN_MEMORY = 2**25  # bytes


def parked(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the host. Of many tensors that are there already, they lie in a file: `release` each after use."""
    on_host = {name: t for name, t in tensors.items() if t.is_cpu and is_plain_tensor(t) and t.numel()}
    filed: dict[str, torch.Tensor] = {}
    if sum(tensor.nbytes for tensor in on_host.values()) > _MOST_IN_MEMORY:
        try:
            filed = _in_a_file(on_host)
        except OSError as error:
            logger.debug("A copy of the weights stays in memory, because no temporary file takes it: %s", error)
    return {name: filed[name] if name in filed else _in_memory(tensor) for name, tensor in tensors.items()}


def _in_memory(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.to("cpu", copy=True) if is_plain_tensor(tensor) else tensor.clone()
    release(tensor)
    return copy


def _in_a_file(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The file has no name, so it goes with the last of the copies, or with the process."""
    starts = {}
    with tempfile.TemporaryFile() as file:
        for name, tensor in tensors.items():
            starts[name] = file.seek(-file.tell() % mmap.PAGESIZE, 1)
            file.write(_bytes_of(tensor))
            release(tensor)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    copies = {
        name: torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=starts[name]).view(tensor.shape)
        for name, tensor in tensors.items()
    }
    note_mapped(copies)
    return copies


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])  # a single element is contiguous with any stride
    return flat.view(torch.uint8).numpy().data
