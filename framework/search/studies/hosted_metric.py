"""W&B ranks a hosted sweep's runs by the sweep's own name for the metric, so they must send one under that name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.tracking.wandb import WandbTracker


class RenamingTracker(WandbTracker):
    """A W&B tracker that also sends our metric under the sweep's name for it."""

    def __init__(self, ours: str, theirs: str, **options: Any) -> None:
        super().__init__(**options)
        self._ours, self._theirs = ours, theirs

    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        values = {name: value for name, value in values.items() if name != self._theirs}
        super().log(iteration, values | ({self._theirs: values[self._ours]} if self._ours in values else {}), images)


def with_wandb(track: Any, renaming: Mapping[str, str] | None) -> list[Any] | None:
    """The config's `track` as a hosted run needs it, or None if it is that already."""
    entries = track if isinstance(track, list) else [track] if track else []
    names = [entry.get("name") if isinstance(entry, dict) else entry for entry in entries]
    if renaming is None:
        return None if "wandb" in names else [*entries, "wandb"]
    own = entries[names.index("wandb")] if "wandb" in names else None
    renamer = (own if isinstance(own, dict) else {}) | {"name": f"{__name__}.RenamingTracker", **renaming}
    return [*(entry for entry in entries if entry is not own), renamer]
