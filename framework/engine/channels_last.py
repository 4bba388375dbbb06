"""`train.channels_last`."""

import torch
from torch import nn

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.ndim in _CHANNELS_LAST:  # a convolution's output follows its weight
            parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[parameter.ndim])
