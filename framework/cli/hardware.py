"""The flags that choose GPUs and a cluster's resources, and `submit`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from framework.cli.parser import AddCommand, Parser, add_config_flags, add_run_flags, add_snapshot_flag, take_request
from framework.errors import UsageError

if TYPE_CHECKING:
    from framework.cluster.executors import Hardware
    from framework.cluster.interface import Cluster
    from framework.cluster.leases import GpuOptions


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


def add_cluster_flags(sub: Parser, *aliases_for_gpus: str) -> None:
    """Their defaults are those of each system's settings."""
    sub.flag("nodes", type=positive(int), metavar="N", help="on a cluster: nodes for each run (default: 1)")
    each = "on a cluster: with a process for each"
    sub.flag("gpus_per_node", *aliases_for_gpus, type=positive(int), metavar="N", help=each)
    sub.flag("gpu_type", metavar="TYPE", help="on a cluster: as it names them, like a100")
    sub.flag("cpus", type=positive(int), metavar="N", help="on a cluster: for each process")
    sub.flag("mem", metavar="SIZE", help="on a cluster: for each node, like 64G")
    sub.flag("time", metavar="LIMIT", help="Slurm: like 12h or 2-00:00:00. A run that needs more is requeued")
    sub.flag("partition", metavar="NAME", help="Slurm: the partition")
    grace = "Slurm, Kubernetes: the time to save in, before the limit or at an eviction (default: 120)"
    sub.flag("grace", type=positive(int), metavar="SECONDS", help=grace)
    sub.flag("sbatch", action="append", metavar="OPTION[=VALUE]", help="Slurm: any other, like account=lab")
    sub.flag("setup", action="append", metavar="LINE", help="Slurm: a shell line to run first")
    sub.flag("address", metavar="HOST:PORT", help="Ray: the head (default: $RAY_ADDRESS, or this machine's cluster)")
    sub.flag(
        "env", action="append", metavar="NAME[=VALUE]", help="Kubernetes, Ray: a variable, by default this shell's"
    )
    retries = "Kubernetes: after failures. Ray: after losses with no new checkpoint between them (default: 6)"
    sub.flag("retries", type=_count, metavar="N", help=retries)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 10_000):
        raise argparse.ArgumentTypeError(f"should be a number from 0 to 10000, not {text}")
    return int(text)


def _add_kubernetes_flags(sub: Parser) -> None:
    sub.flag("image", metavar="NAME", help="Kubernetes: the container image, with Samerun installed")
    sub.flag("workdir", metavar="PATH", help="Kubernetes: where the project lies in a pod (default: the image's)")
    volume = "Kubernetes: a PersistentVolumeClaim to mount, by default at /mnt/CLAIM. The first gets the run's folder"
    sub.flag("volume", action="append", metavar="CLAIM[:PATH]", help=volume)
    sub.flag("secret", action="append", metavar="NAME", help="Kubernetes: a Secret whose keys become variables")
    sub.flag("shm", metavar="SIZE", help="Kubernetes: the limit of /dev/shm (default: the pod's memory)")
    sub.flag("name", metavar="NAME", help="Kubernetes: the job's (default: from the config's name and the folder)")
    sub.flag("namespace", metavar="NAME", help="Kubernetes: the job's (default: kubectl's)")
    sub.flag("service_account", metavar="NAME", help="Kubernetes: the pods'")
    sub.flag(
        "apply", action="store_true", default=None, help="Kubernetes: start the job with kubectl, and print no YAML"
    )


def add_executor_flags(sub: Parser, *aliases_for_gpus: str) -> None:
    add_snapshot_flag(sub)
    sub.flag("workers", type=int, metavar="N", help="runs at once (default: what GPUs or Ray hold, else 1; 8 on Slurm)")
    add_gpu_flags(sub, *aliases_for_gpus)
    sub.flag("trials_per_gpu", type=positive(int), default=1, metavar="N", help="let small runs share a GPU")
    sub.flag(
        "executor",
        choices=("local", "slurm", "ray", "auto"),
        default="local",
        help="default: local. auto uses Slurm if there is sbatch",
    )
    add_cluster_flags(sub)


# Each of these takes its flags out of the parsed arguments.


def take_gpu_options(arguments: dict[str, Any]) -> "GpuOptions":
    from framework.cluster.leases import GpuOptions

    names = ("gpus", "leases", "free_below", "trials_per_gpu")
    return GpuOptions(**{name: arguments.pop(name) for name in names if name in arguments})


def take_cluster(arguments: dict[str, Any], system: str, chosen_by: str) -> "Cluster":
    from framework.cluster.kubernetes import KubernetesSettings
    from framework.cluster.ray import RaySettings
    from framework.cluster.slurm import SlurmSettings

    kinds: dict[str, type[Cluster]] = {"slurm": SlurmSettings, "kubernetes": KubernetesSettings, "ray": RaySettings}
    flags = {name: [field.name for field in fields(kind)] for name, kind in kinds.items()}
    taken = {flag: arguments.pop(flag) for flag in list(arguments) if any(flag in own for own in flags.values())}
    given = {flag: value for flag, value in taken.items() if value is not None}
    for flag in given.keys() - flags[system]:
        takers = [name for name in kinds if flag in flags[name] and (name, chosen_by) != ("kubernetes", "--executor")]
        raise UsageError(f"--{flag} is for {chosen_by} {' or '.join(takers)}. Give that, or leave out --{flag}.")
    if "sbatch" in given:
        pairs = (text.partition("=") for text in given["sbatch"])
        given["sbatch"] = {name: value if equals else True for name, equals, value in pairs}
    return kinds[system](**given)


def take_hardware(arguments: dict[str, Any]) -> "Hardware":
    from framework.cluster.executors import Hardware

    executor, workers = arguments.pop("executor"), arguments.pop("workers")
    system = "ray" if executor == "ray" else "slurm"
    return Hardware(executor, workers, take_gpu_options(arguments), take_cluster(arguments, system, "--executor"))


def add_commands(command: AddCommand) -> None:
    sub = command(
        submit, "Send a run to Slurm, Kubernetes or Ray. It saves when it is preempted, and goes on by itself."
    )
    sub.flag("to", choices=("slurm", "kubernetes", "ray"), default="slurm", help="default: slurm")
    add_config_flags(sub)
    add_run_flags(sub)
    add_snapshot_flag(sub)
    add_cluster_flags(sub, "--gpus")
    _add_kubernetes_flags(sub)


def submit(to: str, **arguments: Any) -> int:
    if to == "kubernetes" and arguments["snapshot"]:
        raise UsageError("On Kubernetes the code comes from the image or a volume. Leave out --snapshot.")
    cluster = take_cluster(arguments, to, "--to")
    return cluster.submit(take_request(arguments))
