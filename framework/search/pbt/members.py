"""A member's interval as a job: an ordinary run that resumes, and pauses at the round's end."""

import functools
from dataclasses import dataclass, replace

from framework.cluster.executors import Job
from framework.config.overrides import as_overrides
from framework.errors import RunFailure, suggest
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json
from framework.search.dispatch import train
from framework.search.pbt.evolution import Outcome


@dataclass(frozen=True)
class Members:
    """Makes the job for a member's interval, and reads its outcome."""

    base: LaunchRequest
    fixed: Row  # values that every member has
    threads: int
    metric: str

    def request(self, folder: RunFolder, values: Row) -> LaunchRequest:
        # Key by key, so that the config's mirror stays.
        saving = {f"checkpoint.{key}": value for key, value in {"enabled": True, **self.fixed["checkpoint"]}.items()}
        fixed = {key: value for key, value in self.fixed.items() if key != "checkpoint"} | saving
        overrides = [*self.base.overrides, *as_overrides(fixed | values)]
        request = replace(self.base, trainer_mode="train_resume", overrides=overrides, out_dir=str(folder.path))
        return replace(request, remembers=False)  # another worker's --set, such as its data.root, is not ours

    def job(self, folder: RunFolder, values: Row, pause_at: int | str, name: str) -> Job:
        request = replace(self.request(folder, values), pause_at=pause_at)
        request = replace(request, mirror_part=f"{self.base.mirror_part}/{name}", mirror_is_copy=True)
        return Job(functools.partial(train, request), folder.path, self.threads)

    def outcome(self, folder: RunFolder, status: int) -> Outcome | None:
        """None if it failed, other than by diverging."""
        summary = read_json(folder.summary)
        position = summary.get("iter", 0), summary.get("samples", 0)
        if status != 0:
            return Outcome(None, *position, finished=False) if summary.get("diverged") else None
        if summary.get("stop_requested"):
            raise RunFailure(
                "A member has stopped before the end of its interval, through request_stop() or the time_limit "
                "callback, so its score cannot be compared with the others'. Take that out for a population."
            )
        last = summary["last"]
        if self.metric not in last:
            raise RunFailure(f"The members log no {self.metric}. {suggest(self.metric, last)}")
        losses = [last[name] for name in ("train/loss", f"{self.metric.partition('/')[0]}/loss") if name in last]
        return Outcome(None if None in losses else last[self.metric], *position, summary["status"] == "finished")
