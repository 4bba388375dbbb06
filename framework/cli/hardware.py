"""The flags that choose GPUs and Slurm's resources, and `submit`."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from framework.cli.parser import AddCommand, Parser, add_config_flags, add_run_flags, add_snapshot_flag, take_request

if TYPE_CHECKING:
    from framework.cluster.executors import Hardware
    from framework.cluster.leases import GpuOptions
    from framework.cluster.slurm import SlurmSettings


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"should be above 0, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in its message
    return parse


def add_gpu_flags(sub: Parser, *aliases: str) -> None:
    sub.flag(
        "gpus", *aliases, metavar="WHICH", help="lease GPUs: auto:N for any N, or a pool like 0,1,3 (as in nvidia-smi)"
    )
    sub.flag("leases", metavar="PLACE", help="a folder or redis://... (default: $SAMERUN_LEASES, or /tmp/samerun-gpus)")
    share = "a GPU is free while less than this share of its memory is in use (default: 0.5)"
    sub.flag("free_below", type=float, default=0.5, metavar="SHARE", help=share)


def add_slurm_flags(sub: Parser, *aliases_for_gpus: str) -> None:
    sub.flag("nodes", type=positive(int), default=1, metavar="N", help="Slurm: nodes for each run")
    each = "Slurm: with a process for each"
    sub.flag("gpus_per_node", *aliases_for_gpus, type=positive(int), default=0, metavar="N", help=each)
    sub.flag("gpu_type", metavar="TYPE", help="Slurm: like a100")
    sub.flag("cpus", type=positive(int), metavar="N", help="Slurm: for each process")
    sub.flag("mem", metavar="SIZE", help="Slurm: for each node, like 64G")
    sub.flag("time", metavar="LIMIT", help="Slurm: like 12h or 2-00:00:00. A run that needs more is requeued")
    sub.flag("partition", metavar="NAME", help="Slurm: the partition")
    sub.flag(
        "grace", type=positive(int), metavar="SECONDS", help="Slurm: save this long before the limit (default: 120)"
    )
    sub.flag("sbatch", action="append", default=[], metavar="OPTION[=VALUE]", help="Slurm: any other, like account=lab")
    sub.flag("setup", action="append", default=[], metavar="LINE", help="Slurm: a shell line to run first")


def add_executor_flags(sub: Parser, *aliases_for_gpus: str) -> None:
    add_snapshot_flag(sub)
    sub.flag("workers", type=int, metavar="N", help="runs at once (default: what the GPUs hold, 1 without, 8 on Slurm)")
    add_gpu_flags(sub, *aliases_for_gpus)
    sub.flag("trials_per_gpu", type=positive(int), default=1, metavar="N", help="let small runs share a GPU")
    sub.flag(
        "executor",
        choices=("local", "slurm", "auto"),
        default="local",
        help="default: local. auto uses Slurm if there is sbatch",
    )
    add_slurm_flags(sub)


# Each of these takes its flags out of the parsed arguments.


def take_gpu_options(arguments: dict[str, Any]) -> "GpuOptions":
    from framework.cluster.leases import GpuOptions

    names = ("gpus", "leases", "free_below", "trials_per_gpu")
    return GpuOptions(**{name: arguments.pop(name) for name in names if name in arguments})


def take_slurm_settings(arguments: dict[str, Any]) -> "SlurmSettings":
    from framework.cluster.slurm import SlurmSettings

    pairs = (text.partition("=") for text in arguments.pop("sbatch"))
    sbatch, setup = {name: value if equals else True for name, equals, value in pairs}, tuple(arguments.pop("setup"))
    names = ("nodes", "gpus_per_node", "gpu_type", "cpus", "mem", "time", "partition", "grace")
    return SlurmSettings(**{name: arguments.pop(name) for name in names}, sbatch=sbatch, setup=setup)


def take_hardware(arguments: dict[str, Any]) -> "Hardware":
    from framework.cluster.executors import Hardware

    executor, workers = arguments.pop("executor"), arguments.pop("workers")
    return Hardware(executor, workers, take_gpu_options(arguments), take_slurm_settings(arguments))


def add_commands(command: AddCommand) -> None:
    sub = command(submit, "Send a run to Slurm. It saves and requeues itself at the time limit, or when preempted.")
    add_config_flags(sub)
    add_run_flags(sub)
    add_snapshot_flag(sub)
    add_slurm_flags(sub, "--gpus")


def submit(**arguments: Any) -> int:
    from framework.cluster.single_runs import submit_run

    settings = take_slurm_settings(arguments)
    job, log = submit_run(take_request(arguments), settings)
    print(f"Submitted job {job}. Its output goes to {log}")
    return 0
