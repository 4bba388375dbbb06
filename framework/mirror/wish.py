"""Whether a launch goes on with the run in its mirror, or starts afresh."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from framework.config.identity import params_hash
from framework.config.plain import for_the_record
from framework.distributed.job import is_restart
from framework.errors import UsageError
from framework.mirror.mirror import Mirror

_AFRESH = "To start afresh, give --trainer_mode train, and the mirror keeps that run as an earlier attempt."


@dataclass(frozen=True)
class Wish:
    mode: str
    config: Mapping[str, Any]
    launch: Mapping[str, Any]  # as in the run's record. A script has none.
    job: Mapping[str, Any]
    restarted: bool  # as far as the folder can tell
    has_run: bool  # whether the folder has one

    def restores(self, mirror: Mirror) -> bool | None:
        """Whether the folder must first be brought up to the mirror. None if the launch starts afresh."""
        if not (mirror.has_run and self._goes_on(mirror)):
            return None
        return mirror.is_ahead(of_any_run=self._is_same_job(mirror))

    def _is_same_job(self, mirror: Mirror) -> bool:
        with suppress(UsageError):  # a damaged mirror must not keep a run from starting afresh
            return is_restart(self.job, mirror.read_json("run.json").get("job", {}))
        return False

    def _goes_on(self, mirror: Mirror) -> bool:
        """The same command on an empty disk is the same job come back, unless it says `train`."""
        origin = self.launch.get("resume_from")
        if self.restarted or (self.has_run and self.mode == "train_resume" and origin is None):
            return True
        if self._is_same_job(mirror):
            return True
        if self.mode == "train":
            return False
        record = mirror.read_json("run.json")
        if origin is not None:
            if not self.has_run and origin == record.get("resume_from"):
                return True
            if not mirror.is_of_folder:
                raise UsageError(
                    f"The mirror {mirror.bucket.url} holds a run already, whose place this branch would take. Give the "
                    f"branch a checkpoint.mirror of its own, or none with --set checkpoint.mirror=null. {_AFRESH}"
                )
            return False
        if self.has_run:
            return False
        theirs, ours = record.get("config"), self.launch.get("config")
        if theirs and ours and theirs != ours:
            raise UsageError(
                f"The mirror {mirror.bucket.url} holds a run of {'/'.join(theirs)}, and this is {'/'.join(ours)}. Give "
                "each config a checkpoint.mirror of its own. To branch off from that run, name it with --resume_from."
            )
        if self.mode == "train_attmpt" and not self._has_same_config(mirror):
            raise UsageError(
                f"The mirror {mirror.bucket.url} holds a run with another config or seed. To go on with that run, give "
                f"--trainer_mode train_resume. {_AFRESH}"
            )
        return True

    def _has_same_config(self, mirror: Mirror) -> bool:
        seed = yaml.safe_load(mirror.read("config_train.yaml")).get("seed", 0)
        ours = params_hash(for_the_record(self.config)), self.config.get("seed", 0)
        return bool(ours == (mirror.read_json("summary.json").get("params_hash"), seed))
