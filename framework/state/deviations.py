"""The ways in which a run is not the one that its config describes."""

import logging
from collections.abc import Callable

from framework.errors import UsageError
from framework.run_folder.json_files import Row

logger = logging.getLogger(__name__)


class Deviations:
    """Rank 0's list is the run's. Checkpoints carry it, so going back to before a deviation leaves that behind."""

    def __init__(self, iteration: Callable[[], int], warns: bool, are_accepted: bool) -> None:
        self.found: list[Row] = []
        self.unaccepted: list[Row] = []  # those of this launch that stop it, unless the config says to go on
        self.began_before_checks = False  # with a release that let more pass
        self._iteration, self._inherited, self._warns, self._are_accepted = iteration, 0, warns, are_accepted

    def add(self, kind: str, message: str, at: int | None = None, stops: bool = True) -> None:
        """At the present iteration, unless given another. One that every launch finds is recorded once."""
        if self._warns:
            logger.warning("%s", message)
        if not self._is_known(kind, message):
            self.found.append({"iter": self._iteration() if at is None else at, "kind": kind, "message": message})
            if stops and not self._are_accepted:
                self.unaccepted.append(self.found[-1])

    def note(self, kind: str, message: str, at: int | None = None) -> None:
        """One that comes with other hardware, an upgrade or a setting which asks for it. It stops nothing."""
        self.add(kind, message, at, stops=False)

    def require_acceptance(self, kind: str, message: str, at: int) -> None:
        """For one that would also spoil an evaluation, which has no list to keep it in."""
        if not self._are_accepted:
            raise UsageError(message)
        self.add(kind, message, at)

    def refuse(self, message: str) -> None:
        """For code that would give a wrong result. A run that is under way with it already goes on, and is marked."""
        if not (self.began_before_checks or self._are_accepted or self._is_known("code", message)):
            raise UsageError(message)
        self.note("code", message)

    def _is_known(self, kind: str, message: str) -> bool:
        return any((known["kind"], known["message"]) == (kind, message) for known in self.found)

    @property
    def has_new(self) -> bool:
        """Since the checkpoint. Code that is refused today is as it was then."""
        return any(deviation["kind"] != "code" for deviation in self.found[self._inherited :])

    def state_dict(self) -> Row:
        return {"deviations": self.found, "began_before_checks": self.began_before_checks}

    def load_state_dict(self, checkpoint: Row) -> None:
        self.found, self.unaccepted = list(checkpoint["deviations"]), []
        self._inherited, self.began_before_checks = len(self.found), checkpoint["began_before_checks"]
