"""One run on leased GPUs."""

import os
import signal

from framework.cluster.leases import GpuOptions, GpuPool
from framework.distributed.launchers import current_launcher
from framework.errors import UsageError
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
