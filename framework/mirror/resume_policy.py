"""Whether a launch goes on with the run in its mirror, or starts afresh."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from framework.distributed.job import is_restart
from framework.errors import UsageError
from framework.mirror.mirror import Mirror

_AFRESH = "To start afresh, give --trainer_mode train, and the mirror keeps that run as an earlier attempt."


@dataclass(frozen=True)
class ResumePolicy:
    """Decides, from what a launch asks for and what its folder has, whether it resumes the mirror's run."""

    mode: str
    config: Mapping[str, Any]
    launch: Mapping[str, Any]  # as in the run's record. A script has none.
    job: Mapping[str, Any]
    restarted: bool  # as far as the folder can tell
    has_run: bool  # whether the folder has one
    folder_goes_on: bool  # whether that is unfinished, and has this launch's config, seed and code

    def restores(self, mirror: Mirror) -> bool | None:
        """Whether the folder must first be brought up to the mirror. None if the launch starts afresh."""
        if self.mode != "train":
            mirror.refuse_if_torn()
        if not mirror.has_run:
            return None
        origin, is_same_job = self.launch.get("resume_from"), self._is_same_job(mirror)
        if self.restarted or is_same_job:
            return mirror.is_ahead(of_any_run=is_same_job)
        if self.mode == "train":
            return None
        if origin is not None:
            return True if self._is_branch_come_back(mirror, origin) else None
        if not self.has_run:
            self._check_config_file(mirror)
        return mirror.is_ahead(of_any_run=False) if self.mode == "train_resume" else self._restores_unasked(mirror)

    def _is_same_job(self, mirror: Mirror) -> bool:
        with suppress(UsageError):  # a damaged mirror must not keep a run from starting afresh
            return is_restart(self.job, mirror.read_json("run.json").get("job", {}))
        return False

    def _is_branch_come_back(self, mirror: Mirror, origin: str) -> bool:
        if not self.has_run and origin == mirror.read_json("run.json").get("resume_from"):
            return True
        if not (mirror.is_of_folder or mirror.is_of_attempt(origin)):
            raise UsageError(
                f"The mirror {mirror.bucket.url} holds a run already, whose place this branch would take. Give the "
                f"branch a checkpoint.mirror of its own, or none with --set checkpoint.mirror=null. {_AFRESH}"
            )
        return False

    def _check_config_file(self, mirror: Mirror) -> None:
        theirs, ours = mirror.read_json("run.json").get("config"), self.launch.get("config")
        if theirs and ours and theirs != ours:
            raise UsageError(
                f"The mirror {mirror.bucket.url} holds a run of {'/'.join(theirs)}, and this is {'/'.join(ours)}. Give "
                "each config a checkpoint.mirror of its own. To branch off from that run, name it with --resume_from."
            )

    def _restores_unasked(self, mirror: Mirror) -> bool | None:
        """With no --trainer_mode, whichever of the two was written later says what the run is."""
        if not mirror.is_ahead(of_any_run=True):
            return False if self.folder_goes_on else None
        run = mirror.earlier_run()
        if not self.folder_goes_on and (self.has_run or not run.has_checkpoint):  # then a fresh start is no surprise
            return True if run.obstacle(self.config) is None else None
        if difference := run.difference(self.config):
            # This may be the same job come back, or a new one with the URL of an old. Only the user knows.
            raise UsageError(
                f"The mirror {mirror.bucket.url} holds a run {difference}. To go on with that run, give "
                f"--trainer_mode train_resume. {_AFRESH}"
            )
        return mirror.is_ahead(of_any_run=False)  # which refuses to choose between two runs that could go on
