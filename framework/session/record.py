"""Reading and writing a run's run.json, for one launch."""

import os
import socket
import uuid
from collections.abc import Mapping
from typing import Any

from framework.config.files import loaded_project
from framework.config.overrides import show_override
from framework.distributed.context import ProcessContext
from framework.distributed.job import describe_job, is_restart
from framework.distributed.launchers import current_launcher
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.run_folder.retrace import RetraceFolder
from framework.session.launches import as_parent, launches_before, places_of
from framework.source.record import inherit_code
from framework.tracking.banner import describe_hardware


class RunRecord:
    """What earlier launches have recorded of the run, and what this one adds. Making one is a collective."""

    def __init__(self, folder: RunFolder, context: ProcessContext, launch: Mapping[str, Any] | None) -> None:
        """`launch` is what the command line asked for. A script has none."""
        self._folder, self._context = folder, context
        self.launch = launch or {}
        self.job = describe_job(context.all_gather_object(current_launcher().restart_id()))  # waits for every rank
        self.keeps_id = False  # whether this launch trains the run that was recorded, and no new one
        self._is_new = False  # whether the launches that the folder had no longer lead up to this one
        self._inherited: list[Row] = []
        self._parent: Row | None = None
        self.read()

    def read(self) -> None:
        """A collective."""
        self.earlier = self._context.on_main(self._folder.read_record)

    @property
    def is_job_restart(self) -> bool:
        """Whether this is the job that last trained the run, started again by torchrun or a scheduler."""
        return is_restart(self.job, self.earlier.get("job", {}))

    @property
    def has_resume_from(self) -> bool:
        return self.launch.get("resume_from") is not None

    @property
    def overrides(self) -> list[str] | None:
        return list(map(show_override, self.launch["overrides"])) if self.launch else None

    def forget_launches(self) -> None:
        self._is_new = True

    def inherit(self, source: RunFolder, shown_as: str, iteration: int) -> None:
        """On rank 0 alone. The run begins with the history of another, up to this iteration."""
        theirs = source.read_record()
        launches = launches_before(source, theirs, iteration)
        copied = inherit_code(source, self._folder, [launch["code"] for launch in launches])  # none from a mirror
        self._inherited = [launch if launch["code"] in copied else launch | {"code": None} for launch in launches]
        if source.path.resolve().parent == self._folder.path.resolve() / "attempts":  # the same run, at another time
            self._parent = theirs.get("parent")
        else:
            self._parent = as_parent(theirs, shown_as, iteration)

    def write(self, iteration: int, cut_for: int | None, mirror_link: Row | None, code: str) -> None:
        """On rank 0 alone. This launch takes the place of those that began at `iteration` or later."""
        launches = self._inherited if self._is_new else launches_before(self._folder, self.earlier, iteration)
        launch: Row = {"iter": iteration, "processes": self._context.world_size, "overrides": self.overrides}
        if cut_for not in (None, self._context.world_size):
            launch["cut_for"] = cut_for
        launch |= {"hardware": describe_hardware(self._context.device), "code": code}
        launches = [*launches, launch | places_of(self.launch, self._folder)]
        run_id = (self.keeps_id and self.earlier.get("id")) or uuid.uuid4().hex[:12]
        process = {"host": socket.gethostname(), "pid": os.getpid(), "job": self.job}
        record = {"id": run_id, **self.launch, **process, "launches": launches}
        if self.launch and (project := loaded_project()):
            record["project"] = str(project)
        if mirror_link is not None:
            record["mirror"] = mirror_link
        plan = (retrace := RetraceFolder(self._folder)).read()
        self._folder.write_record(record | (plan["relatives"] if plan else self._relatives(iteration)))
        if plan.get("is_ready"):  # so this is the fork's own first launch
            retrace.end()

    def _relatives(self, iteration: int) -> Row:
        """The runs that this one is a fork or a reproduction of."""
        if self._is_new and not self.keeps_id:
            return {"parent": self._parent} if self._parent else {}
        relatives: Row = {key: self.earlier[key] for key in ("parent", "reproduces") if key in self.earlier}
        if parent := relatives.get("parent"):  # a fork that goes back to before its start leaves its parent there
            relatives["parent"] = parent | {"iter": min(parent["iter"], iteration)}
        return relatives
