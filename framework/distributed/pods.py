"""A pod's place among those of its job, from what Kubeflow, an Indexed Job or SageMaker tells it. No torch."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from framework.errors import UsageError

JOB_ID = "SAMERUN_JOB_ID"  # stays the same when a job's pods are made again
PORT = 29500
MOST_PODS = 4096
_SAGEMAKER_FILE = Path("/opt/ml/input/config/resourceconfig.json")  # a container without its toolkit has only this


@dataclass(frozen=True)
class Pod:
    index: int = 0
    count: int = 1
    address: str = ""  # of pod 0
    port: int = PORT
    nproc: int | None = None
    job_id: str | None = None
    hosts: Sequence[str] = ()  # by index, if they are known
    defaults: Mapping[str, str] = field(default_factory=dict)  # variables for its ranks
    kind: str = "pod"  # what its system calls it

    def name(self, index: int) -> str:
        return f"{self.kind} {index} ({self.hosts[index]})" if self.hosts else f"{self.kind} {index}"


def detect_pod() -> Pod | None:
    """None outside a pod, and behind a launcher that has started the ranks already."""
    env = os.environ
    if "LOCAL_RANK" in env and "RANK" in env:
        return None
    if "PET_NNODES" in env:  # before RANK, because Kubeflow's PyTorchJob sets that too, to the pod's index
        return _from_torchrun_defaults()
    if "RANK" in env:
        return None
    if "SM_HOSTS" in env or os.access(_SAGEMAKER_FILE, os.R_OK):
        return _from_sagemaker()
    # With no address, an Indexed Job is an array of runs that have nothing to do with each other.
    if "JOB_COMPLETION_INDEX" in env and {"MASTER_ADDR", "PET_MASTER_ADDR"} & env.keys():
        raise UsageError(
            "Kubernetes does not tell a pod how many its Job has. Set PET_NNODES to the Job's completions."
        )
    return None


def _from_torchrun_defaults() -> Pod:
    """PET_NNODES is what torchrun takes for --nnodes, and so on."""
    env, job_id = os.environ, os.environ.get(JOB_ID) or None
    if ":" in env["PET_NNODES"]:
        raise UsageError(
            f"PET_NNODES={env['PET_NNODES']} asks for an elastic job. Give the job a fixed number of pods, or put "
            "torchrun in front of the command."
        )
    count = _number("PET_NNODES", 1, MOST_PODS)
    is_counted = env.get("PET_NPROC_PER_NODE", "auto") not in ("auto", "gpu", "cpu", "")
    nproc = _number("PET_NPROC_PER_NODE", 1, 256) if is_counted else None
    if count == 1:
        return Pod(nproc=nproc, job_id=job_id)
    index = _number(_first_of("PET_NODE_RANK", "JOB_COMPLETION_INDEX", meaning="this pod's index"), 0, count - 1)
    address = env[_first_of("PET_MASTER_ADDR", "MASTER_ADDR", meaning="the name or address of pod 0")].strip()
    stem = socket.gethostname().removesuffix(f"-{index}")  # an Indexed Job's pods are named by their index
    hosts = [f"{stem}-{number}" for number in range(count)] if address.partition(".")[0] == f"{stem}-0" else ()
    return Pod(index, count, address, _port(), nproc, job_id, hosts)


def _from_sagemaker() -> Pod:
    env = os.environ
    try:
        if "SM_HOSTS" in env:
            hosts, host = json.loads(env["SM_HOSTS"]), env["SM_CURRENT_HOST"]
            interface = env.get("SM_NETWORK_INTERFACE_NAME")
        else:
            given = json.loads(_SAGEMAKER_FILE.read_bytes())
            hosts, host, interface = given["hosts"], given["current_host"], given.get("network_interface_name")
        index = (hosts := sorted(hosts)).index(host)
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            'SageMaker\'s hosts cannot be read. SM_HOSTS should be a JSON list like ["algo-1", "algo-2"], and '
            "SM_CURRENT_HOST one of them."
        ) from None
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface) if interface else {}
    job_id = env.get(JOB_ID) or env.get("TRAINING_JOB_ARN") or env.get("TRAINING_JOB_NAME")
    return Pod(index, len(hosts), hosts[0], _port(), None, job_id, hosts, defaults, kind="host")


def _port() -> int:
    name = next(filter(os.environ.get, ("PET_MASTER_PORT", "MASTER_PORT")), None)
    return _number(name, 1, 65535) if name else PORT


def _first_of(*names: str, meaning: str) -> str:
    if name := next(filter(os.environ.get, names), None):
        return name
    raise UsageError(f"PET_NNODES is set, but neither {' nor '.join(names)}. Set the first to {meaning}.")


def _number(name: str, least: int, most: int) -> int:
    text = os.environ[name].strip()
    if not (text.isdecimal() and least <= int(text) <= most):
        raise UsageError(f"{name} is {text!r}. Set it to a number from {least} to {most}.")
    return int(text)
