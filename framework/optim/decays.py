"""Our own schedulers. Each ends at `min_lr`, and the groups of an optimizer keep the ratios of their rates."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler

from framework.config.intervals import as_whole_number
from framework.errors import UsageError, suggest

_SHAPES: dict[str, Callable[[float], float]] = {  # from 1 to 0, as the progress goes from 0 to 1
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


def cosine(optimizer: Optimizer, total_steps: int, min_lr: float = 0.0) -> LRScheduler:
    """Half a cosine, from the end of the warm-up to the end of the run."""
    rate = _full_rate(optimizer)
    if not min_lr or all(group["lr"] == rate for group in optimizer.param_groups):
        return CosineAnnealingLR(optimizer, total_steps, min_lr)
    floor = min_lr / rate  # torch's has one floor for all, to which a group with a lower rate would rise
    return LambdaLR(optimizer, lambda n: floor + (1 - floor) * (1 + math.cos(math.pi * n / total_steps)) / 2)


def linear(optimizer: Optimizer, total_steps: int, min_lr: float = 0.0) -> LRScheduler:
    """A straight line, from the end of the warm-up to the end of the run."""
    return _Decay(optimizer, 0, total_steps, "linear", min_lr)


def wsd(
    optimizer: Optimizer, total_steps: int, decay: float = 0.1, shape: str = "linear", min_lr: float = 0.0
) -> LRScheduler:
    """Warm-up, stable, decay: the full rate, and then a fall during the last `decay` of the run."""
    if not isinstance(shape, str) or shape not in _SHAPES:
        raise UsageError(f"optim.scheduler: wsd has no shape {shape!r}. {suggest(str(shape), _SHAPES)}")
    steps = _decay_steps(decay, total_steps)
    return _Decay(optimizer, total_steps - steps, steps, shape, min_lr)


def _decay_steps(decay: Any, total_steps: int) -> int:
    if isinstance(decay, float) and 0 < decay <= 1:
        return max(round(decay * total_steps), 1)
    steps = as_whole_number(decay)
    if type(steps) is not int or steps < 1:
        raise UsageError(
            f'optim.scheduler: the decay of wsd should be a share like 0.1, iterations, or like "0.5ep", not {decay!r}.'
        )
    if steps == 1:
        raise UsageError(
            "optim.scheduler: the decay of wsd is 1 iteration, in which the rate cannot fall. Make it longer. "
            "For a decay over the whole run, write 1.0."
        )
    if steps > total_steps:
        raise UsageError(
            f"optim.scheduler: the decay of wsd takes {steps} iterations, and there are only {total_steps} after the "
            "warm-up. Make it shorter, or give it as a share, like 0.1."
        )
    return steps


def _full_rate(optimizer: Optimizer) -> Any:
    return optimizer.defaults.get("lr", optimizer.param_groups[0]["lr"])


class _Decay(LRScheduler):
    """Keeps the rates for `stable_steps`, and then lowers them for `decay_steps`."""

    def __init__(self, optimizer: Optimizer, stable_steps: int, decay_steps: int, shape: str, min_lr: Any) -> None:
        if not isinstance(min_lr, Real) or min_lr < 0:
            raise UsageError(f"optim.scheduler: min_lr should be a number that is 0 or more, not {min_lr!r}.")
        self.stable_steps, self.decay_steps, self.shape = stable_steps, decay_steps, shape
        rate = _full_rate(optimizer)
        self.floor = float(min_lr / rate) if rate else 0.0
        super().__init__(optimizer)

    def _factor(self, step: int) -> float:
        if step <= self.stable_steps:
            return 1.0
        progress = min((step - self.stable_steps) / self.decay_steps, 1)
        return self.floor + (1 - self.floor) * _SHAPES[self.shape](progress)

    def get_lr(self) -> list[Any]:
        """From the present rates, so that it combines with the others in a ChainedScheduler."""
        before = self._factor(self.last_epoch - 1)
        change = self._factor(self.last_epoch) / before if before else 1.0
        return [group["lr"] * change for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[Any]:
        """A SequentialLR asks for this at a milestone."""
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]
