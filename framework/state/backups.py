"""The checkpoints that `checkpoint.backup_every` alone has brought about."""

from typing import Any

from framework.checkpoint.store import Checkpoint

_MOST_REMEMBERED = 100  # an older one is long gone, also from a mirror that has been away for a day


class Backups:
    """Their names, by which pruning tells them from the checkpoints that count for `checkpoint.keep`."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def note_save(self, name: str, is_backup: bool) -> None:
        self.names = [other for other in self.names[-_MOST_REMEMBERED:] if other != name]
        if is_backup:
            self.names.append(name)

    def state_dict(self) -> dict[str, Any]:
        return {"backups": self.names}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.names = list(checkpoint["backups"])
