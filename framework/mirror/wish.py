"""Whether a launch goes on with the run in its mirror, or starts afresh."""

from collections.abc import Mapping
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

    def goes_on(self, mirror: Mirror) -> bool:
        """The same command on an empty disk is the same job come back, unless it says `train`."""
        record, origin = mirror.read_json("run.json"), self.launch.get("resume_from")
        if self.restarted or is_restart(self.job, record.get("job", {})):
            return True
        if origin is not None:
            return not self.has_run and self.mode != "train" and origin == record.get("resume_from")
        if self.mode == "train" or (self.mode == "train_attmpt" and self.has_run):
            return False
        theirs, ours = record.get("config"), self.launch.get("config")
        if theirs and ours and theirs != ours and not self.has_run:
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
