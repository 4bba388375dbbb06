"""The process that a worker of Ray Train starts. It finds the project on its machine, and launches as in a pod."""

import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from framework.cluster.pickled_call import PickledCall
from framework.distributed.pods import Pod
from framework.distributed.signals import die_with_parent
from framework.errors import Interrupted, RunFailure, UsageError, exit_status
from framework.launching.pods import run_pod
from framework.launching.processes import python_command
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder
from framework.source.imported import is_installed


@dataclass(frozen=True)
class ShippedRun:
    """A run with its project's Python files, for machines that may not have them."""

    request: LaunchRequest  # whose config and folder have absolute paths
    directory: Path
    files: Mapping[str, bytes]

    def rank_command(self, scratch: Path) -> Sequence[str]:
        for name, content in self.files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        request = replace(self.request, snapshot=str(scratch), is_shipped=True)
        if not request.config.path.is_file():
            project = request.config.project
            print(f"This node does not see {project}, and has only its Python files.", file=sys.stderr, flush=True)
        os.chdir(self.directory if self.directory.is_dir() else scratch)
        return python_command("framework.launching.worker:run_rank", request.to_json())


@dataclass(frozen=True)
class SearchJob:
    """A job of a search, whose folder and code every machine sees."""

    call: PickledCall

    def rank_command(self, scratch: Path) -> Sequence[str]:
        users = [entry for entry in self.call.import_path if not is_installed(entry)]  # packages are each machine's own
        (file := scratch / "call").write_bytes(pickle.dumps(replace(self.call, import_path=[*users, *sys.path])))
        return python_command(f"{__name__}:run_call", str(file))


@dataclass(frozen=True)
class Launch:
    job: str
    work: ShippedRun | SearchJob
    nproc: int
    folder: Path

    def __call__(self, index: int, count: int, address: str, port: int) -> int:
        pod = Pod(index, count, address, port, job_id=self.job, kind="worker")
        while isinstance(self.work, SearchJob) and index == 0 and RunFolder(self.folder).is_held(without_locks=False):
            time.sleep(0.2)  # the worker of a command that has just been killed takes a moment to follow it
        # In the folder that Ray gives each worker, and clears away, because this process may be killed.
        with tempfile.TemporaryDirectory(prefix="samerun-", dir=Path.cwd()) as scratch:
            command = self.work.rank_command(Path(scratch))
            return run_pod(pod, command, self.nproc, RunFolder(self.folder), if_killed=128 + signal.SIGKILL)


def run_call(file: str) -> int:
    call: PickledCall = pickle.loads(Path(file).read_bytes())
    return call.run()


def main() -> int:
    launch, worker, place = pickle.load(sys.stdin.buffer)
    die_with_parent(worker)
    try:
        return int(pickle.loads(launch)(*place))
    except (UsageError, RunFailure) as error:
        print(f"error: {error}", file=sys.stderr)
        return exit_status(error)
    except Interrupted as stop:
        return int(stop.code or 0)


if __name__ == "__main__":
    sys.exit(main())
