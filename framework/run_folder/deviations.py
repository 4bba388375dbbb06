"""The ways in which a run is not the one that its config describes."""

import logging

from framework.errors import UsageError
from framework.run_folder.json_files import Row

logger = logging.getLogger(__name__)

_FIRST_STRICT_FORMAT = 4  # of a checkpoint


def deviation_kinds(summary: Row) -> list[str]:
    return list(dict.fromkeys(deviation["kind"] for deviation in summary.get("deviations", ())))


class Deviations:
    """Rank 0's list is the run's. Checkpoints carry it, so going back to before a deviation leaves that behind."""

    def __init__(self, warns: bool = True, are_accepted: bool = False) -> None:
        self.found: list[Row] = []
        self.unaccepted: list[Row] = []  # those of this launch that stop it, unless the config says to go on
        self.began_before_checks = False  # with a release that let more pass
        self._inherited, self._warns, self._are_accepted = 0, warns, are_accepted

    def state_dict(self) -> Row:
        return {"deviations": self.found, "began_before_checks": self.began_before_checks}

    def load_state_dict(self, checkpoint: Row) -> None:
        self.found, self.unaccepted = list(checkpoint.get("deviations", ())), []
        self._inherited = len(self.found)
        is_old = checkpoint.get("format", _FIRST_STRICT_FORMAT) < _FIRST_STRICT_FORMAT
        self.began_before_checks = checkpoint.get("began_before_checks", is_old)

    def add(self, iteration: int, kind: str, message: str, stops: bool = True) -> None:
        """One that lasts, and so is found by every launch, is recorded once.

        What a move to other hardware or an upgrade brings has no fix, and so never `stops` the run.
        """
        if self._warns:
            logger.warning("%s", message)
        if not self._is_known(kind, message):
            self.found.append({"iter": iteration, "kind": kind, "message": message})
            if stops and not self._are_accepted:
                self.unaccepted.append(self.found[-1])

    def refuse(self, iteration: int, kind: str, message: str) -> None:
        """For code that would give a wrong result. A run that is under way with it already goes on, and is marked."""
        if not (self.began_before_checks or self._are_accepted or self._is_known(kind, message)):
            raise UsageError(message)
        self.add(iteration, kind, message, stops=False)

    def _is_known(self, kind: str, message: str) -> bool:
        return any((known["kind"], known["message"]) == (kind, message) for known in self.found)

    @property
    def has_new(self) -> bool:
        """Since the checkpoint. Code that is refused today is as it was then."""
        return any(deviation["kind"] != "code" for deviation in self.found[self._inherited :])
