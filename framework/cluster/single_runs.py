"""One run on shared hardware: on leased GPUs, or as a Slurm job."""

import functools
import os
import signal
from dataclasses import replace
from pathlib import Path

from framework.cluster.leases import GpuOptions, GpuPool
from framework.cluster.pickled_call import PickledCall
from framework.cluster.slurm import SlurmQueue, SlurmSettings
from framework.cluster.slurm_task import LOGS
from framework.distributed.launchers import current_launcher
from framework.errors import UsageError
from framework.launching.devices import plan_processes
from framework.launching.launcher import launch
from framework.launching.request import LaunchRequest
from framework.logs.capture import announcing


def launch_on_lease(request: LaunchRequest, options: GpuOptions) -> int:
    """The lease ends with the last of the run's processes."""
    request.check()
    launcher = current_launcher()
    if request.device == "cpu" or launcher.started_us:
        cause = "--device cpu" if request.device == "cpu" else f"{launcher.name}, which gives each process its GPU"
        raise UsageError(f"--gpus does not go with {cause}. Leave one of them out.")
    with announcing():
        pool = GpuPool(options, request.nproc, alone=True, on_loss=lambda: os.kill(os.getpid(), signal.SIGTERM))
        lease = pool.wait_for_lease()
    for descriptor in lease.descriptors:
        os.set_inheritable(descriptor, True)
    os.environ.update(lease.environment)
    return launch(request)


def submit_run(request: LaunchRequest, settings: SlurmSettings) -> tuple[str, Path]:
    """Returns the job's id, and the file for its first process's output."""
    request.check()
    plan_processes(request.nproc, "cpu")  # checks its range
    queue, folder = SlurmQueue(settings, request.nproc), request.folder.path
    # Slurm starts the processes, so one that finds itself alone starts no others.
    work = functools.partial(launch, replace(request, nproc=1))
    job = queue.submit(PickledCall.pack(work, None), folder, request.config.names["config"], {})
    return job, folder / LOGS / f"{job}_0_log.out"
