"""The options that change how fast the model runs: its memory layout, and torch.compile."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.config.settings import TrainSettings
from framework.errors import UsageError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def accelerate(model: nn.Module, settings: TrainSettings) -> None:
    """In place, so the model stays the user's own module."""
    for parameter in model.parameters() if settings.channels_last else ():
        if parameter.ndim in _CHANNELS_LAST:  # a convolution's output follows its weight
            parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[parameter.ndim])
    if settings.compile is not None:
        try:
            # Through a function of ours: `model.compile()` starts in torch's own code, and passes over a Sequential.
            model._compiled_call_impl = torch.compile(lambda *a, **k: model._call_impl(*a, **k), **settings.compile)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"train.compile: torch refuses this: {error}. Correct it, or turn it off.") from None


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """For evaluation. torch picks its kernels by the shapes it has seen, so compiled evaluations would change those
    of training, and make them slower."""
    compiled, model._compiled_call_impl = model._compiled_call_impl, None
    try:
        yield
    finally:
        model._compiled_call_impl = compiled
