"""A run as objects of Kubernetes: an Indexed Job, and the headless Service through which its pods find each other."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import yaml

from framework.distributed.pods import JOB_ID, PORT
from framework.errors import UsageError
from framework.launching.pod_links import EVICTED

LABEL, PLACE_LABEL = "samerun/job", "samerun/place"
SCRATCH = PurePosixPath("/samerun")  # for the folder of a run that has only a mirror. An image may be read-only.
_MISTAKE = 2  # in a pod, also the status of a deviation, and of a config that cannot be imported

Manifest = dict[str, Any]


@dataclass(frozen=True)
class JobPlan:
    name: str
    place: str  # a digest of where the run is kept
    namespace: str | None
    image: str
    workdir: str | None
    command: Sequence[str]
    folder: PurePosixPath
    pods: int
    nproc: int
    gpus: int
    node_labels: Mapping[str, str]
    threads: int | None  # for each process
    memory: int | None  # MiB
    shared_memory: int | None
    mounts: Mapping[PurePosixPath, str]  # claims
    secrets: Sequence[str]
    variables: Mapping[str, str]
    service_account: str | None
    grace: int
    retries: int


def service_manifest(plan: JobPlan) -> Manifest:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {LABEL: plan.name},
        "ports": [{"name": "samerun", "port": PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(plan), "spec": spec}


def job_manifest(plan: JobPlan) -> Manifest:
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        # Only the evicted pod has that condition. The others leave with it, and have this status.
        {"action": "Ignore", "onExitCodes": {"containerName": "samerun", "operator": "In", "values": [EVICTED]}},
        {"action": "FailJob", "onExitCodes": {"containerName": "samerun", "operator": "In", "values": [_MISTAKE]}},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": plan.pods,
        "parallelism": plan.pods,
        # For each index, because all pods fail together. The delay before a new pod is then counted by index too.
        "backoffLimitPerIndex": plan.retries,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # not while the old pod is still saving
        # Pod 0 ends with 0 only if all have. One that is evicted just then would otherwise wait for it in vain.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "template": {"metadata": {"labels": {LABEL: plan.name}}, "spec": _pod(plan)},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(plan), "spec": spec}


def _metadata(plan: JobPlan) -> Manifest:
    return _without_empty(name=plan.name, namespace=plan.namespace, labels={LABEL: plan.name, PLACE_LABEL: plan.place})


def _pod(plan: JobPlan) -> Manifest:
    names = {claim: f"volume-{number}" for number, claim in enumerate(dict.fromkeys(plan.mounts.values()))}
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in names.items()]
    mounts = [{"name": names[claim], "mountPath": str(path)} for path, claim in plan.mounts.items()]
    # A container has 64 MB of shared memory by default, which is too little for loader workers and NCCL.
    shared_memory = _without_empty(medium="Memory", sizeLimit=plan.shared_memory and f"{plan.shared_memory}Mi")
    own = {PurePosixPath("/dev/shm"): ("shared-memory", shared_memory)}
    if plan.folder.is_relative_to(SCRATCH):
        own[SCRATCH] = ("scratch", {})
    for path, (name, options) in own.items():
        if path not in plan.mounts:
            volumes.append({"name": name, "emptyDir": options})
            mounts.append({"name": name, "mountPath": str(path)})
    memory = plan.memory and f"{plan.memory}Mi"
    container = _without_empty(
        name="samerun",
        image=plan.image,
        workingDir=plan.workdir,
        command=list(map(_literal, plan.command)),
        env=_environment(plan),
        envFrom=[{"secretRef": {"name": name}} for name in plan.secrets],
        resources=_without_empty(
            requests=_without_empty(cpu=plan.threads and plan.threads * plan.nproc, memory=memory),
            limits=_without_empty(memory=memory, **{"nvidia.com/gpu": plan.gpus}),
        ),
        volumeMounts=mounts,
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    return _without_empty(
        restartPolicy="Never",
        subdomain=plan.name,
        terminationGracePeriodSeconds=plan.grace,
        serviceAccountName=plan.service_account,
        nodeSelector=dict(plan.node_labels),
        containers=[container],
        volumes=volumes,
    )


def _environment(plan: JobPlan) -> list[Manifest]:
    """Kubernetes adds JOB_COMPLETION_INDEX."""
    ours = {
        "PET_NNODES": str(plan.pods),
        "PET_NPROC_PER_NODE": str(plan.nproc),
        "PET_MASTER_ADDR": f"{plan.name}-0.{plan.name}",
    }
    for name in plan.variables.keys() & {*ours, JOB_ID, "PET_NODE_RANK", "JOB_COMPLETION_INDEX", "LOCAL_RANK"}:
        raise UsageError(f"--env cannot set {name}, which tells each pod its place in the job. Leave it out.")
    # A container sees all the cores of its machine, and would start a thread for each.
    values = ours | {"OMP_NUM_THREADS": str(plan.threads or 1), "PYTHONUNBUFFERED": "1"} | dict(plan.variables)
    uid = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}}
    return [*({"name": n, "value": _literal(value)} for n, value in values.items()), {"name": JOB_ID, "valueFrom": uid}]


def _literal(text: str) -> str:
    """Kubernetes replaces $(NAME) with that variable, which may be a secret, and $$ with $."""
    return text.replace("$", "$$")


def _without_empty(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """kubectl reads y, n and 1e3 as other things than text, and PyYAML would leave them bare."""
        is_plain = re.fullmatch(r"(--|/)?[A-Za-z][\w./=-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(manifests: Sequence[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=2**16)
