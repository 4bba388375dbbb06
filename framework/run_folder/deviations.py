"""The ways in which a run is not the one that its config describes."""

import logging

from framework.errors import RunFailure
from framework.run_folder.json_files import Row

logger = logging.getLogger(__name__)


def deviation_kinds(summary: Row) -> list[str]:
    return list(dict.fromkeys(deviation["kind"] for deviation in summary.get("deviations", ())))


class Deviations:
    """Rank 0's list is the run's. Checkpoints carry it, so going back to before a deviation leaves that behind."""

    def __init__(self, warns: bool = True) -> None:
        self.found: list[Row] = []
        self._inherited, self._warns = 0, warns

    def state_dict(self) -> Row:
        return {"deviations": self.found}

    def load_state_dict(self, checkpoint: Row) -> None:
        self.found = list(checkpoint.get("deviations", ()))
        self._inherited = len(self.found)

    def add(self, iteration: int, kind: str, message: str) -> None:
        """One that lasts, and so is found by every launch, is recorded once."""
        if self._warns:
            logger.warning("%s", message)
        if not any((known["kind"], known["message"]) == (kind, message) for known in self.found):
            self.found.append({"iter": iteration, "kind": kind, "message": message})

    @property
    def has_new(self) -> bool:
        return len(self.found) > self._inherited

    def raise_if_new(self) -> None:
        if self.has_new:
            raise RunFailure(
                f'The run has a deviation ({self.found[self._inherited]["kind"]}), and train.on_deviation is "stop". '
                "No checkpoint has been saved since. Fix the cause that the warning above names and resume, or accept "
                "it with --set train.on_deviation=warn."
            )
