"""Starting a run: in this process, as a rank of a group that exists, or in new processes."""

import functools
import os
import signal
import sys
from dataclasses import replace

from framework.distributed.launchers import current_launcher
from framework.errors import UsageError
from framework.launching.devices import plan_processes, set_allocator_default, share_of_cores
from framework.launching.processes import Ending, python_command, run_ranks
from framework.launching.request import LaunchRequest
from framework.launching.smoke import smoke_test
from framework.launching.worker import run_worker
from framework.run_folder.folder import RunFolder

_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "DGLBACKEND": "pytorch",
    "PYDEVD_DISABLE_FILE_VALIDATION": "1",
}


def set_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    set_allocator_default()


def launch(request: LaunchRequest, as_job: bool = False) -> int:
    """Returns the exit status.

    A job of a study is a process that has imported torch and done nothing else. So it forks its ranks, and it tells a
    killed rank from a failure, for the study to try again.
    """
    set_environment()
    launcher = current_launcher()
    if launcher.started_us:
        if request.smoke:
            raise UsageError(f"--smoke starts its processes itself, twice. Use --nproc in place of {launcher.name}.")
        os.environ.setdefault("OMP_NUM_THREADS", str(share_of_cores(launcher.place.local_size)))
        return run_worker(request)
    request.check()
    count, device = plan_processes(request.nproc, request.device)
    request = replace(request, device=device)
    if request.smoke:
        return smoke_test(request, lambda part: _in_new_processes(part, count))
    if count == 1:
        return run_worker(request)  # in place, so that pdb works
    return _in_new_processes(request, count, as_job)


def _in_new_processes(request: LaunchRequest, count: int, as_job: bool = False) -> int:
    command = python_command("framework.launching.worker:run_rank", request.to_json())
    ending = run_ranks(functools.partial(run_worker, request) if as_job else command, count)
    if ending.status != 0:
        note_ending(request.folder, ending)
    return 128 + signal.SIGKILL if as_job and ending.unreported else ending.status


def note_ending(folder: RunFolder, ending: Ending) -> None:
    """Ranks that were killed could not say so themselves."""
    try:
        began_training = folder.read_record().get("pid") == ending.first_pid
    except UsageError:
        began_training = False
    if began_training:
        folder.end_if_running("stopped" if ending.status > 128 else "failed")
    if ending.unreported:
        print(f"error: {ending.unreported}", file=sys.stderr)
        if began_training:
            with folder.train_log.open("a", encoding="utf-8") as log:
                log.write(f"ERROR {ending.unreported}\n")
