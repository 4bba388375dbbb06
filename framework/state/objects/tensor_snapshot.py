"""The values of tensors, to be put back where they were, so that views of them stay views."""

from collections.abc import Iterable

import torch

from framework.nested import is_plain_tensor

MOST_BYTES = 2**28  # of one snapshot. A large model or dataset cannot be copied for every evaluation.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorSnapshot:
    """Copies on the host of as many tensors as there is room for."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], whatever_their_size: Iterable[torch.Tensor] = (), share: float = 1
    ) -> None:
        """Copies the smallest `tensors` to the host, as many as fit into this share of the room."""
        chosen, room = set(whatever_their_size), MOST_BYTES * share
        self.left_out = []
        for tensor in sorted(filter(is_plain_tensor, dict.fromkeys(tensors)), key=lambda tensor: tensor.nbytes):
            if (room := room - tensor.nbytes) >= 0:
                chosen.add(tensor)
            elif tensor not in chosen:
                self.left_out.append(tensor)
        self._copies = [(tensor, tensor.detach(), tensor.detach().to("cpu", copy=True)) for tensor in chosen]

    def restore(self) -> None:
        """Only those that have changed are written to, because some cannot be. Waits for the device."""
        for tensor, memory, value in self._copies:
            if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):  # as by `weight.data = ...`
                tensor.data = memory
            if not torch.equal(_bits(memory.cpu()), _bits(value)):
                memory.copy_(value)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_complex() else tensor.view(_INTEGERS[tensor.element_size()])
