"""What a traced run leaves behind, and comparing two of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from framework.distributed.failures import nondeterministic_operations
from framework.run_folder.folder import RunFolder

# In the order in which they arise within an iteration, so that the first to differ is nearest to the cause.
KINDS = ("initial", "sample", "batch", "loss", "tensor", "metric")
MOST_COVERED = 10_000  # samples of a stream
_WORDS = {
    "initial": "the initial value of {}",
    "sample": "the sample at {}",
    "batch": "the collated {}",
    "loss": "the loss of {}",
    "tensor": "the updated {}",
    "metric": "the metric {}",
}


@dataclass(frozen=True)
class Variation:
    steps: int
    signal_after: int | None = None
    pause_at: int | None = None
    other_workers: bool = False
    bitwise_for: int | None = None  # the most processes that it must suit
    covers_with: int | None = None  # loader workers, with which to read each stream through


class Difference(NamedTuple):
    iteration: int
    kind: str
    name: str
    values: tuple[Any, Any]

    def __str__(self) -> str:
        values = " ({} against {})".format(*self.values) if self.kind in ("loss", "metric") else ""
        when = f", in iteration {self.iteration}" if self.iteration else ""
        return f"{_WORDS[self.kind].format(self.name)}{when}{values}."


class Trace:
    """Each line of a rank's file is [iteration, kind, order, name, value]."""

    def __init__(self, folder: Path) -> None:
        rows = [json.loads(line) for file in sorted(folder.glob("trace-*")) for line in file.read_text().splitlines()]
        self.facts = {name for _, kind, _, name, _ in rows if kind == "fact"}
        self.coverage = {name: value for _, kind, _, name, value in rows if kind == "coverage"}
        self.nondeterministic = nondeterministic_operations(RunFolder(folder).train_log.read_text(encoding="utf-8"))
        self._attributes = {(at, name): value for at, kind, _, name, value in rows if kind == "attribute"}
        self._events = {
            (at, KINDS.index(kind), order, name): value for at, kind, order, name, value in rows if kind in KINDS
        }

    def first_difference(self, other: "Trace") -> Difference | None:
        for key in sorted(self._events.keys() | other._events.keys()):
            values = self._events.get(key, "nothing"), other._events.get(key, "nothing")
            if values[0] != values[1]:
                return Difference(key[0], KINDS[key[1]], key[3], values)
        return None

    def suspects(self, other: "Trace", difference: Difference) -> list[str]:
        """Attributes of the trainer and the model, outside any checkpoint, that differed by then."""
        return [
            name
            for (iteration, name), value in self._attributes.items()
            if iteration == difference.iteration and other._attributes.get((iteration, name)) != value
        ]
