"""`samerun submit --to kubernetes`: from the flags to the plan of a job, whose run must outlast its pods."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from framework.cluster.interface import Cluster, mebibytes, refuse_secrets, variables
from framework.cluster.kubectl import start_job
from framework.cluster.manifests import SCRATCH, JobPlan, job_manifest, service_manifest, to_yaml
from framework.config.overrides import parse_override
from framework.distributed.pods import MOST_PODS
from framework.errors import UsageError
from framework.launching.devices import plan_processes
from framework.launching.peeking import peek
from framework.launching.request import LaunchRequest
from framework.mirror.bucket import is_url

_LONGEST_NAME = 58  # a pod's host name adds a dash and its index, and may have 63 characters
_LABEL_NAME = rf"[a-z]([-a-z0-9]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?"
_OBJECT_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_USE_A_SECRET = (
    "Anyone who can list jobs could read it in the manifest. Put it into a Kubernetes Secret, name that with --secret, "
    "and read it from os.environ in your config."
)


@dataclass(frozen=True)
class KubernetesSettings(Cluster):
    image: str | None = None
    workdir: str | None = None
    volume: Sequence[str] = ()
    secret: Sequence[str] = ()
    env: Sequence[str] = ()
    shm: str | None = None
    grace: int = 120
    retries: int = 6
    name: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    apply: bool = False

    def submit(self, request: LaunchRequest) -> int:
        plan = self.plan(request)
        if self.apply:
            start_job(plan)
        else:
            print(to_yaml([service_manifest(plan), job_manifest(plan)]), end="")
        print(f"In the pods, the run's folder is {plan.folder}", file=sys.stderr)
        return 0

    def plan(self, request: LaunchRequest) -> JobPlan:
        self.check_command(request)
        mounts, config = self._mounts(), request.config
        folder = self._folder(request, mounts)
        in_pod = replace(
            request,
            config_file=config.path.relative_to(config.project).as_posix(),
            out_dir=str(folder),
            nproc=None,  # which PET_NPROC_PER_NODE gives
            device=self.device(request.device),
        )
        nproc = self.processes_per_node(request.nproc)
        label, _, value = (self.gpu_type or "").rpartition("=")
        if value and not re.fullmatch(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", value, re.ASCII):
            raise UsageError(f"--gpu_type cannot be {value!r}. Give the value of the nodes' label, like Tesla-T4.")
        place = _digest_of_place(folder, mounts, request.overrides)
        name = _name_for(config.names["config"] + ("" if request.trains else f" {request.trainer_mode}"))
        return JobPlan(
            name=self.name or f"{name}-{place[:6]}",
            place=place,
            namespace=self.namespace,
            image=str(self.image),
            workdir=self.workdir,
            command=["samerun", "run", *in_pod.flags()],
            folder=folder,
            pods=self.nodes,
            nproc=nproc,
            gpus=self.gpus_per_node,
            node_labels={label or "nvidia.com/gpu.product": value} if value else {},
            threads=self.cpus,
            memory=mebibytes(self.mem, "--mem") if self.mem else None,
            shared_memory=mebibytes(self.shm, "--shm") if self.shm else None,
            mounts=mounts,
            secrets=list(self.secret),
            variables=variables(self.env),
            service_account=self.service_account,
            grace=self.grace,
            retries=self.retries,
        )

    def check_command(self, request: LaunchRequest) -> None:
        request.check_flags()  # and no more, because its paths are those of the pods
        plan_processes(request.nproc, "cpu")  # checks its range
        self.check_gpus(request.nproc, request.device, self.gpus_per_node)
        if not (self.image and re.fullmatch(r"\S+", self.image)):
            raise UsageError("Give --image the name of a container image that has Samerun, like lab/trainer:1.0.")
        if self.nodes > MOST_PODS:
            raise UsageError(f"--nodes should be at most {MOST_PODS}, not {self.nodes}.")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise UsageError("--workdir is where your project lies in the pods. Give an absolute path, like /app.")
        _check_name("--name", self.name, _LABEL_NAME)
        _check_name("--namespace", self.namespace, _OBJECT_NAME)
        _check_name("--service_account", self.service_account, _OBJECT_NAME)
        for secret in self.secret:
            _check_name("--secret", secret, _OBJECT_NAME)
        refuse_secrets(request, variables(self.env), _USE_A_SECRET)

    def _mounts(self) -> dict[PurePosixPath, str]:
        """Each claim by its path in the pods."""
        mounts: dict[PurePosixPath, str] = {}
        for entry in self.volume:
            claim, _, given = entry.partition(":")
            _check_name("--volume", claim, _OBJECT_NAME)
            path = PurePosixPath(os.path.normpath(given or f"/mnt/{claim}"))
            if not path.is_absolute() or ":" in given or path in (*mounts, PurePosixPath("/")):
                raise UsageError(f"--volume {entry} needs an absolute path of its own, like {claim}:/mnt/{claim}.")
            mounts[path] = claim
        return mounts

    def _folder(self, request: LaunchRequest, mounts: dict[PurePosixPath, str]) -> PurePosixPath:
        """One that outlasts the pods, unless the mirror does."""

        def lasts(path: str | PurePosixPath) -> bool:
            return any(map(PurePosixPath(os.path.normpath(path)).is_relative_to, mounts))

        config = request.config
        beside_config = config.path.parent.relative_to(config.project)
        if request.out_dir is not None:
            folder = PurePosixPath(os.path.normpath(PurePosixPath(self.workdir or "", request.out_dir)))
        elif self.workdir and lasts(PurePosixPath(self.workdir, beside_config)):
            folder = PurePosixPath(self.workdir, beside_config)
        else:
            folder = PurePosixPath(next(iter(mounts), SCRATCH), beside_config)
        if lasts(folder):
            return folder
        lost = f"The run's folder, {folder}, would vanish with its pod."
        keep = "Put --out_dir on one of the volumes" if mounts else "Name a PersistentVolumeClaim with --volume"
        if not request.trains:
            raise UsageError(f"{lost} {keep}.")
        if (mirror := _mirror_of(request, f"{lost} {keep}, or give --set checkpoint.mirror=URL.")) is None:
            raise UsageError(f"{lost} {keep}, or give the run a checkpoint.mirror.")
        if mirror.startswith(("file://", "local://", "memory://")) and not lasts(mirror.removeprefix("file://")):
            raise UsageError(f"{lost} So would its mirror, {mirror}. {keep}, or mirror to object storage.")
        return folder


def _mirror_of(request: LaunchRequest, advice: str) -> str | None:
    """The config is loaded only if it must be, because this machine may lack what the image has."""
    given = dict(map(parse_override, request.overrides))
    if "checkpoint.mirror" in given:
        return str(given["checkpoint.mirror"]) if is_url(given["checkpoint.mirror"]) else None
    try:
        return peek(LaunchRequest(request.config_file, "train", overrides=request.overrides)).mirror
    except UsageError as error:
        raise UsageError(f"{advice} The config may have a mirror, but it does not load here:\n{error}") from None


def _check_name(flag: str, name: str | None, pattern: str) -> None:
    if name is not None and not re.fullmatch(pattern, name):
        limit = f", at most {_LONGEST_NAME}, beginning with a letter" if pattern == _LABEL_NAME else ""
        raise UsageError(f"{flag} takes a name in Kubernetes, of lower-case letters, digits and dashes{limit}.")


def _name_for(config: str) -> str:
    words = "-".join(re.findall(r"[a-z0-9]+", config.lower())).lstrip("-0123456789")
    return words[:48].rstrip("-") or "run"


def _digest_of_place(folder: PurePosixPath, mounts: dict[PurePosixPath, str], overrides: Sequence[str]) -> str:
    """The same for all jobs that write to one folder of one volume, or else to one mirror."""
    place = [str(folder), dict(map(parse_override, overrides)).get("checkpoint.mirror")]
    for path in sorted(filter(folder.is_relative_to, mounts)):  # the innermost comes last
        place = [mounts[path], str(folder.relative_to(path))]
    return hashlib.sha256(ascii(place).encode()).hexdigest()[:16]
