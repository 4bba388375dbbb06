"""The global batch size, which may change at given sample counts."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from framework.config.intervals import as_whole_number

_LARGEST = 10**8


@dataclass(frozen=True)
class BatchSizes:
    stages: tuple[tuple[int, int], ...]  # (from this many samples done, this size), rising

    @classmethod
    def parse(cls, value: Any) -> "BatchSizes":
        given = value if isinstance(value, dict) else {0: value}
        stages = [(as_whole_number(start), as_whole_number(size)) for start, size in given.items()]
        whole = all(type(start) is int and type(size) is int and start >= 0 and size > 0 for start, size in stages)
        if not whole or 0 not in given:
            raise ValueError("should be a positive integer, or sizes by sample count from 0, like {0: 32, 50000: 64}")
        if max(size for _, size in stages) > _LARGEST:
            raise ValueError(f"counts the samples of one step, and should be at most {_LARGEST:,}")
        return cls(tuple(sorted(stages)))

    @property
    def sizes(self) -> list[int]:
        return [size for _, size in self.stages]

    def at(self, samples: int) -> int:
        """The size of the step that starts after this many samples."""
        return next(size for start, size in reversed(self.stages) if start <= samples)

    def samples_after(self, steps: int) -> int:
        """Those of the run's first steps."""
        samples = 0
        for change, _ in self.stages:
            taken = min(max(math.ceil(Fraction(change - samples, self.at(samples))), 0), steps)
            samples, steps = samples + taken * self.at(samples), steps - taken
        return samples + steps * self.at(samples)

    def steps(self, samples: int, target: Fraction) -> int:
        """How many steps lead from `samples` to at least `target`. Negative if that was a whole step ago."""
        count = 0
        for change, _ in self.stages:
            if samples < change < target:
                more = math.ceil(Fraction(change - samples, self.at(samples)))
                count, samples = count + more, samples + more * self.at(samples)
        if count and samples >= target:
            return count
        return count + math.ceil((target - samples) / self.at(min(samples, math.ceil(target) - 1)))
