"""What each task of a Slurm job does: run the work, and once that has saved, requeue the job if it should go on."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from framework.cluster.pickled_call import PickledCall
from framework.distributed.signals import signals_to_handle
from framework.launching.forking import Forked
from framework.run_folder.checkpoints import list_checkpoints
from framework.run_folder.json_files import replace_text

LOGS, EXIT_STATUS = "slurm", "exit_status"
_NO_PROGRESS = "The job reached its time limit with no new checkpoint, so it is not requeued. Give it more --time."


def supervise(call: PickledCall, folder: Path) -> NoReturn:
    """submitit's own handler would requeue at once, before the save."""
    received: list[int] = []
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    for number in signals_to_handle():
        signal.signal(number, lambda got, _: received.append(got))
    began_at, work = list_checkpoints(folder)[-1:], Forked(call.run)
    while work.wait(0.1) is None and not received:
        pass
    if received:
        work.send_signal(received[0])  # Slurm may have signalled this process alone
    status = work.wait() or 0
    status = status if status >= 0 else 128 - status
    stopped = status != 0 and bool(received)
    if os.environ["SLURM_PROCID"] != "0":
        _exit(0 if stopped else status)  # a cluster may kill the first task if another fails
    if stopped and (status := _after_signal(received[0], list_checkpoints(folder)[-1:] != began_at, call)) != 1:
        _exit(status)
    replace_text(folder / LOGS / EXIT_STATUS, str(status))
    _exit(status)


def _after_signal(number: int, advanced: bool, call: PickledCall) -> int:
    job = os.environ["SLURM_JOB_ID"]
    asked = ["squeue", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime"]
    state, _, preempted = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.partition(" ")
    is_preempted = preempted.strip()[:1].isdecimal()
    # In any other state the user has cancelled it, or Slurm is requeueing it already.
    if state == "RUNNING" and (is_preempted or number == signal.SIGUSR1):
        if not (advanced or is_preempted):
            with call.output.open("a") if call.output else sys.stderr as output:
                print(f"error: {_NO_PROGRESS}", file=output)
            return 1
        print(f"Requeueing job {job}.", flush=True)
        subprocess.run(["scontrol", "requeue", job], check=False)
    return 128 + number


def _exit(status: int) -> NoReturn:
    os._exit(status)  # submitit would end with 0, and Slurm should have the run's status
