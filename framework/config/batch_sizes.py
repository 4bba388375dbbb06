"""The global batch size, which may change at given sample counts."""

from dataclasses import dataclass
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
