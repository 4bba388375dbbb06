"""Parts that a user's machine may lack. A test that needs one skips without it."""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.project import ROOT, wait_for


def need_programs(*names, root=False):
    if missing := [name for name in names if shutil.which(name) is None]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if root and os.geteuid() != 0:
        pytest.skip("needs root")


def oldest_python():
    return os.environ.get("SAMERUN_OLDEST_PYTHON") or pytest.skip(
        "SAMERUN_OLDEST_PYTHON does not name a Python 3.10 with torch 2.3 and detectron2 (.ci/run makes one)"
    )


def data_set(name):
    """docs/reference/examples.md says where each comes from."""
    folder = Path(os.environ.get("SAMERUN_DATA", ROOT / "data"), name).absolute()
    return str(folder) if folder.is_dir() else pytest.skip(f"{folder} is not there; SAMERUN_DATA names its parent")


def hub_model(name):
    pytest.importorskip("transformers")
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def closed_network():
    """A network namespace with only its loopback interface, so that nothing in it reaches out. Yields its name."""
    need_programs("ip", root=True)
    name = f"samerun-{uuid.uuid4().hex[:8]}"
    if subprocess.run(["ip", "netns", "add", name], check=False).returncode:
        pytest.skip("cannot make network namespaces")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


def ip(*steps):
    for step in steps:
        subprocess.run(["ip", *step.split()], check=True)


def within(network):
    return ["ip", "netns", "exec", network]


@contextmanager
def two_hosts():
    """Two network namespaces with a link between them alone. Yields a command prefix and an address for each."""
    with closed_network() as first, closed_network() as second:
        ip(f"link add wire netns {first} type veth peer name wire netns {second}")
        for number, name in enumerate((first, second), start=1):
            ip(f"-n {name} addr add 10.77.0.{number}/24 dev wire", f"-n {name} link set wire up")
        yield [(within(first), "10.77.0.1"), (within(second), "10.77.0.2")]


@contextmanager
def slurm():
    """A cluster of one node with two pretend GPUs, on the loopback address. Yields the environment for its commands."""
    need_programs("munged", "mungekey", "slurmctld", "slurmd", "sbatch", root=True)
    with ExitStack() as undo:
        home = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        home.chmod(0o755)  # munge insists that everyone can reach its socket
        host, (controller_port, node_port) = socket.gethostname().partition(".")[0], free_ports(2)
        settings = {
            "ClusterName": "test",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": controller_port,
            "SlurmdPort": node_port,
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={home}/munge",
            **{key: home / key for key in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")},
            "ProctrackType": "proctrack/linuxproc",
            "MpiDefault": "none",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "GresTypes": "gpu",
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Gres=gpu:pretend:2",
        }
        partitions = ("all Nodes=ALL Default=YES", "urgent Nodes=ALL PriorityTier=2")
        lines = [*settings.items(), *(("PartitionName", partition) for partition in partitions)]
        (home / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in lines))
        for number in range(2):  # Slurm wants a device file for each GPU, and these are copies of /dev/null
            os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (home / "gres.conf").write_text(f"Name=gpu Type=pretend File={home}/gpu[0-1]\n")
        env = {"SLURM_CONF": str(home / "slurm.conf")}

        def serve(*command):
            server = subprocess.Popen(
                command, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
            )
            undo.callback(server.wait)
            undo.callback(server.terminate)

        def ask(*command):
            return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False).stdout

        subprocess.run(["mungekey", "--create", f"--keyfile={home}/key"], check=True)
        serve(
            "munged",
            "--foreground",
            f"--socket={home}/munge",
            *(f"--{f}-file={home}/{f}" for f in ("key", "pid", "seed")),
        )
        wait_for((home / "munge").exists, "munge")
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        wait_for(lambda: ask("sinfo", "--noheader", "--format=%t").strip() == "idle", "Slurm's node")
        undo.callback(wait_for, lambda: not ask("squeue", "--noheader"), "Slurm's jobs to end")
        undo.callback(ask, "scancel", "--user=root")
        yield env, ask
