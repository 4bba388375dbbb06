"""Which of the runs at hand each fork has come from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.secrets import masked
from framework.report.commands import near
from framework.run_folder.json_files import Row


@dataclass(frozen=True)
class Ancestor:
    name: str  # that of its run, or else the path that it had
    iteration: int  # the last that it shares with the fork
    is_at_hand: bool
    deviation: str | None  # how the steps that were trained again differed from its own

    def __str__(self) -> str:
        return f"{self.name} at {self.iteration}"


def ancestors(record: Row, names: Mapping[str, str]) -> Iterator[Ancestor]:
    """The parent first. `names` are those of the runs at hand, by their ids."""
    parent: Any = record.get("parent")
    shared = None
    while isinstance(parent, dict) and type(parent.get("iter")) is int:
        shared = parent["iter"] if shared is None else min(shared, parent["iter"])
        name, path = names.get(str(parent.get("id"))), masked(str(parent.get("path")))
        deviation = str(parent["deviation"]) if parent.get("deviation") and shared == parent["iter"] else None
        place = str(near(Path(path))) if path.startswith("/") else path
        yield Ancestor(name or place, shared, name is not None, deviation)
        parent = parent.get("parent")
