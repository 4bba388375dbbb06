"""Which evaluation was the last, which are still owed, and the latest value of each metric."""

from typing import Any

from framework.checkpoint.store import Checkpoint


class EvaluationStatus:
    """Lets a resume make the evaluation that a stop has put off, and no other twice."""

    def __init__(self) -> None:
        self.evaluated_at = 0
        self.is_scheduled = False  # eval.every calls for one now, and a signal may put it off until the resume
        self.last_values: dict[str, float] = {}
        self._paused_at: int | None = None  # of the latest evaluation, if only a pause brought it about
        self._requested: list[int] = []  # the iterations at which the user's requests fall due

    def request(self, iteration: int) -> None:
        self._requested.append(iteration)

    def is_requested(self, iteration: int) -> bool:
        return iteration in self._requested

    def is_owed(self, iteration: int) -> bool:
        return self.is_scheduled or iteration in self._requested

    def note_done(self, iteration: int, for_pause: bool) -> None:
        self.is_scheduled, self.evaluated_at = False, iteration
        self._paused_at = iteration if for_pause else None
        self._requested = [later for later in self._requested if later > iteration]

    def forget_pause_at(self, iteration: int) -> None:
        """For a pause that has become the run's end, whose evaluation counts and so is made again."""
        if self._paused_at == iteration:
            self.evaluated_at = 0

    def state_dict(self) -> dict[str, Any]:
        saved = {
            "evaluation_due": self.is_scheduled,
            "evaluated_at": self.evaluated_at,
            "paused_at": self._paused_at,
            "requested": self._requested,
            "last": self.last_values,
        }
        return {"books": saved}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint["books"]
        self.is_scheduled, self.evaluated_at = saved["evaluation_due"], saved["evaluated_at"]
        self._paused_at, self._requested, self.last_values = saved["paused_at"], saved["requested"], saved["last"]
