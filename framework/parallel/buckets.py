"""Gradients that travel together, as one vector."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from framework.device import numbers_on_device

_FIRST_BYTES = 2**20  # as in DDP, so that the link gets work early
_ALIGNMENT = 128  # elements


class Bucket:
    """Parameters of one dtype. Their vector has the gradients, and then a flag for each that has one."""

    def __init__(self, offsets: Mapping[nn.Parameter, int], ranks: int) -> None:
        """Each gradient is aligned as it would be at its offset. The vector's length is a multiple of `ranks`."""
        self.parameters = sorted(offsets, key=offsets.__getitem__)
        self._starts, self._gaps, end = list[int](), list[torch.Tensor](), 0
        for parameter in self.parameters:
            self._gaps.append(parameter.new_zeros((offsets[parameter] - end) % _ALIGNMENT))
            self._starts.append(end + len(self._gaps[-1]))
            end = self._starts[-1] + parameter.numel()
        self._all_used = self.parameters[0].new_ones(len(offsets) + -(end + len(offsets)) % ranks)
        self._end, self.length = end, end + len(self._all_used)

    def empty(self, *shape: int) -> torch.Tensor:
        return self._all_used.new_empty(shape)

    def copy_gradients(self) -> tuple[torch.Tensor, list[bool]]:
        """Into a new vector. Also returns which parameters had one."""
        used, parts = [parameter.grad is not None for parameter in self.parameters], []
        for parameter, gap in zip(self.parameters, self._gaps, strict=True):
            parts += [gap] if gap.numel() else []
            parts.append(gap.new_zeros(parameter.numel()) if parameter.grad is None else parameter.grad.reshape(-1))
        flags = self._all_used
        if not all(used):
            flags = numbers_on_device(used + [False] * (len(flags) - len(used)), flags.device).to(flags.dtype)
        return torch.cat([*parts, flags], out=self.empty(self.length)), used

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def used_map(self, vector: torch.Tensor) -> torch.Tensor:
        return vector[self._end : self._end + len(self.parameters)] != 0

    def set_gradients(self, vector: torch.Tensor, used: Mapping[nn.Parameter, bool]) -> None:
        """A parameter that no rank used keeps None, so that the optimizer passes over it as in a plain loop."""
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            if used[parameter]:
                gradient = vector[start : start + parameter.numel()].view(parameter.shape)
                # Not by is_contiguous(), which a 1x1 convolution's weight is in either layout.
                alike = gradient.stride() == parameter.stride()
                parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)


def fill_buckets(parameters: Sequence[nn.Parameter], order: Iterable[int], most_bytes: int, ranks: int) -> list[Bucket]:
    """`order` is that in which the gradients are expected. A bucket is full once it has reached `most_bytes`.

    Some kernels round by the alignment of their input. So whichever bucket a gradient is in, it is aligned as if all of
    its dtype lay in one vector.
    """
    offsets, lengths = dict[nn.Parameter, int](), Counter[torch.dtype]()
    for parameter in parameters:
        offsets[parameter] = lengths[parameter.dtype]
        lengths[parameter.dtype] += parameter.numel()
    limit = min(most_bytes, _FIRST_BYTES) if sum(p.nbytes for p in parameters) > most_bytes else most_bytes
    full, filling, sizes = [], dict[torch.dtype, dict[nn.Parameter, int]](), Counter[torch.dtype]()
    for parameter in map(parameters.__getitem__, order):
        filling.setdefault(parameter.dtype, {})[parameter] = offsets[parameter]
        sizes[parameter.dtype] += parameter.nbytes
        if sizes[parameter.dtype] >= limit:
            full.append(filling.pop(parameter.dtype))
            sizes[parameter.dtype], limit = 0, most_bytes
    return [Bucket(members, ranks) for members in (*full, *filling.values())]
