"""How often something happens: every so many steps, epochs, samples, tokens or minutes, or at listed iterations."""

import numbers
import re
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from framework.errors import UsageError

Unit = Literal["iter", "ep", "sap", "tok", "s", "list"]

_UNITS: dict[str, tuple[Unit, int]] = {
    "ep": ("ep", 1),
    "sap": ("sap", 1),
    **{f"{prefix}tok": ("tok", 1000**power) for power, prefix in enumerate(["", "k", "M", "B", "T"])},
    "s": ("s", 1),
    "min": ("s", 60),
    "h": ("s", 3600),
}
_WITH_UNIT = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*({'|'.join(_UNITS)})\s*")


def as_whole_number(value: Any) -> Any:
    """Let `1e5` and NumPy's integers count as integers. Anything else is returned as it is."""
    is_whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_whole else value


def as_count_of_tokens(value: Any) -> Any:
    """The number that a text like "2Mtok" stands for. Anything else is returned as it is."""
    match = _WITH_UNIT.fullmatch(value) if isinstance(value, str) else None
    return as_whole_number(Fraction(match[1]) * _UNITS[match[2]][1]) if match and "tok" in match[2] else value


@dataclass(frozen=True)
class Interval:
    unit: Unit
    amount: Fraction = Fraction(0)  # exact, so that ten times "0.1ep" ends on the epoch's edge
    iterations: frozenset[int] = frozenset()

    @classmethod
    def parse(cls, value: Any) -> "Interval":
        value = as_whole_number(value)
        if type(value) is int and value > 0:
            return cls("iter", Fraction(value))
        if isinstance(value, list | tuple | range):
            iterations = [as_whole_number(item) for item in value]
            if all(type(item) is int and item > 0 for item in iterations):
                return cls("list", iterations=frozenset(iterations))
        if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value)) and Fraction(match[1]) > 0:
            unit, factor = _UNITS[match[2]]
            return cls(unit, Fraction(match[1]) * factor)
        raise ValueError(
            'should be a positive number of iterations, a list of them, or like "0.5ep", "50000sap", "2Mtok" or "10min"'
        )

    @classmethod
    def parse_length(cls, value: Any) -> "Interval":
        """A stretch from the start of a run."""
        with suppress(ValueError):
            if (length := cls.parse(value)).unit not in ("s", "list"):
                return length
        raise ValueError('should be a number of iterations, or like "0.5ep", "50000sap" or "2Mtok"')

    def is_reached(self, iteration: int, samples: int, epoch_length: int | None) -> bool:
        return iteration >= self.amount if self.unit == "iter" else samples >= self.in_samples(epoch_length)

    @property
    def timed(self) -> bool:
        return self.unit == "s"

    def is_due(self, iteration: int, samples: int, batch_size: int, epoch_length: int | None) -> bool:
        """Whether the step that brought the run to `iteration` and `samples` reached a mark. Never, if timed."""
        if self.unit == "iter":
            return iteration % self.amount.numerator == 0
        if self.unit in ("ep", "sap", "tok"):
            period = self.in_samples(epoch_length)
            return samples // period > (samples - batch_size) // period
        return iteration in self.iterations

    def in_samples(self, epoch_length: int | None) -> Fraction:
        """Or in tokens, if that is its unit. The counts that it is held against must then be tokens too."""
        if self.unit in ("sap", "tok"):
            return self.amount
        assert epoch_length is not None, "Settings.check_without_epochs refuses this"
        return self.amount * epoch_length


def parse_interval(value: Any) -> Interval:
    """For the user's own code, whose intervals all ranks must agree on without a message."""
    with suppress(ValueError):
        if not (interval := Interval.parse(value)).timed:
            return interval
    raise UsageError(f'An interval here is a number of iterations, or like "0.5ep" or "50000sap", not {value!r}.')


def parse_point(value: Any) -> Interval:
    try:
        return Interval.parse_length(value)
    except ValueError as error:
        raise UsageError(f"A point in the run {error}, not {value!r}.") from None
